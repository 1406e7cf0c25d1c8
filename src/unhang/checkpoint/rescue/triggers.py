"""Tells when a job has failed: by an error, by SIGTERM with no step after it, or by word from the
supervisor."""

from __future__ import annotations

import atexit
import contextlib
import dis
import inspect
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import Protocol

from unhang.loader import reporting

_ASKED = 255  # Beside the numbers of signals.
_LEAVING_A_LOOP = ("POP_", "RETURN_", "JUMP", "STORE_", "DELETE_", "END_FOR", "RESUME")


class Rescuer(Protocol):
    @property
    def is_in_a_step(self) -> bool: ...
    def when_asked(self) -> None: ...
    def after_sigterm(self, cut_short: threading.Event) -> None: ...
    def before_leaving(self) -> None: ...


class Loop:
    """The `for` statement that runs the calling generator, if one does."""

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        frame = next(it for it in frames if not it.f_code.co_flags & inspect.CO_GENERATOR)
        at = _instruction(frame)
        self._frame = id(frame), frame.f_code
        self._body = range(at.offset, at.argval if at.opname == "FOR_ITER" else 0)

    def is_left_by_an_error(self) -> bool:
        """A generator is not told why it is closed. The instruction that has dropped it shows."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if (id(frame), frame.f_code) == self._frame:
                at = _instruction(frame)
                return at.offset in self._body and not at.opname.startswith(_LEAVING_A_LOOP)
        return False


def _instruction(frame: FrameType) -> dis.Instruction:
    return [it for it in dis.get_instructions(frame.f_code) if it.offset <= frame.f_lasti][-1]


_listening: weakref.WeakSet[Triggers] = weakref.WeakSet()


class Triggers:
    """A thread listens, since Python runs no handler while the main thread is in a collective."""

    def __init__(self, rescuer: Rescuer) -> None:
        self._rescuer, self._pid = weakref.ref(rescuer), os.getpid()
        self._input, self._output = os.pipe()
        os.set_blocking(self._output, False)
        self._is_open, self._is_woken = True, False
        self._has_news = threading.Event()
        with contextlib.suppress(ValueError):  # Not on the main thread.
            earlier = signal.set_wakeup_fd(self._output, warn_on_full_buffer=False)
            self._is_woken = earlier == -1
            if not self._is_woken:  # It is an event loop's.
                signal.set_wakeup_fd(earlier)
        threading.Thread(target=self._listen, name="unhang-rescue", daemon=True).start()
        if register := getattr(reporting.bridge(), "on_rescue_request", None):
            register(lambda: self._send(_ASKED))
        _listening.add(self)
        self._at_exit = multiprocessing.util.Finalize(None, self.at_exit, exitpriority=100)

    def at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        has_failed = error.code not in (None, 0) if isinstance(error, SystemExit) else bool(error)
        rescuer = self._rescuer()
        if rescuer is not None and self._is_open and (has_failed or rescuer.is_in_a_step):
            rescuer.before_leaving()

    def close(self) -> None:
        was_open, self._is_open = self._is_open and os.getpid() == self._pid, False
        self._at_exit.cancel()
        self.give_signals_back()
        self._has_news.set()
        if was_open and not self._is_woken:  # Else Python would go on writing to that number.
            self._wake_to_end()

    def _wake_to_end(self) -> None:
        """Forked workers hold the pipe too, so closing it is not enough."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._output, bytes(1))
        os.close(self._output)

    def give_signals_back(self) -> None:
        if self._is_woken:
            with contextlib.suppress(ValueError):
                if (present := signal.set_wakeup_fd(-1)) != self._output:
                    signal.set_wakeup_fd(present)
                self._is_woken = False

    def _send(self, number: int) -> None:
        if self._is_open and os.getpid() == self._pid:
            self._has_news.set()
            with contextlib.suppress(BlockingIOError):
                os.write(self._output, bytes([number]))

    def _listen(self) -> None:
        while (news := os.read(self._input, 256)) and 0 not in news:
            if (rescuer := self._rescuer()) is not None and self._is_open:
                if _ASKED in news:
                    rescuer.when_asked()
                elif signal.SIGTERM in news:
                    rescuer.after_sigterm(self._has_news)
            del rescuer
        os.close(self._input)


def _after_fork() -> None:
    """Else a worker's signals would pass for the rank's."""
    for triggers in list(_listening):
        triggers.give_signals_back()
    _listening.clear()


@atexit.register
def _at_exit() -> None:
    for triggers in list(_listening):
        triggers.at_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
