"""The run folder: the current verdict, and the evidence behind each incident."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from unhang.collect.background import Background
from unhang.diagnose.verdict import Verdict
from unhang.evidence import stored
from unhang.evidence.facts import Evidence

_INCIDENTS_KEPT, _WRITES_WAITING = 20, 128
_INCIDENT = re.compile(r"incident-(\d+)(?:-rank\d+)?\.json")
_OURS = re.compile(rf"{_INCIDENT.pattern}|verdict\.json|timeline(-rank\d+)?\.jsonl|\.nodes")


def replace_file(path: Path, content: bytes) -> None:
    """Atomically, also when supervisors on several hosts write the same file."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _default_name() -> str:
    """The tasks of one Slurm step get the same."""
    job, step, requeues = (os.getenv(f"SLURM_{n}") for n in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    if f"{job}{step}{requeues or 0}".isdecimal():
        return f"slurm-{job}.{step}" + (f"-{requeues}" if requeues else "")
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


class RunFolder:
    """No failure to write ever raises or blocks. The first one is passed to `warn`."""

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self.path = path or Path(".unhang", _default_name())
        self._warn: Callable[[str], None] | None = warn
        self._first = self._incident = 1
        self._in_use = False
        self._attempts: list[Verdict] = []
        self._latest: Verdict | None = None
        self._warnings: tuple[Verdict, ...] = ()
        self._kept: set[int] = set()
        self._writer = Background()
        # If the folder falls behind, it is the oldest that are dropped.
        self._unwritten: deque[Callable[[], None]] = deque(maxlen=_WRITES_WAITING)
        self._writer.submit(lambda: self._try(lambda: self._create(hidden_from_git=path is None)))

    def save(self, verdict: Verdict, evidence: Evidence | None) -> None:
        """An incident lasts from one verdict of "none" to the next, and has one file."""
        if self._attempts:
            verdict = dataclasses.replace(verdict, attempts=(*self._attempts, verdict))
        self._latest = verdict = dataclasses.replace(verdict, warnings=self._warnings)
        self.later(lambda: self._save(verdict, evidence))

    def save_warnings(self, warnings: tuple[Verdict, ...]) -> None:
        """They stay in every later verdict."""
        self._warnings = warnings
        if self._latest is not None:
            verdict = dataclasses.replace(self._latest, warnings=warnings)
            self.later(lambda: self._write_verdict(verdict))

    def leave_attempt(self, verdict: Verdict) -> None:
        """Its verdict and its evidence stay, however many follow."""
        self._attempts.append(verdict)
        self.later(lambda: self._kept.add(self._incident))

    def close(self, seconds: float) -> None:
        if not self._writer.drain(seconds):
            self._failed("it does not answer")

    def later(self, write: Callable[[], None]) -> None:
        """In the folder's thread, after what was given before."""
        self._unwritten.append(write)
        self._writer.submit(self._catch_up)

    def _catch_up(self) -> None:
        while self._unwritten:
            self._try(self._unwritten.popleft())

    def _try(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._failed(error.strerror)

    def _create(self, hidden_from_git: bool) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        names = os.listdir(self.path)
        numbers = [int(match[1]) for match in map(_INCIDENT.fullmatch, names) if match]
        self._first = self._incident = max(numbers, default=0) + 1
        # A folder that holds anything else is not ours to change.
        if all(map(_OURS.fullmatch, names)):
            with contextlib.suppress(OSError):
                self.path.chmod(0o700)
        if hidden_from_git and not (self.path.parent / ".gitignore").exists():
            (self.path.parent / ".gitignore").write_text("*\n")

    def _write_verdict(self, verdict: Verdict) -> None:
        replace_file(self.path / "verdict.json", verdict.to_json().encode())

    def _save(self, verdict: Verdict, evidence: Evidence | None) -> None:
        self._try(lambda: self._write_verdict(verdict))
        if verdict.cause == "none":
            self._incident += self._in_use
            self._in_use = False
        elif evidence is not None:
            self._in_use = True
            node = f"-rank{evidence.node}" if evidence.node else ""
            path = self.path / f"incident-{self._incident}{node}.json"
            replace_file(path, stored.dumps(evidence).encode())
            if (old := self._incident - _INCIDENTS_KEPT) > self._first and old not in self._kept:
                (self.path / f"incident-{old}{node}.json").unlink(missing_ok=True)

    def _failed(self, reason: str | None) -> None:
        warn, self._warn = self._warn, None
        if warn is not None:
            warn(f"cannot write to {self.path}: {reason}. Verdicts go to this terminal only.")
