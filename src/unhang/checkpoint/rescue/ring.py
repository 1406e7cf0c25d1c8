"""One rank's latest records, in a file in shared memory that outlives it.

    page of sizes | for each slot: a stamp and small tensors | for each slot: a header and a pickle

The header is cleared first and set last, so a kill leaves a slot whole or empty. On CUDA the device
itself writes the tensors and then the stamp, in the order of its stream. So the host never waits,
and a record counts only if the device has got that far.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from unhang.checkpoint.rescue.joining import Dropped, Part, Record
from unhang.compat.checkpointing import flattened

FOLDER = Path("/dev/shm")
UPDATES = 8  # A host may be this many steps ahead of its GPU, less two.
LARGEST_RECORD = 1 << 24
_SLOTS = 2 * UPDATES
_HEADER = struct.Struct("qq")  # The serial number, and the length.
_ALIGNMENT, _SPARE_BYTES, _STAMPS, _COPIED_SINGLY = 16, 1 << 14, 1 << 16, 4

Tensors = dict[str, dict[str, Any]]  # By part, and then by key.

_registered: list[object] = []  # The device may write there for as long as the process lives.


def prefix_for(folder: Path) -> str:
    return f"unhang-rescue-{zlib.crc32(os.fsencode(folder)):08x}-"


def open_all(prefix: str) -> dict[int, int]:
    """By rank, a descriptor for each file on this node whose name is the prefix and a rank."""
    found = {}
    for path in FOLDER.glob(f"{prefix}*"):
        if path.lstat().st_uid == os.getuid():  # It holds pickles.
            found[int(path.name.removeprefix(prefix))] = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    return found


class _Layout:
    """Where each tensor goes in a slot. Those of one device and dtype are copied together."""

    def __init__(self, tensors: Tensors) -> None:
        places = [(part, key) for part, own in tensors.items() for key in own]
        flat = [tensor for own in tensors.values() for tensor in own.values()]
        self.keys = [list(own) for own in tensors.values()]
        kinds: dict[object, list[int]] = {}
        for number, tensor in enumerate(flat):
            kinds.setdefault((places[number][0], tensor.device, tensor.dtype), []).append(number)
        self.copies: list[tuple[list[int], int, int]] = []
        self.size, entries = _ALIGNMENT, []
        for numbers in kinds.values():
            for chosen in [numbers] if len(numbers) > _COPIED_SINGLY else [[n] for n in numbers]:
                start = self.size
                for number in chosen:
                    tensor, at = flat[number], self.size
                    self.size += tensor.nbytes
                    entries.append(
                        (*places[number], str(tensor.dtype), (*tensor.shape,), at, self.size)
                    )
                self.copies.append((chosen, start, self.size))
                self.size += -self.size % _ALIGNMENT
        self.entries = pickle.dumps(entries)
        self.forms = _forms(flat)
        self.views: dict[int, list[Any]] = {}  # By slot.


def _forms(tensors: list[Any]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.is_cuda) for tensor in tensors]


class Ring:
    def __init__(self, name: str, tensors: Tensors, device: Any) -> None:
        """`tensors` show how much room a record takes. Raises OSError."""
        self.path, self._serial = FOLDER / name, 0
        self._layout = _Layout(tensors)
        self._room = (self._layout.size + _SPARE_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._close = weakref.finalize(self, os.close, self._file)
        self._close.atexit = False
        try:
            # With the pages taken now, a full /dev/shm is an error here and not a SIGBUS later.
            os.posix_fallocate(self._file, 0, _start_of_pickles(self._room))
            os.pwrite(self._file, _HEADER.pack(self._room, 0), 0)
            mapped = mmap.mmap(self._file, _start_of_pickles(self._room))
            self._memory = torch.frombuffer(mapped, dtype=torch.uint8)[mmap.PAGESIZE :]
            self._stamps = torch.arange(_STAMPS, dtype=torch.int32, device="cpu").to(device)
            self._stamp_views = self._memory.view(torch.int32)[:: self._room // 4].split(1)
            if device.type == "cuda":
                _register(self._memory, device)
        except BaseException:
            self.close(removes=True)
            raise

    def write(self, fields: dict[str, Any], data: dict[str, bytes], tensors: Tensors) -> None:
        """`fields` are those of a Record, but its parts. Raises Dropped or OSError."""
        slot = fields["number"] % UPDATES * 2 + fields["is_final"]
        at = _start_of_pickles(self._room) + slot * LARGEST_RECORD
        flat = [tensor for own in tensors.values() for tensor in own.values()]
        layout = self._layout_of(tensors, flat)
        body = pickle.dumps((fields, data, layout.entries))
        if len(body) > LARGEST_RECORD - _HEADER.size or layout.size > self._room:
            raise Dropped("this rank's own state has grown too large to record at each step")
        self._serial += 1
        os.pwrite(self._file, bytes(_HEADER.size), at)
        with torch.no_grad():
            for (numbers, *_), view in zip(layout.copies, self._views(slot, flat), strict=True):
                chosen = [flat[number] for number in numbers]
                view.copy_(flattened(chosen) if len(chosen) > 1 else chosen[0], non_blocking=True)
            self._stamp_views[slot].copy_(self._stamps[self._serial % _STAMPS], non_blocking=True)
        if os.pwrite(self._file, body, at + _HEADER.size) < len(body):
            raise Dropped(f"{FOLDER} is full")
        os.pwrite(self._file, _HEADER.pack(self._serial, len(body)), at)

    def _layout_of(self, tensors: Tensors, flat: list[Any]) -> _Layout:
        keys = [list(own) for own in tensors.values()]
        if keys != self._layout.keys or _forms(flat) != self._layout.forms:
            self._layout = _Layout(tensors)
        return self._layout

    def _views(self, slot: int, flat: list[Any]) -> list[Any]:
        views = self._layout.views
        if slot not in views:
            memory, views[slot] = self._memory[slot * self._room :], []
            for numbers, start, end in self._layout.copies:
                first = flat[numbers[0]]
                shape = first.shape if len(numbers) == 1 else -1
                views[slot].append(memory[start:end].view(first.dtype).view(shape))
        return views[slot]

    def close(self, removes: bool) -> None:
        self._close()
        if removes:
            self.path.unlink(missing_ok=True)


def read(file: int, number: int) -> dict[tuple[int, bool], Record]:
    """Those of this update and of the one before, if they are whole. Else any one that is."""
    room, _ = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
    records = filter(None, (_read_slot(file, room, slot) for slot in range(_SLOTS)))
    found = {(record.number, record.is_final): record for record in records}
    wanted = {key: record for key, record in found.items() if key[0] in (number, number - 1)}
    return wanted or dict(list(found.items())[:1])


def _read_slot(file: int, room: int, slot: int) -> Record | None:
    at = _start_of_pickles(room) + slot * LARGEST_RECORD
    header = os.pread(file, _HEADER.size, at).ljust(_HEADER.size, b"\0")
    serial, length = _HEADER.unpack(header)
    start = mmap.PAGESIZE + slot * room
    if not serial or struct.unpack("i", os.pread(file, 4, start))[0] != serial % _STAMPS:
        return None
    memory, body = os.pread(file, room, start), os.pread(file, length, at + _HEADER.size)
    if os.pread(file, _HEADER.size, at) != header:  # The rank lives, and has written over it.
        return None
    fields, data, entries = pickle.loads(body)
    tensors: dict[str, list[Any]] = {name: [] for name in data}
    for name, key, dtype, shape, first, end in pickle.loads(entries):
        tensors[name].append((key, dtype, shape, memory[first:end]))
    return Record(**fields, parts={n: Part(data[n], tuple(tensors[n])) for n in data})


def _start_of_pickles(room: int) -> int:
    return mmap.PAGESIZE + _SLOTS * room


def _register(memory: Any, device: Any) -> None:
    """In a thread, since a failed call leaves an error for its thread's next kernel to raise."""

    def register() -> int:
        torch.cuda.set_device(device)
        return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    with ThreadPoolExecutor(1) as thread:
        if code := thread.submit(register).result():
            raise Dropped(f"CUDA cannot write to shared memory here (error {code})")
    _registered.append(memory)
