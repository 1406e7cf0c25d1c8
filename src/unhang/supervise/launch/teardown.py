"""Ends processes of the job. No other is ever signalled."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from unhang.collect import procfs

_POLL_S, _AFTER_SIGKILL_S = 0.01, 5


def end_all(
    grace_s: float, spared: Collection[int] = (), needless: Callable[[], Iterable[int]] = tuple
) -> None:
    """SIGTERM, and after the grace, SIGKILL. `needless` gives those that need no more grace."""
    kill(needless())
    for process in _alive(spared):
        _send(process, signal.SIGTERM)
        _send(process, signal.SIGCONT)  # A stopped process acts on nothing else but SIGKILL.
    began = time.monotonic()
    while (left := _alive(spared)) and time.monotonic() - began < grace_s + _AFTER_SIGKILL_S:
        is_over, chosen = time.monotonic() - began >= grace_s, set(needless())
        for process in left:
            if is_over or process.pid in chosen:
                _send(process, signal.SIGKILL)
        time.sleep(_POLL_S)


def kill(pids: Iterable[int]) -> None:
    chosen = set(pids)
    for process in _alive() if chosen else ():
        if process.pid in chosen:
            _send(process, signal.SIGKILL)


def kill_and_wait(pids: Collection[int]) -> None:
    kill(pids)
    deadline = time.monotonic() + _AFTER_SIGKILL_S
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def is_alive(pid: int) -> bool:
    """Its first thread may have ended while the last still holds its ports and its GPU."""
    status = procfs.status(pid)
    return status is not None and (status.state != "Z" or len(procfs.tids(pid)) > 1)


def _alive(spared: Collection[int] = ()) -> list[psutil.Process]:
    descendants = procfs.job_processes()
    left_out = {*spared, *(pid for each in spared for pid in procfs.descendants(each))}
    return [p for p in descendants if p.pid not in left_out and is_alive(p.pid)]


def _send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):  # psutil checks the start time: pids are reused.
        process.send_signal(number)
