"""Takes SIGTERM and SIGUSR1 on any rank, and has all ranks act on them at the same step.

SIGTERM never ends a save that is under way.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from unhang.checkpoint.ranks import Ranks
from unhang.compat import iterating
from unhang.loader import reporting
from unhang.loader.even.counter import StoreCounter

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_SIGCHLD = getattr(signal, "SIGCHLD", signal.SIGTERM)
_GRACE_S, _PATIENCE_S = 60, 10
_ENDING = 1 << 20  # Ranks that had SIGTERM are counted above those that had SIGUSR1.

_made = itertools.count()
_handlers: weakref.WeakSet[PreemptionHandler] = weakref.WeakSet()


def _forget_all() -> None:
    """A forked child takes no steps, and SIGTERM must end it.

    SIGUSR1 must not. Slurm may send it to a rank's workers too, and the rank needs them to reach
    the step at which it saves.
    """
    for handler in list(_handlers):
        handler.stop_listening()
    if _handlers and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, lambda *_: None)  # Unlike SIG_IGN, it ends at an exec.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)


class PreemptionHandler:
    """
    Attributes:
        saving: The latest save in the background.
        rescue: Saves what it can without the other ranks, and says whether there was anything.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.saving: futures.Future[Any] | None = None
        self.rescue: Callable[[], bool] = bool
        self._ranks, self._number = ranks, next(_made)
        self._counter: StoreCounter | None = None
        self._round = 0
        self._received: set[int] = set()
        self._earlier: dict[int, Any] = {}
        self._is_ending = self._is_overdue = self._has_agreed = False
        self._is_stepping = self._is_deferring = self._has_saved = self._was_alone = False
        self._stepped_at, self._step_s = time.monotonic(), 0.0
        _handlers.add(self)

    def listen(self) -> None:
        """The job takes steps, so a signal can wait for the next one."""
        self._is_stepping = True
        self._take_over()

    def _take_over(self) -> None:
        if not self._earlier and threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._take) for number in _SIGNALS}
        self._tell_supervisor()

    def _tell_supervisor(self) -> None:
        """Whether SIGTERM would only wait for a step, which cannot come once a rank is lost."""
        is_alone = (
            self._ranks.count > 1
            and self._earlier.get(signal.SIGTERM) is signal.SIG_DFL
            and not (self._is_deferring or self._is_writing())
            and signal.getsignal(signal.SIGTERM) == self._take
        )
        if is_alone != self._was_alone:
            self._was_alone = is_alone
            reporting.send_event("sigterm", is_ours_alone=is_alone)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For the time of a save."""
        self._is_deferring = True
        self._take_over()
        try:
            yield
        finally:
            self._is_deferring, self._has_saved = False, True
            if self._is_overdue or not (self._is_stepping or self._is_writing()):
                self.close()
            self._tell_supervisor()

    @property
    def step_s(self) -> float:
        return self._step_s

    def _is_writing(self) -> bool:
        return self.saving is not None and not self.saving.done()

    def _take(self, number: int, frame: Any) -> None:
        self._received.add(number)
        if number != signal.SIGTERM:
            if callable(self._earlier.get(number)):
                self._earlier[number](number, frame)
        elif self._is_overdue:
            if not self._is_deferring:
                self.close()
        elif not self._is_ending:
            self._is_ending, self._has_saved = True, self._is_writing()
            # Sent to the whole group, it ends a stock loader's workers, and torch would raise.
            if getattr(signal.getsignal(_SIGCHLD), "__module__", "").startswith("torch."):
                signal.signal(_SIGCHLD, signal.SIG_DFL)
            _thread.start_new_thread(self._insist, ())

    def _insist(self) -> None:
        """The job may be past its last step, or hang."""
        time.sleep(_PATIENCE_S + 3 * self._step_s if self._is_stepping else 0)
        if self._is_ending and not self._has_agreed:
            self._is_overdue = True
            os.kill(os.getpid(), signal.SIGTERM)

    def agree(self) -> tuple[bool, bool]:
        """Call it once a step: whether to save, and whether then to end. Ranks hear a step late."""
        received, self._received = self._received, set()
        self._step_s, self._stepped_at = time.monotonic() - self._stepped_at, time.monotonic()
        total: int | None = _ENDING if signal.SIGTERM in received else len(received)
        if self._ranks.count > 1:
            if self._counter is None:
                name = f"{iterating.store_prefix('notice')}/{self._number}"
                store = iterating.default_store()
                self._counter = StoreCounter(
                    store, name, self._ranks.count, self._ranks.rank == 0, _GRACE_S
                )
            self._counter.post(total or 0)
            total = self._counter.total(self._round - 1) if self._round else 0
            self._round += 1
        if total is None and self._is_ending:  # The others are gone, so nothing can be saved.
            self.close()
        self._has_agreed = (total or 0) >= _ENDING
        return bool(total), self._has_agreed

    def stop_listening(self) -> None:
        earlier, self._earlier = self._earlier, {}
        self._tell_supervisor()
        for number, handler in earlier.items():
            if signal.getsignal(number) == self._take:
                with contextlib.suppress(ValueError):  # Not on the main thread.
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def close(self) -> None:
        was_stepping, self._is_stepping = self._is_stepping, False
        if self._is_ending:
            futures.wait([self.saving] if self.saving else [])
            if not (self.rescue() or self._has_saved) and was_stepping:
                os.write(2, b"unhang: no step followed the SIGTERM, so nothing new was saved\n")
            self.end()
        elif not self._is_writing():  # Else SIGTERM would end that save.
            self.stop_listening()

    def end(self) -> None:
        """Do what SIGTERM would have done."""
        self._is_ending = self._is_overdue = self._has_agreed = False
        self._received.discard(signal.SIGTERM)
        self.stop_listening()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        signal.raise_signal(signal.SIGTERM)
