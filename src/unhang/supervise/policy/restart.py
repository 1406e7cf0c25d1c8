"""Whether a restart can cure a failed attempt, and what the failures have cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from unhang.diagnose import wording
from unhang.diagnose.causes import process
from unhang.diagnose.verdict import Verdict
from unhang.supervise.policy.timing import Timing

INTERRUPTED = "it was ended from outside"


@dataclass(frozen=True)
class Attempt:
    verdict: Verdict
    began_at: float
    ended_at: float
    first_step_at: float | None = None
    steps: int = 0  # The culprit's, in this attempt. With no optimiser, its batches.
    has_worked: bool = False  # Any rank has had a step, a batch or a run of collectives.
    saved_at: float | None = None  # Of its last checkpoint.
    saved_steps: int = 0
    was_interrupted: bool = False

    @property
    def has_newer_checkpoint(self) -> bool:
        """One that is written before the first step is no newer than the last."""
        if self.saved_at is None:
            return False
        return self.saved_steps > 0 or self.saved_at > (self.first_step_at or 0)


def no_restart_reason(attempts: Sequence[Attempt], timing: Timing) -> str | None:
    """None when a restart may cure the last attempt's failure."""
    last, verdict = attempts[-1], attempts[-1].verdict
    if last.was_interrupted or verdict.cause == process.TERMINATED.id:
        return INTERRUPTED
    if verdict.retry == "no":
        return "it had finished its work"
    is_early = not last.has_worked and last.ended_at - last.began_at < timing.start_up_s
    if verdict.retry == "after-start-up" and is_early and not last.saved_at:
        return "it failed at start-up, before its first step, and would do so again"
    for earlier in reversed(attempts[:-1]):
        if last.has_newer_checkpoint:
            break
        if where := _same_place(earlier, last):
            return f"it failed the same way twice{where}, with no newer checkpoint seen between"
        if earlier.has_newer_checkpoint:
            break
    return None


def _same_place(earlier: Attempt, last: Attempt) -> str | None:
    def marks(attempt: Attempt, *names: str) -> list[object]:
        culprits = attempt.verdict.culprits
        return [attempt.verdict.cause, *(getattr(c, name) for c in culprits for name in names)]

    if marks(earlier, "rank") != marks(last, "rank"):
        return None
    samples = [c.sample for c in last.verdict.culprits if c.sample is not None]
    if samples and marks(earlier, "sample") == marks(last, "sample"):
        return f", at sample {samples[0]!r}"
    # An attempt counts its steps from the checkpoint that it resumed.
    is_from_the_top = (
        last.steps == earlier.steps
        and last.saved_at is None
        and earlier.saved_steps == earlier.steps
    )
    if last.steps == earlier.steps - earlier.saved_steps or is_from_the_top:
        return ", at the same step" if last.has_worked else " in the same place"
    return None


def lost_s(attempts: Sequence[Attempt]) -> float:
    """The time from a failed attempt's last checkpoint to the next attempt's first step."""
    total, useful = attempts[-1].ended_at - attempts[0].began_at, 0.0
    for attempt in attempts:
        is_first = attempt is attempts[0]
        start = attempt.began_at if is_first else attempt.first_step_at or attempt.began_at
        end = attempt.ended_at if attempt.verdict.cause == "none" else attempt.saved_at
        useful += max((end or start) - start, 0)
    return total - useful


def account(attempts: Sequence[Attempt]) -> str:
    total, lost = attempts[-1].ended_at - attempts[0].began_at, lost_s(attempts)
    return (
        f"{len(attempts)} attempts in {wording.duration(total)}: "
        f"{wording.duration(lost)} lost, {1 - lost / total:.0%} useful."
    )
