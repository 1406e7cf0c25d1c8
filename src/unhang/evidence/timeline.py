"""The record of a run: its events, and their form in timeline.jsonl."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

FORMAT = 1
MOST_OF_A_KIND = 400
_SUMMED = ("seconds", "steps", "data_s", "peers_s", "gc_s", "saving_s")


@dataclass(frozen=True)
class Event:
    time: float
    event: str
    attempt: int | None = None
    step: int | None = None  # Counted from the attempt's start.
    cause: str | None = None
    summary: str | None = None
    # Of "end":
    exit_code: int | None = None
    lost_s: float | None = None
    # Of "steps", up to that time:
    seconds: float = 0.0
    steps: float = 0.0
    data_s: float = 0.0
    peers_s: float = 0.0
    gc_s: float = 0.0
    saving_s: float = 0.0


class NewerFormat(ValueError):
    pass


def line(event: Event) -> str:
    own = ((f.name, getattr(event, f.name), f.default) for f in dataclasses.fields(event))
    shown = {n: round(v, 3) if type(v) is float else v for n, v, default in own if v != default}
    return json.dumps({"format": FORMAT, **shown}) + "\n"


def parse(content: bytes) -> list[Event]:
    """A line that is cut short or damaged is passed over."""
    from unhang.evidence import stored  # msgspec is slow to import, and no log needs it.

    events = []
    for text in content.splitlines():
        number = FORMAT
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            fields = json.loads(text)
            number = int(fields["format"])
            event = stored.typed(fields, Event)
            events += [event] if 0 <= event.time < 1e11 else []
        if number > FORMAT:
            raise NewerFormat(f"it has format {number}; upgrade unhang to read it")
    return events


def last_run(events: Sequence[Event]) -> Sequence[Event]:
    return events[max((n for n, it in enumerate(events) if it.event == "start"), default=0) :]


def thinned(events: Sequence[Event], kind: str) -> list[Event]:
    """With half as many of that kind. Of incidents, the first and the latest stay."""
    own = [it for it in events if it.event == kind]
    if kind == "steps":
        kept = _merged(own)
    elif kind == "checkpoint":
        kept = own[::-2]
    else:
        kept = own[: len(own) // 8] + own[-3 * len(own) // 8 :]
    return sorted([*(it for it in events if it.event != kind), *kept], key=lambda it: it.time)


def _merged(spans: list[Event]) -> list[Event]:
    """Into spans of about one length, so that the start of a long run is as sharp as its end."""
    length, merged = 4 * sum(it.seconds for it in spans) / len(spans), spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        if last.attempt == span.attempt and last.seconds + span.seconds <= length:
            sums = {name: getattr(last, name) + getattr(span, name) for name in _SUMMED}
            merged[-1] = dataclasses.replace(span, **sums)
        else:
            merged.append(span)
    return merged if len(merged) <= 3 * len(spans) // 4 else merged[::-2][::-1]
