"""`--metrics-file`: the job's figures for Prometheus. No label names a rank, so they stay few."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, write_to_textfile
from prometheus_client.metrics_core import Metric

from unhang.collect.background import Background
from unhang.diagnose.verdict import Verdict
from unhang.evidence.timing import COSTS, Account
from unhang.supervise.output.schedulers import job_id
from unhang.supervise.policy.state import Observation, Phase, State

_EVERY_S, _CLOSE_S, _BLOCKS = 5, 2, 10


class _Collected:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class MetricsFile:
    def __init__(self, path: Path, run_dir: Path, complain: Callable[[str], None]) -> None:
        self._path, self._job_id, self._writer = path, job_id(run_dir), Background()
        self._complain: Callable[[str], None] | None = complain
        self._due_at, self._saved_at, self._steps = 0.0, 0.0, 0

    def tick(
        self,
        state: State,
        seen: Observation,
        accounts: Callable[[], Sequence[Account]],
        warnings: Sequence[Verdict],
    ) -> None:
        self._saved_at = seen.work.saved[0] if seen.work.saved else self._saved_at
        is_last, now = state.phase is Phase.OVER, time.monotonic()
        if is_last or (now >= self._due_at and self._writer.is_idle):
            self._due_at = now + _EVERY_S
            metrics = [*self._of_the_run(state, seen, warnings), *self._of_steps(accounts())]
            self._writer.submit(lambda: self._write(metrics))
        if is_last:
            self._writer.drain(_CLOSE_S)

    def _gauge(
        self, name: str, words: str, values: float | dict[str, float], by: str = ""
    ) -> Metric:
        metric = Metric(f"unhang_{name}", words, "gauge")
        for label, value in values.items() if isinstance(values, dict) else [("", values)]:
            labels = {"job_id": self._job_id} | ({by: label} if by else {})
            metric.add_sample(metric.name, labels, value)
        return metric

    def _of_the_run(
        self, state: State, seen: Observation, warnings: Sequence[Verdict]
    ) -> Iterator[Metric]:
        is_over, steps = state.phase is Phase.OVER, max(seen.work.steps.values(), default=0)
        is_stalled = state.progress.state == "stalled" and not is_over
        stalled_s = state.pace.stalled_s(time.monotonic()) if is_stalled else 0
        yield self._gauge("running", "1 until the job has ended.", not is_over)
        yield self._gauge("updated_timestamp_seconds", "When this was written.", seen.time)
        yield self._gauge("steps", "The steps of this attempt.", steps)
        yield self._gauge("restarts", "Restarts so far.", max(len(state.attempts) - is_over, 0))
        yield self._gauge("stalled_seconds", "How long the job has been stalled.", stalled_s)
        yield self._gauge("verdict", "The present cause.", {state.verdict.cause: 1}, "cause")
        causes = dict.fromkeys((warning.cause for warning in warnings), 1.0)
        yield self._gauge("warning", "The warnings so far.", causes, "cause")
        if self._saved_at:
            yield self._gauge("checkpoint_timestamp_seconds", "The last save.", self._saved_at)

    def _of_steps(self, accounts: Sequence[Account]) -> Iterator[Metric]:
        if blocks := [block for account in accounts for block in account.blocks[-_BLOCKS:]]:
            step_s = statistics.median(block.step_s for block in blocks)
            yield self._gauge("step_seconds", "The median time of a recent step.", step_s)
            seconds = sum(block.seconds for block in blocks)
            shares: dict[str, float] = {
                part: sum(it.shares[part] * it.seconds for it in blocks) / seconds for part in COSTS
            }
            shares["rest"] = max(1 - sum(shares.values()), 0)
            yield self._gauge("time_ratio", "Where the ranks' time goes.", shares, "part")

    def _write(self, metrics: list[Metric]) -> None:
        registry = CollectorRegistry()
        registry.register(_Collected(metrics))
        try:
            write_to_textfile(str(self._path), registry)
        except OSError as error:
            complain, self._complain = self._complain, None
            if complain is not None:
                complain(f"--metrics-file: cannot write {self._path}: {error.strerror}.")
