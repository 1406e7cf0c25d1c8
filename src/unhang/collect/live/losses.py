"""What is left of a job when a rank has died: who can still save something, and who cannot."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Mapping
from typing import Literal

from unhang.collect import procfs
from unhang.collect.live import roles
from unhang.collect.live.peer import Peer
from unhang.collect.live.roles import Part
from unhang.probe import layout

Parts = Mapping[Peer, Part]


def living_ranks(parts: Parts) -> list[Peer]:
    return [peer for peer, part in parts.items() if part.trains and peer.alive]


def agents(parts: Parts) -> list[Peer]:
    """The torchruns. Each ends all its ranks once one has failed."""
    ranks = (peer for peer, part in parts.items() if part.trains)
    parents = {_agent_of(peer) for peer in ranks}
    return [peer for peer in parts if peer.pid in parents and peer.alive and not _agent_of(peer)]


def _agent_of(peer: Peer) -> int | None:
    is_elastic = "TORCHELASTIC_MAX_RESTARTS" in peer.told["hello"]["variables"]
    return next(iter(peer.ancestors), None) if is_elastic else None


def agent_that_has_lost_a_rank(parts: Parts) -> Peer | None:
    """Only where it is the job's one torchrun: others beside it may be healthy."""
    failed = {_agent_of(p) for p, part in parts.items() if part.trains and _has_failed(p)}
    if not failed or len(found := agents(parts)) != 1 or found[0].pid not in failed:
        return None
    is_whole_job = all(found[0].pid in peer.ancestors for peer in living_ranks(parts))
    is_latest = len({roles.restarts_of(p)[0] for p, part in parts.items() if part.trains}) == 1
    return found[0] if is_whole_job and is_latest else None


def _has_failed(peer: Peer) -> bool:
    return not peer.alive and bool(peer.wait_status)


def saves_only_with_all_ranks(peer: Peer) -> bool:
    """Its handler of SIGTERM is the Checkpointer's alone, which waits for one more step."""
    return bool(peer.told.get("sigterm", {}).get("is_ours_alone"))


def has_no_use_for_grace(peer: Peer) -> bool:
    masks = (procfs.signal_set(peer.pid, name) for name in ("SigCgt", "SigIgn", "SigBlk"))
    is_held_off = any(signal.SIGTERM in mask for mask in masks)
    return not is_held_off or "finalizing" in peer.told or saves_only_with_all_ranks(peer)


def rescue(parts: Parts) -> Literal["ready", "saving"] | None:
    """None once no rank has anything to add. One that reads a GPU must keep saying so."""
    told = (peer.told["rescue"] for peer in _rescuers(parts))
    states = {own["state"] for own in told if time.time() < own["at"] + own.get("for_s", math.inf)}
    return "saving" if "saving" in states else "ready" if "ready" in states else None


def ask_for_rescue(parts: Parts) -> None:
    for peer in _rescuers(parts):
        if peer.told["rescue"]["state"] == "ready":
            peer.ask(layout.RESCUE)


def _rescuers(parts: Parts) -> list[Peer]:
    able = (peer for peer in parts if peer.alive and "rescue" in peer.told)
    return [peer for peer in able if (own := procfs.status(peer.pid)) and own.state not in "Tt"]
