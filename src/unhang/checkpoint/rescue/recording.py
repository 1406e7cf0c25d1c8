"""Takes what is a rank's own, quickly enough to do so at each step.

Weights, optimizers' states and other large tensors are the same on all replicas, so they are only
referred to. Modules, optimizers and loaders leave gaps, which the assembly fills.
"""

from __future__ import annotations

import itertools
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from unhang.checkpoint import containers, objects, parameters, tensors
from unhang.checkpoint.encoding import Encoder
from unhang.checkpoint.epoch import Epoch
from unhang.checkpoint.rescue.joining import SAMPLE, Dropped
from unhang.checkpoint.rescue.ring import Tensors
from unhang.checkpoint.state import State
from unhang.compat import checkpointing
from unhang.loader.dataloader import DataLoader
from unhang.loader.resume import resuming
from unhang.loader.resume.fitting import description_of
from unhang.loader.resume.generators import Generators

RANDOM, EPOCH, BROADCASTS = "#random generator", "#place in the epoch", "#DDP's flag"
BUFFERS, SETTINGS, POSITION = "#buffers of ", "#settings of ", "#position of "
_LARGE_BYTES, _SAMPLED = 1 << 16, 64


@dataclass
class Taken:
    data: dict[str, bytes] = field(default_factory=dict)
    small: Tensors = field(default_factory=dict)
    large: dict[str, Any] = field(default_factory=dict)  # By key. They are not copied.
    common: set[str] = field(default_factory=set)


class _GapEncoder(Encoder):
    def __init__(self, replaced: set[str]) -> None:
        super().__init__(replaced)
        self.gaps: list[dict[str, Any]] = []
        self.left_out: dict[str, Any] = {}
        self.trained: set[str] = set()

    def _state(self, thing: Any, path: str) -> Any:
        gap: dict[str, Any] = {"path": path}
        is_loader = _has_plain_position(thing)
        if is_loader or isinstance(thing, (torch.nn.Module, torch.optim.Optimizer)):
            self.left_out[path] = thing
        elif isinstance(thing, torch.amp.GradScaler) and checkpointing.scaler_state(thing):
            gap["scaler"] = self.encode(checkpointing.scaler_state(thing), path)
        else:
            return super()._state(thing, path)
        self.gaps.append(gap)
        return gap

    def _tensor(self, value: Any, path: str) -> dict[str, Any]:
        node = super()._tensor(value, path)
        if node.get("requires_grad") or node.get("parameter"):
            self.trained.add(node.get("key", ""))
        return node


def _has_plain_position(thing: Any) -> bool:
    return getattr(type(thing), "state_dict", None) is DataLoader.state_dict


class Recorder:
    """
    Attributes:
        left_out: The modules, optimizers and loaders, by path.
        parameters: Of them all, by name.
    """

    def __init__(self, state: State, epoch: Epoch) -> None:
        self._state, self._epoch = state, epoch
        self._groups = _groups_of(state.things)
        self._generators, self._has_numpy = Generators({}), "numpy" in sys.modules
        self._last_epoch: tuple[object, object, bytes] = None, None, b""
        self.left_out: dict[str, Any] = {}
        self._form: object = None

    def survey(self) -> None:
        """Find what to read at each step. The job may unfreeze parameters, or add some."""
        self.parameters = parameters.named(self._state.held())
        self._listed = list(self.parameters.values())
        self.ddps = self._state.ddps()
        trained = [it for it in self._listed if it.requires_grad] or self._listed
        self._sampled = {
            name: it
            for name, it in self.parameters.items()
            if it is trained[0] or it is trained[-1]
        }
        self._descriptions = {
            path: description_of(it)
            for path, it in self.left_out.items()
            if _has_plain_position(it)
        }
        self._buffers = {
            path: checkpointing.buffer_places(it, path)
            for path, it in self.left_out.items()
            if isinstance(it, torch.nn.Module)
        }
        self._form = self.form()

    def form(self) -> object:
        groups = [len(it.param_groups) for it in parameters.optimizers(self.left_out).values()]
        return [*map(id, self.left_out.values())], groups, [p.requires_grad for p in self._listed]

    def versions(self, large: dict[str, Any]) -> tuple[list[int], list[int]]:
        """Of the parameters, and of the other large tensors."""
        return checkpointing.versions_of(self._listed), checkpointing.versions_of([*large.values()])

    def take(self) -> Taken:
        """Raises Dropped, or whatever the job's own `state_dict` raises."""
        taken, encoder = Taken(), _GapEncoder(set(self._state.replaced_since_set_up()))
        for names in self._groups:
            things = {name: self._state.things[name] for name in names}
            nodes = {name: encoder.thing(name, thing) for name, thing in things.items()}
            is_gap = all(name in encoder.left_out for name in names)
            is_common = is_gap or all(map(_goes_by_the_step, things.values()))
            _add(taken, " and ".join(names), nodes, encoder, is_common)
        self.left_out = encoder.left_out
        if self._form is None or self._form != self.form():
            self.survey()
        for path, thing in self.left_out.items():
            if path in self._buffers:
                places = self._buffers[path]
                found = {key: own[name] for key, own, name in places if own[name] is not None}
                _add_tensors(taken, BUFFERS + path, b"", found)
            elif path in self._descriptions:
                position = self._descriptions[path], resuming.position_of(thing)
                taken.data[POSITION + path] = pickle.dumps(position)
            else:
                settings = encoder.encode(objects.settings_of(thing), f"{path}.param_groups")
                _add(taken, SETTINGS + path, settings, encoder, is_common=True)
        self._add_the_rest(taken)
        return taken

    def _add_the_rest(self, taken: Taken) -> None:
        if not self._has_numpy and "numpy" in sys.modules:
            self._generators, self._has_numpy = Generators({}), True
        cuda = tensors.memory_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else b""
        taken.data[RANDOM] = pickle.dumps((self._generators.packed(), bytes(cuda)))
        taken.data[EPOCH] = self._pickled_epoch()
        flags = {path: ddp.require_forward_param_sync for path, ddp in self.ddps.items()}
        taken.data[BROADCASTS] = pickle.dumps(flags)
        taken.data[SAMPLE] = b""
        taken.small[SAMPLE] = {name: sample_of(it) for name, it in self._sampled.items()}

    def _pickled_epoch(self) -> bytes:
        """Its large parts stay the same objects through an epoch."""
        state = self._epoch.state()
        start = state.get("start")
        brief = state | {
            "random": id(state["random"]),
            "start": start and start | {"top": id(start["top"])},
        }
        if brief != self._last_epoch[0]:
            self._last_epoch = brief, state, pickle.dumps(state)
        return self._last_epoch[2]


def sample_of(weight: Any) -> Any:
    return weight.detach().as_strided((min(weight.numel(), _SAMPLED),), (1,))


def _add(taken: Taken, name: str, node: Any, encoder: _GapEncoder, is_common: bool) -> None:
    found, gaps, encoder.tensors, encoder.gaps = encoder.tensors, encoder.gaps, {}, []
    taken.large.update((key, found.pop(key)) for key in encoder.trained & found.keys())
    _add_tensors(taken, name, pickle.dumps((node, gaps)), found)
    if is_common:
        taken.common.add(name)


def _add_tensors(taken: Taken, name: str, data: bytes, found: dict[str, Any]) -> None:
    taken.data[name] = data
    for key in [key for key, tensor in found.items() if tensor.nbytes > _LARGE_BYTES]:
        taken.large[key] = found.pop(key)
    taken.small[name] = found


def _goes_by_the_step(thing: Any) -> bool:
    schedulers = torch.optim.lr_scheduler
    if isinstance(thing, schedulers.ReduceLROnPlateau):
        return False
    return isinstance(thing, (schedulers.LRScheduler, torch.amp.GradScaler))


def _groups_of(things: dict[str, Any]) -> list[list[str]]:
    """The things that are recorded together: each alone, unless some hold the very same object."""
    held = {
        name: {id(it) for _, it in containers.walk({name: thing})} for name, thing in things.items()
    }
    pairs = itertools.combinations(held, 2)
    sharing = {name for pair in pairs if held[pair[0]] & held[pair[1]] for name in pair}
    together = [name for name in things if name in sharing]
    return [[name] for name in things if name not in sharing] + [together] * bool(together)


def device_of(weights: list[Any]) -> Any:
    """Raises Dropped for a state of which no single process has a whole copy."""
    if any(map(tensors.is_sharded, weights)):
        raise Dropped("the state is sharded, so no rank has a replica of another's")
    devices = {it.device for it in weights if it.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise Dropped("the weights must be on the CPU or on one CUDA device")
    return devices.pop() if devices else torch.device("cpu")
