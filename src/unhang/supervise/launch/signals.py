"""Passes signals on to the job, exactly once.

The job shares our process group, so Ctrl-C, `kill -- -PGID` and Slurm reach it without our help,
while `kill PID` reaches only us. A signal does not say how it was sent. So we keep a witness: an
idle child with these signals blocked. If one is pending there too, the job has had it already.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import threading
import time

from unhang.collect import procfs
from unhang.evidence.facts import Exit

_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_WARNING = {signal.SIGUSR1, signal.SIGUSR2}  # Slurm sends one of these before the time limit.
_OF_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# The first two cannot be caught. The next come of our own writes, and the last asks for stacks.
_NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGURG}
_BROADCAST_S = 0.05  # Slurm and systemd signal a job's processes one after the other.


class Forwarder:
    """Make it before any thread or child, so that no signal slips through in between."""

    def __init__(self) -> None:
        self.latest: Exit | None = None  # That asked the job to end.
        self.ranks: list[int] = []
        self.warned_at: float | None = None  # By SIGUSR1 or SIGUSR2.
        self.wake_fd, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._witness: int | None = None
        self._witness_input, self._lifeline = os.pipe()  # It ends when we do, however we end.
        self._job: int | None = None
        self._broadcast: set[int] = set()  # Witnessed, and not yet taken from our own queue.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._cat = shutil.which("cat")
        # What is ignored, as SIGHUP is under nohup, stays so for the job unless it sets a handler.
        self._ending = {number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN}
        # With SIGTTOU blocked, our writes under `stty tostop` do not stop the job's group either.
        self._watched = signal.valid_signals() - _NOT_PASSED_ON
        self.job_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)

    def start(self, job: int) -> None:
        self._job = job
        self._witness = self._new_witness()
        self.listen()

    def listen(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self) -> None:
        """The job has ended, and its pid may be reused."""
        self._job = None
        witness, self._witness = self._witness, None
        _dismiss(witness)

    def stop_like(self, job: int, number: int) -> None:
        """The job has stopped. After Ctrl-Z its shell waits for us to stop, and then goes on."""
        status = procfs.status(job)
        if number in _OF_JOB_CONTROL and status is not None and status.state == "T":
            signal.pthread_kill(threading.get_ident(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            signal.pthread_sigmask(signal.SIG_BLOCK, {number})

    def _serve(self) -> None:
        while True:
            number = signal.sigwait(self._watched)
            if number in self._ending:
                self.latest = Exit(time.time(), signal=signal.Signals(number).name)
            if number in _WARNING:
                self.warned_at = time.time()
            if number != signal.SIGCHLD:
                with contextlib.suppress(OSError):
                    self._pass_on(number)
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b"!")

    def _pass_on(self, number: int) -> None:
        time.sleep(_BROADCAST_S)
        job = self._job
        if job is None:
            return
        if number in self._pending_in(self._witness):
            # The two overlap, so that every broadcast meets one of them.
            old, self._witness = self._witness, self._new_witness()
            self._broadcast |= self._pending_in(old)
            _dismiss(old)
            if number in signal.sigpending() - self._pending_in(self._witness):
                signal.sigwait({number})  # A quick repeat, which the old witness saw as one.
        if number not in self._broadcast or os.getpgid(job) != os.getpgrp():
            for pid in self._takers(job, number):
                os.kill(pid, number)
        self._broadcast.discard(number)

    def _takers(self, job: int, number: int) -> list[int]:
        """A warning that would kill the launcher goes to the ranks that are ready for it."""
        if number not in _WARNING or number in procfs.signal_set(job, "SigCgt"):
            return [job]
        return [pid for pid in self.ranks if number in procfs.signal_set(pid, "SigCgt")] or [job]

    def _pending_in(self, witness: int | None) -> set[int]:
        return procfs.signal_set(witness, "ShdPnd") - {signal.SIGCHLD} if witness else set()

    def _new_witness(self) -> int | None:
        idle = [self._cat] if self._cat else [sys.executable, "-I", "-S", "-c", "open(0).read()"]
        silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, self._witness_input, 0), *silence]
        try:
            return os.posix_spawn(idle[0], idle, {}, file_actions=actions)
        except OSError:
            return None


def _dismiss(witness: int | None) -> None:
    status = procfs.status(witness) if witness else None
    if witness and status and status.parent == os.getpid():
        with contextlib.suppress(OSError):
            os.kill(witness, signal.SIGKILL)
            os.waitpid(witness, 0)


def die_of_ctrl_c() -> None:
    """A shell ends its loop or script only if the command has died of SIGINT, not exited."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
