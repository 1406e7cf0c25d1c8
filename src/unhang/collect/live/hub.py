"""Accepts the job's processes as they start, takes their messages, and notices their deaths."""

from __future__ import annotations

import math
import os
import resource
import selectors
import signal
import socket
import struct
import time
from collections import deque
from collections.abc import Callable

from unhang.collect import faultdump, procfs
from unhang.collect.background import Background
from unhang.collect.host import HostWatch
from unhang.collect.live import echoes, last_words
from unhang.collect.live.checkpoints import Checkpoints
from unhang.collect.live.peer import Body, Peer
from unhang.probe import layout

_MESSAGES_A_TURN = 200  # A process that floods us must not starve the others.
_BACKLOG = 4096
_SPARE_DESCRIPTORS = 16  # For /proc, the run folder and py-spy.
_STATUS_WAIT_S = 5
_FILE_WAIT_S = 1
_SKIPS_KEPT = 10_000
_ABOUT_A_CHILD = ("reaped", "dismissed", "replaced", "lost")
_LIMITS = {
    "limit": "This version of torch hides its {cannot_see} from unhang.",
    "blocking wait": (
        "{variable} turns NCCL's watchdog off, so the Flight Recorder cannot be read. unhang can "
        "count collectives, but not compare them between ranks."
    ),
    "too large": "A process's report of its {kind} was too large to send, and is left out.",
    "unchecked": "--check-finite cannot read this job's losses or weights, and has stopped.",
    "unrecorded": (
        "{variable} turns torch's Flight Recorder off. Collectives still count as progress, but "
        "unhang cannot compare them between ranks, or prove a deadlock from them."
    ),
}


class Hub:
    def __init__(self) -> None:
        # An abstract Unix socket: no port, no file to clean up, and no disk that could be full.
        self.address = f"unhang-{os.getpid()}-{int(time.time())}-{os.urandom(8).hex()}"
        self.host = HostWatch()
        self.peers: list[Peer] = []
        self.held: list[Peer] = []  # The standby's, which are no part of the job yet.
        self.standby_news: deque[tuple[str, Body]] = deque(maxlen=_MESSAGES_A_TURN)
        self.limits: dict[str, None] = {}
        self.skipped: dict[str, None] = {}  # The repr of each key.
        self.checkpoints = Checkpoints()
        self.reached = False  # Whether any probe has ever connected.
        self.changes = 0  # Grows whenever a process starts, fails or ends.
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.address)
        self._listener.listen(_BACKLOG)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._worker_ids: deque[tuple[int, int]] = deque(maxlen=1024)
        self._about_children: deque[tuple[str, Body]] = deque()
        self._echoes = echoes.Echoes()
        self._reader = Background()
        self._handlers: dict[str, Callable[[Peer, Body], None]] = {
            "hello": self._note_hello,
            "released": self._note_release,
            "workers": self._note_workers,
            "error": self._note_error,
            "skipped": self._note_skip,
            "checkpoint": lambda _, body: self.checkpoints.announce(body["at"], body["steps"]),
            "wrote": lambda peer, body: peer.writes.add(body),
            "read": lambda peer, body: self.checkpoints.note_read(peer, body["path"], body["at"]),
        }

    def wake_on(self, descriptor: int) -> None:
        """Make `pump` return when something is written to this pipe."""
        self._selector.register(descriptor, selectors.EVENT_READ)

    def pump(self, timeout: float) -> bool:
        """Wait for messages and take them in. True when there were any."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if key.fileobj is self._listener:
                self._accept()
            elif key.data is None:
                os.read(key.fd, 4096)
            else:
                self._drain(key.data)
        if self._about_children:
            self._accept()  # A short-lived child may still be waiting to be accepted.
        while self._about_children:
            self._note_fate(*self._about_children.popleft())
        return bool(ready)

    def held_pids(self) -> set[int]:
        return {peer.pid for peer in self.held}

    def refresh(self) -> None:
        for peer in self.peers:
            if peer.alive:
                peer.read_map()
                self._note_writes(peer, peer.writes.take_finished())
                if peer.connection is None and peer.has_died():
                    self._bury(peer)
            else:
                peer.ask_kernel_for_status()
                waited = time.time() - (peer.ended_at or 0) > _STATUS_WAIT_S
                if peer.wait_status is not None or waited:
                    peer.release()

    def reaped(self, pid: int, status: int, at: float = math.inf) -> None:
        """`pid` is as the process's parent knows it."""
        if peer := self._known_as(pid):
            peer.wait_status, peer.reaped_at = status, at
            peer.ended_at = peer.ended_at and min(peer.ended_at, at)
            self.changes += 1

    def forget(self, peers: list[Peer]) -> None:
        for peer in peers:
            self._hang_up(peer)
            self._note_writes(peer, peer.writes.take_last())
            peer.release()
            (self.held if peer in self.held else self.peers).remove(peer)

    def close(self) -> None:
        self.forget([*self.peers, *self.held])
        self._listener.close()
        self._echoes.wait(_FILE_WAIT_S)

    def _known_as(self, pid: int) -> Peer | None:
        known = (peer for peer in reversed(self.peers) if "hello" in peer.told)
        return next((peer for peer in known if peer.told["hello"]["pid"] == pid), None)

    def _accept(self) -> None:
        for _ in range(_BACKLOG):
            has_room = self._has_room() or self._make_room()
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            if has_room:
                self._admit(connection)
            else:
                connection.close()  # The process goes on, as one that the probe has not reached.

    def _has_room(self) -> bool:
        try:
            lowest_free = os.dup(self._listener.fileno())
        except OSError:
            return False
        os.close(lowest_free)
        return lowest_free + _SPARE_DESCRIPTORS < resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def _make_room(self) -> bool:
        """After we have stood still, thousands that have come and gone may wait to be accepted."""
        for peer in self.peers:
            if not peer.alive:
                peer.release()
        return self._has_room()

    def _admit(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        peer = Peer(connection, pid, self.host.follow(pid))
        if uid != os.getuid() and not _descends_from_us(peer):
            connection.close()
            peer.release()
            return
        known = [*self.peers, *self.held]
        self.forget([old for old in known if old.pid == pid and old.alive])  # An exec.
        connection.setblocking(False)
        self.reached = True
        self.peers.append(peer)
        self._selector.register(connection, selectors.EVENT_READ, peer)
        self._drain(peer)

    def _drain(self, peer: Peer) -> None:
        for _ in range(_MESSAGES_A_TURN):
            try:
                message = peer.receive() if peer.connection is not None else None
            except BlockingIOError:
                return
            if message is None:
                self._hang_up(peer)
                if peer in self.held:
                    self.forget([peer])
                elif peer.alive and peer.has_died():
                    self._bury(peer)
                return
            self._act_on(peer, *message)

    def _act_on(self, peer: Peer, kind: str, body: Body) -> None:
        if kind in self._handlers:
            self._handlers[kind](peer, body)
        elif kind in _ABOUT_A_CHILD:
            self._about_children.append((kind, body))
        elif kind in ("cold", "stale", "obstacle"):
            self.standby_news.append((kind, body))
        elif kind in _LIMITS:
            self.limits[_LIMITS[kind].format_map(body)] = None
        elif kind in ("exiting", "joined", "finalizing"):
            self.changes += 1

    def _note_hello(self, peer: Peer, body: Body) -> None:
        above = {body["parent"], *peer.ancestors[:1]}
        for parent in [other for other in self.held if other.pid in above]:
            self._drain(parent)  # It may have been released.
        if body.get("held") or any(other.pid in above for other in self.held):
            self.peers.remove(peer)
            self.held.append(peer)
            return
        self.changes += 1
        # By the time that we accept it, a rank that began beside it may be dead already.
        peer.began_at = min(peer.began_at, body["at"])
        self._find_ancestors(peer, body["parent"])
        self._number_workers()
        if not peer.has_map and not peer.has_died():
            self._hang_up(peer)  # With its counters out of sight, it would seem to stand still.

    def _note_release(self, peer: Peer, body: Body) -> None:
        """Its parent was released before it, and we may not have read that yet."""
        for parent in [other for other in self.held if other.pid in peer.ancestors]:
            self._drain(parent)
        if peer in self.held:
            self.held.remove(peer)
            self.peers.append(peer)
        peer.told["hello"]["variables"] = body["variables"]
        peer.began_at = peer.progressed_at = body["at"]
        self.changes += 1

    def _note_workers(self, _peer: Peer, body: Body) -> None:
        pids = enumerate(body["pids"], body.get("first", 0))
        self._worker_ids.extend((pid, number) for number, pid in pids)
        self._number_workers()

    def _note_error(self, peer: Peer, body: Body) -> None:
        (self._known_as(body.get("pid", 0)) or peer).errors.append(body)

    def _note_skip(self, _peer: Peer, body: Body) -> None:
        if len(self.skipped) < _SKIPS_KEPT:
            self.skipped[body["key"]] = None

    def _note_writes(self, peer: Peer, writes: list[Body]) -> None:
        if "checkpointer" not in peer.told:  # That one says itself when a checkpoint is whole.
            for each in writes:
                self.checkpoints.note_write(
                    peer, each["path"], each["how"], each["at"], each["steps"]
                )

    def _find_ancestors(self, peer: Peer, parent_pid: int) -> None:
        """/proc knows none for a process that has died, or been orphaned, before we came to it."""
        if not peer.ancestors and (parent := self._known_as(parent_pid)):
            peer.ancestors = [parent.pid, *parent.ancestors]

    def _note_fate(self, kind: str, body: Body) -> None:
        """The loader replaces a worker at once, and may give up on its batch much later."""
        child = self._known_as(body["pid"])
        if child is None:
            return
        if kind == "reaped":
            self.reaped(body["pid"], body["status"], body["at"])
        elif kind == "dismissed":
            child.is_dismissed = True
        else:
            child.is_replaced = kind == "replaced"
        if kind == "lost" and not body["died"]:
            child.wait_status, child.last_place = 0, body["stack"]  # Its SIGKILL was ours.
        elif kind == "lost" and faultdump.FATAL in body["dump"]:
            child.crash = faultdump.parse(body["dump"])

    def _number_workers(self) -> None:
        """A spawned worker connects long after its rank has told us of it."""
        for pid, number in list(self._worker_ids):
            if worker := self._known_as(pid):
                worker.worker_id = number
                self._worker_ids.remove((pid, number))

    def _hang_up(self, peer: Peer) -> None:
        if peer.connection is not None:
            self._selector.unregister(peer.connection)
            peer.connection.close()
            peer.connection = None

    def _bury(self, peer: Peer) -> None:
        peer.ended_at = min(time.time(), peer.reaped_at)
        peer.read_map()
        peer.ask_kernel_for_status()
        if peer.wait_status in (None, signal.SIGKILL):
            peer.oom_killed = self.host.killed_lately(peer.cgroups)
            for other in self._living_ranks() if "joined" in peer.told else ():
                other.note_if_unharmed()
        _, fatal, crash = peer.written().rpartition(faultdump.FATAL.encode())
        if fatal:
            peer.crash = faultdump.parse((fatal + crash).decode(errors="replace"))
        if peer.crash and peer.crash.signal == "SIGABRT" and "joined" in peer.told:
            self._look_into_abort(peer)
        echo, peer.echo = peer.echo, None
        if echo is not None and fatal:
            self._echoes.write(echo, fatal + crash)
        elif echo is not None:
            echoes.close(echo)
        self._note_writes(peer, peer.writes.take_last())
        self.changes += 1

    def _living_ranks(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.alive and "joined" in peer.told]

    def _look_into_abort(self, rank: Peer) -> None:
        """The launcher is about to end the others, whose records say what was sent to this one."""
        for other in self._living_ranks():
            if other.record_asked_at is None:
                other.record_asked_at = time.time()
                other.ask(layout.RECORD)
        if rank.group.get("stderr"):
            where = rank.group["rank"], *rank.group["stderr"]
            rank.last_words = self._reader.result(
                lambda: last_words.read(*where), _FILE_WAIT_S, late=rank.last_words
            )

    @property
    def awaits_a_record(self) -> bool:
        asked = (peer for peer in self.peers if peer.alive and peer.record_asked_at)
        return any(peer.unanswered and not peer.has_given_record for peer in asked)


def _descends_from_us(peer: Peer) -> bool:
    top = procfs.status(peer.ancestors[-1] if peer.ancestors else peer.pid)
    return top is not None and top.parent == os.getpid()
