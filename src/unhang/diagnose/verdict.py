"""What unhang concludes."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

from unhang.evidence.facts import Key, Quote, State

FORMAT = 1
Confidence = Literal["confirmed", "likely", "unknown"]
# Whether a restart may cure a failure. With "after-start-up", not if it struck before any work.
Retry = Literal["yes", "after-start-up", "no"]


@dataclass(frozen=True)
class Culprit:
    """A process at fault. `file` and `line` are the innermost frame of the user's code."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    worker: int | None = None
    sample: Key = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Activity:
    """What some ranks, or the same worker of each, do at one line."""

    ranks: tuple[int, ...]
    worker: int | None
    doing: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Verdict:
    cause: str
    confidence: Confidence
    summary: str
    culprits: tuple[Culprit, ...] = ()
    waiting_ranks: tuple[int, ...] = ()
    evidence: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()
    skipped_samples: tuple[Key, ...] = ()
    activities: tuple[Activity, ...] = ()
    limits: tuple[str, ...] = ()
    quotes: tuple[Quote, ...] = ()
    attempts: tuple[Verdict, ...] = ()  # One for each, when there were several.
    slurm_job: str | None = None
    slurm_nodes: str | None = None
    retry: Retry = "yes"
    progress: State | None = None  # Of a job that is still running.
    source: tuple[Quote, ...] = ()  # The user's lines that it names.
    warnings: tuple[Verdict, ...] = ()  # The weightiest first.
    gain: float | None = None  # Of a warning: the share of the time that a fix would win back.
    batch: tuple[Key, ...] = ()  # Of a warning: the keys of the batch that it names.
    outcome: str | None = None  # Of a run folder: how the run went, and
    history: tuple[str, ...] = ()  # when each attempt failed.

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2) + "\n"


def gist(verdict: Verdict) -> object:
    """What stays the same however long a stall lasts."""
    return verdict.cause, frozenset((culprit.rank, culprit.pid) for culprit in verdict.culprits)
