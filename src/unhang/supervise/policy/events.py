"""What one step of the state machine adds to the run's record."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unhang.evidence.timeline import Event
from unhang.supervise.policy import restart
from unhang.supervise.policy.state import Action, Observation, Phase, Restart, State

_LONGEST_SUMMARY = 400


def between(
    before: State, after: State, seen: Observation, actions: Sequence[Action]
) -> Iterator[Event]:
    number, step = len(before.attempts) + 1, max(seen.work.steps.values(), default=0)
    if before.phase is Phase.STARTING and not before.attempts:
        yield Event(seen.time, "start", 1)
    if after.phase is Phase.STALLED and after.announced not in (None, before.announced):
        summary = after.verdict.summary[:_LONGEST_SUMMARY]
        yield Event(seen.time, "stall", number, step, after.verdict.cause, summary)
    for attempt in after.attempts[len(before.attempts) :]:
        if (cause := attempt.verdict.cause) != "none":
            summary = attempt.verdict.summary[:_LONGEST_SUMMARY]
            yield Event(seen.time, "failure", number, attempt.steps, cause, summary)
    if any(isinstance(action, Restart) for action in actions):
        yield Event(seen.time, "restart", len(after.attempts) + 1)
    if after.phase is Phase.OVER:
        attempts = after.attempts
        lost_s = restart.lost_s(attempts) if len(attempts) > 1 else 0
        cause = attempts[-1].verdict.cause
        yield Event(seen.time, "end", len(attempts), step, cause, None, after.exit_code, lost_s)
