"""Writes an ordinary checkpoint from one replica's weights and every rank's records."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import torch

from unhang.checkpoint import directory, leaves, lock, tensors, writing
from unhang.checkpoint.encoding import OUTLINE, Encoder
from unhang.checkpoint.replicas import own_key
from unhang.checkpoint.rescue import joining, positions, recording
from unhang.checkpoint.rescue.joining import SAMPLE, Dropped, Part, Records
from unhang.checkpoint.rescue.recording import Content
from unhang.checkpoint.rescue.weights import Weights
from unhang.loader.resume.generators import plain_states


def joined(weights: Weights, records: Mapping[int, Records]) -> dict[str, Any]:
    """The checkpoint's tensors, by the keys that they are stored under. Raises Dropped."""
    survivor, found = records.get(weights.rank, {}), dict(weights.tensors)
    for rank in sorted(range(weights.world_size), key=weights.rank.__ne__):
        parts = joining.parts_at(weights.number, rank, records.get(rank, {}), survivor)
        if rank == weights.rank:
            _check_sample(parts[SAMPLE], weights)
        outline, own = _outline(parts, weights)
        found.update((own_key(rank, key), tensor) for key, tensor in own.items())
        found[own_key(rank, OUTLINE)] = leaves.pickled(outline | {"own": sorted(own)})
    return found


def write(draft: Path, weights: Weights, stored: dict[str, Any], check: Callable[[], None]) -> Path:
    """`check` raises if the weights have changed while they were written."""
    writing.write_alone(draft, stored)
    manifest = directory.Manifest(
        world_size=weights.world_size,
        files=directory.sums_of([*draft.glob("__0_*"), draft / ".metadata"]),
        ranks_differ=False,
        differing=[],
        finite=True,
        attempt=lock.this_attempt(),
        id=f"{weights.run}-{weights.steps}",
    )
    name = directory.Name(weights.steps)
    check()
    directory.commit(draft, name, manifest)
    return draft.with_name(str(name))


def _check_sample(sample: Part, weights: Weights) -> None:
    """A change through `.data`, or by a CUDA graph, shows in no version."""
    for key, _, _, values in sample.tensors:
        now = weights.tensors.get(key)
        if now is not None and bytes(tensors.memory_of(recording.sample_of(now))) != values:
            raise Dropped("the weights have changed since that step")


def _outline(parts: dict[str, Part], weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
    own = _Own(parts, weights)
    things = sorted(name for name in parts if not name.startswith("#"))
    outline = {
        "states": {path: node for name in things for path, node in own.nodes(name).items()},
        "epoch": own.encoded(pickle.loads(parts[recording.EPOCH].data), "#epoch"),
        "gradients": {},
        **weights.parameters,
        "broadcasts": pickle.loads(parts[recording.BROADCASTS].data),
        "random": plain_states(own.generators),
    }
    return outline | ({"cuda": tensors.from_bytes(own.cuda)} if own.cuda else {}), own.tensors


class _Own:
    """One rank's parts, as they stand in an outline."""

    def __init__(self, parts: dict[str, Part], weights: Weights) -> None:
        self._parts, self._weights = parts, weights
        self.generators, self.cuda = pickle.loads(parts[recording.RANDOM].data)
        recorded = (each for name, part in parts.items() if name != SAMPLE for each in part.tensors)
        self.tensors = {key: _tensor(*form) for key, *form in recorded}

    def encoded(self, value: Any, path: str, replaced: Container[str] = ()) -> Any:
        encoder = Encoder(replaced)
        encoder.tensors = self.tensors
        return encoder.encode(value, path)

    def nodes(self, name: str) -> dict[str, Any]:
        values, gaps, replaced = Content(*pickle.loads(self._parts[name].data))
        if gaps is None:
            return {path: self.encoded(value, path, replaced) for path, value in values.items()}
        for gap in gaps:
            filling = self._filling(gap["path"], gap.get("scaler"))
            gap.clear()
            gap.update(filling)
        return values

    def _filling(self, path: str, scaler: dict[str, Any] | None) -> dict[str, Any]:
        if scaler is not None:
            numbers = {n: self.tensors[it["key"]] for n, it in scaler.items() if type(it) is dict}
            return scaler | {name: tensor.item() for name, tensor in numbers.items()}
        names = positions.names(recording.POSITION + path)
        if pickles := [self._parts[n].data for n in itertools.takewhile(self._parts.get, names)]:
            return dict(self.encoded(positions.state_from(pickles, self.generators), path))
        node: dict[str, Any] = self._weights.nodes[path]
        if recording.SETTINGS + path in self._parts:
            (settings,) = self.nodes(recording.SETTINGS + path).values()
            pairs = zip(settings, node["param_groups"], strict=True)
            return node | {"param_groups": [own | members for own, members in pairs]}
        return node


def _tensor(dtype: Any, shape: Any, values: Any) -> Any:
    kind = getattr(torch, dtype.removeprefix("torch."))
    if not values:
        return torch.empty(shape, dtype=kind, device="cpu")
    return tensors.from_bytes(values).view(kind).view(shape)
