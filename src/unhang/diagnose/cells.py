"""Calls a notebook's cells by their numbers. Their code runs under made-up names of files."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

from unhang.diagnose import code
from unhang.diagnose.verdict import Activity, Verdict
from unhang.evidence.facts import Quote

_Row = TypeVar("_Row", Activity, Quote)
_PLACE = re.compile(r"\b(\d+\.py):(\d+)")


def named(verdict: Verdict, numbers: Mapping[str, int]) -> Verdict:
    """`numbers` are by those names."""
    cells = {code.file_name(file): number for file, number in numbers.items()}
    if not cells:
        return verdict

    def renamed(text: str) -> str:
        return _PLACE.sub(
            lambda m: f"line {m[2]} of cell [{cells[m[1]]}]" if m[1] in cells else m[0], text
        )

    def in_its_cell(row: _Row) -> _Row:
        number = cells.get(code.file_name(row.file or ""))
        return row if number is None else dataclasses.replace(row, file=f"cell [{number}]")

    return dataclasses.replace(
        verdict,
        activities=tuple(map(in_its_cell, verdict.activities)),
        source=tuple(map(in_its_cell, verdict.source)),
        summary=renamed(verdict.summary),
        evidence=tuple(map(renamed, verdict.evidence)),
        fixes=tuple(map(renamed, verdict.fixes)),
    )
