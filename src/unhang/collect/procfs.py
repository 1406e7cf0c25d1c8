"""What /proc says of a process and its threads. Anything may be gone or forbidden."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import signal
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from unhang.evidence.facts import Thread, ThreadState
from unhang.probe.layout import FUTEX_CALLS, FUTEX_PRIVATE

_MUTEX_CONTENDED = 2
_PF_EXITING = 4
_MOST_DESCRIPTORS = 4096
_adopted: list[psutil.Process] = []  # Under `unhang.watch()`. The first has called it.


@dataclass(frozen=True)
class Status:
    state: str
    parent: int
    session: int
    dying: bool
    exit_status: int  # As waitpid gives it, once the process is dying.
    cpu_s: float


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


def status(pid: int | str) -> Status | None:
    fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 7:
        return None
    exit_status = int(fields[49]) if len(fields) > 49 else 0
    dying = fields[0] in "ZX" or bool(int(fields[6]) & _PF_EXITING)
    cpu_s = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
    return Status(fields[0], int(fields[1]), int(fields[3]), dying, exit_status, cpu_s)


def ancestors(pid: int) -> list[int]:
    """Nearest first, up to but without this process."""
    with contextlib.suppress(psutil.Error, OSError):
        pids = [parent.pid for parent in psutil.Process(pid).parents()]
        if _adopted:
            root = _adopted[0].pid
            return pids[: pids.index(root) + 1] if root in pids else []
        return list(itertools.takewhile(os.getpid().__ne__, pids))
    return []


def adopt(pid: int) -> None:
    """From now on the job is that process and its descendants, and not our own."""
    _adopted[:] = [psutil.Process(pid)]


def job_processes() -> list[psutil.Process]:
    """An adopted job's orphans do not fall to us, so those once seen are kept in mind."""
    if not _adopted:
        return psutil.Process().children(recursive=True)
    known = dict.fromkeys(it for it in _adopted if it.is_running())
    with contextlib.suppress(psutil.Error):
        known |= dict.fromkeys(_adopted[0].children(recursive=True))
    for own in (us := psutil.Process()), *us.children(recursive=True):  # If it is a subreaper.
        known.pop(own, None)
    _adopted[1:] = [it for it in known if it != _adopted[0]]
    return list(known)


def descendants(pid: int) -> list[int]:
    """Those that live."""
    with contextlib.suppress(psutil.Error, OSError):
        pids = (child.pid for child in psutil.Process(pid).children(recursive=True))
        return [child for child in pids if (known := status(child)) and not known.dying]
    return []


def program(pid: int) -> str:
    """The name of its executable."""
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
    return read(f"/proc/{pid}/comm").strip()


def environment(pid: int) -> dict[str, str]:
    """As it was when the process started."""
    entries = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {name: text for name, _, text in entries}


def tids(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def links(pid: int) -> dict[int, str]:
    """What each descriptor stands for: a path, "pipe:[123]" or "socket:[123]"."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def socket_inode(link: str) -> int | None:
    return int(link[8:-1]) if link.startswith("socket:[") else None


def signal_set(pid: int, name: str) -> set[int]:
    """One of the masks in /proc/PID/status, such as SigCgt or ShdPnd."""
    mask = read(f"/proc/{pid}/status").partition(f"\n{name}:")[2].split()[:1]
    bits = int(mask[0], 16) if mask else 0
    return {number for number in range(1, signal.NSIG) if bits >> (number - 1) & 1}


def descriptors(pid: int) -> tuple[int | None, int | None]:
    """How many are open, and the limit."""
    limit = read(f"/proc/{pid}/limits").partition("Max open files")[2].split()[:1]
    try:
        return len(os.listdir(f"/proc/{pid}/fd")), int(limit[0])
    except (OSError, IndexError, ValueError):
        return None, None


def memory(pid: int) -> tuple[int, int]:
    """The bytes that a process holds of its own, and in shared memory."""
    text = read(f"/proc/{pid}/status")
    own, shared = (text.partition(f"\n{name}:")[2].split()[:1] for name in ("RssAnon", "RssShmem"))
    return 1024 * int(next(iter(own), 0)), 1024 * int(next(iter(shared), 0))


def threads(pid: int, calls: Mapping[int, str]) -> dict[int, Thread]:
    """What the kernel knows of each thread, by its id. The stacks come from elsewhere.

    `calls` holds the `syscall` files as the process read them: for us that takes ptrace rights.
    """
    known = tids(pid)
    return {tid: _thread(pid, tid, known, calls.get(tid, "")) for tid in known}


def _thread(pid: int, tid: int, tids: list[int], own_reading: str) -> Thread:
    task = f"{pid}/task/{tid}"
    name, known = read(f"/proc/{task}/comm").strip(), status(task)
    states: dict[str, ThreadState] = {"R": "running", "D": "disk"}
    if known is None or known.state != "S":
        return Thread(name, main=tid == pid, state=states.get(known.state) if known else None)
    call = (read(f"/proc/{task}/syscall") or own_reading).split()
    futex = FUTEX_CALLS.get(platform.machine())
    if len(call) < 9 or futex is None:
        channel = read(f"/proc/{task}/wchan")
        state: ThreadState | None = "futex" if "futex" in channel else "asleep"
        return Thread(name, main=tid == pid, state=state if len(channel) > 1 else None)
    if int(call[0]) != futex:
        return Thread(name, main=tid == pid, state="asleep")
    address, operation, value, timeout = (int(word, 16) for word in call[1:5])
    if timeout or not operation & FUTEX_PRIVATE:
        return Thread(name, main=tid == pid, state="futex")
    if tid != pid:
        return Thread(name, state="lock")
    library = _library_at(pid, int(call[-1], 16))
    is_mutex = (operation, value) == (FUTEX_PRIVATE, _MUTEX_CONTENDED) and "libc" in library
    holder = _mutex_holder(pid, address, tids) if is_mutex else None
    return Thread(name, main=True, state="lock", library=library, lock_holder=holder)


def _library_at(pid: int, address: int) -> str:
    for line in read(f"/proc/{pid}/maps").splitlines():
        start, _, end = line.partition(" ")[0].partition("-")
        if int(start, 16) <= address < int(end, 16):
            return Path(line.split()[-1]).name
    return ""


def _mutex_holder(pid: int, address: int, tids: list[int]) -> Literal["itself", "gone"] | None:
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", 0) as memory:
        # The start of glibc's pthread_mutex_t. Its internal locks have no more than the first word.
        _, count, owner, users = struct.unpack("iIiI", os.pread(memory.fileno(), 16, address))
        if 0 < owner < 1 << 22 and count < 1000 and 0 < users < 1000:
            return "itself" if owner == pid else None if owner in tids else "gone"
    return None
