"""Tells what happened in a run, from its timeline."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from unhang.diagnose import wording
from unhang.diagnose.verdict import Verdict
from unhang.evidence.timeline import Event


def told(verdict: Verdict, events: Sequence[Event]) -> Verdict:
    """A run that has failed with neither a restart nor a warning needs only its verdict."""
    restarts = max((it.attempt or 1 for it in events), default=1) - 1
    if not events or not (restarts or verdict.warnings or verdict.cause == "none"):
        return verdict
    outcome = _outcome(events, restarts, verdict.warnings)
    summary = outcome if verdict.cause == "none" else verdict.summary
    lines = tuple(described(it) for it in events if it.event == "failure") if restarts else ()
    return dataclasses.replace(verdict, summary=summary, outcome=outcome, history=lines)


def described(event: Event) -> str:
    at, number, step = clock(event.time), event.attempt or 1, event.step
    where = f"attempt {number}" + (f", after {_counted(step, 'step')}" if step else "")
    return f"{at}, {where}: {(event.summary or event.event).rstrip('.')} ({event.cause})"


def clock(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def _outcome(events: Sequence[Event], restarts: int, warnings: Sequence[Verdict]) -> str:
    end = next((it for it in events if it.event == "end"), None)
    after = f"after {_counted(restarts, 'restart')}"
    if end is None:
        words = "Still running, or unhang was killed with it" + (f", {after}" if restarts else "")
    else:
        lasted = f"after {wording.duration(end.time - events[0].time)}"
        lost = f"{after}; {wording.duration(end.lost_s or 0)} lost"
        words = f"{'Finished' if end.cause == 'none' else 'Failed'} {lost if restarts else lasted}"
    return words + with_warnings(warnings)


def with_warnings(warnings: Sequence[Verdict]) -> str:
    """The end of a sentence."""
    causes = ", ".join(warning.cause for warning in warnings)
    return f", with {_counted(len(warnings), 'warning')} ({causes})." if warnings else "."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
