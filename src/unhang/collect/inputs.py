"""Turns whatever `explain` is given into evidence: one for each attempt, the first first."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from unhang.collect import dumps
from unhang.collect.logs import archives, assembly, attempts, decoding, documents, reader
from unhang.collect.logs.decoding import EmptyInput, UnreadableInput
from unhang.collect.logs.events import Event
from unhang.evidence import merging, timeline
from unhang.evidence.facts import Evidence, Host

_LARGEST_DOCUMENT = 1 << 28  # Notebooks and dumps are read whole.
_NO_LOGS = re.compile(
    r"\.(py|pth?|ckpt|safetensors|bin|np[yz]|ya?ml|sh|md|toml|cfg|[ct]sv|html|cpp|cu)$"
    r"|(^|[/\\])\.[^./\\]"  # Hidden.
)
_TORCHRUN_FOLDER = re.compile(r"attempt_(\d+)/(\d+)/[^/]+$")
_RANK_IN_NAME = re.compile(r"(?<![a-z_])rank[_-]?(\d{1,6})\b[^/]*$|/rank[._-]?(\d{1,6})/[^/]+$")
_STORED = re.compile(rb'\s*\{\s*"format":\s*\d')
_TIMELINE = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{"format": ?\d+, ?"time": ?[\d.]+, ?"event"')
_EVIDENCE = re.compile(rb'"evidence":\s*\{')
_ABRIDGED = "The log has too many errors to keep: those in the middle were passed over."


@dataclass(frozen=True)
class Source:
    name: str
    open: Callable[[], BinaryIO]
    size: int | None = None
    optional: bool = False  # It was found in a folder, and may be anything.


def from_text(text: str) -> list[Source]:
    return [Source("the text", lambda: io.BytesIO(text.encode(errors="replace")))]


def from_path(path: Path) -> list[Source]:
    try:
        if not path.is_dir():
            return [_file(path, optional=False)]
        found = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
        return [_file(found[name], optional=True) for name in _logs_among(str(path), found)]
    except OSError as error:
        raise UnreadableInput(f"cannot read {path}: {error.strerror}") from error


def _logs_among(folder: str, names: Iterable[str]) -> list[str]:
    """In the order of their numbers."""
    logs = [name for name in names if not _NO_LOGS.search(name)]
    if not logs:
        raise UnreadableInput(f"{folder} holds no log")
    return sorted(logs, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(12), name))


def _from_archive(name: str, content: bytes) -> list[Source]:
    files = archives.files(name, content)
    return [
        Source(f"{name}/{path}", functools.partial(io.BytesIO, files[path]), optional=True)
        for path in _logs_among(name, files)
    ]


def _file(path: Path, optional: bool) -> Source:
    return Source(str(path), lambda: path.open("rb"), path.stat().st_size, optional)


class _Findings:
    def __init__(self) -> None:
        self.saved: list[Evidence] = []
        self.dumps: list[dumps.Dump] = []
        self.events: dict[int, list[Event]] = defaultdict(list)  # By attempt.
        self.logs: list[reader.Log] = []
        self.last_verdict: dict[str, Any] | None = None
        self.timelines: dict[str, list[timeline.Event]] = {}

    def add_each(self, sources: Sequence[Source], advance: Callable[[int], object]) -> None:
        """A folder's other files and a quiet rank's empty log are skipped, unless that is all."""
        problems = []
        for source in sources:
            try:
                self._add(source, advance)
            except OSError as error:
                raise UnreadableInput(f"cannot read {source.name}: {error.strerror}") from error
            except UnreadableInput as problem:
                may_pass = source.optional or isinstance(problem, EmptyInput)
                if isinstance(problem, _Refused) or not may_pass:
                    raise
                problems.append(problem)
        if len(problems) == len(sources):
            raise problems[0]

    def _add(self, source: Source, advance: Callable[[int], object]) -> None:
        with source.open() as stream:
            chunks = decoding.unpacked(stream, source.name, advance)
            head = next(chunks, b"")
            if _TIMELINE.match(head):
                self._add_timeline(source.name, _whole(source.name, head, chunks))
            elif _is_stored(head):
                self._add_stored(source.name, _whole(source.name, head, chunks))
            elif dumps.is_dump(head):
                self.dumps.append(dumps.read(source.name, _whole(source.name, head, chunks)))
            elif archives.is_archive(head) and not source.optional:
                inside = _from_archive(source.name, _whole(source.name, head, chunks))
                self.add_each(inside, lambda _: None)
            elif documents.is_notebook(head):
                outputs = documents.of_notebook(source.name, _whole(source.name, head, chunks))
                self._add_log(f"{source.name} (outputs)", outputs, iter(()))
            elif documents.is_table(head):
                messages = documents.of_table(source.name, _whole(source.name, head, chunks))
                self._add_log(f"{source.name} (messages)", messages, iter(()))
            else:
                self._add_log(source.name, head, chunks)

    def _add_stored(self, name: str, content: bytes) -> None:
        """A file of a run folder: an incident's evidence, or the verdict."""
        from unhang.evidence import stored  # msgspec is slow to import, and no log needs it.

        try:
            document = dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            if _EVIDENCE.search(content):
                raise _Refused(f"cannot read {name}: it is damaged") from error
            raise UnreadableInput(f"{name} is a damaged verdict") from error
        if "cause" in document and document.get("format") == stored.FORMAT:
            # A job has ended well only if it has on every node.
            if self.last_verdict is None or self.last_verdict["cause"] == "none":
                self.last_verdict = document
            return
        try:
            self.saved.append(stored.loads(content.decode("utf-8-sig", "replace")))
        except stored.UnreadableEvidence as error:
            raise _Refused(f"cannot read {name}: {error}") from error

    def _add_timeline(self, name: str, content: bytes) -> None:
        try:
            self.timelines[name] = timeline.parse(content)
        except timeline.NewerFormat as error:
            raise _Refused(f"cannot read {name}: {error}") from error

    def _add_log(self, name: str, head: bytes, rest: Iterator[bytes]) -> None:
        log = reader.read(name, decoding.as_utf8(head, rest, name))
        if not log.has_text:
            raise EmptyInput(f"{name} is empty")
        self.logs.append(log)
        path = name.replace("\\", "/")
        folder, named = _TORCHRUN_FOLDER.search(path), _RANK_IN_NAME.search(f"/{path}")
        for event in log.events:
            if folder and event.local_rank is None:
                event.local_rank = int(folder[2])
            elif named and event.rank is None and not event.from_launcher:
                event.rank = int(named[1] or named[2])
        for number, events in enumerate(attempts.split(log), int(folder[1]) if folder else 0):
            self.events[number] += events

    def from_logs(self) -> list[Evidence]:
        setting = next((log.setting for log in self.logs if log.setting), None)
        limits = (_ABRIDGED,) if any(log.is_abridged for log in self.logs) else ()
        variables = {name: value for log in self.logs for name, value in log.variables.items()}
        host = Host(setting, environment=variables)
        found = [assembly.evidence(self.events[n], host) for n in sorted(self.events)]
        found = found or [Evidence(is_partial=True)] * bool(self.logs)
        return [dataclasses.replace(evidence, limits=limits) for evidence in found]


class _Refused(UnreadableInput):
    """Not to be passed over, even in a folder."""


@dataclass(frozen=True)
class Reading:
    attempts: list[Evidence]
    recorded: Evidence | None  # From Flight Recorder dumps, which belong to the last attempt.
    ended_well: Evidence | None  # If a run folder's verdict.json says so.
    is_saved: bool
    events: Sequence[timeline.Event] = ()
    warnings: object = ()  # As verdict.json has them.


def read(sources: Sequence[Source], advance: Callable[[int], object]) -> Reading:
    findings = _Findings()
    findings.add_each(sources, advance)
    found = merging.of_one_job(findings.saved) or findings.from_logs()
    last, ended_well = findings.last_verdict or {}, None
    if last.get("cause") == "none":
        limits, skipped = (tuple(last.get(name, ())) for name in ("limits", "skipped_samples"))
        ended_well = Evidence(limits=limits, skipped=skipped)
    recorded = dumps.evidence(findings.dumps) if findings.dumps else None
    # That of rank 0's node has the shortest name.
    events = timeline.last_run(
        findings.timelines.get(min(findings.timelines, key=len, default=""), [])
    )
    return Reading(found, recorded, ended_well, bool(findings.saved), events, last.get("warnings"))


def _is_stored(head: bytes) -> bool:
    """Also after an edit: read as a log, an incident would show no failure."""
    if _STORED.match(head):
        return b'"evidence"' in head
    return bool(_EVIDENCE.search(head, 0, 200)) and b'"processes"' in head


def _whole(name: str, head: bytes, rest: Iterator[bytes]) -> bytes:
    parts = list(itertools.islice(rest, _LARGEST_DOCUMENT // decoding.CHUNK_BYTES))
    if next(rest, None) is not None:
        raise UnreadableInput(f"{name} is over 256 MB, too large for anything but a plain log")
    return b"".join([head, *parts])
