"""A verdict on one screen."""

from __future__ import annotations

import contextlib
import os
import textwrap
from typing import TextIO

from unhang.diagnose import code, wording
from unhang.diagnose.verdict import Activity, Verdict
from unhang.evidence.facts import Quote
from unhang.evidence.text import printable

_ROWS, _EVIDENCE, _WIDEST = 5, 4, 100


def render(verdict: Verdict, width: int = _WIDEST, bold: bool = False) -> str:
    headline = f"unhang: {verdict.summary.rstrip('.')}  ({verdict.cause}, {verdict.confidence})"
    headline = f"unhang: {verdict.outcome}" if verdict.outcome == verdict.summary else headline
    heading = _wrapped(headline, width, "", "        ")
    slurm = (
        [f"Slurm job {verdict.slurm_job}, on {verdict.slurm_nodes}."] if verdict.slurm_job else []
    )
    opening = verdict.outcome not in (None, verdict.summary)
    sections = [
        _wrapped(f"unhang: {verdict.outcome}", width, "", "        ") if opening else [],
        [f"\x1b[1m{line}\x1b[0m" for line in heading] if bold else heading,
        _source(verdict.source, width),
        _table(verdict.activities),
        [
            line
            for text in (*verdict.evidence[:_EVIDENCE], *verdict.limits[:2], *slurm)
            for line in _wrapped(text, width, "  ", "  ")
        ],
        [line for quote in verdict.quotes for line in _quoted(quote, width)],
        [
            line
            for number, fix in enumerate(verdict.fixes, 1)
            for line in _wrapped(fix, width, f"  {number}. ", "     ")
        ],
        _history(verdict.history, width) or _attempts(verdict, width),
        *_warnings(verdict, width),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def show(verdict: Verdict, stream: TextIO, lead: str = "") -> None:
    """A closed or broken stream is no reason to fail."""
    with contextlib.suppress(OSError, ValueError):
        terminal = stream.isatty()
        columns = os.get_terminal_size(stream.fileno()).columns if terminal else 0
        width = max(min(columns or _WIDEST, _WIDEST), 40)
        stream.write(lead + render(verdict, width, terminal and not os.environ.get("NO_COLOR")))
        stream.flush()


def note(text: str, stream: TextIO) -> None:
    with contextlib.suppress(OSError, ValueError):
        stream.write(f"unhang: {printable(text)}\n")
        stream.flush()


def _wrapped(text: str, width: int, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _quoted(quote: Quote, width: int) -> list[str]:
    where = "/".join(quote.file.replace("\\", "/").split("/")[-3:]) + (
        f":{quote.line}" if quote.line else ""
    )
    return _wrapped(f"{where}: {quote.text}", width, "  ", "      ")[:3]


def _source(lines: tuple[Quote, ...], width: int) -> list[str]:
    places = [printable(f"{code.file_name(line.file)}:{line.line}") for line in lines]
    texts = textwrap.dedent("\n".join(printable(line.text) for line in lines)).split("\n")
    widest = max(map(len, places), default=0)
    rows = (f"  {place:{widest}}   {text}" for place, text in zip(places, texts, strict=False))
    return [wording.shortened(row, width) for row in rows]


def _history(lines: tuple[str, ...], width: int) -> list[str]:
    hidden = f"... and {len(lines) - 4} more, in timeline.jsonl"
    shown = lines if len(lines) <= _ROWS else (*lines[:2], hidden, *lines[-2:])
    return [line for text in shown for line in _wrapped(text, width, "  ", "      ")]


def _warnings(verdict: Verdict, width: int) -> list[list[str]]:
    """Where nothing has failed, the weightiest is shown whole."""
    whole = verdict.warnings[:1] if verdict.cause == "none" else ()
    rest = (f"Warning: {it.summary} ({it.cause})" for it in verdict.warnings[len(whole) :])
    lines = [line for text in rest for line in _wrapped(text, width, "  ", "      ")]
    return [*(render(warning, width).splitlines() for warning in whole), lines]


def _attempts(verdict: Verdict, width: int) -> list[str]:
    numbered = list(enumerate(verdict.attempts, 1))
    shown = numbered if len(numbered) <= _ROWS else numbered[:2] + numbered[-2:]
    lines = [f"  There were {len(numbered)} attempts or incidents:"] if numbered else []
    for number, attempt in shown:
        lines += _wrapped(f"{attempt.summary} ({attempt.cause})", width, f"  {number:3}: ", " " * 7)
    return lines


def _table(activities: tuple[Activity, ...]) -> list[str]:
    rows = [
        (
            wording.ranks(row.ranks) + ("" if row.worker is None else f" worker {row.worker}"),
            printable(row.doing),
            printable(f"{code.file_name(row.file)}:{row.line}") if row.file else "",
        )
        for row in activities[:_ROWS]
    ]
    names, deeds = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    lines = [f"  {who:{names}}   {doing:{deeds}}   {where}".rstrip() for who, doing, where in rows]
    if rest := activities[_ROWS:]:
        lines.append(f"  ... and {len(rest)} more rows, in the verdict's JSON")
    return lines
