"""Starts the job as a shell would have, plus the variables that bring in the probe."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import importlib.util
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from unhang.collect import procfs
from unhang.probe import layout
from unhang.supervise.launch import descriptors
from unhang.supervise.launch.signals import Forwarder

_BOOT = str(Path(layout.__file__).resolve().parents[1] / "boot")
_PR_SET_CHILD_SUBREAPER = 36
_GIVEN_DESCRIPTOR_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


class CannotStart(Exception):
    pass


@dataclass(frozen=True)
class Healing:
    skip_samples: int = 0
    sample_timeout: float | None = None
    even_ranks: str | None = None


class Command:
    """Make it before any thread, child or descriptor of our own."""

    def __init__(
        self,
        words: Sequence[str],
        healing: Healing | None,
        may_restart: bool,
        variables: Mapping[str, str],
    ) -> None:
        """`variables` turn on parts of the probe."""
        if shutil.which(words[0]) is None:
            is_there = os.path.exists(words[0])
            problem = "it is not an executable file" if is_there else "no such command"
            raise CannotStart(f"cannot run {words[0]!r}: {problem}")
        self.words, self._healing, self._may_restart = words, healing, may_restart
        self._variables = variables
        self._inherited = descriptors.inherited()
        descriptors.fill_standard_ones()
        self.signals = Forwarder()
        self.address: str | None = None  # The hub's.
        self.status: int | None = None  # As waitpid gives it, once the command has ended.
        self.pid, self.is_status_known = 0, True

    @property
    def exit_code(self) -> int:
        code = os.waitstatus_to_exitcode(self.status or 0)
        return code if code >= 0 else 128 - code

    @property
    def was_signalled(self) -> bool:
        return os.WIFSIGNALED(self.status or 0)

    def start(self) -> None:
        """The job keeps our terminal, process group and descriptors."""
        # torchrun's ranks each start a session. As a subreaper we stay their ancestor whoever dies.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if probe := sys.modules.get("_unhang.probe.link"):  # That of an outer `unhang run`.
            probe.link.send("supervisor", {})
        name, *arguments = self.words
        try:
            self.pid = self._spawn(self.words)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise CannotStart(f"cannot run {name!r}: {error.strerror}") from error
            self.pid = self._spawn(["/bin/sh", shutil.which(name) or name, *arguments])  # No #!.
        self.adopt(self.pid)
        if not self._may_restart:
            descriptors.let_go_of(self._inherited)
        _, most = _GIVEN_DESCRIPTOR_LIMITS
        if most != resource.RLIM_INFINITY:  # We hold three descriptors for each process of the job.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def start_held(self, *descriptors: int) -> int:
        """As `start`, but it waits to be released. Until `adopt`, it is not the job."""
        return self._spawn(self.words, descriptors)

    def adopt(self, pid: int) -> None:
        self.pid, self.status = pid, None
        self.signals.start(pid)

    def reap(self) -> dict[int, int]:
        """The wait status of each child that has ended, orphans that fell to us included."""
        statuses = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if self._has_ended(*child):
                    statuses[child[0]] = child[1]
        return statuses

    def wait(self) -> None:
        while self.status is None:
            self._has_ended(*os.waitpid(-1, os.WUNTRACED))

    def _has_ended(self, pid: int, status: int) -> bool:
        if pid == self.pid and os.WIFSTOPPED(status):
            self.signals.stop_like(pid, os.WSTOPSIG(status))
        elif pid == self.pid:
            self.status = status
        return not os.WIFSTOPPED(status)

    def _spawn(self, words: Sequence[str], held_by: Sequence[int] = ()) -> int:
        def become_the_job() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self.signals.job_mask)
            resource.setrlimit(resource.RLIMIT_NOFILE, _GIVEN_DESCRIPTOR_LIMITS)
            for number in held_by:
                os.set_inheritable(number, True)

        environment = self.environment()
        if held_by:
            environment[layout.HOLD_VARIABLE] = " ".join(map(str, held_by))
        job = subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=become_the_job)
        job.returncode = 0  # We reap it, with every other child. Popen must not try.
        return job.pid

    def environment(self) -> dict[str, str]:
        environment, healing = dict(os.environ), self._healing
        given = procfs.read("/proc/self/environ")
        if given and "\0LC_CTYPE=" not in f"\0{given}":
            environment.pop("LC_CTYPE", None)  # Our own Python added it, to leave the C locale.
        if self.address is not None:
            addresses = self.address, os.getenv(layout.ADDRESS_VARIABLE)
            environment[layout.ADDRESS_VARIABLE] = " ".join(filter(None, addresses))
        environment.update(self._variables)
        if healing is not None:
            environment[layout.HEAL_VARIABLE] = _heal_variable(healing)
        if self.address or healing:
            paths = filter(None, [_BOOT, os.getenv("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        return environment


def _heal_variable(healing: Healing) -> str:
    cloudpickle = importlib.util.find_spec("cloudpickle")
    home = Path(cloudpickle.origin).parents[1] if cloudpickle and cloudpickle.origin else _BOOT
    options = healing.skip_samples, healing.sample_timeout or 0, healing.even_ranks or "", home
    return " ".join(map(str, options))
