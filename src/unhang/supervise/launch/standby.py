"""Keeps the next attempt ready: the command is started ahead, and held before its first line."""

from __future__ import annotations

import contextlib
import marshal
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable

import psutil

from unhang.collect import procfs
from unhang.collect.live.job import LiveJob
from unhang.collect.live.peer import Peer
from unhang.diagnose import wording
from unhang.probe import layout
from unhang.supervise.launch import teardown
from unhang.supervise.launch.command import Command
from unhang.supervise.policy import standby
from unhang.supervise.policy.standby import Interpreter
from unhang.supervise.policy.timing import TIMING

_LONGEST_IMPORT_S = 60
_MOST_DEATHS = 3  # A signal to the whole job ends it too, though the job may live on.
_NO_PYTHON = "the command is not Python itself, and what goes before that would run early"


class Standby:
    def __init__(self, command: Command, job: LiveJob, note: Callable[[str], None]) -> None:
        self._command, self._job, self._note = command, job, note
        self._pid: int | None = None
        self._socket: socket.socket | None = None
        self._said: set[str] = set()
        self._refused: dict[str, str] = {}
        self._size = 0  # How many interpreters have been planned for.
        self._deaths = 0
        self._is_measured = self._is_late = False
        self._stated_bytes = 0
        self._learnt, self._learnt_at = (0, 0), time.monotonic()
        self._why_cold = ""

    @property
    def pids(self) -> set[int]:
        return {self._pid, *procfs.descendants(self._pid)} if self._pid else set()

    @property
    def root(self) -> list[int]:
        return [self._pid] if self._pid else []

    def tick(self, has_stepped: bool, is_wanted: bool) -> None:
        """It `is_wanted` while the job runs well and has a restart left."""
        self._pass_on_news()
        is_wanted = is_wanted and teardown.is_alive(self._command.pid)
        root = self._interpreter() if is_wanted else None
        members = list(root.with_descendants()) if root else []
        modules = sum(peer.slots[layout.IMPORTS] for peer in self._job.parts if peer.alive)
        learnt, now = (len(members), modules), time.monotonic()
        # Until the command's own report has come, only another Python's shows a wrapper.
        is_known = root is not None or any(p.alive and "launch" in p.told for p in self._job.parts)
        if learnt != self._learnt:
            self._learnt, self._learnt_at = learnt, now
        is_settled = has_stepped or self._are_imports_over(now - self._learnt_at)
        if has_stepped and not self._is_late:
            # A plan that was made before lacks the last imports.
            self._is_late, self._size = True, 0
            self._end_those_left_over()
        if is_wanted and is_known and is_settled and max(len(members), 1) > self._size:
            self._size = max(len(members), 1)
            self._prepare(root)
        self._state_memory()

    def reaped(self, pid: int, status: int) -> None:
        if pid != self._pid:
            return
        self._pid, self._deaths = None, self._deaths + 1
        self.stop()
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL:
            self._go_cold("the standby was killed, perhaps for want of memory")
        elif self._deaths >= _MOST_DEATHS:
            self._go_cold("the standby keeps ending by itself")
        else:
            self._size = 0

    def release(self) -> bool:
        """Make it the command. False if the attempt has to start cold."""
        pid, is_released = self._pid, False
        order = {"variables": self._command.environment(), "folder": os.getcwd()}
        if pid is not None and self._socket is not None:
            with contextlib.suppress(OSError):
                data = marshal.dumps({**order, "numbers": [], "has_own_session": False})
                self._socket.send(data, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                os.kill(pid, signal.SIGCONT)
                self._command.adopt(pid)
                self._pid, is_released = None, True
        if not (is_released or self._why_cold):
            self._note("this attempt starts cold: no standby had been made.")
        self.stop()
        self._learnt_at = time.monotonic()
        self._size, self._deaths, self._is_late, self._why_cold = 0, 0, False, ""
        return is_released

    def stop(self) -> None:
        self._pass_on_news()
        if self._socket is not None:
            self._socket.close()
        if pids := self.pids:
            teardown.kill_and_wait(pids)
        self._pid = self._socket = None

    def _are_imports_over(self, quiet_s: float) -> bool:
        """On a busy host or a slow disk, one native library can take many seconds to load."""
        statuses = (procfs.status(peer.pid) for peer in self._job.parts if peer.alive)
        if quiet_s > TIMING.imports_over_s and quiet_s < _LONGEST_IMPORT_S:
            return not any(status and status.state in "RD" for status in statuses)
        return quiet_s > TIMING.imports_over_s

    def _interpreter(self) -> Interpreter | None:
        parts = self._job.parts
        known = [peer for peer in parts if peer.alive and "launch" in peer.told]

        def interpreter(peer: Peer) -> Interpreter:
            own = (child for child in known if child.ancestors[:1] == [peer.pid])
            children = (it for it in own if parts[it].trains or parts[it].role == "launcher")
            return Interpreter(
                peer.told["launch"], tuple(peer.imports), tuple(map(interpreter, children))
            )

        return next((interpreter(peer) for peer in known if peer.pid == self._command.pid), None)

    def _prepare(self, root: Interpreter | None) -> None:
        self.stop()
        words = self._command.words
        if root is None or not standby.is_the_command(root, words, shutil.which(words[0]) or ""):
            self._go_cold(_NO_PYTHON)
            return
        needed, free = standby.memory_needed(root), self._job.hub.host.free_memory()
        if free < 2 * needed:
            sizes = wording.size(needed), wording.size(free)
            self._go_cold("a standby would take {}, and only {} is free".format(*sizes))
            return
        plan, obstacles = standby.plan(root, self._refused)
        self._note_obstacles(obstacles)
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with theirs, open(layout.anonymous_file(), "wb") as file:
                marshal.dump(plan, file)
                file.flush()
                self._pid = self._command.start_held(theirs.fileno(), file.fileno())
            self._why_cold, self._is_measured = "", False
        except OSError as error:
            self._go_cold(f"the standby could not be started: {error.strerror}")

    def _go_cold(self, reason: str) -> None:
        self._why_cold = reason
        self._say(f"--standby: a restart will start cold, since {reason}.")

    def _note_obstacles(self, obstacles: dict[str, str]) -> None:
        for name, reason in obstacles.items():
            self._say(f"--standby: {name} and what follows it will be imported cold: {reason}.")

    def _pass_on_news(self) -> None:
        news = self._job.hub.standby_news
        while news:
            kind, body = news.popleft()
            if kind == "obstacle":
                self._refused[body["name"]] = body["reason"]
                self._note_obstacles({body["name"]: body["reason"]})
            elif kind == "cold":
                self._say(f"--standby: a process starts cold: {body['reason']}.")
            else:
                self._say(
                    f"--standby: {body['reason']}. That module was loaded with the old value. If "
                    "that matters, leave --standby out."
                )

    def _end_those_left_over(self) -> None:
        """The launcher has started its ranks by now, and has not asked for these."""
        if left := self._job.hub.held_pids() - self.pids:
            teardown.kill(left)
            self._say("--standby: a process has started cold: its command line was another one.")

    def _state_memory(self) -> None:
        ready = [peer.pid for peer in self._job.hub.held if "held" in peer.told]
        if self._pid and len(ready) == self._size and not self._is_measured:
            self._is_measured, held = True, 0
            for pid in ready:
                with contextlib.suppress(psutil.Error):
                    held += psutil.Process(pid).memory_full_info().uss
            count = "1 interpreter" if len(ready) == 1 else f"{len(ready)} interpreters"
            if held >= 1.5 * self._stated_bytes:  # The first may have lacked the last imports.
                self._stated_bytes = max(held, 1)
                self._note(f"the standby is ready: {count}, with {wording.size(held)} of memory.")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._note(text)
