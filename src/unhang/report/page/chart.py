"""Lays out the time of a step over the run, with its parts and the incidents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unhang.diagnose import history, wording
from unhang.evidence.timeline import Event

PARTS = {
    "rest": "the rest",
    "data": "waiting for data",
    "peers": "waiting for peers",
    "gc": "collecting garbage",
    "saving": "saving",
}
_INCIDENTS = 40


@dataclass(frozen=True)
class Bar:
    """In hundredths of the chart."""

    part: str
    x: float
    width: float
    y: float
    height: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    top: str
    began: str
    ended: str
    incidents: list[tuple[float, str, str]]  # Where, the kind, and the words.
    checkpoints: list[float]


def draw(events: Sequence[Event]) -> Chart | None:
    spans = [it for it in events if it.event == "steps" and it.steps > 0 and it.seconds > 0]
    incidents = _incidents(events)[-_INCIDENTS:]
    if not (spans or incidents):
        return None
    began, ended = min(it.time for it in events), max(it.time for it in events)

    def x(at: float) -> float:
        return round(100 * max(at - began, 0) / max(ended - began, 1e-3), 2)

    times = sorted(it.seconds / it.steps for it in spans)
    top = 1.15 * times[int(0.95 * (len(times) - 1) + 0.5)] if times else 1  # A pause is cut off.
    return Chart(
        [bar for it in spans for bar in _stacked(it, x(it.time - it.seconds), x(it.time), top)],
        wording.duration(top, precisely=True),
        history.clock(began),
        history.clock(ended),
        [(x(it.time), it.event, history.described(it)) for it in incidents],
        [x(it.time) for it in events if it.event == "checkpoint"],
    )


def _incidents(events: Sequence[Event]) -> list[Event]:
    """A stall that has ended its attempt is shown once."""
    failures = {(it.attempt, it.step, it.cause) for it in events if it.event == "failure"}
    return [
        it
        for it in events
        if it.event in ("failure", "warning")
        or (it.event == "stall" and (it.attempt, it.step, it.cause) not in failures)
    ]


def _stacked(span: Event, left: float, right: float, top: float) -> Iterator[Bar]:
    costs = {part: getattr(span, f"{part}_s") for part in PARTS if part != "rest"}
    seconds = {"rest": max(span.seconds - sum(costs.values()), 0), **costs}
    # On a GPU, the host's parts and the wait for peers can overlap.
    scale, y = 100 * span.seconds / span.steps / top / max(sum(seconds.values()), 1e-9), 100.0
    for part, own in seconds.items():
        y -= (height := own * scale)
        if height > 0.1:
            yield Bar(part, left, round(right - left, 2), round(y, 2), round(height, 2))
