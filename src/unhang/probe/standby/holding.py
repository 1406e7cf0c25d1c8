"""Holds an interpreter before its script, with its libraries loaded, until it is released."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys
from _thread import allocate_lock
from fcntl import F_DUPFD_CLOEXEC, fcntl
from select import POLLIN, poll

from ...compat.patching import attempt
from .. import layout, stacks
from ..descriptors import Descriptor
from ..link import link
from ..responder import rank_variables
from . import learning, settings
from .children import Children, file_holding
from .effects import Effects
from .preloading import CannotPreload, Preloaded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_MOST_FILES, _ORDER_BYTES = 250, 1 << 20
_FIRST_TO_BE_KILLED = b"1000"


def learn() -> None:
    """For a process that starts cold."""
    learning.report_launch(settings.given_variables(), os.getcwd())
    learning.ImportLog([]).start()


class Hold:
    """If anything here raises, the caller must end the process, or the job would run twice."""

    def __init__(self, descriptors: str) -> None:
        socket, plan = map(int, descriptors.split())
        self._socket = Descriptor(socket, _MOST_FILES)
        with open(plan, "rb") as file:
            file.seek(0)
            self._plan = marshal.load(file)
        self._given, self._folder = settings.given_variables(), os.getcwd()
        del self._given[layout.HOLD_VARIABLE]
        self._children = Children(self._plan["children"])
        self._preloaded = Preloaded()
        self._waiting, self._effects = allocate_lock(), Effects()

    def until_released(self) -> None:
        score = attempt(_swap_oom_score, _FIRST_TO_BE_KILLED)
        self._waiting.acquire()
        stacks.start_own_thread(self._listen)
        try:
            self._preload()
        except CannotPreload as error:
            attempt(_swap_oom_score, score)
            self._begin_again(error)
        self._preloaded.put_variables_back()
        link.send("held", {})
        self._waiting.acquire()
        attempt(_swap_oom_score, score)
        if reason := self._take_order():
            self._start_cold(reason)
        link.send("released", {"variables": rank_variables()})
        learning.report_launch(self._given, self._folder)
        self._children.offer()
        self._effects.watch()
        self._preloaded.follow_the_script(self._differs)
        learning.ImportLog(self._preloaded.done).start()

    def _listen(self) -> None:
        """In a thread, so that the process ends with its parent even if an import hangs."""
        waiting = poll()
        waiting.register(self._socket.number, POLLIN)
        waiting.poll()
        socket = _socket.socket(fileno=self._socket.number)
        if not attempt(socket.recv, 1, _socket.MSG_PEEK):
            os._exit(0)
        socket.detach()
        # The import that it is in may take long, and is the job's progress from now on.
        link.send("released", {"variables": rank_variables()})
        self._waiting.release()

    def _preload(self) -> None:
        for learnt in self._plan["imports"]:
            if not self._waiting.locked():  # The script will import the rest.
                return
            self._preloaded.add(learnt)

    def _begin_again(self, error: CannotPreload) -> NoReturn:
        """As a new interpreter, which stops short of that import."""
        done = self._preloaded.done
        name = self._plan["imports"][len(done)]["name"]
        link.send("obstacle", {"name": name, "reason": str(error)})
        passed = self._socket.number, file_holding({**self._plan, "imports": done})
        for number in passed:
            os.set_inheritable(number, True)
        self._execute({layout.HOLD_VARIABLE: "{} {}".format(*passed)})

    def _take_order(self) -> str | None:
        """Take on what a new process would have been given. Returns why that is not enough."""
        socket = _socket.socket(fileno=self._socket.number)
        space, flags = _socket.CMSG_SPACE(4 * _MOST_FILES), _socket.MSG_CMSG_CLOEXEC
        data, rights, _, _ = socket.recvmsg(_ORDER_BYTES, space, flags)
        socket.close()
        order = marshal.loads(data)
        files = [number for *_, numbers in rights for number in memoryview(numbers).cast("i")]
        are_free = _take_files(dict(zip(order["numbers"], files, strict=True)))
        if order["has_own_session"]:
            os.setsid()
        changed = settings.changes(self._given, order["variables"])
        settings.apply(changed)
        has_moved = order["folder"] != self._folder
        self._given, self._folder = order["variables"], order["folder"]
        for name in sorted(changed):
            if name in self._preloaded.read or settings.is_read_natively(name):
                return f"{name} is not what it was"
        if has_moved or not are_free:
            return "its working directory or its open files are not what they were"
        file = self._preloaded.changed_file()
        return file and f"{file} has changed"

    def _differs(self, module: str, variable: str) -> None:
        reason = (
            f"the script gives {variable} another value than it did, before it imports {module}"
        )
        if self._effects.can_begin_again():
            self._start_cold(reason)
        link.send("stale", {"reason": reason})

    def _start_cold(self, reason: str) -> NoReturn:
        link.send("cold", {"reason": reason})
        self._execute({})

    def _execute(self, more: dict[str, str]) -> NoReturn:
        self._children.dismiss()
        os.chdir(self._folder)
        _signal.alarm(0)
        os.execve(sys.executable, sys.orig_argv, {**self._given, **more})


def _take_files(files: dict[int, int]) -> bool:
    """Give each its number. False if a library had one of those numbers."""
    floor = max(files, default=0) + 1
    moved = {number: fcntl(file, F_DUPFD_CLOEXEC, floor) for number, file in files.items()}
    for file in files.values():
        os.close(file)
    are_free = all(number < 3 or attempt(os.fstat, number) is None for number in files)
    was_terminal = os.isatty(1)
    for number, file in moved.items():
        os.dup2(file, number)
        os.close(file)
    if os.isatty(1) != was_terminal and not sys.stdout.write_through:  # type: ignore[union-attr]
        sys.stdout.reconfigure(line_buffering=not was_terminal)  # type: ignore[union-attr]
    return are_free


def _swap_oom_score(score: bytes) -> bytes:
    with open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        earlier = file.read()
        os.pwrite(file.fileno(), score, 0)
    return earlier
