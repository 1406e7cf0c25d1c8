"""Takes what is a rank's own, quickly enough to do so twice in each step.

Weights, optimizers' states and other large tensors are the same on all replicas, so they are only
referred to. Modules, optimizers and loaders leave gaps, which the assembly fills.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from unhang.checkpoint import containers, objects, parameters, tensors
from unhang.checkpoint.encoding import Encoder
from unhang.checkpoint.epoch import Epoch
from unhang.checkpoint.rescue.joining import SAMPLE, Dropped
from unhang.checkpoint.rescue.layout import Tensors
from unhang.checkpoint.rescue.positions import Positions
from unhang.checkpoint.state import State
from unhang.compat import checkpointing
from unhang.loader.dataloader import DataLoader
from unhang.loader.resume.generators import Generators

RANDOM, EPOCH, BROADCASTS = "#random generator", "#place in the epoch", "#DDP's flag"
BUFFERS, SETTINGS, POSITION = "#buffers of ", "#settings of ", "#position of "
SHARDED = "the state is sharded, so no rank has a replica of another's"
_LARGE_BYTES, _SAMPLED = 1 << 16, 64
_NO_MEMBERS = {"params": None}


class Content(NamedTuple):
    """Of one part: values by their paths."""

    values: dict[str, Any]
    gaps: list[dict[str, Any]] | None  # None if the values are plain, and have yet to be encoded.
    replaced: list[str]


@dataclass
class Taken:
    data: dict[str, bytes] = field(default_factory=dict)
    small: Tensors = field(default_factory=dict)
    large: dict[str, Any] = field(default_factory=dict)  # By key. They are not copied.


class _GapEncoder(Encoder):
    def __init__(self, replaced: list[str]) -> None:
        super().__init__(replaced)
        self.gaps: list[dict[str, Any]] = []
        self.left_out: dict[str, Any] = {}
        self.trained: set[str] = set()

    def _state(self, thing: Any, path: str) -> Any:
        gap: dict[str, Any] = {"path": path}
        if _is_left_out(thing):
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


class _PlainPickler(pickle.Pickler):
    """Plain values, however many, take no step of Python each."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        super().__init__(types.SimpleNamespace(write=self._pieces.append))

    def of(self, path: str, value: Any, replaced: list[str]) -> bytes | None:
        """A `Content`, or None if the value is not plain."""
        try:
            self.dump(({path: value}, None, replaced))
            return b"".join(self._pieces)
        except pickle.PicklingError:
            return None
        finally:
            self._pieces.clear()
            self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        """It is not called for numbers, text, and Python's basic containers."""
        raise pickle.PicklingError


def _is_left_out(thing: Any) -> bool:
    return _has_plain_position(thing) or isinstance(thing, (torch.nn.Module, torch.optim.Optimizer))


def _has_plain_position(thing: Any) -> bool:
    return getattr(type(thing), "state_dict", None) is DataLoader.state_dict


class Recorder:
    """
    Attributes:
        left_out: The modules, optimizers and loaders, by path.
        parameters: Of them all, by name.
        common: The parts that go by the step alone.
    """

    def __init__(self, state: State, epoch: Epoch) -> None:
        self._state, self._epoch = state, epoch
        self._groups = {" and ".join(group): group for group in _groups_of(state.things)}
        self._fixed = Taken()  # Of those that are nothing but gaps.
        self._fixed_gaps: dict[str, Any] = {}
        self._pickler = _PlainPickler()
        alone = ((n, state.things[n]) for n, group in self._groups.items() if len(group) == 1)
        self._plain = {n: _getter(it) for n, it in alone if not _is_slow_to_ask(it)}
        for name in [n for n in self._groups if _is_left_out(state.things.get(n))]:
            self._fixed_gaps |= self._add(self._fixed, name, {name: state.things[name]}, [])
            del self._groups[name]
        self._generators, self._has_numpy = Generators({}), "numpy" in sys.modules
        self._last_random: tuple[object, bytes] = None, b""
        self._last_epoch: tuple[object, object, bytes] = None, None, b""
        self.left_out: dict[str, Any] = {}
        self.form: object = None

    def _survey(self) -> None:
        """Find what to read at each step. The job may unfreeze parameters, or add some."""
        self.parameters = parameters.named(self._state.held())
        self._listed = list(self.parameters.values())
        self._optimizers = parameters.optimizers(self.left_out)
        self.ddps = self._state.ddps()
        self._sampled = _first_and_last(self.parameters)
        self._samples = {name: sample_of(it) for name, it in self._sampled.items()}
        self._positions = {
            path: Positions(POSITION + path, it)
            for path, it in self.left_out.items()
            if _has_plain_position(it)
        }
        self._buffers = {
            path: checkpointing.buffer_places(it, path)
            for path, it in self.left_out.items()
            if isinstance(it, torch.nn.Module)
        }
        by_the_step = (name for name, it in self._state.things.items() if _goes_by_the_step(it))
        settings = (SETTINGS + path for path in self._optimizers)
        self.common = frozenset({*self._fixed.data, *by_the_step, *settings})
        self.form = self.present_form()

    def present_form(self) -> object:
        return (
            [*map(id, self.left_out.values())],
            [len(optimizer.param_groups) for optimizer in self._optimizers.values()],
            [parameter.requires_grad for parameter in self._listed],
            [parameter.data_ptr() for parameter in self._sampled.values()],
        )

    def versions(self, large: dict[str, Any]) -> tuple[list[int], list[int]]:
        """Of the parameters, and of the other large tensors."""
        return checkpointing.versions_of(self._listed), checkpointing.versions_of([*large.values()])

    def take(self, looks_again: bool = True) -> Taken:
        """Raises Dropped, or whatever the job's own `state_dict` raises."""
        taken, things = Taken(dict(self._fixed.data)), self._state.things
        replaced, left_out = self._state.replaced_since_set_up(), dict(self._fixed_gaps)
        for name, group in self._groups.items():
            if name in self._plain and (
                data := self._pickler.of(name, self._plain[name](), replaced)
            ):
                taken.data[name] = data
                continue
            self._plain.pop(name, None)
            left_out |= self._add(taken, name, {each: things[each] for each in group}, replaced)
        is_same = self.form is not None and left_out == self.left_out
        self.left_out = left_out
        if not is_same or (looks_again and self.form != self.present_form()):
            self._survey()
        for path, places in self._buffers.items():
            found = {key: own[name] for key, own, name in places if own[name] is not None}
            _add_tensors(taken, BUFFERS + path, b"", found)
        for positions in self._positions.values():
            taken.data.update(positions.pickled())
        for path, optimizer in self._optimizers.items():
            key, settings = (
                f"{path}.param_groups",
                [g | _NO_MEMBERS for g in optimizer.param_groups],
            )
            if data := self._pickler.of(key, settings, []):
                taken.data[SETTINGS + path] = data
            else:
                self._add(taken, SETTINGS + path, {key: settings}, [])
        self._add_the_rest(taken)
        return taken

    def _add(
        self, taken: Taken, name: str, things: dict[str, Any], replaced: list[str]
    ) -> dict[str, Any]:
        """Returns what has left a gap."""
        encoder = _GapEncoder(replaced)
        nodes = {path: encoder.thing(path, thing) for path, thing in things.items()}
        found = encoder.tensors
        taken.large.update((key, found.pop(key)) for key in encoder.trained & found.keys())
        _add_tensors(taken, name, pickle.dumps((nodes, encoder.gaps, replaced)), found)
        return encoder.left_out

    def _add_the_rest(self, taken: Taken) -> None:
        if not self._has_numpy and "numpy" in sys.modules:
            self._generators, self._has_numpy = Generators({}), True
        cuda = tensors.memory_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else b""
        if (random := (self._generators.packed(), bytes(cuda))) != self._last_random[0]:
            self._last_random = random, pickle.dumps(random)
        taken.data[RANDOM] = self._last_random[1]
        taken.data[EPOCH] = self._pickled_epoch()
        flags = {path: ddp.require_forward_param_sync for path, ddp in self.ddps.items()}
        taken.data[BROADCASTS] = pickle.dumps(flags)
        taken.data[SAMPLE], taken.small[SAMPLE] = b"", self._samples

    def _pickled_epoch(self) -> bytes:
        """Its large parts stay the same objects through an epoch."""
        state = self._epoch.state()
        start = state.get("start") and state["start"] | {"top": id(state["start"]["top"])}
        brief = state | {"random": id(state["random"]), "start": start}
        if brief != self._last_epoch[0]:
            self._last_epoch = brief, state, pickle.dumps(state)
        return self._last_epoch[2]


def _first_and_last(named: dict[str, Any]) -> dict[str, Any]:
    """Of each part's trained parameters, and of its frozen ones, which may be a moving average."""
    kinds: dict[tuple[str, bool], list[str]] = {}
    for name, parameter in named.items():
        kinds.setdefault((name.partition(".")[0], parameter.requires_grad), []).append(name)
    return {name: named[name] for names in kinds.values() for name in (names[0], names[-1])}


def sample_of(weight: Any) -> Any:
    return weight.detach().as_strided((min(weight.numel(), _SAMPLED),), (1,))


def _add_tensors(taken: Taken, name: str, data: bytes, found: dict[str, Any]) -> None:
    taken.data[name] = data
    for key in [key for key, tensor in found.items() if tensor.nbytes > _LARGE_BYTES]:
        taken.large[key] = found.pop(key)
    taken.small[name] = found


def _getter(thing: Any) -> Callable[[], Any]:
    if objects.is_generator(thing):
        return functools.partial(objects.state_of, thing)
    return thing.state_dict if objects.has_state(thing) else lambda: thing


def _is_slow_to_ask(thing: Any) -> bool:
    return _is_left_out(thing) or isinstance(thing, torch.amp.GradScaler)


def _goes_by_the_step(thing: Any) -> bool:
    schedulers = torch.optim.lr_scheduler
    if isinstance(thing, schedulers.ReduceLROnPlateau):
        return False
    return isinstance(thing, (schedulers.LRScheduler, torch.amp.GradScaler))


def _groups_of(things: dict[str, Any]) -> list[list[str]]:
    """The things that are recorded together: each alone, unless some hold the very same object."""
    held = {name: {id(it) for _, it in containers.walk({name: things[name]})} for name in things}
    pairs = itertools.combinations(held, 2)
    sharing = {name for pair in pairs if held[pair[0]] & held[pair[1]] for name in pair}
    together = [name for name in things if name in sharing]
    return [[name] for name in things if name not in sharing] + [together] * bool(together)


def device_of(weights: list[Any]) -> Any:
    """Raises Dropped for a state of which no single process has a whole copy."""
    if any(map(tensors.is_sharded, weights)):
        raise Dropped(SHARDED)
    devices = {it.device for it in weights if it.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise Dropped("the weights must be on the CPU or on one CUDA device")
    return devices.pop() if devices else torch.device("cpu")
