"""Writes an ordinary checkpoint from one replica's weights and every rank's records."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from unhang.checkpoint import directory, leaves, lock, tensors, writing
from unhang.checkpoint.decoding import Decoder
from unhang.checkpoint.encoding import OUTLINE, Encoder
from unhang.checkpoint.replicas import own_key
from unhang.checkpoint.rescue import joining, recording
from unhang.checkpoint.rescue.joining import SAMPLE, Dropped, Part, Records
from unhang.checkpoint.rescue.weights import Weights
from unhang.compat.checkpointing import save_alone
from unhang.loader.resume import resuming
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
    save_alone(stored, *writing.writer_and_planner(draft))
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
    encoder, states = Encoder(), {}
    for name in parts.keys() - {SAMPLE}:
        encoder.tensors.update((key, _tensor(*form)) for key, *form in parts[name].tensors)
    for name in sorted(name for name in parts if not name.startswith("#")):
        nodes, gaps = pickle.loads(parts[name].data)
        states.update(nodes)
        for gap in gaps:
            filling = _filling(gap, parts, weights, encoder)
            gap.clear()
            gap.update(filling)
    generators, cuda = pickle.loads(parts[recording.RANDOM].data)
    outline = {
        "states": states,
        "epoch": encoder.encode(pickle.loads(parts[recording.EPOCH].data), "#epoch"),
        "gradients": {},
        **weights.parameters,
        "broadcasts": pickle.loads(parts[recording.BROADCASTS].data),
        "random": plain_states(generators),
    }
    return outline | ({"cuda": tensors.from_bytes(cuda)} if cuda else {}), encoder.tensors


def _filling(
    gap: dict[str, Any], parts: dict[str, Part], weights: Weights, encoder: Encoder
) -> dict[str, Any]:
    path = gap["path"]
    if "scaler" in gap:
        decoder = Decoder(encoder.tensors, lambda *_: None)
        nodes = {
            n: it | {"device": "cpu"} if type(it) is dict else it for n, it in gap["scaler"].items()
        }
        state = {name: decoder.decode(node, None, path) for name, node in nodes.items()}
        return {name: it.item() if torch.is_tensor(it) else it for name, it in state.items()}
    if position := parts.get(recording.POSITION + path):
        return dict(encoder.encode(resuming.state_from(*pickle.loads(position.data)), path))
    node: dict[str, Any] = weights.nodes[path]
    if settings := parts.get(recording.SETTINGS + path):
        pairs = zip(pickle.loads(settings.data)[0], node["param_groups"], strict=True)
        return node | {"param_groups": [own | members for own, members in pairs]}
    return node


def _tensor(dtype: Any, shape: Any, values: Any) -> Any:
    kind = getattr(torch, dtype.removeprefix("torch."))
    if not values:
        return torch.empty(shape, dtype=kind, device="cpu")
    return tensors.from_bytes(values).view(kind).view(shape)
