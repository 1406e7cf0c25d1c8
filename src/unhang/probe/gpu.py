"""Reports whether this process's GPU has work left, and what NCCL's recorder holds.

A dump of the recorder queries CUDA events while it holds the GIL. So a thread first makes such
queries without the GIL, on a device that the job uses, and dumps only if they all come back at
once. It asks nothing while a graph is being captured.
"""

from __future__ import annotations

import sys
from _thread import LockType, allocate_lock
from time import monotonic, sleep, time_ns

from ..compat import cuda
from ..compat.patching import attempt, observe
from . import layout, stacks
from .collectives import collectives
from .link import link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLLS, _BETWEEN_POLLS_S = 5, 0.01  # A loop that launches kernels leaves its stream idle at times.
_SLOW_POLL_S, _PATIENCE_S, _DUMP_S = 0.25, 1.0, 0.5
_HELD_UP = {"is_busy": True, "unread": "driver"}


class Gpu:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._asking = allocate_lock()
        self._runtime: cuda.Runtime | None = None
        self._capturing: set[int] = set()
        self._captures: list[tuple[int, int]] = []  # When each began and ended.
        self._began_ns = 0
        self._oom: dict[str, Any] = {}

    def watch_memory(self) -> None:
        cuda.on_out_of_memory(self._note_oom)

    def watch_graphs(self, kind: type) -> None:
        def count(*_: object) -> None:
            link.slots[layout.REPLAYS] += 1

        observe(kind, "replay", after=count)
        observe(kind, "capture_begin", before=self._capture_begins)
        # From torch 2.14 on, capture_end has two halves, which a job may call itself.
        end = "capture_end_pre" if hasattr(kind, "capture_end_pre") else "capture_end"
        observe(kind, end, after=self._capture_ended)

    def _note_oom(self) -> None:
        count = self._oom.get("count", 0) + 1
        self._oom = {"count": count, "frames": stacks.stack(sys._getframe()), "ns": time_ns()}

    def _capture_begins(self, graph: object, *_args: Any, **_kwargs: Any) -> None:
        self._began_ns = self._began_ns if self._capturing else time_ns()
        self._capturing.add(id(graph))
        if self._asking.acquire(timeout=_PATIENCE_S):  # Our thread stops at its next poll.
            self._asking.release()

    def _capture_ended(self, _result: object, graph: object) -> None:
        self._captures.append((self._began_ns, time_ns()))
        self._capturing.discard(id(graph))

    def report(self) -> None:
        body = {"oom": self._oom, "has_graphs": bool(self._captures), **self._look()}
        link.send("gpu", {**body, "link_error": attempt(collectives.link_error)})

    def poll(self) -> None:
        """Count whether the GPU has work, in a thread, since the driver may be stuck."""

        def count() -> None:
            runtime = self._runtime = self._runtime or cuda.Runtime()
            if not self._capturing:
                link.slots[layout.GPU_BUSY] += any(map(runtime.is_busy, runtime.devices_in_use()))
                link.slots[layout.GPU_POLLS] += 1

        def run() -> None:
            attempt(count)
            self._asking.release()

        if self._asking.acquire(blocking=False):
            try:
                stacks.start_own_thread(run)
            except RuntimeError:  # No thread is to be had.
                self._asking.release()

    def _look(self) -> dict[str, Any]:
        if self._capturing:
            return {"unread": "capture"}
        if not self._asking.acquire(timeout=_SLOW_POLL_S):  # The last look is still in the driver.
            return _HELD_UP
        found: list[dict[str, Any]] = []
        done = allocate_lock()
        done.acquire()
        try:
            stacks.start_own_thread(lambda: self._ask(found, done))
        except RuntimeError:  # No thread is to be had.
            self._asking.release()
            return {"unread": "error"}
        done.acquire(timeout=_PATIENCE_S + _DUMP_S)
        return found[0] if found else _HELD_UP

    def _ask(self, found: list[dict[str, Any]], done: LockType) -> None:
        try:
            found.append(attempt(self._read) or {"unread": "error"})
        finally:
            self._asking.release()
            done.release()

    def _read(self) -> dict[str, Any]:
        deadline = monotonic() + _PATIENCE_S
        runtime = self._runtime = self._runtime or cuda.Runtime()
        if not (devices := runtime.devices_in_use()):
            return {"entries": []}
        is_busy = True
        _mark_syncs()
        for _ in range(_POLLS):
            sleep(_BETWEEN_POLLS_S)
            if self._capturing:
                return {"unread": "capture"}
            began = monotonic()
            is_busy &= any(map(runtime.is_busy, devices))
            runtime.query_an_event()
            if monotonic() > min(began + _SLOW_POLL_S, deadline):
                return _HELD_UP
        # Only the default stream was asked. A sync that has not returned shows work on another.
        is_busy |= _is_in_a_marked_sync()
        return {"is_busy": is_busy, "entries": collectives.on_device(self._captures)}


def _mark_syncs() -> None:
    """To know a call again. A reference to its frame would keep its callers' tensors alive."""
    for frame in filter(cuda.is_sync, stacks.other_threads().values()):
        frame.f_trace_lines = False


def _is_in_a_marked_sync() -> bool:
    frames = stacks.other_threads().values()
    return any(cuda.is_sync(frame) and not frame.f_trace_lines for frame in frames)


gpu = Gpu()
