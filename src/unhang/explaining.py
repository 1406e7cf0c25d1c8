"""`unhang.explain`: reads what a dead job left, and has the engine judge each attempt."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from unhang.collect import inputs
from unhang.collect.logs.decoding import UnreadableInput
from unhang.diagnose import history
from unhang.diagnose.causes.catalogue import is_symptom
from unhang.diagnose.engine import diagnose
from unhang.diagnose.privacy import without_sample_contents
from unhang.diagnose.verdict import Verdict
from unhang.evidence.facts import Evidence

_LOG_SUFFIXES = (
    ".log",
    ".out",
    ".err",
    ".txt",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".zip",
    ".csv",
    ".ipynb",
    ".json",
    ".jsonl",
)


def explain(text_or_path: str | os.PathLike[str]) -> Verdict:
    """Name the cause from a log's text, or from the path of a log, a folder or a run folder.

    A string is a path if it is one line and exists, or is one word that looks like a path.
    Raises UnreadableInput for what is missing, empty, binary or past the limits.
    """
    if isinstance(text_or_path, str) and not _is_path(text_or_path):
        return explain_sources(inputs.from_text(text_or_path))[0]
    return explain_sources(inputs.from_path(Path(text_or_path)))[0]


def _is_path(text: str) -> bool:
    if not 0 < len(text) < 4096 or "\n" in text or "\0" in text:
        return False
    looks_like_one = " " not in text and (os.sep in text or text.endswith(_LOG_SUFFIXES))
    return looks_like_one or os.path.exists(text)


def explain_sources(
    sources: Sequence[inputs.Source], advance: Callable[[int], object] = lambda _: None
) -> tuple[Verdict, Evidence]:
    """The verdict, and the evidence that it rests on."""
    reading = inputs.read(sources, advance)
    attempts = _diagnose_attempts(reading)
    if not attempts:
        raise UnreadableInput(
            "a timeline or a verdict.json has no evidence in it: give its run folder"
        )
    if not reading.is_saved:  # A log that was pasted twice is one attempt.
        attempts = list({_identity(a.verdict): a for a in reversed(attempts)}.values())[::-1]
    failed = [attempt for attempt in attempts if attempt.verdict.cause != "none"]
    # In a log, later attempts often fail over what the first left undone. A run folder's verdict
    # is the one that the run ended with.
    main = attempts[-1] if reading.is_saved or not failed else failed[0]
    listed = tuple(attempt.verdict for attempt in attempts) if failed and len(attempts) > 1 else ()
    verdict = dataclasses.replace(main.verdict, attempts=listed, warnings=_warnings(reading))
    evidence = dataclasses.replace(main.evidence, timeline=tuple(reading.events))
    return history.told(verdict, reading.events), evidence


def _warnings(reading: inputs.Reading) -> tuple[Verdict, ...]:
    if not reading.warnings:
        return ()
    from unhang.evidence import stored  # msgspec is slow to import, and no log needs it.

    try:
        return stored.typed(reading.warnings, tuple[Verdict, ...])
    except ValueError as error:
        raise UnreadableInput("the warnings in verdict.json are damaged") from error


class _Attempt(NamedTuple):
    verdict: Verdict
    evidence: Evidence


def _diagnose_attempts(reading: inputs.Reading) -> list[_Attempt]:
    attempts = [_diagnosed(evidence) for evidence in reading.attempts]
    # The Flight Recorder's dumps count only where the log gives no cause.
    if reading.recorded and (not attempts or is_symptom(attempts[-1].verdict.cause)):
        recorded = _diagnosed(reading.recorded)
        if not attempts or recorded.verdict.cause != "none":
            attempts[-1:] = [recorded]
    if reading.ended_well and (reading.is_saved or not attempts):
        attempts.append(_diagnosed(reading.ended_well))
    return attempts


def _diagnosed(evidence: Evidence) -> _Attempt:
    evidence = without_sample_contents(evidence)
    return _Attempt(diagnose(evidence), evidence)


def _identity(verdict: Verdict) -> object:
    pids = tuple(culprit.pid for culprit in verdict.culprits)
    return verdict.cause, verdict.summary, pids, tuple(quote.text for quote in verdict.quotes)
