"""Reads the job's source files, which may be on a mount that has stopped answering."""

from __future__ import annotations

import functools
import linecache

from unhang.collect.background import Background
from unhang.evidence.facts import Frame

_PATIENCE_S = 1
_CELLS_KEPT = 500
_reader = Background()
cells: dict[str, list[str]] = {}  # A notebook's are in no file.


def remember_cell(file: str, text: str) -> None:
    cells[file] = text.splitlines(keepends=True)
    if len(cells) > _CELLS_KEPT:
        del cells[next(iter(cells))]


def lines(file: str) -> list[str]:
    """Empty for a file that is missing, or late."""
    if file in cells:
        return cells[file]
    return _reader.result(functools.partial(linecache.getlines, file), _PATIENCE_S, [])


def line(frame: Frame) -> str:
    return "".join(lines(frame.file)[frame.line - 1 : frame.line]) if frame.line else ""
