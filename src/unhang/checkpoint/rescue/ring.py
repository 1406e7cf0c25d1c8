"""One rank's latest records, in a file in shared memory that outlives it.

    a page with the size | each slot's stamp and device tensors | each slot's header and bytes

The header is cleared first and set last, so a kill leaves a slot whole or empty. On CUDA the device
itself writes its tensors and then the stamp, in the order of its stream. So the host never waits,
and a record counts only if the device has got that far.
"""

from __future__ import annotations

import io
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
from unhang.checkpoint.rescue.layout import Layout, Tensors

FOLDER = Path("/dev/shm")
UPDATES = 8  # A host may be this many steps ahead of its GPU, less two.
LARGEST_RECORD = 1 << 24
_SLOTS = 2 * UPDATES
_HEADER = struct.Struct("qq")  # The serial number, and the length.
_STAMP, _STAMPS = struct.Struct("i"), 1 << 16
_SPARE_BYTES = 1 << 14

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


class Ring:
    """Pages are taken before they are written, so a full /dev/shm is an OSError and no SIGBUS."""

    def __init__(self, name: str, tensors: Tensors, device: Any) -> None:
        """`tensors` show how much room the device needs."""
        self.path, self._serial, self._layout = FOLDER / name, 0, Layout(tensors)
        pages = (self._layout.device_bytes + _SPARE_BYTES) // mmap.PAGESIZE
        self._room = pages * mmap.PAGESIZE if device.type == "cuda" else 0
        self._taken = [0] * _SLOTS
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._close = weakref.finalize(self, os.close, self._file)
        self._close.atexit = False
        try:
            os.ftruncate(self._file, _start_of(_SLOTS, self._room))
            os.posix_fallocate(self._file, 0, _start_of(0, self._room))
            self._map = mmap.mmap(self._file, 0)
            _HEADER.pack_into(self._map, 0, self._room, 0)
            if self._room:
                self._open_to(device)
        except BaseException:
            self.close(removes=True)
            raise

    def _open_to(self, device: Any) -> None:
        size = _SLOTS * self._room
        memory = torch.frombuffer(self._map, dtype=torch.uint8, count=size, offset=mmap.PAGESIZE)
        self._rooms = memory.split(self._room)
        self._stamps = torch.arange(_STAMPS, dtype=torch.int32, device="cpu").to(device)
        self._stamp_places = [room[: _STAMP.size].view(torch.int32)[0] for room in self._rooms]

        def register() -> int:
            torch.cuda.set_device(device)
            return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))

        # In a thread, since a call that fails leaves an error for its thread's next kernel.
        with ThreadPoolExecutor(1) as thread:
            if code := thread.submit(register).result():
                raise Dropped(f"CUDA cannot write to shared memory here (error {code})")
        _registered.append(memory)

    def write(self, fields: dict[str, Any], data: dict[str, bytes], tensors: Tensors) -> None:
        """`fields` are those of a Record, but its parts. Raises Dropped or OSError."""
        slot = fields["number"] % UPDATES * 2 + fields["is_final"]
        at, memory = _start_of(slot, self._room), self._map
        if not self._layout.takes(tensors):
            self._layout = Layout(tensors)
        layout = self._layout
        contents = pickle.dumps((fields, [*data], [*map(len, data.values())], layout.entries))
        pieces = [contents, *data.values(), *layout.values_on_host()]
        size = _HEADER.size + sum(map(len, pieces))
        if size > LARGEST_RECORD or (layout.copies and layout.device_bytes > self._room):
            raise Dropped("this rank's own state has grown too large to record at each step")
        if size > self._taken[slot]:
            self._taken[slot] = min(size + _SPARE_BYTES, LARGEST_RECORD)
            os.posix_fallocate(self._file, at, self._taken[slot])
        self._serial += 1
        memory.seek(at)
        memory.write(bytes(_HEADER.size))
        for piece in pieces:
            memory.write(piece)
        if self._room:
            layout.copy_from_device(slot, self._rooms[slot])
            self._stamp_places[slot].copy_(self._stamps[self._serial % _STAMPS], non_blocking=True)
        _HEADER.pack_into(memory, at, self._serial, size - _HEADER.size)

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
    at, start = _start_of(slot, room), mmap.PAGESIZE + slot * room
    serial, length = _HEADER.unpack(header := os.pread(file, _HEADER.size, at))
    is_stamped = not room or os.pread(file, _STAMP.size, start) == _STAMP.pack(serial % _STAMPS)
    if not (serial and length and is_stamped):
        return None
    of_device, body = os.pread(file, room, start), os.pread(file, length, at + _HEADER.size)
    if os.pread(file, _HEADER.size, at) != header:  # The rank lives, and has written over it.
        return None
    fields, names, sizes, entries = pickle.load(pieces := io.BytesIO(body))
    data = {name: pieces.read(size) for name, size in zip(names, sizes, strict=True)}
    tensors: dict[str, list[Any]] = {name: [] for name in data}
    for name, key, dtype, shape, size, place in pickle.loads(entries):
        values = pieces.read(size) if place is None else of_device[place : place + size]
        tensors[name].append((key, dtype, shape, values))
    return Record(**fields, parts={n: Part(data[n], tuple(tensors[n])) for n in data})


def _start_of(slot: int, room: int) -> int:
    return mmap.PAGESIZE + _SLOTS * room + slot * LARGEST_RECORD
