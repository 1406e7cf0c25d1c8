"""The things that a Checkpointer holds: takes a snapshot of them, and puts one back.

Neither needs the other ranks or the disk.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from unhang.checkpoint import containers, leaves, objects, parameters, tensors
from unhang.checkpoint.decoding import Decoder
from unhang.checkpoint.encoding import Encoder, Unstorable
from unhang.checkpoint.finite import FiniteCheck
from unhang.compat.checkpointing import ddp_of, local_optimizer, unwrapped
from unhang.loader import reporting
from unhang.loader.dataloader import DataLoader
from unhang.loader.resume.generators import Generators


@dataclass
class Snapshot:
    """One rank's state."""

    outline: dict[str, Any]
    tensors: dict[str, Any]
    # The keys of weights and optimizers' states, each with the name of its thing.
    weights: dict[str, str] = field(default_factory=dict)


class State:
    def __init__(self, things: dict[str, Any]) -> None:
        """Raises TypeError for whatever could not be saved."""
        self.things = {n: _checked(n, unwrapped(it)) for n, it in things.items() if it is not None}
        for name, thing in self.things.items():
            _try_to_encode(name, thing)
        self._given = things
        self._containers = {n: it for n, it in self.things.items() if containers.kind_of(it)}
        self._finite = FiniteCheck(self.held())
        self.note_set_up()

    def held(self) -> dict[str, Any]:
        return {path: unwrapped(value) for path, value in containers.walk(self.things)}

    def ddps(self) -> dict[str, Any]:
        found = {path: ddp_of(value) for path, value in containers.walk(self._given)}
        return {path: ddp for path, ddp in found.items() if ddp is not None}

    def loaders(self) -> dict[str, Any]:
        return {path: it for path, it in self.held().items() if isinstance(it, DataLoader)}

    def thing_at(self, path: str) -> str:
        """The name of the thing that this path leads into, or "" if the job has left that out."""
        return next((name for name in self.things if f"{path}.".startswith(f"{name}.")), "")

    def first_non_finite(self) -> str | None:
        return self._finite.first_bad(self.held())

    def is_meant_to_be_infinite(self, key: str) -> bool:
        return self._finite.is_meant(key)

    def note_set_up(self) -> None:
        """A resumed job will have got this far by itself. Only what changes later is put back."""
        self._ids = self.ids()
        self._trainable = {n: it.requires_grad for n, it in parameters.named(self.held()).items()}

    def replaced_since_set_up(self) -> list[str]:
        return self.replaced(self._ids)

    def parameters(self, since_set_up: bool = True) -> dict[str, Any]:
        """The parts of an outline that say which parameters train, and in which groups."""
        held = self.held()
        named, optimizers = parameters.named(held), parameters.optimizers(held)
        names = {id(parameter): name for name, parameter in named.items()}
        return {
            "trainable": {
                name: parameter.requires_grad
                for name, parameter in named.items()
                if not since_set_up or self._trainable.get(name) is (not parameter.requires_grad)
            },
            "groups": {path: parameters.groups_of(it, names) for path, it in optimizers.items()},
        }

    def ids(self) -> dict[str, int]:
        """Only what is in a container can be replaced."""
        return {path: id(unwrapped(value)) for path, value in containers.walk(self._containers)}

    def replaced(self, ids: dict[str, int]) -> list[str]:
        """The paths that now lead to another object than they did."""
        return [path for path, now in self.ids().items() if ids.get(path, now) != now]

    def take(self, epoch: dict[str, Any]) -> Snapshot:
        """Its tensors share their memory with the job's."""
        return self._take(self.things, self.replaced_since_set_up(), True, epoch)

    def copy(self, replaced: list[str]) -> Snapshot:
        """All but the loaders, in memory of its own, to be put back into this process."""
        things = {name: it for name, it in self.things.items() if not isinstance(it, DataLoader)}
        snapshot = self._take(things, replaced, False, {})
        return Snapshot(snapshot.outline, tensors.copied_to_host(snapshot.tensors))

    def _take(
        self,
        things: dict[str, Any],
        replaced: list[str],
        since_set_up: bool,
        epoch: dict[str, Any],
    ) -> Snapshot:
        held, encoder = self.held(), Encoder(set(replaced))
        states = {name: encoder.thing(name, thing) for name, thing in things.items()}
        # Only now: FSDP2's `state_dict` puts back the sharded parameters that a forward replaced.
        named = parameters.named(held)
        weights = {key: self.thing_at(key) for key in _weights(held, encoder.tensors)}
        outline = {
            "states": states,
            "epoch": encoder.encode(epoch, "#epoch"),
            "gradients": {
                name: encoder.encode(parameters.gradient_of(parameter), f"{name}.grad")
                for name, parameter in named.items()
                if parameter.grad is not None
            },
            **self.parameters(since_set_up),
            # After a pass under no_sync, DDP does not broadcast the buffers before the next.
            "broadcasts": {p: ddp.require_forward_param_sync for p, ddp in self.ddps().items()},
            "random": Generators({}).read(),
        }
        if torch.cuda.is_initialized():
            outline["cuda"] = torch.cuda.get_rng_state()
        return Snapshot(outline, encoder.tensors, weights)

    def put(self, snapshot: Snapshot, is_copy: bool = False) -> Any:
        """Returns the epoch's state, as `take` was given it. `is_copy` if it came from `copy`."""
        outline, postponed = snapshot.outline, {}

        def load(thing: Any, state: Any) -> None:
            if isinstance(thing, torch.optim.Optimizer):
                postponed[id(thing)] = thing, state  # Its parameters may not all exist yet.
            elif not (is_copy and isinstance(thing, DataLoader)):
                objects.load_state(thing, state)

        decoder = Decoder(snapshot.tensors, load)
        for name in sorted(self.things, key=lambda name: _turn(self.things[name])):
            if name in outline["states"]:
                decoder.thing(name, outline["states"][name], self.things[name])
        held = self.held()
        named = parameters.named(held)
        for name, is_trainable in outline.get("trainable", {}).items():
            if name in named:
                named[name].requires_grad_(is_trainable)
        paths = {id(it): path for path, it in reversed(parameters.optimizers(held).items())}
        for key, (optimizer, state) in postponed.items():
            path = paths.get(key, "")
            groups = outline.get("groups", {}).get(path, [])
            parameters.add_groups(path, optimizer, groups, named)
            if is_copy:  # Any other may be refused, and the job may then go on without it.
                parameters.drop_state(optimizer)
            objects.load_state(optimizer, state)
            parameters.undo_casts(optimizer, state, groups)
        if self.takes_gradients(outline):
            self._put_accumulation(outline, named, decoder)
        return decoder.decode(outline["epoch"], None, "#epoch")

    def _put_accumulation(
        self, outline: dict[str, Any], named: dict[str, Any], decoder: Decoder
    ) -> None:
        for name, parameter in named.items():
            node = outline["gradients"].get(name)
            parameters.put_gradient(parameter, decoder.decode(node, None, name))
        for path, ddp in self.ddps().items():
            ddp.require_forward_param_sync = outline["broadcasts"].get(path, True)

    def takes_gradients(self, outline: dict[str, Any]) -> bool:
        """A job that leaves the optimizer out does not go on with this training."""
        is_training = parameters.optimizers(self.held()) or not outline.get("groups")
        return "gradients" in outline and bool(is_training)

    def sharded(self, outline: dict[str, Any]) -> dict[str, Any]:
        """By key, or by the key above it, a tensor that is sharded as that one must be."""
        held = self.held()
        named = parameters.named(held)
        found = held | named | dict(_inner_values(held))
        for path, optimizer in parameters.optimizers(held).items():
            # A new optimizer has no state yet. What it will have is sharded like its parameters.
            members = parameters.of_optimizer(optimizer)
            later = outline.get("groups", {}).get(path, [])[len(optimizer.param_groups) :]
            members += [named.get(name) for group in later for name, _ in group]
            found |= {f"{path}.state.{number}": it for number, it in enumerate(members)}
        return {
            key: it for key, it in found.items() if torch.is_tensor(it) and tensors.is_sharded(it)
        }


def put_random(outline: dict[str, Any]) -> None:
    Generators({}).restore(outline["random"])
    if "cuda" in outline and torch.cuda.is_available():
        torch.cuda.set_rng_state(outline["cuda"])


def _weights(held: dict[str, Any], keys: Collection[str]) -> list[str]:
    modules = {path: it for path, it in held.items() if isinstance(it, torch.nn.Module)}
    found = [key for key in parameters.named(modules) if key in keys]
    states = tuple(f"{path}." for path in parameters.optimizers(held))
    return found + [key for key in keys if key.startswith(states)]


def _inner_values(held: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, value in held.items():
        if objects.has_state(value) and not isinstance(value, (DataLoader, torch.optim.Optimizer)):
            with contextlib.suppress(Exception):  # Some have no state before their first use.
                yield from containers.walk({path: objects.state_of(value)})


def _turn(thing: Any) -> int:
    """Loaders go first, since they may refuse. Containers, last, may hold a model's tensors."""
    return 0 if isinstance(thing, DataLoader) else 1 if objects.has_state(thing) else 2


def _checked(name: str, thing: Any) -> Any:
    is_container = containers.kind_of(thing) and containers.is_mutable(thing)
    holds_objects = isinstance(thing, tuple) and thing and all(map(objects.has_state, thing))
    is_numbers = torch.is_tensor(thing) or leaves.is_array(thing)
    if is_container or holds_objects or is_numbers or objects.has_state(thing):
        return thing
    is_stock = isinstance(thing, torch.utils.data.DataLoader)
    advice = "use unhang.DataLoader" if is_stock else "keep plain values in a dict"
    raise TypeError(f"{name} has no state_dict and load_state_dict: {advice}")


def _try_to_encode(name: str, thing: Any) -> None:
    try:
        for _, value in containers.walk({name: thing}):
            local_optimizer(value)
    except NotImplementedError as error:
        raise TypeError(f"{name} cannot be saved: {error}") from None
    try:
        Encoder().thing(name, thing)
    except Unstorable:
        raise
    except Exception as error:  # Some have no state before their first use.
        reporting.warn(f"{name} gives no state yet, and a save will fail unless it does: {error!r}")
