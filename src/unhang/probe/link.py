"""This process's shared map, and its connections: one to each supervisor that is around it."""

from __future__ import annotations

import os
from select import POLLIN, POLLOUT, poll
from time import time

from . import layout
from .connection import Connection
from .descriptors import Descriptor, mapped

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from mmap import mmap
    from typing import Any

_CROWDED_BYTES = layout.MESSAGE_BYTES // 2


class Link:
    """Never blocks and never raises. With no supervisor, the slots are plain memory."""

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self._connections: list[Connection] = []
        self._publish_in(bytearray(layout.MAP_BYTES))

    def _publish_in(self, buffer: bytearray | mmap) -> None:
        self.bytes = memoryview(buffer)
        self.slots = self.bytes.cast("q")  # One aligned store a value, so a reader sees no tear.

    @property
    def memfd(self) -> int | None:
        """None with no supervisor, and once the job has closed it."""
        return self._file.number if self._file and self._file.is_ours() else None

    def publish_text(self, text: bytes) -> None:
        """What is being loaded: a key, a batch's keys, or a shard."""
        text = text[: layout.KEY_BYTES]
        self.bytes[layout.KEY_START : layout.KEY_START + len(text)] = text
        self.slots[layout.KEY_LENGTH] = len(text)

    def open(self, addresses: list[str], hello: dict[str, Any]) -> None:
        """Connect as a new process. In a forked child, this lets go of the parent's link."""
        self._close()
        count = len(addresses) + 1
        self._connections = list(filter(None, (_connect(each, count) for each in addresses)))
        if not self._connections:
            return
        try:
            self._file = file = Descriptor(layout.anonymous_file(), count)
            # Writing allocates the page now, and leaves the offset where faulthandler should start.
            os.write(file.number, bytes(layout.MAP_BYTES))
            self._publish_in(mapped(file.number, layout.MAP_BYTES))
            hello = {**hello, "memfd": (file.number, *file.file)}
            if len(message := _encoded("hello", hello)) > layout.MESSAGE_BYTES:
                message = _encoded("hello", {**hello, "lost_threads": []})
            for connection in self._connections:
                connection.greet(message, file.number)
        except (OSError, ValueError):
            self._close()

    def _close(self) -> None:
        for connection in self._connections:
            connection.descriptor.close()
        if self._file is not None:
            self._file.close()
        self._connections, self._file = [], None
        self._publish_in(bytearray(layout.MAP_BYTES))

    def send(self, kind: str, body: dict[str, Any], descriptor: int | None = None) -> bool:
        """To every supervisor; with a descriptor, to the innermost that takes it."""
        if not self._connections:
            return False
        message = _encoded(kind, body)
        if len(message) > layout.MESSAGE_BYTES:
            self.send("too large", {"kind": kind[:40]})
            return False
        if descriptor is not None:
            return any(each.send_file(message, descriptor) for each in self._connections)
        sent = [each.send(message) for each in self._connections]
        return any(sent)

    def offer(self, kind: str, body: dict[str, Any]) -> None:
        """As `send`, for news that may come often. It leaves room for the other messages."""
        message = _encoded(kind, body)
        for each in self._connections:
            if each.is_open() and (each.unread_bytes() or 0) + len(message) < _CROWDED_BYTES:
                each.send(message)

    def requests(self) -> Iterator[tuple[Connection, bytes]]:
        """Blocks, so only the probe's own thread calls it. An empty one: that supervisor died."""
        while connections := [each for each in self._connections if each.is_open()]:
            waiting = poll()
            for each in connections:
                waiting.register(each.descriptor.number, POLLIN | (POLLOUT * each.owes_answer))
            waiting.poll()
            for each in connections:
                if each.owes_answer:
                    each.answer()
                if (request := each.receive()) is not None:
                    yield each, request


def _connect(address: str, descriptor_count: int) -> Connection | None:
    try:
        return Connection(address, descriptor_count)
    except (OSError, ValueError):
        return None


def _encoded(kind: str, body: dict[str, Any]) -> bytes:
    return ascii((kind, {"at": time(), **body})).encode()


def addresses() -> list[str]:
    """Of the supervisors, the innermost first."""
    return os.environ.get(layout.ADDRESS_VARIABLE, "").split()


link = Link()
