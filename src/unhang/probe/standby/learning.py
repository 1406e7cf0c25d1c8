"""Reports each import of a library that the job's own code makes, and what had gone before it."""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from ...compat import cuda
from ...compat.patching import as_part_of_importlib, attempt, observe_imports
from .. import stacks
from ..link import link
from . import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIBRARIES = ("torch", "unhang")  # Wherever they are installed.
_MOST_IMPORTS = 2000


def report_launch(variables: dict[str, str], folder: str) -> None:
    body = {"executable": sys.executable, "arguments": sys.orig_argv}
    link.send("launch", {**body, "variables": variables, "folder": folder})


class ImportLog:
    def __init__(self, known: list[dict[str, Any]]) -> None:
        """`known` are the imports that were made ahead."""
        self._thread, self._pid = get_ident(), os.getpid()
        self._open: list[str] = []
        self._count = 0
        self._program: str | None = None
        self._seen = set(sys.modules)
        self._variables, self._settings = dict(os.environ), settings.read()
        self._memory, self._had_cuda = 0, False
        # Of the script, since the last report.
        self._set: settings.Changes = {}
        self._own_modules: set[str] = set()
        self._touched: set[str] = set()  # And since its start.
        self._obstacle = ""
        for body in known:
            self._send(body)

    def start(self) -> None:
        observe_imports(as_part_of_importlib(self._watch))

    def _watch(self, load: Any, name: str, *args: Any) -> Any:
        is_watched = get_ident() == self._thread and os.getpid() == self._pid
        if not is_watched or self._count >= _MOST_IMPORTS:
            return load(name, *args)
        is_outermost = attempt(self._begin, name)
        try:
            return load(name, *args)
        finally:
            attempt(self._end, name, is_outermost)

    def _begin(self, name: str) -> bool:
        self._open.append(name)
        if self._program is None and (origin := self._program_in(name)) is not None:
            self._program = origin
        if any(self._kind(outer) in ("library", "standard") for outer in self._open[:-1]):
            return False
        self._note_the_scripts_changes()
        self._memory, self._had_cuda = _own_memory(), cuda.is_initialized()
        return True

    def _program_in(self, name: str) -> str | None:
        """The package that `-m` or an installed command runs is the user's, or "" for none."""
        package, main = name.partition(".")[0], getattr(sys.modules["__main__"], "__file__", "")
        if sys.argv[0] != "-m" and not main:
            return None
        is_command = os.path.basename(os.path.dirname(main)) == "bin" and "." not in main[-4:]
        if package in sys.stdlib_module_names:
            return None
        return package if (is_command or not main) and package not in _LIBRARIES else ""

    def _kind(self, name: str) -> str:
        package, module = name.partition(".")[0], sys.modules.get(name)
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if package in _LIBRARIES and module is not None:
            return "library"
        if package == "_unhang" or name in sys.builtin_module_names:
            return "standard"
        if not file:
            return "unknown"  # A namespace, or one whose parent is still being imported.
        if package == self._program or stacks.is_users_file(file):
            return "own"
        return "standard" if package in sys.stdlib_module_names else "library"

    def _note_the_scripts_changes(self) -> None:
        variables, now = dict(os.environ), settings.read()
        self._set.update(settings.changes(self._variables, variables))
        self._touched |= settings.differing(self._settings, now)
        new = {name for name in sys.modules.keys() - self._seen if "." not in name}
        self._own_modules |= {name for name in new if self._kind(name) in ("own", "unknown")}
        self._variables, self._settings = variables, now
        self._seen |= new

    def _end(self, name: str, is_outermost: bool) -> None:
        self._open.pop()
        kind = self._kind(name)
        if not is_outermost:
            if kind == "own":
                self._obstacle = f"it imports the job's own {name}"
        elif kind == "own":
            self._note_the_scripts_changes()
        else:
            now = settings.read()
            if kind == "library":
                self._report(name, settings.differing(self._settings, now))
            self._variables, self._settings, self._obstacle = dict(os.environ), now, ""
            self._seen.update(sys.modules)

    def _report(self, name: str, changed: set[str]) -> None:
        if both := sorted(changed & self._touched):
            self._obstacle = f"it changes {both[0]}, as the script has done before it"
        if read := sorted(settings.READ_UNSEEN & self._touched):
            self._obstacle = f"the script changes {read[0]} before it"
        if cuda.is_initialized() and not self._had_cuda:
            self._obstacle = "it starts CUDA"
        body = {
            "name": name,
            "file": settings.origin_of(name),
            "variables": self._set,
            "own_modules": sorted(self._own_modules),
            "touched": sorted(self._touched),
            "obstacle": self._obstacle,
            "bytes": max(_own_memory() - self._memory, 0),
            "program": self._program or "",
        }
        self._set, self._own_modules = {}, set()
        self._send(body)

    def _send(self, body: dict[str, Any]) -> None:
        link.send("import", {**body, "number": self._count})
        self._count += 1


def _own_memory() -> int:
    with open("/proc/self/statm", "rb") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
