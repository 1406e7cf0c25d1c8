"""Answers `unhang top`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections import deque
from pathlib import Path

from unhang.collect.background import Background
from unhang.diagnose import wording
from unhang.evidence import status, stored
from unhang.supervise.cluster.node import Node
from unhang.supervise.output.run_folder import replace_file
from unhang.supervise.output.vitals import Vitals
from unhang.supervise.policy.state import State

_WATCHED_FOR_S, _CLOSE_S, _INCIDENTS = 5, 0.5, 20


class StatusFile:
    def __init__(self, vitals: Vitals, folder: Path) -> None:
        self._vitals, self._folder, self._files = vitals, folder, Background()
        self._path = folder / f"{status.PREFIX}{os.urandom(4).hex()}"
        self._incidents: deque[str] = deque(maxlen=_INCIDENTS)
        self._cause = "none"
        self._served_at = self._watched_at = -math.inf
        self._knock: bytes | None = None
        self._serial = 0

    @property
    def is_watched(self) -> bool:
        return time.monotonic() - self._watched_at < _WATCHED_FOR_S

    def tick(self, state: State, node: Node | None) -> None:
        now, verdict = time.monotonic(), state.verdict
        if verdict.cause not in (self._cause, "none") and state.adopted is None:
            self.note(f"{verdict.summary} ({verdict.cause})")
        self._cause = verdict.cause
        if now - self._served_at >= 1 and self._files.is_idle:
            self._served_at = now
            self._files.submit(self._look_for_a_viewer)
            if self.is_watched:
                self._serve(state, is_led=node is not None and node.member.is_led)

    def close(self) -> None:
        if self._serial:
            self._files.submit(self._path.unlink)
            self._files.drain(_CLOSE_S)

    def note(self, text: str) -> None:
        self._incidents.append(f"{time.strftime('%H:%M:%S')} {text}")

    def _serve(self, state: State, is_led: bool) -> None:
        self._serial += 1
        paused_s = state.pace.stalled_s(time.monotonic())
        news = status.Status(
            self._serial,
            self._vitals.statuses(),
            tuple(self._incidents),
            progress="" if is_led else wording.progress(state.progress, paused_s),
        )
        content = json.dumps(stored.plain(news)).encode()
        self._files.submit(lambda: replace_file(self._path, content))

    def _look_for_a_viewer(self) -> None:
        with contextlib.suppress(OSError):
            knock = (self._folder / status.WATCHED).read_bytes()
            if knock != self._knock:
                self._knock, self._watched_at = knock, time.monotonic()
