"""Finds the tensors that are equal on several ranks, so that those are written only once."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import torch

from unhang.checkpoint import leaves, tensors
from unhang.checkpoint.encoding import OUTLINE
from unhang.checkpoint.ranks import Ranks
from unhang.checkpoint.state import Snapshot

_OWN_KEY = re.compile(r"rank\d+\.")


@dataclass(frozen=True)
class _Summary:
    form: str  # The shape, the dtype, and how it is sharded.
    shard: tuple[int, ...] | None  # Which one this rank has.
    digest: bytes


@dataclass
class Share:
    tensors: dict[str, Any]  # What this rank writes.
    differing: list[str]  # The things whose weights are not the same on all ranks.


def own_key(rank: int, key: str) -> str:
    return f"rank{rank}.{key}"


def divide(snapshot: Snapshot, ranks: Ranks) -> Share:
    own = {key for key in snapshot.tensors if _OWN_KEY.match(key)}
    differing: set[str] = set()
    if ranks.count > 1:
        unequal, lacking = _compare(snapshot, ranks)
        own |= unequal
        names = {snapshot.weights[key] for key in (unequal | lacking) & snapshot.weights.keys()}
        differing = differing.union(*ranks.each(lambda: names))
    written = {own_key(ranks.rank, key): tensors.local(snapshot.tensors[key]) for key in own}
    for key, tensor in snapshot.tensors.items():
        if key not in own and (ranks.rank == 0 or tensors.is_sharded(tensor)):
            written[key] = tensor
    written[own_key(ranks.rank, OUTLINE)] = leaves.pickled(snapshot.outline | {"own": sorted(own)})
    return Share(written, sorted(differing))


def unequal(tensors: dict[str, Any], ranks: Ranks) -> list[str]:
    """The keys under which some rank has another tensor than rank 0, or none."""
    if ranks.count == 1:
        return []
    own, lacking = _compare(Snapshot({}, tensors), ranks)
    return sorted(lacking.union(*ranks.each(lambda: own)))


def _compare(snapshot: Snapshot, ranks: Ranks) -> tuple[set[str], set[str]]:
    """The keys under which this rank has a tensor of its own, and those that some rank lacks."""
    ours: dict[str, _Summary] = {}
    ranks.each(lambda: ours.update((k, _summary(t, ranks)) for k, t in snapshot.tensors.items()))
    first = ranks.first(lambda: ours)
    unequal = {key for key, it in ours.items() if it.shard is None and it != first.get(key)}
    # Ranks that hold the same shard, as the stages of a pipeline seem to, may disagree about it.
    shards = {key: it for key, it in ours.items() if it.shard is not None}
    reports = ranks.each(lambda: (shards, first.keys() - ours.keys()))
    for key in shards:
        held = {theirs[key] for theirs, _ in reports if key in theirs}
        held |= {first[key]} if key in first else set()
        if len({it.form for it in held}) > 1 or len({it.shard for it in held}) < len(held):
            unequal.add(key)
    return unequal, {key for _, lacking in reports for key in lacking}


def _summary(tensor: Any, ranks: Ranks) -> _Summary:
    form = f"{tuple(tensor.shape)} {tensor.dtype}"
    if not tensors.is_sharded(tensor):
        return _Summary(form, None, _digest(tensor, ranks.rank))
    mesh, is_split = tensor.device_mesh, [not it.is_replicate() for it in tensor.placements]
    places = zip(mesh.get_coordinate() or (), is_split, strict=False)
    shard = tuple(place for place, counts in places if counts)
    has_no_replica = all(is_split) and mesh.size() == ranks.count
    digest = b"" if has_no_replica else _digest(tensor.to_local(), ranks.rank)
    return _Summary(f"{form} {tensor.placements} {tuple(mesh.shape)}", shard, digest)


def _digest(tensor: Any, rank: int) -> bytes:
    if type(tensor) is not torch.Tensor:  # A subclass may keep its values anywhere.
        return b"rank %d" % rank
    return hashlib.sha256(tensors.memory_of(tensor)).digest()
