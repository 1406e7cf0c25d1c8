"""One process of the job, as its probe describes it."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import signal
import socket
import struct
import time
from collections import deque
from typing import Any

from unhang.collect import faultdump, procfs, source
from unhang.collect.live import echoes, formats
from unhang.collect.live.last_words import LastWords
from unhang.collect.live.writes import OpenWrites
from unhang.evidence.facts import Frame, Stack
from unhang.probe import layout

Body = formats.Body

_ERRORS_KEPT = 8
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_DUMP_BYTES = 1 << 20
_SHUTDOWN_CPU_S = 4


class Peer:
    def __init__(self, connection: socket.socket, pid: int, cgroups: str) -> None:
        self.connection: socket.socket | None = connection
        self.pid = pid
        self.cgroups = cgroups
        self.ancestors = procfs.ancestors(pid)
        self.began_at = self.progressed_at = time.time()
        self.told: dict[str, Body] = {}  # The latest message of each kind.
        self.errors: deque[Body] = deque(maxlen=_ERRORS_KEPT)
        self.loaders: dict[int, Body] = {}
        self.imports: list[Body] = []  # Of libraries, under --standby.
        self.cells: dict[str, int] = {}
        self.stacks: dict[int, Stack] = {}  # Those that it has sampled, by their numbers.
        self.worker_id: int | None = None
        self.map = bytes(layout.MAP_BYTES)
        self.unanswered = 0
        self.descriptors: tuple[int | None, int | None] = None, None
        self.ended_at: float | None = None
        self.reaped_at = math.inf  # Its parent may notice its death before we do.
        self.wait_status: int | None = None
        self.crash: faultdump.Dump | None = None
        self.last_words = LastWords()
        self.record_asked_at: float | None = None  # When another rank was aborted.
        self.unharmed_at: float | None = None  # When another rank had been killed.
        self.oom_killed = False
        self.is_replaced = False  # By unhang's loader, which has gone on without it.
        self.is_dismissed = False  # Its loader has ended it, so its death says nothing.
        self.last_place: list[Any] = []  # Where it asked to exit, or was when its loader ended it.
        self.echo: int | None = None  # The file that the job gave to faulthandler.
        self.writes = OpenWrites(pid)
        self._is_running, self._shutdown_began_s = False, math.inf  # In CPU time.
        self._memfd: int | None = None
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    @property
    def alive(self) -> bool:
        return self.ended_at is None

    @property
    def has_given_record(self) -> bool:
        return bool(
            self.told.get("collectives", {}).get("at", 0) >= (self.record_asked_at or math.inf)
        )

    @property
    def slots(self) -> memoryview:
        return memoryview(self.map).cast("q")

    @property
    def group(self) -> Body:
        """Its rank and world size, once it has joined or while it waits to."""
        found: Body = self.told.get("joined") or self.told.get("threads", {}).get("call", {})
        return found

    @property
    def gpu(self) -> Body:
        """Its report of its GPU, which follows that of its threads. Empty until it has come."""
        report = self.told.get("gpu", {"at": 0})
        earlier = (self.told.get(kind, report)["at"] for kind in ("threads", "collectives"))
        return report if 0 < report["at"] >= max(earlier) else {}

    def receive(self) -> tuple[str, Body] | None:
        """The next message. Raises BlockingIOError when there is none yet; None at the end."""
        assert self.connection is not None
        try:
            data, files, _, _ = socket.recv_fds(self.connection, layout.MESSAGE_BYTES, 1)
        except ConnectionResetError:
            # It died with a request unread. What it had sent before is still to come.
            return "reset", {}
        except BlockingIOError:
            raise
        except OSError:
            return None
        kind, body = formats.decode(data) or ("damaged", {})
        self._take_file(kind, body, files[0] if files else None)
        if not data:
            return None
        self._note(kind, body)
        return kind, body

    def _take_file(self, kind: str, body: Body, file: int | None) -> None:
        if file is not None:
            os.set_inheritable(file, False)  # The next attempt inherits our descriptors.
        if kind == "echo":
            file, self.echo = self.echo, file
        elif kind == "hello" and self._memfd is None:
            file, self._memfd = None, self._open_map(body) if file is None else file
        if file is not None:
            echoes.close(file)

    def _open_map(self, hello: Body) -> int | None:
        """The probe passes no file while too many wait unread."""
        number, *identity = hello.get("memfd", (-1,))
        path = f"/proc/{self.pid}/fd/{number}"
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(("/memfd:", "/dev/shm/#")):
                file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                status = os.fstat(file)
                if [status.st_dev, status.st_ino] == identity:
                    return file
                os.close(file)
        return None

    @property
    def has_map(self) -> bool:
        return self._memfd is not None

    def _note(self, kind: str, body: Body) -> None:
        self.told[kind] = body
        if kind == "loader":
            self.loaders[body["row"]] = body
        elif kind == "cell":
            self.cells[body["file"]] = body["number"]
            source.remember_cell(body["file"], body.pop("text", ""))
        elif kind == "sampled":
            self.stacks[body["number"] % layout.STACKS_KEPT] = tuple(
                Frame(*f) for f in body["frames"]
            )
        elif kind == "import" and body["number"] == len(self.imports):  # None after a lost one.
            self.imports.append(body)
        elif kind == "answered":
            self.unanswered = max(self.unanswered - 1, 0)
        elif kind == "joined":
            self.told.pop("left", None)
        elif kind == "exiting":
            self.last_place = body.get("frames", [])
            self.count_descriptors()

    def ask(self, request: bytes) -> None:
        """A process that has yet to answer the last request is not asked again."""
        if self.connection is not None and "answering" in self.told and not self.unanswered:
            with contextlib.suppress(OSError):
                self.connection.send(request, socket.MSG_NOSIGNAL)
                self.unanswered += 1

    @property
    def probe_thread(self) -> int:
        return int(self.told.get("answering", {}).get("tid", 0))

    def is_about_to_answer(self) -> bool:
        """Its probe's thread is at work, or waits only for a CPU."""
        status = procfs.status(f"{self.pid}/task/{self.probe_thread}")
        return status is not None and status.state == "R"

    def is_busy_shutting_down(self) -> bool:
        """Python needs seconds of CPU time to unload torch, and on a busy host that takes long."""
        status = procfs.status(self.pid) if self.alive and "finalizing" in self.told else None
        if status is None:
            return False
        was_running, self._is_running = self._is_running, status.state == "R"
        self._shutdown_began_s = min(self._shutdown_began_s, status.cpu_s)
        is_early = status.cpu_s - self._shutdown_began_s < _SHUTDOWN_CPU_S
        return was_running and self._is_running and is_early

    def read_map(self) -> None:
        if data := self._read(layout.MAP_BYTES, 0):
            self.map = data.ljust(layout.MAP_BYTES, b"\0")

    def _read(self, size: int, offset: int) -> bytes:
        with contextlib.suppress(OSError):
            return b"" if self._memfd is None else os.pread(self._memfd, size, offset)
        return b""

    def count_descriptors(self) -> None:
        """Keeps the highest count, since unwinding from an error closes many."""
        count, limit = procfs.descriptors(self.pid)
        if limit is not None:
            self.descriptors = max(count or 0, self.descriptors[0] or 0), limit

    def written(self) -> bytes:
        """What faulthandler has written so far."""
        return self._read(_DUMP_BYTES, layout.MAP_BYTES)

    def has_died(self) -> bool:
        """For a process whose connection has closed, which an exec or a close() also does."""
        status = procfs.status(self.pid)
        if status is not None and status.dying and status.exit_status:
            self.wait_status = status.exit_status  # Also 0 when we may not read it.
        return status is None or status.dying

    def note_if_unharmed(self) -> None:
        """A killed process can take a second to die, but shows the signal at once."""
        now, is_killed = time.time(), signal.SIGKILL in procfs.signal_set(self.pid, "ShdPnd")
        if not is_killed and (status := procfs.status(self.pid)) and not status.dying:
            self.unharmed_at = now

    def ask_kernel_for_status(self) -> None:
        """For a child of a shell, which tells us nothing. Linux 6.15 and later remember it."""
        if self.wait_status is None and self._pidfd is not None:
            info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
                mask, status = struct.unpack("Q52xi", info)
                self.wait_status = status if mask & _PIDFD_INFO_EXIT else None

    def release(self) -> None:
        for descriptor in (self._memfd, self._pidfd):
            if descriptor is not None:
                os.close(descriptor)
        if self.echo is not None:
            echoes.close(self.echo)
        self._memfd = self._pidfd = self.echo = None
