"""Turns the user's files into facts about the lines that the evidence names."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator

from unhang.collect.background import Background
from unhang.collect.source import files, project
from unhang.collect.source.branches import Outline
from unhang.evidence.facts import Evidence, Frame, Process
from unhang.evidence.frames import owner_of
from unhang.evidence.source import Source
from unhang.evidence.text import without_secrets

_PATIENCE_S = 2
_MOST_FILES, _LONGEST_LINE = 16, 160
_reader = Background()


def added_to(evidence: Evidence) -> Evidence:
    """A file is left out if it is missing or late, or has changed since the job began."""
    frames: dict[str, set[Frame]] = defaultdict(set)
    for frame in {frame for process in evidence.processes for frame in _frames(process)}:
        if owner_of(frame.file) == "user":
            frames[frame.file].add(frame)
    if not frames:
        return evidence
    began_at = min((p.began_at for p in evidence.processes if p.began_at), default=0)
    has_ranks = (evidence.world_size or 1) > 1

    def read() -> tuple[Source, ...]:
        known = (f for f in sorted(frames)[:_MOST_FILES] if project.is_unchanged(f, began_at))
        with contextlib.suppress(RecursionError):
            return _sources(
                frozenset(f for file in known for f in frames[file]), began_at, has_ranks
            )
        return ()

    cells = [
        _of_cell(file, frames.pop(file)) for file in sorted(frames.keys() & files.cells.keys())
    ]
    found: tuple[Source, ...] = _reader.result(read, _PATIENCE_S, ())
    return dataclasses.replace(evidence, sources=(*found, *cells))


def _of_cell(file: str, frames: set[Frame]) -> Source:
    texts = {str(frame.line): files.line(frame).rstrip() for frame in frames}
    return Source(file, {n: without_secrets(text)[:_LONGEST_LINE] for n, text in texts.items()})


def _frames(process: Process) -> Iterator[Frame]:
    known = process.communication
    errors = (link for error in process.errors for link in (error, *error.earlier))
    handled = (thread.handling for thread in process.threads)
    operations = (*known.pending, *known.finished, known.last) if known else ()
    for fact in (*process.threads, *errors, *handled, *operations, process.ending, process.gpu_oom):
        yield from fact.frames if fact else ()
    yield from process.exit_call
    if joining := process.joining:
        yield from joining.frames
        yield from (frame for each in joining.assignments for frame in each.frames)
    yield from (frame for each in process.shared for frame in each.opened_at)


@functools.lru_cache(maxsize=2)
def _outline(paths: tuple[str, ...], since: float) -> Outline:
    return Outline(project.parse(paths, since))


@functools.lru_cache(maxsize=4)
def _sources(frames: frozenset[Frame], since: float, has_ranks: bool) -> tuple[Source, ...]:
    """Only ranks can part, so for one process the lines are enough."""
    outline = _outline((*sorted({frame.file for frame in frames}),) if has_ranks else (), since)
    places: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for frame in frames:
        places[frame.file].add((frame.function, frame.line))
    found = {file: _branches(outline, file, places[file]) for file in outline.files}
    numbers = defaultdict(set, {file: {line for _, line in own} for file, own in places.items()})
    for file, source in found.items():
        numbers[file] |= {call.line for call in source.deferred}
        for branch in source.branches:
            numbers[file] |= {branch.line, branch.jump or branch.line}
            for indirect in branch.through:
                numbers[indirect.file].add(indirect.line)
    return tuple(
        dataclasses.replace(found.get(file, Source(file)), lines=_lines(file, numbers[file]))
        for file in sorted(numbers)
        if numbers[file]
    )


def _branches(outline: Outline, file: str, places: set[tuple[str, int]]) -> Source:
    deferred = outline.deferred_in(file)
    places = places | {(call.function, call.line) for call in deferred}
    return Source(file, {}, outline.branches_at(file, places), deferred)


def _lines(file: str, numbers: set[int]) -> dict[str, str]:
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    return {
        str(number): without_secrets(lines[number - 1].rstrip())[:_LONGEST_LINE]
        for number in sorted(numbers)
        if 0 < number <= len(lines)
    }
