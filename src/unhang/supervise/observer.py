"""Gathers what the state machine needs to know, from this node and the others.

While the job runs, nothing here waits. After its end, the other nodes' last words are waited for.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unhang.collect.gpu import watch
from unhang.collect.gpu.watch import GpuReading, GpuWatch, Sources
from unhang.collect.live import losses, placement
from unhang.collect.live.job import LiveJob
from unhang.collect.live.snapshot import PendingSnapshot, Request
from unhang.diagnose import progress
from unhang.evidence.facts import Evidence, Exit
from unhang.supervise.cluster.node import Node
from unhang.supervise.policy.pace import Pace
from unhang.supervise.policy.state import Loss, Observation, State, Work
from unhang.supervise.policy.timing import TIMING


@dataclass
class _Round:
    """One snapshot, from the request until it is handed on."""

    request: Request
    pending: PendingSnapshot
    deadline: float = 0.0  # For the other nodes' parts.
    for_leader: int | None = None  # The number of its request, if we only answer.
    own: Evidence | None = None
    gpus: GpuReading | None = None


class Observer:
    def __init__(self, job: LiveJob, folder: Path, sources: Sources) -> None:
        self.job, self._folder, self._gpus = job, folder, GpuWatch(sources)
        self.node: Node | None = None
        self._launch = 0
        self._host = job.host()
        self._limits: tuple[str, ...] = ()
        self._round: _Round | None = None
        self._history = progress.History()
        self._changes: object = None
        self._changed_at = self._failures_at = -math.inf
        self._clocks = time.monotonic(), time.thread_time()

    @property
    def is_taking_snapshot(self) -> bool:
        return self._round is not None

    def request_snapshot(self, request: Request) -> None:
        seconds = self.node.ask_others(request) + watch.LONGEST_S if self.node else 0
        self._round = _Round(request, self.job.start_snapshot(request), time.monotonic() + seconds)

    def observe(self, state: State, is_over: bool = False) -> Observation:
        job, was_suspended = self.job, self._was_suspended()
        self._advance_round()
        # After the snapshot, so that any move during it is known by the time it is judged.
        moved, stepped = job.tick()
        if moved:
            self._history = progress.History()
        self._join(state.pace)
        if self.node is not None:
            self.node.post(moved, stepped, state.interruption)
            moved, stepped = self.node.hear(moved, stepped)
        has_restarted, save = job.has_been_restarted(), job.hub.checkpoints.last
        seen = Observation(
            time=time.time(),
            moved=moved,
            stepped=stepped,
            was_suspended=was_suspended,
            snapshot=self._finished_snapshot(state.pace),
            has_failures=self._has_failures(),
            failures=self._failures(state.pace, is_over or has_restarted),
            host=self._host,
            limits=(*job.hub.limits, *self._limits),
            skipped=job.skipped,
            work=Work(job.steps(), job.has_worked(), job.saved()),
            is_save_certain=save is not None and save.is_certain,
            is_reached=job.hub.reached,
            agent_would_restart=job.agent_would_restart(),
            agent_has_restarted=has_restarted,
            loss=self._loss(),
            rescue=losses.rescue(job.parts),
        )
        return self._with_other_nodes(seen, state.pace)

    def report_the_end(
        self, state: State, ending: Exit, is_interrupted: Callable[[], bool]
    ) -> None:
        """Our command has ended. The other nodes' last words are waited for, for a while."""
        if self.node is not None:
            self.node.post(*self.job.tick(), state.interruption)
            own = self.job.evidence()
            own = dataclasses.replace(own, ending=ending, interruption=state.interruption)
            restarts = state.options.restarts
            self.node.report_the_end(own, lambda: bool(restarts) and not is_interrupted())

    def next_attempt(self) -> None:
        self.job.leave_attempt()
        self._round, self._history = None, progress.History()

    def next_launch(self, went_on_at: float) -> None:
        node, self.node = self.node, None
        if node is not None:
            node.wait_for_store_to_close(went_on_at)
            node.close()
        self._launch += 1

    def _loss(self) -> Loss | None:
        if (agent := losses.agent_that_has_lost_a_rank(self.job.parts)) is None:
            return None
        others = losses.living_ranks(self.job.parts)
        are_done = all(map(losses.has_no_use_for_grace, others))
        return Loss(
            bool(others), are_done and not self.job.hub.awaits_a_record, not agent.ancestors
        )

    def _was_suspended(self) -> bool:
        """Time that we have spent on a large job's evidence is not time in which we stood still."""
        (before, used), self._clocks = self._clocks, (time.monotonic(), time.thread_time())
        return (self._clocks[0] - before) - (self._clocks[1] - used) > TIMING.suspended_s

    def _advance_round(self) -> None:
        if self._round is None and self.node and (asked := self.node.open_request()):
            self._round = _Round(asked[1], self.job.start_snapshot(asked[1]), for_leader=asked[0])
        if self._round and self._round.own is None and (taken := self._round.pending.poll()):
            found = taken.evidence.progress  # Only a snapshot that has failed comes with one.
            if found is None:
                self._history, found = progress.assess(
                    self._history, taken.evidence, taken.usage, taken.at
                )
            self._round.own = dataclasses.replace(taken.evidence, progress=found)
            if self._round.request.from_outside and found.state == "stalled":
                is_leader = self._round.for_leader is None
                self._round.gpus = self._gpus.start(taken.evidence, with_counts=is_leader)
            if progress.is_unreached(taken.evidence):
                self._limits = (progress.UNREACHED,)

    def _finished_snapshot(self, pace: Pace) -> Evidence | None:
        done, node = self._round, self.node
        if done is None or done.own is None or (done.gpus and not done.gpus.is_done):
            return None
        own = done.gpus.with_devices(done.own) if done.gpus else done.own
        if done.for_leader is not None:
            self._round = None
            if node is not None:
                node.report(own, answered=done.for_leader)
            return None
        if node and not node.have_answered() and time.monotonic() < done.deadline:
            return None
        self._round = None
        whole = self._of_all_nodes(own, pace)
        return done.gpus.with_counts(whole) if done.gpus else whole

    def _of_all_nodes(self, own: Evidence, pace: Pace) -> Evidence:
        parts = filter(None, [own.progress, *(self.node.progress_of_others() if self.node else ())])
        return dataclasses.replace(self._whole(own, pace), progress=progress.weightiest(parts))

    def _has_failures(self) -> bool:
        return self.job.has_failures() or (self.node is not None and self.node.has_failures())

    def _failures(self, pace: Pace, is_last: bool) -> Evidence | None:
        """At each tick while they change, and then while the job takes steps in spite of them."""
        now, changes = time.monotonic(), (self.job.hub.changes, self.node and self.node.changes)
        if changes != self._changes:
            self._changes, self._changed_at = changes, now
        goes_on = (pace.stepped_at or -math.inf) > self._failures_at + TIMING.settle_s
        is_news = now - self._changed_at < TIMING.settle_s or goes_on
        if not (is_last or (is_news and self._has_failures())):
            return None
        self._failures_at = now
        return self._whole(self.job.evidence(), pace)

    def _whole(self, own: Evidence, pace: Pace) -> Evidence:
        if self.node is None:
            return own
        went_on_at = pace.went_on_at if self._has_failures() else pace.paused_at
        return self.node.member.whole(own, went_on_at)

    def _join(self, pace: Pace) -> None:
        """A node's ranks start one by one, so its place in the job may have to be put right."""
        job, node = self.job, self.node
        if node is None or node.member.placement.ranks != job.ranks:
            found = placement.find(job.parts, pace.paused_s(time.monotonic()) > TIMING.placement_s)
            if node is not None and (found or len(job.ranks) > len(node.member.heartbeat.ranks)):
                node.close()
                self.node = None
            if found is not None:
                self.node = Node(job, found, self._folder, self._launch)
        if self.node is not None and self.node.member.placement.ranks[0] == 0:
            job.hold_store()

    def _with_other_nodes(self, seen: Observation, pace: Pace) -> Observation:
        node = self.node
        if node is None:
            return seen
        is_paused = not seen.moved and pace.paused_s(time.monotonic()) > TIMING.troubled_s
        node.member.exchange.is_troubled = is_paused or seen.has_failures
        return dataclasses.replace(
            seen,
            skipped=tuple({repr(key): key for key in (*seen.skipped, *node.skipped)}.values()),
            work=node.work(seen.work),
            own_ranks=node.member.heartbeat.ranks,
            own_evidence=node.own_evidence,
            leader=node.leader(),
            has_failed_elsewhere=node.has_failed_elsewhere(),
            has_outlived_the_leader=node.has_outlived_the_leader,
        )
