"""Installs the probe in a new interpreter, and again in each forked child."""

from __future__ import annotations

import os
import sys

from ..compat import distributed
from ..compat.patching import attempt
from . import activity, joining, layout, loaders, restarts, samples, stacks
from .collectives import collectives
from .crashes import crash_log
from .endings import endings
from .files import files
from .finite import FiniteCheck
from .gpu import gpu
from .imports import ImportWatcher
from .inherited import inherited
from .link import addresses, link
from .responder import rank_variables, responder
from .timing import timing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..compat.patching import Function

_threads_at_fork: list[dict[str, Any]] = []


def start(imports: ImportWatcher, is_held: bool) -> None:
    supervisors = addresses()
    _connect(supervisors, forked=False, is_held=is_held)
    if link.memfd is None:
        return
    crash_log.install()
    endings.install()
    joining.watch_variables()
    os.register_at_fork(
        before=lambda: attempt(_note_threads),
        after_in_child=lambda: attempt(_start_over, supervisors),
    )
    os.register_at_fork(before=lambda: attempt(inherited.before_fork))
    imports.after_import("threading", endings.watch_threading)
    imports.after_import("multiprocessing.process", endings.watch_multiprocessing)
    imports.after_import("multiprocessing.queues", endings.watch_queues)
    imports.after_import("torch", _watch_torch)
    imports.after_import("torch.cuda.graphs", lambda graphs: gpu.watch_graphs(graphs.CUDAGraph))
    imports.after_import("torch.accelerator.graphs", lambda graphs: gpu.watch_graphs(graphs.Graph))
    restarts.install(imports)
    activity.install(imports)


def _connect(supervisors: list[str], forked: bool, is_held: bool = False) -> None:
    hello = {"pid": os.getpid(), "variables": rank_variables(), "forked": forked, "held": is_held}
    link.open(supervisors, {**hello, "parent": os.getppid(), "lost_threads": _threads_at_fork})
    crash_log.aim()
    crash_log.aim_stack_signal()


def _note_threads() -> None:
    """The child gets these threads' locks, but not the threads."""
    threads = {n: stacks.calls(stacks.walk(f), {}) for n, f in stacks.other_threads().items()}
    _threads_at_fork[:] = stacks.describe_threads(threads) if threads else []


def _start_over(supervisors: list[str]) -> None:
    crash_log.can_hand_back = False
    responder.forget()
    collectives.forget()
    endings.forget()
    loaders.forget()
    activity.forget()
    files.forget()
    gpu.forget()
    timing.forget()
    _connect(supervisors, forked=True)


def _watch_torch(torch: Any) -> None:
    features: list[tuple[str, Function]] = [
        ("steps", lambda: activity.watch_steps(torch)),
        ("samples", lambda: samples.watch_fetches(torch.utils.data)),
        ("workers", samples.watch_workers),
        ("loaders", lambda: loaders.watch_loaders(torch.utils.data)),
    ]
    if layout.FINITE_VARIABLE in os.environ:
        features.append(("losses and weights", FiniteCheck(torch).install))
    if distributed.c10d() is not None:
        features.append(("collectives", collectives.watch_groups))
        features.append(("sends and receives", collectives.watch_transfers))
        attempt(joining.watch_rendezvous)
    for name, watch in features:
        if attempt(_succeeds, watch) is None:
            link.send("limit", {"cannot_see": name})
    attempt(gpu.watch_memory)
    attempt(timing.watch_collections)
    link.send("versions", {"torch": str(torch.__version__), "Python": sys.version.split()[0]})
    responder.start()
    __import__(f"{__package__}.bridge")


def _succeeds(watch: Function) -> bool:
    watch()
    return True
