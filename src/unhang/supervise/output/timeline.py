"""Keeps timeline.jsonl. It is appended to, and replaced whenever it has been thinned out."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from unhang.evidence import timeline
from unhang.evidence.timeline import Event
from unhang.evidence.timing import COSTS, Block
from unhang.supervise.output.run_folder import RunFolder, replace_file

_LARGEST_FILE = 1 << 22
_SPANS = 100  # In the time so far, if they were all as long as the next.


class Timeline:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._name = folder, "timeline.jsonl"
        self._began_at = self._spanned_at = time.time()
        self._sums: Counter[str] = Counter()
        # Only the folder's thread uses these.
        self._events: list[Event] = []
        self._earlier = 0  # How many of them are of earlier runs.
        self._wanted = self._path = Path()
        self._size: int | None = None  # Of the file, as we have left it.

    def follow(self, first_rank: int) -> None:
        """The nodes of a job may share the folder."""
        self._name = f"timeline-rank{first_rank}.jsonl" if first_rank else "timeline.jsonl"

    def add(self, event: Event) -> None:
        path = self._folder.path / self._name
        self._folder.later(lambda: self._write(path, event))

    def add_blocks(self, blocks: Sequence[Block], ranks: int) -> None:
        """The spans hold the mean of this node's ranks."""
        for block in blocks:
            parts = {f"{part}_s": block.shares[part] * block.seconds for part in COSTS}
            whole = {"seconds": block.seconds, "steps": block.steps, **parts}
            self._sums.update({name: value / ranks for name, value in whole.items()})

    def end_span(self, now: float, attempt: int, step: int, at_once: bool = False) -> None:
        is_due = now - self._spanned_at >= max((now - self._began_at) / _SPANS, 1.5)
        if self._sums and (is_due or at_once):
            sums, self._sums, self._spanned_at = self._sums, Counter(), now
            self.add(Event(now, "steps", attempt, step, **sums))  # type: ignore[arg-type]

    def _write(self, wanted: Path, event: Event) -> None:
        if wanted != self._wanted:
            self._wanted, self._size, (self._path, earlier) = wanted, None, _take_up(wanted)
            self._events[: self._earlier], self._earlier = earlier, len(earlier)
        events, path, size, self._size = self._events, self._path, self._size, None
        events.append(event)
        if sum(it.event == event.event for it in events) > timeline.MOST_OF_A_KIND:
            events[:], size = timeline.thinned(events, event.event), None
            self._earlier = len(events) - len(timeline.last_run(events))
        # A node that does not know its rank yet may have written there.
        if path.exists() and path.stat().st_size == size:
            with path.open("a") as file:
                file.write(timeline.line(event))
        else:
            replace_file(path, "".join(map(timeline.line, events)).encode())
        self._size = path.stat().st_size


def _take_up(wanted: Path) -> tuple[Path, list[Event]]:
    """Where to write, and the earlier runs. A file that we cannot read is left alone."""
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
        if not os.path.exists(path):
            break
        with contextlib.suppress(OSError, timeline.NewerFormat):
            is_readable = path.is_file() and path.stat().st_size < _LARGEST_FILE
            if events := timeline.parse(path.read_bytes()) if is_readable else []:
                # A start with nothing after it is that of another node of this run.
                return path, events[:-1] if events[-1].event == "start" else events
    return path, []
