"""Observes, calls `step`, and carries out its actions."""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Callable
from pathlib import Path

from unhang.collect.gpu.watch import Sources
from unhang.collect.live import losses, messages
from unhang.collect.live.job import LiveJob
from unhang.collect.live.snapshot import Request
from unhang.evidence.timeline import Event
from unhang.supervise.launch import teardown
from unhang.supervise.launch.command import CannotStart, Command
from unhang.supervise.launch.standby import Standby
from unhang.supervise.monitor import Monitor
from unhang.supervise.observer import Observer
from unhang.supervise.output import schedulers
from unhang.supervise.output.announcer import Announcer
from unhang.supervise.output.console import Console
from unhang.supervise.output.run_folder import RunFolder
from unhang.supervise.policy import state as actions
from unhang.supervise.policy.state import Action, Observation, Options, Phase, State
from unhang.supervise.policy.step import step

_SNAPSHOT_TICK_S, _HURRIED_TICK_S = 0.05, 0.01


class Loop:
    def __init__(
        self,
        command: Command,
        job: LiveJob,
        run_dir: Path | None,
        console: Console,
        requeue: Callable[[], None] | None,
        sources: Sources,
        metrics_file: Path | None,
    ) -> None:
        self._command, self._job, self._console, self._requeue = command, job, console, requeue
        self._folder = RunFolder(run_dir, console.note)
        self._observer = Observer(job, self._folder.path, sources)
        self._announcer = Announcer(console)
        self._monitor = Monitor(job, self._folder, console, metrics_file)
        if console.alerts is not None:
            console.alerts.job_id = schedulers.job_id(self._folder.path)
        self._standby = Standby(command, job, console.note)
        self._is_launched = True
        job.hub.wake_on(command.signals.wake_fd)

    def run(self, options: Options) -> State:
        state = State.initial(options, time.monotonic())
        try:
            while state.phase is not Phase.OVER:
                if state.phase is not Phase.STARTING:
                    self._wait_a_tick(state)
                before, seen = state, self._observe(state)
                state, todo = step(state, seen, time.monotonic())
                events = self._monitor.record(before, state, seen, todo, self._observer.node)
                for action in todo:
                    self._carry_out(action, before, seen)
                self._tell_of(events, state, seen)
                self._monitor.tick(state, seen, self._observer.node)
                if options.standby and state.phase is not Phase.OVER:
                    is_well = state.phase is Phase.RUNNING and not seen.has_failures
                    is_wanted = is_well and state.restarts < options.restarts
                    self._standby.tick(state.first_step_at is not None, is_wanted)
        finally:
            self._standby.stop()
            self._monitor.close()
            self._folder.close(options.timing.output_s)
        return state

    def _tell_of(self, events: list[Event], state: State, seen: Observation) -> None:
        for event in events:
            if event.event in ("restart", "end") and 0 in (seen.own_ranks or (0,)):
                last = dataclasses.replace(
                    state.attempts[-1].verdict, warnings=self._monitor.warnings
                )
                self._console.tell_of(event, last)

    def _wait_a_tick(self, state: State) -> None:
        # At even ticks, the samples could meet every step at the same point.
        seconds = state.timing.tick_s * random.uniform(0.8, 1.2)
        seconds = _SNAPSHOT_TICK_S if self._observer.is_taking_snapshot else seconds
        deadline = time.monotonic() + (_HURRIED_TICK_S if state.kill_reason else seconds)
        changes = self._job.hub.changes
        while self._command.status is None and (left := deadline - time.monotonic()) > 0:
            self._job.hub.pump(left)
            self._reap()
            if self._standby.root and self._job.hub.changes != changes and self._job.has_failures():
                return

    def _reap(self) -> None:
        for pid, status in self._command.reap().items():
            self._job.hub.reaped(pid, status)
            self._standby.reaped(pid, status)

    def _take_last_words(self, seconds: float) -> None:
        hub, deadline = self._job.hub, time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if not hub.pump(left if hub.awaits_a_record else 0):
                return

    def _observe(self, state: State) -> Observation:
        status, signals, ending = self._command.status, self._command.signals, None
        if not self._is_launched:
            return Observation(
                time.time(),
                signal=signals.latest,
                warned_at=signals.warned_at,
                was_not_launched=True,
            )
        if status is not None:
            signals.stop()
            self._take_last_words(state.timing.tick_s)
            known = status if self._command.is_status_known else None
            ending = messages.ending_of(known, time.time(), self._job.hub.host.killed_lately())
            first = state.interruption or (
                signals.latest if signals.latest != state.signal else None
            )
            self._observer.report_the_end(
                dataclasses.replace(state, interruption=first),
                ending,
                lambda: first is not None or signals.latest != state.signal,
            )
        seen = self._observer.observe(state, is_over=status is not None)
        signals.ranks = [peer.pid for peer in self._job.subjects()]
        return dataclasses.replace(
            seen,
            exit=ending,
            exit_code=0 if status is None else self._command.exit_code,
            signal=signals.latest,
            warned_at=signals.warned_at,
        )

    def _carry_out(self, action: Action, before: State, seen: Observation) -> None:
        node = self._observer.node
        match action:
            case actions.Snapshot(from_outside, will_kill):
                self._observer.request_snapshot(Request(from_outside, will_kill))
            case actions.Publish():
                self._publish(action)
            case actions.Show():
                self._announcer.show(action, node.member if node else None)
            case actions.Note(text, is_alert):
                self._console.note(text, is_alert)
            case actions.Leave(ends_the_job) if node:
                node.leave(ends_the_job)
            case actions.Rescue():
                losses.ask_for_rescue(self._job.parts)
            case actions.Kill():
                self._command.signals.stop()
                self._end_all(before)
            case actions.KillRanks(culprits):
                self._kill_ranks(culprits)
            case actions.EndOrphans():
                self._end_orphans()
            case actions.Restart():
                self._restart(action, before, seen)
            case actions.Requeue(refusal) if self._requeue and refusal:
                self._console.note(f"not requeuing: {refusal}.")
            case actions.Requeue() if self._requeue:
                self._requeue()

    def _publish(self, action: actions.Publish) -> None:
        node, evidence = self._observer.node, action.evidence
        self._folder.save(action.verdict, node.to_keep(evidence) if node and evidence else evidence)
        if action.verdict.cause == "none":
            self._announcer.forget()
        if node is not None and not action.is_adopted:
            node.publish(action)

    def _end_all(self, state: State) -> None:
        parts = self._job.parts
        ranks = losses.living_ranks(parts)
        is_lost = state.phase in (Phase.STALLED, Phase.FAILED) and state.interruption is None
        waiting = [peer.pid for peer in ranks if is_lost and losses.saves_only_with_all_ranks(peer)]
        # With its ranks gone, torchrun would only print that, and take a second to unload torch.
        rest = [peer.pid for peer in losses.agents(parts)] if self._standby.root else []
        rest += [peer.pid for peer, part in parts.items() if part.role == "worker" and peer.alive]

        def needless() -> list[int]:
            is_over = not any(teardown.is_alive(p.pid) for p in ranks if p.pid not in waiting)
            return waiting + rest if is_over else waiting

        teardown.end_all(state.timing.kill_grace_s, self._standby.root, needless)
        self._reap()

    def _kill_ranks(self, culprits: frozenset[int | None]) -> None:
        """The culprits first. The others go too, since torchrun would give each of them 30 s."""
        parts = {peer.pid: part for peer, part in self._job.parts.items() if peer.alive}
        teardown.kill(pid for pid, p in parts.items() if p.role == "rank" and p.rank in culprits)
        teardown.kill(pid for pid, part in parts.items() if part.trains or part.owner)

    def _end_orphans(self) -> None:
        workers = ((peer, p.owner) for peer, p in self._job.parts.items() if p.role == "worker")
        teardown.kill(peer.pid for peer, owner in workers if owner and not owner.alive)

    def _restart(self, action: actions.Restart, before: State, seen: Observation) -> None:
        self._folder.leave_attempt(action.last_verdict)
        if action.by_agent:
            self._observer.next_attempt()
            return
        self._end_all(before)
        self._take_last_words(before.timing.tick_s)
        self._observer.next_attempt()
        self._observer.next_launch(before.pace.went_on_at)
        self._is_launched = False
        if self._command.signals.latest is seen.signal:  # Ending the old processes takes seconds.
            try:
                if not (before.options.standby and self._standby.release()):
                    self._command.start()
                self._is_launched = True
            except CannotStart as error:
                self._console.note(str(error))
