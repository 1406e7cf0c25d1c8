"""Starts a launcher's children ahead, and hands one over when the launcher would start it.

So each is a true child of its launcher, with the command line that it was to have. No stand-in has
to pass on signals or the exit status.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys

from ...compat.patching import attempt
from .. import layout
from ..descriptors import Descriptor
from ..link import link
from . import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIGKILL = 9
_DESCRIPTORS = 64  # Room for those of the probe, and one for each child.


class _Child:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.arguments, self.variables = plan["arguments"], plan["variables"]
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._socket = Descriptor(ours.detach(), _DESCRIPTORS)
        passed = theirs.detach(), file_holding(plan)
        others = {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *passed}
        variables = {**self.variables, layout.HOLD_VARIABLE: "{} {}".format(*passed)}
        closing = [(os.POSIX_SPAWN_CLOSE, n) for n in others if attempt(os.get_inheritable, n)]
        folder = os.getcwd()
        try:
            for number in passed:
                os.set_inheritable(number, True)
            os.chdir(plan["folder"])
            self.pid = os.posix_spawn(
                plan["executable"], self.arguments, variables, file_actions=closing
            )
        finally:
            os.chdir(folder)
            for number in passed:
                os.close(number)

    def release(self, order: dict[str, Any], files: list[int]) -> bool:
        if not self._socket.is_ours():
            return False
        socket = _socket.socket(fileno=self._socket.number)
        numbers = b"".join(number.to_bytes(4, sys.byteorder) for number in files)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)]
        try:
            socket.sendmsg([marshal.dumps(order)], rights, _socket.MSG_NOSIGNAL)
        except OSError:
            return False
        finally:
            socket.close()
        return True

    def dismiss(self) -> None:
        self._socket.close()
        os.kill(self.pid, _SIGKILL)  # It is our child and has not been waited for.
        os.waitpid(self.pid, 0)


def file_holding(plan: dict[str, Any]) -> int:
    file = layout.anonymous_file()
    with open(file, "wb", closefd=False) as writing:
        marshal.dump(plan, writing)
    return file


class Children:
    def __init__(self, plans: list[dict[str, Any]]) -> None:
        self._waiting = [_Child(plan) for plan in plans]
        self._inherited, self._pid = settings.inherited_by_children(), os.getpid()

    def dismiss(self) -> None:
        while self._waiting:
            attempt(self._waiting.pop().dismiss)

    def offer(self) -> None:
        """subprocess and multiprocessing both start their children through this function."""
        if not self._waiting:
            return
        module = __import__("_posixsubprocess")
        original = module.fork_exec

        def fork_exec(*args: Any) -> Any:
            is_offered = self._waiting and os.getpid() == self._pid
            return (is_offered and attempt(self._hand_over, *args)) or original(*args)

        module.fork_exec = fork_exec  # type: ignore[attr-defined]
        if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
            sys.modules["subprocess"]._fork_exec = fork_exec  # type: ignore[attr-defined]

    def _hand_over(self, arguments: Any, _paths: Any, closes: bool, *rest: Any) -> int | None:
        kept, folder, entries, stdin, _, _, stdout, _, stderr, _, errors, _, is_apart, *more = rest
        words = [os.fsdecode(word) for word in arguments]
        variables = dict(os.environ) if entries is None else settings.variables_in(entries)
        fitting = [child for child in self._waiting if child.arguments == words]
        if not fitting:
            return None
        child = min(fitting, key=lambda it: len(settings.changes(it.variables, variables)))
        self._waiting.remove(child)
        # The rest are a process group, a user, a umask, a function to call, and a flag for vfork.
        is_plain = closes and all(it is None or it == -1 or type(it) is bool for it in more)
        files = {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
        files.update((number, number) for number in kept if number != errors)
        order = {
            "variables": variables,
            "folder": os.path.realpath(os.fsdecode(folder or ".")),
            "numbers": list(files),
            "has_own_session": bool(is_apart),
        }
        if not is_plain or settings.inherited_by_children() != self._inherited:
            link.send("cold", {"reason": "its launcher sets limits, CPUs or other things for it"})
        elif child.release(order, list(files.values())):
            return child.pid
        attempt(child.dismiss)
        return None
