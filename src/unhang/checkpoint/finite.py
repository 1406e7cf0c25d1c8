"""Tells weights that have diverged from tensors that are meant to hold an infinity, like masks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from unhang.checkpoint import parameters, tensors
from unhang.compat.checkpointing import local_optimizer


class FiniteCheck:
    def __init__(self, held: parameters.Held) -> None:
        """What is not finite before the training begins is meant to be so."""
        self._infinite: set[str] = set()
        for name, parameter in parameters.named(held).items():
            low, high = extremes(parameter)
            if low == -math.inf or (high == math.inf and not parameter.requires_grad):
                self._infinite.add(name)
        self._unset = {name for name, tensor in _others(held) if math.isnan(extremes(tensor)[0])}

    def is_meant(self, name: str) -> bool:
        return name in self._infinite or name in self._unset

    def first_bad(self, held: parameters.Held) -> str | None:
        """The name of a tensor that shows that the training has diverged."""
        for name, parameter in parameters.named(held).items():
            low, high = extremes(parameter)
            is_infinite = math.isinf(low) or math.isinf(high)
            if math.isnan(low) or (is_infinite and name not in self._infinite):
                return name
        others = (pair for pair in _others(held) if pair[0] not in self._unset)
        return next((name for name, tensor in others if math.isnan(extremes(tensor)[0])), None)


def _others(held: parameters.Held) -> Iterator[tuple[str, Any]]:
    """Buffers and optimizers' states. Only NaN counts: a running minimum begins at infinity."""
    for path, value in held.items():
        if isinstance(value, torch.nn.Module):
            yield from value.named_buffers(path)
    for path, optimizer in parameters.optimizers(held).items():
        for state in (local_optimizer(optimizer) or optimizer).state.values():
            pairs = state.items() if isinstance(state, dict) else ()
            yield from ((f"{path}.{name}", it) for name, it in pairs if torch.is_tensor(it))


def extremes(tensor: Any) -> tuple[float, float]:
    """Both are NaN if any value is. Unlike `isfinite`, this needs no memory on the device."""
    if torch.nn.parameter.is_lazy(tensor) or not tensors.is_dense(tensor):
        return 0.0, 0.0
    tensor = tensors.local(tensor.detach())
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not (tensor.is_floating_point() and tensor.numel()):
        return 0.0, 0.0
    try:
        low, high = (tensor.float() if tensor.element_size() == 1 else tensor).aminmax()
    except (NotImplementedError, TypeError):  # A packed dtype, or a subclass of another library's.
        return 0.0, 0.0
    return float(low), float(high)
