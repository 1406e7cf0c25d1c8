"""Early warnings, once each, of what will run out at the present rate."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from unhang.diagnose import wording
from unhang.diagnose.verdict import Culprit, Verdict

# The seconds between two readings, and how far ahead a steady growth over 16 of them is trusted.
_SCALES = ((1, 300), (10, 3600), (100, 12 * 3600))
_READINGS, _PARTS = 16, 4
_SHORTAGES = {
    "memory": (
        "host.out-of-memory",
        "Look for a list or cache that grows, or a loss that is kept with its graph.",
    ),
    "/dev/shm": (
        "host.shm-exhausted",
        "Copy what you keep of a batch, or use `unhang run --heal`.",
    ),
    "descriptors": ("host.fd-exhausted", "Close files, and copy what you keep of a batch."),
}


@dataclass(frozen=True)
class Reading:
    resource: str
    used: int
    left: int
    by_process: Mapping[Culprit, int] = field(default_factory=dict)


class Forecast:
    def __init__(self) -> None:
        self._past: dict[tuple[str, int], deque[tuple[float, Reading]]] = {}
        self._warned: set[str] = set()

    def add(self, now: float, readings: Iterable[Reading]) -> list[Verdict]:
        warnings = []
        for reading, (every_s, horizon_s) in itertools.product(readings, _SCALES):
            past = self._past.setdefault((reading.resource, every_s), deque(maxlen=_READINGS))
            if reading.resource in self._warned or (past and now - past[-1][0] < every_s):
                continue
            past.append((now, reading))
            has_doubled = every_s > _SCALES[0][0] and reading.used > 2 * past[0][1].used
            trusted_s = _SCALES[-1][1] if has_doubled else horizon_s
            if (rate := _steady_rate(list(past))) and reading.left / rate < trusted_s:
                self._warned.add(reading.resource)
                warnings.append(_warning(past[0][1], reading, rate))
        return warnings


def _steady_rate(past: list[tuple[float, Reading]]) -> float | None:
    """The least of each part must rise evenly: a step or a saw-tooth is no leak."""
    if len(past) < _READINGS:
        return None
    size = _READINGS // _PARTS
    floors = [min(r.used for _, r in past[n : n + size]) for n in range(0, _READINGS, size)]
    rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
    if min(rises) <= max(rises) / 3:
        return None
    return sum(rises) / (past[-size][0] - past[0][0])


def _warning(first: Reading, last: Reading, rate: float) -> Verdict:
    growth = {who: size - first.by_process.get(who, size) for who, size in last.by_process.items()}
    most = max(growth, key=growth.__getitem__, default=None)
    culprits = (most,) if most and growth[most] > (last.used - first.used) / 100 else ()
    amount = f"{rate * 60:.0f}" if last.resource == "descriptors" else wording.size(int(rate * 60))
    who = "".join(f", most of all in {_name(culprit)}" for culprit in culprits)
    when, (cause, fix) = wording.duration(max(last.left / rate, 1)), _SHORTAGES[last.resource]
    summary = (
        f"{last.resource} will run out in about {when} at this rate: "
        f"use grows by {amount} a minute{who}."
    )
    return Verdict(cause, "likely", summary, culprits, fixes=(fix,))


def _name(culprit: Culprit) -> str:
    worker = "" if culprit.worker is None else f"'s worker {culprit.worker}"
    return f"{wording.ranks([culprit.rank])}{worker} (pid {culprit.pid})"
