"""Reads the replicated state of a completed step, while the job's own thread may be anywhere."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from unhang.checkpoint import objects, parameters
from unhang.checkpoint.encoding import Encoder
from unhang.checkpoint.rescue.joining import Dropped
from unhang.checkpoint.rescue.recording import SHARDED, Recorder
from unhang.checkpoint.state import State
from unhang.compat.checkpointing import local_optimizer


class Moment:
    """A point in the step. On CUDA, it has come only once the device has got there."""

    def __init__(self, device: Any) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def has_come(self) -> bool:
        return self._event is None or bool(self._event.query())


@dataclass
class Mark:
    """The end of a step that has been recorded."""

    number: int
    steps: int
    optimizer_steps: int  # As the supervisor counts them.
    end: Moment
    form: object
    versions: tuple[list[int], list[int]]
    large: dict[str, Any]
    small_keys: set[str]
    on_host: dict[str, list[dict[str, Any]]] | None
    next_update: Moment | None = None
    is_changed: bool = False  # Before that update.

    def is_current(self) -> bool:
        return self.next_update is None or not self.next_update.has_come()


@dataclass
class Weights:
    """In plain values and tensors, so that a safe `torch.load` reads it."""

    run: str
    rank: int
    world_size: int
    number: int
    steps: int
    nodes: dict[str, Any]  # By path: the outline of a module's or an optimizer's state.
    parameters: dict[str, Any]
    tensors: dict[str, Any]


def kept_on_host(left_out: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """What optimizers keep off the device, as Adam does its count, runs ahead with the host."""
    return {
        path: [
            {
                name: it.clone() if isinstance(it, torch.Tensor) else copy.copy(it)
                for name, it in optimizer.state.get(parameter, {}).items()
                if not getattr(it, "is_cuda", False)
            }
            for parameter in parameters.of_optimizer(optimizer)
        ]
        for path, optimizer in parameters.optimizers(left_out).items()
    }


def replicated(
    state: State, recorder: Recorder, mark: Mark
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outlines, and the tensors, which share the job's memory. Raises Dropped."""
    named = parameters.named(state.held())
    if [*map(id, named.values())] != [*map(id, recorder.parameters.values())]:
        raise Dropped("the model has had other parameters since that step")
    encoder, nodes = Encoder(), {}
    for path, thing in recorder.left_out.items():
        if isinstance(thing, torch.nn.Module):
            _check_module(path, thing, mark)
            nodes[path] = encoder.thing(path, thing)
        elif isinstance(thing, torch.optim.Optimizer):
            nodes[path] = encoder.encode(_optimizer_state(path, thing, mark), path)
    found = {key: it for key, it in encoder.tensors.items() if key not in mark.small_keys}
    return nodes, found | mark.large


def _check_module(path: str, module: Any, mark: Mark) -> None:
    own = {(it.data_ptr(), it.shape) for it in module.parameters()}
    for name, value in module.state_dict().items():
        key = f"{path}.{name}"
        is_weight = torch.is_tensor(value) and (value.data_ptr(), value.shape) in own
        if not (is_weight or key in mark.small_keys or key in mark.large):
            raise Dropped(f"{key} is neither a parameter nor a buffer of this rank's")


def _optimizer_state(path: str, optimizer: Any, mark: Mark) -> dict[str, Any]:
    if local_optimizer(optimizer) is not None:
        raise Dropped(SHARDED)
    state = dict(objects.state_of(optimizer))
    if not state.keys() >= {"state", "param_groups"}:
        raise Dropped(f"{path} does not give its state as torch's optimizers do")
    if mark.on_host is not None:
        then = mark.on_host[path]
        state["state"] = {n: {**own, **then[n]} for n, own in state["state"].items()}
    return state | {"param_groups": [{"params": g["params"]} for g in state["param_groups"]]}


def on_host(tensors: dict[str, Any], goes_on: Callable[[], None]) -> dict[str, Any]:
    """Those on a device are copied, on the current stream."""
    found = {}
    for key, tensor in tensors.items():
        found[key] = tensor.detach().cpu()
        goes_on()
    return found
