"""Follows the job beside the state machine: warnings, the timeline, metrics and `unhang top`."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unhang.collect import source
from unhang.collect.live.job import LiveJob
from unhang.diagnose import cells
from unhang.diagnose.verdict import Verdict
from unhang.evidence.facts import Frame, Quote
from unhang.evidence.text import without_secrets
from unhang.evidence.timeline import Event
from unhang.supervise.accounts import Accounts
from unhang.supervise.cluster.node import Node
from unhang.supervise.output.console import Console
from unhang.supervise.output.run_folder import RunFolder
from unhang.supervise.output.status import StatusFile
from unhang.supervise.output.timeline import Timeline
from unhang.supervise.output.vitals import Vitals
from unhang.supervise.output.warnings import Warnings
from unhang.supervise.policy import events
from unhang.supervise.policy.state import Action, Observation, Phase, State

_JUDGED_EVERY_S, _LONGEST_LINE = 1, 160


class Monitor:
    def __init__(
        self, job: LiveJob, folder: RunFolder, console: Console, metrics_file: Path | None
    ) -> None:
        self._job, self._folder, self._console = job, folder, console
        self._accounts, self._timeline = Accounts(job), Timeline(folder)
        self._vitals = Vitals(job, self._accounts)
        self._status = StatusFile(self._vitals, folder.path)
        self._warnings = Warnings(job, folder, self._give)
        self._looked_at = self._judged_at = -math.inf
        self._attempt, self._step, self._saved_at = 1, 0, 0.0
        self._metrics = None
        if metrics_file is not None:
            from unhang.supervise.output.metrics import MetricsFile

            self._metrics = MetricsFile(metrics_file, folder.path, console.note)

    def record(
        self,
        before: State,
        state: State,
        seen: Observation,
        actions: Sequence[Action],
        node: Node | None,
    ) -> list[Event]:
        """Call it before the actions are carried out, while the attempt's processes are known."""
        self._step = max(seen.work.steps.values(), default=0)
        if node is not None:
            self._timeline.follow(node.member.placement.ranks[0])
        if seen.work.saved and seen.is_save_certain and seen.work.saved[0] > self._saved_at + 1e-3:
            self._saved_at, step = seen.work.saved
            self._timeline.add(Event(self._saved_at, "checkpoint", self._attempt, step))
        has_ended = len(state.attempts) > len(before.attempts)
        self._warnings.tick(time.monotonic(), node.member if node else None, has_ended)
        self._timeline.end_span(seen.time, self._attempt, self._step, at_once=has_ended)
        found = list(events.between(before, state, seen, actions))
        for event in found:
            self._timeline.add(event)
            self._attempt = event.attempt or self._attempt
        return found

    def tick(self, state: State, seen: Observation, node: Node | None) -> None:
        now = time.monotonic()
        if now - self._looked_at >= 0.75 * state.timing.tick_s:  # A snapshot makes ticks quicker.
            self._looked_at = now
            self._look(state, node, now)
        self._status.tick(state, node)
        if self._metrics is not None:
            self._metrics.tick(state, seen, self._accounts.all, self._warnings.all)

    @property
    def warnings(self) -> tuple[Verdict, ...]:
        return self._warnings.all

    def close(self) -> None:
        self._status.close()

    def _look(self, state: State, node: Node | None, now: float) -> None:
        blocks = self._accounts.look(now, is_idle=state.progress.state == "idle")
        self._timeline.add_blocks(blocks, max(len(self._job.ranks), 1))
        for warning in self._vitals.sample(now):
            self._warnings.add(warning)
        if blocks and state.phase is Phase.RUNNING and now - self._judged_at >= _JUDGED_EVERY_S:
            self._judged_at = now
            self._warnings.judge(self._accounts.all(), node.member if node else None)
        self._accounts.ask(with_names=self._status.is_watched)

    def _give(self, warning: Verdict, is_adopted: bool) -> Verdict:
        numbers = {file: n for peer in self._job.parts for file, n in peer.cells.items()}
        warning = cells.named(replace(warning, source=_line_of(warning)), numbers)
        cause, summary = warning.cause, warning.summary
        self._timeline.add(Event(time.time(), "warning", self._attempt, self._step, cause, summary))
        if not is_adopted:
            self._status.note(f"{summary} ({cause})")
            self._console.warn(warning)
        return warning


def _line_of(warning: Verdict) -> tuple[Quote, ...]:
    places = [(it.file, it.line) for it in warning.culprits[:1] if it.file and it.line]
    texts = ((*place, source.line(Frame(*place, "")).strip()) for place in places)
    return tuple(Quote(f, n, without_secrets(text)[:_LONGEST_LINE]) for f, n, text in texts if text)
