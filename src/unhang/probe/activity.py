"""Counts optimiser steps, and notes the threads, children and file locks that are polled."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from time import monotonic

from ..compat import loading, notebook
from ..compat.patching import attempt, observe, observed, replace_builtin
from . import layout, polling, sampling, starts, waiting
from .link import link
from .responder import responder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .imports import ImportWatcher

_CELL_BYTES = 16_000
_polls_sent_at = _locks_read_at = 0.0
_locking: dict[int, int] = {}  # By thread, the descriptor that it is trying to lock.


def install(imports: ImportWatcher) -> None:
    imports.after_import("threading", _watch_threads)
    imports.after_import("concurrent.futures._base", _watch_futures)
    imports.after_import("subprocess", _watch_subprocesses)
    imports.after_import("fcntl", _watch_file_locks)
    imports.after_import("ipykernel.kernelapp", _watch_kernel)
    imports.after_import("IPython.core.compilerop", _watch_cells)
    for package in waiting.MULTIPROCESSING:
        imports.after_import(f"{package}.process", _watch_processes)
        imports.after_import(f"{package}.pool", _watch_pool)


def forget() -> None:
    sampling.forget()
    waiting.forget()
    polling.forget()
    starts.forget()


def watch_steps(torch: Any) -> None:
    is_compiling = torch.compiler.is_compiling

    def count(_optimizer: object, _args: object, _kwargs: object) -> None:
        if not is_compiling():  # torch.compile traces hooks, and the store would split its graph.
            link.slots[layout.STEPS] += 1
            link.slots[layout.STEP_THREAD] = get_ident()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)


def child_polled(pid: int) -> None:
    """A process that has no thread of ours cannot be asked, so it reports this by itself."""
    global _polls_sent_at
    if waiting.note_poll("child", pid) and monotonic() > _polls_sent_at + 1:
        _polls_sent_at = monotonic()
        link.offer("polls", {"children": waiting.polled_children()})


def _watch_file_locks(fcntl: Any) -> None:
    for name in ("flock", "lockf"):
        call = observed(getattr(fcntl, name), before=_lock_tried, failed=_lock_refused)
        replace_builtin(fcntl, name, call)


def _lock_tried(file: Any, *_operation: object) -> None:
    _locking[get_ident()] = descriptor = file if isinstance(file, int) else file.fileno()
    polling.note(descriptor, "lock")


def _lock_refused(_error: BaseException) -> None:
    """filelock and its like try again and again, so the kernel does not list them as waiters."""
    global _locks_read_at
    inode = os.fstat(_locking.pop(get_ident())).st_ino
    # To read /proc/locks takes about 10 ms.
    if waiting.note_poll("file lock", inode) and monotonic() > _locks_read_at + 0.5:
        _locks_read_at = monotonic()
        with open("/proc/locks", "rb") as table:
            locks = [line.split() for line in table if b"->" not in line]
        for holder in {int(words[4]) for words in locks if words[5].endswith(b":%d" % inode)}:
            if holder != os.getpid():
                child_polled(holder)


def _watch_threads(threading: Any) -> None:
    # Of a process with one thread, the kernel can say what it waits for. With more, only we can.
    observe(threading.Thread, "start", after=_thread_started)
    observe(threading.Thread, "is_alive", before=lambda t: waiting.note_poll("join", t.ident))


def _thread_started(_result: None, thread: Any) -> None:
    responder.start()
    starts.note_thread(thread)


def _watch_subprocesses(subprocess: Any) -> None:
    # A wrapper around `__init__` would shift the stack level of its warnings.
    observe(subprocess.Popen, "_execute_child", after=starts.note_child)


def _watch_futures(futures: Any) -> None:
    observe(futures.Future, "set_exception", before=starts.note_task_error)
    observe(futures.Future, "done", before=lambda _: waiting.note_poll("task", None))


def _watch_pool(pool: Any) -> None:
    observe(pool.ApplyResult, "ready", before=lambda _: waiting.note_poll("task", None))


def _watch_processes(process: Any) -> None:
    # `run` is often overridden, and `_bootstrap` calls it.
    observe(process.BaseProcess, "_bootstrap", before=_child_started)
    observe(process.BaseProcess, "start", after=starts.note_child)
    observe(process.BaseProcess, "is_alive", before=lambda child: child_polled(child.pid))


def _child_started(process: Any, *_args: Any, **_kwargs: Any) -> None:
    target = vars(process).get("_target")
    place = getattr(target, "__module__", None), getattr(target, "__name__", None)
    link.send("child", {"is_pooled": place in sampling.POOL_LOOPS})
    if (index := loading.spawn_index(process)) is not None:
        link.send("spawned", {"index": index})
    responder.start()


def _watch_cells(compilerop: Any) -> None:
    def cached(file: str, _compiler: object, _code: str, number: int = 0, **_: object) -> None:
        text = "".join(sys.modules["linecache"].getlines(file))[:_CELL_BYTES]
        link.send("cell", {"file": file, "number": number, "text": text})

    observe(compilerop.CachingCompiler, "cache", after=cached)
    for file, number in attempt(notebook.earlier_cells) or ():
        cached(file, None, "", number)


def _watch_kernel(kernelapp: Any) -> None:
    observe(kernelapp.IPKernelApp, "start", before=lambda _: link.send("kernel", {}))
    if kernelapp.IPKernelApp.initialized():
        link.send("kernel", {})
