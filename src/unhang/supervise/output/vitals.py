"""How each rank and worker is doing while the job runs: rates, waits and what it holds."""

from __future__ import annotations

import contextlib
import shutil
import statistics
from collections import deque
from typing import NamedTuple

from unhang.collect import procfs
from unhang.collect.live import messages, placement
from unhang.collect.live.job import LiveJob
from unhang.collect.live.peer import Peer
from unhang.diagnose import wording
from unhang.diagnose.verdict import Culprit, Verdict
from unhang.evidence.status import RankStatus, WorkerStatus
from unhang.probe import layout
from unhang.supervise.accounts import Accounts
from unhang.supervise.policy.forecast import Forecast, Reading

_RATE_TICKS, _HELD_UP_TICKS, _BLOCKS = 40, 10, 7


class _Tick(NamedTuple):
    at: float
    steps: int
    waited_ns: int
    is_in_collective: bool


class Vitals:
    def __init__(self, job: LiveJob, accounts: Accounts) -> None:
        self._job, self._accounts = job, accounts
        self._ticks: dict[Peer, deque[_Tick]] = {}
        self._forecast, self._read_at = Forecast(), 0.0

    def sample(self, now: float) -> list[Verdict]:
        """Call it each tick. It returns the early warnings that are new."""
        ranks = [p for p, part in self._job.parts.items() if part.role == "rank" and p.alive]
        self._ticks = {peer: self._ticks.get(peer) or deque(maxlen=_RATE_TICKS) for peer in ranks}
        for peer, ticks in self._ticks.items():
            slots = peer.slots
            steps = slots[layout.STEPS] or slots[layout.BATCHES]
            ticks.append(
                _Tick(now, steps, slots[layout.WAITED_NS], slots[layout.IN_COLLECTIVE] > 0)
            )
        if now - self._read_at < 1 or not any(self._job.steps().values()):
            return []
        self._read_at = now
        return self._forecast.add(now, self._readings())

    def _readings(self) -> list[Reading]:
        names = {
            peer.pid: Culprit(part.rank, placement.host_name(), peer.pid, peer.worker_id)
            for peer, part in self._job.parts.items()
            if peer.alive and part.role in ("rank", "worker")
        }
        held = {pid: procfs.memory(pid) for pid in names}
        own, shared = ({names[pid]: sizes[n] for pid, sizes in held.items()} for n in (0, 1))
        found = [Reading("memory", sum(own.values()), self._job.hub.host.free_memory(), own)]
        with contextlib.suppress(OSError):
            shm = shutil.disk_usage("/dev/shm")
            found.append(Reading("/dev/shm", shm.used, shm.free, shared))
        counts = {names[pid]: procfs.descriptors(pid) for pid in names}
        used = {name: count for name, (count, limit) in counts.items() if count and limit}
        if used:
            most = max(used, key=used.__getitem__)
            found.append(
                Reading("descriptors", used[most], (counts[most][1] or 0) - used[most], used)
            )
        return found

    def statuses(self) -> tuple[RankStatus, ...]:
        known = (item for item in self._ticks.items() if item[0] in self._job.parts)
        return tuple(self._status(peer, list(ticks)) for peer, ticks in known)

    def _status(self, peer: Peer, ticks: list[_Tick]) -> RankStatus:
        (began, first, waited, _), (now, steps, waited_now, _) = ticks[0], ticks[-1]
        seconds, parts = max(now - began, 1e-3), self._job.parts
        is_fed = any(loader.state == "waiting" for loader in messages.loaders(peer))
        in_this_step = [tick for tick in ticks if tick.steps == steps]
        is_held_up = len(in_this_step) > _HELD_UP_TICKS
        blocks = [] if is_held_up else list(self._accounts.blocks_of(peer))[-_BLOCKS:]
        peer_wait = statistics.fmean(
            [block.shares["peers"] for block in blocks]
            or [tick.is_in_collective for tick in (in_this_step if is_held_up else ticks)]
        )
        workers = (
            p
            for p, part in parts.items()
            if part.owner is peer and part.role == "worker" and p.alive
        )
        return RankStatus(
            rank=parts[peer].rank or 0,
            host=placement.host_name(),
            steps=steps,
            steps_a_second=(steps - first) / seconds,
            data_wait=1.0
            if is_fed and is_held_up
            else min((waited_now - waited) / 1e9 / seconds, 1),
            peer_wait=peer_wait,
            doing=_doing(peer, is_fed),
            memory=procfs.memory(peer.pid)[0],
            workers=tuple(
                WorkerStatus(
                    p.worker_id,
                    wording.work(messages.loading(p.map)) or "idle",
                    procfs.memory(p.pid)[0],
                )
                for p in workers
            ),
        )


def _doing(peer: Peer, is_fed: bool) -> str:
    if (status := procfs.status(peer.pid)) and status.state in "Tt":
        return "stopped"
    if loading := wording.work(messages.loading(peer.map)):
        return loading
    if is_fed:
        return "waiting for a batch"
    if peer.slots[layout.IN_COLLECTIVE]:
        return f"in {peer.told.get('collective', {}).get('name') or 'a collective'}"
    return "running"
