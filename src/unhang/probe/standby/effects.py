"""Whether a script has done anything so far that it must not do twice."""

from __future__ import annotations

import os
import sys

from ...compat import distributed
from .. import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ACTS = frozenset({
    *("os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.link", "os.symlink", "os.truncate"),
    *("os.fork", "os.system", "os.posix_spawn", "os.kill", "subprocess.Popen"),
    *("socket.bind", "socket.connect", "sqlite3.connect", "builtins.input", "fcntl.flock"),
})  # fmt: skip
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Effects:
    def __init__(self) -> None:
        self._has_acted = False

    def watch(self) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if self._has_acted:
                return
            flags = arguments[-1] if event == "open" and arguments else 0
            if event in _ACTS or (type(flags) is int and flags & _WRITES):
                self._has_acted = True

        sys.addaudithook(hook)

    def can_begin_again(self) -> bool:
        c10d = distributed.c10d()
        has_group = c10d is not None and c10d.is_initialized()
        return not (self._has_acted or has_group or len(stacks.known_threads()) > 1)
