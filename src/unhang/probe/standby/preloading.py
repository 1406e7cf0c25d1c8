"""Makes a process's imports ahead of its script, each under the variables that it had last time."""

from __future__ import annotations

import builtins
import os
import sys
from _thread import get_ident

from ...compat import cuda
from ...compat.patching import as_part_of_importlib, attempt
from .. import layout
from ..link import link
from . import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...compat.patching import Function

# With it, torch.cuda.is_available() asks NVML, and leaves the CUDA driver alone.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")


class CannotPreload(Exception):
    pass


class _Import:
    def __init__(
        self,
        name: str,
        variables: dict[str, str],
        read: set[str],
        is_native: bool,
        has_set: settings.Changes,
    ) -> None:
        self.name, self.has_set = name, has_set
        self._variables, self._read, self._is_native = variables, read, is_native

    def first_difference(self) -> str | None:
        """A variable that it went by, and that is not what it was."""
        for name in sorted(settings.changes(self._variables, dict(os.environ))):
            if name in self._read or (self._is_native and settings.is_read_natively(name)):
                return name
        return None


class Preloaded:
    """
    Attributes:
        done: The imports so far, as they were reported.
        read: The variables that they have read.
    """

    def __init__(self) -> None:
        self.done: list[dict[str, Any]] = []
        self.read: set[str] = set()
        self._start = dict(os.environ)
        self._own_modules: set[str] = set()
        self._files: dict[str, int | None] = {}
        self._pending: list[_Import] = []  # Those that the script has yet to come to.

    def add(self, learnt: dict[str, Any]) -> None:
        """After CannotPreload the process is of no more use."""
        name = learnt["name"]
        if settings.origin_of(name) != learnt["file"]:
            raise CannotPreload("the script finds it elsewhere on sys.path")
        settings.apply(learnt["variables"])
        variables, before, known = dict(os.environ), settings.read(), set(sys.modules)
        read = _import_and_note_reads(name)
        self._own_modules.update(learnt["own_modules"])
        if hidden := sorted(self._own_modules & sys.modules.keys()):
            raise CannotPreload(f"the job has a module {hidden[0]} of its own")
        if both := sorted(settings.differing(before, settings.read()) & {*learnt["touched"]}):
            raise CannotPreload(f"it changes {both[0]}, as the script has done before it")
        if _has_touched_cuda():
            raise CannotPreload("it starts CUDA")
        files = _files_of(sys.modules.keys() - known)
        self._files.update((file, _changed_at(file)) for file in files)
        self.read |= read
        is_native = any(file.endswith(".so") for file in files)
        has_set = settings.changes(variables, dict(os.environ))
        self._pending.append(_Import(name, variables, read, is_native, has_set))
        self.done.append(learnt)

    def put_variables_back(self) -> None:
        settings.apply(settings.changes(dict(os.environ), self._start))

    def changed_file(self) -> str | None:
        return next((file for file, at in self._files.items() if _changed_at(file) != at), None)

    def follow_the_script(self, on_difference: Function) -> None:
        """As the script comes to each import, check the variables, and set what the import set.

        Calls on_difference(module, variable). It ends at the first step or batch.
        """
        original = builtins.__import__

        def __import__(name: str, *args: Any, **kwargs: Any) -> Any:
            if self._pending:
                attempt(self._reach, on_difference, name, *args, **kwargs)
            if not self._pending and builtins.__import__ is wrapper:
                builtins.__import__ = original
            return original(name, *args, **kwargs)

        builtins.__import__ = wrapper = as_part_of_importlib(__import__)

    def _reach(
        self,
        on_difference: Function,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> None:
        if level:
            name = f"{globals['__package__'].rsplit('.', level - 1)[0]}.{name}".rstrip(".")
        wanted = [f"{name}.", *(f"{name}.{part}." for part in fromlist or ())]
        is_training = link.slots[layout.STEPS] or link.slots[layout.BATCHES]
        reached = [it for it in self._pending if any(n.startswith(f"{it.name}.") for n in wanted)]
        count = self._pending.index(reached[-1]) + 1 if reached else 0
        count = len(self._pending) if is_training else count
        passed, self._pending = self._pending[:count], self._pending[count:]
        for each in passed:
            if each in reached and (variable := each.first_difference()):
                on_difference(each.name, variable)
            settings.apply(each.has_set)


def _import_and_note_reads(name: str) -> set[str]:
    kind: Any = type(os.environ)
    get, walk, thread = kind.__getitem__, kind.__iter__, get_ident()
    read: set[str] = set()
    copying: list[str] = []  # A copy of them all, as for a subprocess, goes by none of them.

    def __iter__(self: Any) -> Any:
        copying[:] = list(walk(self))[::-1]
        return walk(self)

    def __getitem__(self: Any, key: Any) -> Any:
        if copying and copying[-1] == key:
            copying.pop()
        elif self is os.environ and get_ident() == thread:
            copying.clear()
            if key == _NVML_CHECK:
                return "1"
            read.add(key)
        return get(self, key)

    kind.__getitem__, kind.__iter__ = __getitem__, __iter__
    try:
        __import__(name)
    except (Exception, SystemExit) as error:
        raise CannotPreload(f"it raised {type(error).__name__} without the script") from error
    finally:
        kind.__getitem__, kind.__iter__ = get, walk
    return read


def _files_of(names: set[str]) -> list[str]:
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names)
    return [file for file in files if type(file) is str]


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


def _has_touched_cuda() -> bool:
    links = (attempt(os.readlink, f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
    return cuda.is_initialized() or any(target in _DRIVER_FILES for target in links)
