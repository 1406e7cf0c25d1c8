"""Looks at each rank once a tick, and keeps the account of its time."""

from __future__ import annotations

from collections.abc import Sequence

from unhang.collect.cpu import CpuWatch
from unhang.collect.live import placement
from unhang.collect.live.job import LiveJob
from unhang.collect.live.peer import Peer
from unhang.evidence.facts import Stack
from unhang.evidence.timing import Account, Block
from unhang.probe import layout
from unhang.supervise.policy.accounting import Ledger, Look


class Accounts:
    def __init__(self, job: LiveJob) -> None:
        self._job = job
        self._ledgers: dict[Peer, Ledger] = {}
        self._answers: dict[Peer, int] = {}

    def look(self, now: float, is_idle: bool) -> list[Block]:
        """The blocks that have just ended. A wait for the user is no part of a step."""
        parts, ended = self._job.parts, []
        ranks = [p for p, part in parts.items() if part.role == "rank" and p.alive and _steps(p)]
        self._ledgers = {
            peer: self._ledgers.get(peer) or Ledger(CpuWatch(peer.pid).since_last) for peer in ranks
        }
        self._answers = {peer: count for peer, count in self._answers.items() if peer in parts}
        for peer, ledger in self._ledgers.items():
            if ledger.waits_for_data:
                ledger.add_workers(filter(None, map(self._new_stack, self._workers(peer))))
            if is_idle:
                ledger.begin_again()
            ended.append(ledger.add(self._look_at(peer, now)))
        return list(filter(None, ended))

    def ask(self, with_names: bool) -> None:
        """The answers arrive by the next tick. Workers and GPUs are asked only on suspicion."""
        for peer in self._job.parts:
            ledger = self._ledgers.get(peer)
            if ledger is not None or "joined" in peer.told:
                plain = layout.POLL_GPU if ledger and ledger.may_starve_its_gpu else layout.COUNT
                peer.ask(layout.NAME if with_names else plain)
            for worker in self._workers(peer) if ledger and ledger.waits_for_data else ():
                worker.ask(layout.COUNT)

    def all(self) -> list[Account]:
        host, parts = placement.host_name(), self._job.parts
        return [
            Account(parts[peer].rank or 0, tuple(own.blocks), own.fastest, host, peer.pid)
            for peer, own in self._ledgers.items()
            if peer in parts
        ]

    def blocks_of(self, peer: Peer) -> Sequence[Block]:
        return self._ledgers[peer].blocks if peer in self._ledgers else ()

    def _workers(self, rank: Peer) -> list[Peer]:
        """Two of them show what all do."""
        parts = self._job.parts.items()
        own = [p for p, part in parts if part.owner is rank and part.role == "worker" and p.alive]
        return sorted(own, key=lambda peer: -peer.progressed_at)[:2]

    def _new_stack(self, peer: Peer) -> Stack | None:
        count = peer.slots[layout.STACKS_SAMPLED]
        is_new, self._answers[peer] = count != self._answers.get(peer, 0), count
        return peer.stacks.get(peer.slots[layout.STACK], ()) if is_new else None

    def _look_at(self, peer: Peer, now: float) -> Look:
        slots = peer.slots
        return Look(
            now,
            _steps(peer),
            self._new_stack(peer),
            was_collecting=bool(slots[layout.WAS_COLLECTING]),
            batches=slots[layout.BATCHES],
            unfinished=slots[layout.IN_COLLECTIVE],
            collectives=slots[layout.COLLECTIVES],
            waited_s=slots[layout.WAITED_NS] / 1e9,
            starting_s=slots[layout.STARTING_NS] / 1e9,
            gc_s=slots[layout.GC_NS] / 1e9,
            has_gpu=bool(slots[layout.HAS_GPU]),
            is_on_nccl="nccl" in str(peer.told.get("joined", {}).get("backend")),
            polls=slots[layout.GPU_POLLS],
            busy_polls=slots[layout.GPU_BUSY],
        )


def _steps(peer: Peer) -> int:
    return peer.slots[layout.STEPS] or peer.slots[layout.BATCHES]
