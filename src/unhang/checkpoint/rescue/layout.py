"""Where a rank's small tensors go in a record, and how they get there in few calls."""

from __future__ import annotations

import ctypes
import itertools
import operator
import pickle
from typing import Any

import torch

from unhang.checkpoint import tensors
from unhang.compat.checkpointing import flattened

Tensors = dict[str, dict[str, Any]]  # By part, and then by key.

_ALIGNMENT, _COPIED_SINGLY = 16, 4
_SHAPE = operator.attrgetter("shape")


class Layout:
    """
    Attributes:
        entries: A pickle of each tensor's part, key, dtype, shape and size, and of its place if the
            device writes it.
        copies: For each copy from the device, the numbers of its tensors and their bytes' range.
    """

    def __init__(self, given: Tensors) -> None:
        self._flat, self._keys = _flat(given), [*map(list, given.values())]
        self._shapes, self._forms = [*map(_SHAPE, self._flat)], _forms(self._flat)
        self._on_host = [n for n, it in enumerate(self._flat) if not it.is_cuda]
        self._views: dict[int, list[Any]] = {}  # By slot.
        self._host_memory: tuple[object, list[Any]] = None, []
        self.copies: list[tuple[list[int], int, int]] = []
        self.device_bytes = _ALIGNMENT  # The stamp goes first.
        names = [(part, key) for part, own in given.items() for key in own]
        kinds: dict[object, list[int]] = {}
        for number, it in enumerate(self._flat):
            if it.is_cuda:
                kinds.setdefault((it.device, it.dtype, it.ndim), []).append(number)
        places: dict[int, int | None] = dict.fromkeys(self._on_host)
        for numbers in kinds.values():
            for chosen in [numbers] if len(numbers) > _COPIED_SINGLY else [[n] for n in numbers]:
                places |= self._allot(chosen)
        self.entries = pickle.dumps(
            [(*names[n], *_described(self._flat[n]), place) for n, place in places.items()]
        )

    def _allot(self, numbers: list[int]) -> dict[int, int]:
        sizes = (self._flat[number].nbytes for number in numbers)
        *starts, end = itertools.accumulate(sizes, initial=self.device_bytes)
        self.copies.append((numbers, self.device_bytes, end))
        self.device_bytes = end + -end % _ALIGNMENT
        return dict(zip(numbers, starts, strict=True))

    def takes(self, given: Tensors) -> bool:
        """If they have the keys and forms of the last ones, these are the tensors from now on."""
        flat, last = _flat(given), self._flat
        is_alike = [*map(_SHAPE, flat)] == self._shapes and (
            all(map(operator.is_, flat, last)) or _forms(flat) == self._forms
        )
        self._flat = flat
        return is_alike and [*map(list, given.values())] == self._keys

    def values_on_host(self) -> list[Any]:
        """A view of the memory is kept for as long as that is where the tensors are."""
        chosen = [self._flat[number] for number in self._on_host]
        places = [(it.data_ptr(), it.is_contiguous()) for it in chosen]
        if places != self._host_memory[0]:
            are_plain = all(it.is_contiguous() and not it.is_complex() for it in chosen)
            views = [_view(it) if are_plain else bytes(tensors.memory_of(it)) for it in chosen]
            self._host_memory = places if are_plain else None, views
        return self._host_memory[1]

    def copy_from_device(self, slot: int, room: Any) -> None:
        if slot not in self._views:
            self._views[slot] = [self._view_in(room, *copy) for copy in self.copies]
        with torch.no_grad():
            for (numbers, _, _), view in zip(self.copies, self._views[slot], strict=True):
                view.copy_(_joined([self._flat[n] for n in numbers]), non_blocking=True)

    def _view_in(self, room: Any, numbers: list[int], start: int, end: int) -> Any:
        first = self._flat[numbers[0]]
        return room[start:end].view(first.dtype).view(first.shape if len(numbers) == 1 else -1)


def _flat(given: Tensors) -> list[Any]:
    return [*itertools.chain.from_iterable(map(dict.values, given.values()))]


def _forms(flat: list[Any]) -> list[object]:
    return [(tensor.dtype, tensor.is_cuda) for tensor in flat]


def _described(tensor: Any) -> tuple[str, tuple[int, ...], int]:
    return str(tensor.dtype), tuple(tensor.shape), tensor.nbytes


def _view(tensor: Any) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _joined(flat: list[Any]) -> Any:
    if len(flat) == 1:
        return flat[0]
    return torch.cat(flat) if flat[0].ndim == 1 else flattened(flat)
