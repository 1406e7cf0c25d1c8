"""The probe's one thread. It sleeps until the supervisor asks."""

from __future__ import annotations

import os
import sys
from _thread import LockType, allocate_lock, get_native_id

from ..compat import cuda, distributed
from ..compat.patching import attempt
from . import layout, stacks, threads
from .collectives import collectives
from .crashes import crash_log
from .gpu import gpu
from .link import addresses, link
from .timing import timing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..compat.patching import Function

_PR_SET_PTRACER = 0x59616D61
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
)


def rank_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}


class Responder:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """The thread does not survive a fork."""
        self._is_started = False
        self.holds = False
        self.rescuers: list[Function] = []
        self._answering = allocate_lock()

    def start(self) -> None:
        if self._is_started or link.memfd is None:
            return
        self._is_started = True  # First, since another thread may come here too.
        running = allocate_lock()
        running.acquire()
        try:
            stacks.start_own_thread(lambda: self._serve(running))
        except RuntimeError:  # No thread is to be had.
            self._is_started = False
            return
        # To name itself it opens a file, whose number the job's next open() should get.
        running.acquire(timeout=1)
        crash_log.can_hand_back = True
        crash_log.aim()
        attempt(_allow_stack_reads)

    def stop(self) -> None:
        """Python ends threads abruptly at exit, which aborts the process inside torch's C++."""
        self._answering.acquire(timeout=1)

    def _serve(self, running: LockType) -> None:
        link.send("answering", {"tid": get_native_id()})
        running.release()
        for supervisor, request in link.requests():
            with self._answering:
                if request:
                    self._act_on(request)
                    supervisor.answer()
                else:
                    attempt(crash_log.let_go)
        crash_log.can_hand_back = False
        attempt(crash_log.let_go)

    def _act_on(self, request: bytes) -> None:
        attempt(collectives.count)
        if request in (layout.COUNT, layout.NAME, layout.POLL_GPU):
            attempt(timing.sample)
        if request == layout.POLL_GPU:
            attempt(gpu.poll)
        elif request == layout.SNAPSHOT:
            attempt(collectives.report)
            has_gpu = bool(attempt(cuda.is_initialized))
            attempt(threads.report, rank_variables(), has_gpu)
            if has_gpu:  # Last, since the driver may be stuck.
                attempt(gpu.report)
        elif request == layout.RECORD:
            attempt(_report_stack)  # First, since the launcher may end us during the dump.
            attempt(collectives.report)
        elif request == layout.NAME and link.slots[layout.IN_COLLECTIVE]:
            attempt(_name_collective)
        elif request == layout.RESCUE:
            for rescue in self.rescuers:
                attempt(rescue)
        elif request == layout.HOLD:
            self.holds = link.send("holding", {})


def _report_stack() -> None:
    frames = stacks.other_threads()
    frame = frames.get(link.slots[layout.STEP_THREAD]) or frames.get(stacks.main_ident() or 0)
    link.send("stack", {"frames": stacks.stack(frame)})


def _name_collective() -> None:
    names = map(distributed.call_name, stacks.other_threads().values())
    link.send("collective", {"name": next(filter(None, names), None)})


def _allow_stack_reads() -> None:
    # Under Yama only ancestors may read a process, and py-spy is the supervisor's child.
    # The right goes to one process and all below it, so the outermost supervisor gets it.
    ctypes = sys.modules.get("ctypes")
    if ctypes is not None and os.path.exists("/proc/sys/kernel/yama"):
        supervisor = int(addresses()[-1].split("-")[1])
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)


responder = Responder()
