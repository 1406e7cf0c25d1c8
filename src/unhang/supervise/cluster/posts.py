"""What supervisors tell each other: JSON of a bounded size, which anyone may have written."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from unhang.diagnose.job import is_loading
from unhang.diagnose.verdict import Verdict
from unhang.evidence import stored
from unhang.evidence.facts import Evidence, Process
from unhang.evidence.timing import NonFinite

FORMAT = 1
MOST_BYTES, REPORT_BYTES = 1 << 20, 1 << 17
_SHARED_FIELDS = ("threads", "lost_threads", "loaders", "communication", "loading", "errors")
_CULPRITS_SENT = 256
_ABRIDGED = "A node's evidence was too large to send whole."

_Post = TypeVar("_Post")


@dataclass(frozen=True)
class Header:
    host: str
    ranks: tuple[int, ...]
    seq: int = 0
    version: int = 0  # Of the body that goes with it.
    progress: int = 0  # Grows with any progress.
    steps: int = 0  # Grows with steps and batches.


@dataclass(frozen=True)
class Heartbeat(Header):
    """From each node. Its body is the node's evidence."""

    state: Literal["running", "done", "failed", "ending"] = "running"
    is_current: bool = False  # There has been no progress since that evidence.
    answered: int = 0  # The leader's last request that it has met.
    has_failures: bool = False
    is_cut_off: bool = False
    work: dict[str, int] = field(default_factory=dict)  # Steps, by rank.
    waits: dict[str, float] = field(default_factory=dict)  # For peers, as a share of a step.
    has_worked: bool = False
    saved_at: float | None = None
    saved_steps: int = 0
    warnings: tuple[Verdict, ...] = ()  # Those that the leader has yet to announce.
    non_finite: tuple[NonFinite, ...] = ()


@dataclass(frozen=True)
class Lead(Header):
    """From the leader. Its body is the verdict."""

    now: float = 0.0
    request: int = 0
    from_outside: bool = False
    will_kill: bool = False
    is_shown: bool = False
    has_failed: bool = False
    state: Literal["running", "done", "ending"] = "running"
    no_restart_reason: str | None = None
    waits: tuple[float, float] | None = None  # The least and the usual, of all ranks.
    warnings: tuple[Verdict, ...] = ()


def packed(post: object) -> bytes:
    return _json({"format": FORMAT, "post": stored.plain(post)}).encode()


def unpacked(data: bytes | None, kind: type[_Post]) -> _Post | None:
    """None for what is damaged or of another format."""
    try:
        document = stored.parse(data or b"")
        if document["format"] != FORMAT:
            return None
        post: Any = document["post"]
        if kind is Evidence:
            post = _with_processes(post, document["processes"], document["parts"])
        else:
            post = stored.typed(post, kind)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return typing.cast(_Post, post)


def packed_verdict(verdict: Verdict) -> bytes:
    verdict = dataclasses.replace(verdict, culprits=verdict.culprits[:_CULPRITS_SENT])
    if len(data := packed(verdict)) > MOST_BYTES:
        return packed(
            dataclasses.replace(verdict, activities=(), waiting_ranks=(), skipped_samples=())
        )
    return data


def packed_evidence(evidence: Evidence) -> bytes:
    """What ranks have in common is written once, and the leader then parses it once for all."""
    for smaller in _ever_smaller(evidence):
        parts: dict[str, int] = {}
        processes = [stored.plain(process) for process in smaller.processes]
        for process, name in ((p, name) for p in processes for name in _SHARED_FIELDS if name in p):
            process[name] = parts.setdefault(_json(process[name]), len(parts))
        rest = stored.plain(dataclasses.replace(smaller, processes=(), before=None))
        # The job's own group lists every rank, and a group that is not listed is taken for it.
        rest["groups"] = {n: m for n, m in smaller.groups.items() if len(m) != smaller.world_size}
        document = {"format": FORMAT, "post": rest, "processes": processes, "parts": list(parts)}
        if len(data := _json(document).encode()) <= REPORT_BYTES:
            break
    return data


def _ever_smaller(evidence: Evidence) -> Iterator[Evidence]:
    processes = [_without_idle_threads(p) for p in evidence.processes if _could_matter(p)]
    yield dataclasses.replace(evidence, processes=tuple(processes))
    evidence = dataclasses.replace(evidence, limits=(*evidence.limits[:4], _ABRIDGED), skipped=())
    processes.sort(
        key=lambda process: (process.role != "rank", not (process.errors or process.ending))
    )
    processes = [
        dataclasses.replace(p, threads=p.threads[:1], errors=p.errors[-1:]) for p in processes
    ]
    while processes:
        yield dataclasses.replace(evidence, processes=tuple(processes))
        del processes[len(processes) * 2 // 3 :]
    yield Evidence(world_size=evidence.world_size, progress=evidence.progress, limits=(_ABRIDGED,))


def _could_matter(process: Process) -> bool:
    is_idle = process.role == "worker" and not (is_loading(process) or process.stopped)
    is_well = not process.errors and (process.ending is None or process.ending.code == 0)
    has_begun = process.loading is not None and process.loading.count > 0
    return not (is_idle and is_well and has_begun)


def _without_idle_threads(process: Process) -> Process:
    """An id that no edge names is dropped too, so that the ranks' threads come out equal."""
    named = {edge.tid for thread in process.threads for edge in thread.waits_for}
    # Whether a worker's native threads are blocked proves a deadlock.
    kept = (t for t in process.threads if t.frames or t.main or process.role == "worker")
    threads = (t if t.tid and t.tid in named else dataclasses.replace(t, tid=None) for t in kept)
    return dataclasses.replace(process, threads=tuple(threads))


def _with_processes(rest: Any, processes: list[dict[str, Any]], parts: list[str]) -> Evidence:
    def process(fields: dict[str, Any]) -> Process:
        names = [name for name in _SHARED_FIELDS if name in fields]
        shared = {name: _part(name, parts[fields.pop(name)]) for name in names}
        return dataclasses.replace(stored.typed(fields, Process), **shared)

    whole = stored.typed(rest, Evidence)
    return dataclasses.replace(whole, processes=tuple(map(process, processes)))


@functools.lru_cache(maxsize=256)
def _part(name: str, text: str) -> Any:
    return getattr(stored.typed({name: stored.parse(text)}, Process), name)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
