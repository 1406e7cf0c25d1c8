"""The CUDA or HIP runtime that torch has loaded, and the private side of torch.cuda.

The runtime is called through ctypes, which lets go of the GIL. torch's own queries hold it.
"""

from __future__ import annotations

import os
import sys

from .patching import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .patching import Function

_NOT_READY = 600
_THREAD_LOCAL_CAPTURE, _EVENT_WITHOUT_TIMING = 1, 2


def is_initialized() -> bool:
    """False in a forked child."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def is_sync(frame: FrameType) -> bool:
    """Whether it is the `synchronize` of a device, a stream or an event."""
    module = str(frame.f_globals.get("__name__"))
    is_torchs = module.startswith(("torch.cuda", "torch.accelerator"))
    return is_torchs and frame.f_code.co_name == "synchronize"


def on_out_of_memory(report: Function) -> None:
    """Call report() in each thread whose allocation fails, also if the job catches the error."""
    torch = sys.modules["torch"]

    def attach() -> None:
        torch._C._cuda_attach_out_of_memory_observer(lambda *_: attempt(report))

    # Attaching starts CUDA, so it waits until the job has done that.
    torch.cuda._queued_calls.append((lambda: attempt(attach), []))


def last_nccl_warning() -> str:
    function = _function("ncclGetLastError", "libnccl.so.2")
    function.restype = sys.modules["ctypes"].c_char_p
    return str(function(None).decode(errors="replace"))


def _function(name: str, library: str | None = None) -> Any:
    """No library is loaded for it."""
    ctypes = sys.modules["ctypes"]
    found = getattr(ctypes.CDLL(None), name, None)
    return found or getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), name)


class Runtime:
    """Its methods raise if a call fails, and block for as long as the driver does."""

    def __init__(self) -> None:
        self._ctypes = sys.modules["ctypes"]
        self._is_hip = sys.modules["torch"].version.hip is not None
        self._event = self._ctypes.c_void_p()

    def devices_in_use(self) -> list[int]:
        """Those on which the process has a context. Asking makes none."""
        state = _function(
            "hipDevicePrimaryCtxGetState" if self._is_hip else "cuDevicePrimaryCtxGetState",
            "libcuda.so.1",
        )
        count, flags, active = (self._ctypes.c_int() for _ in range(3))
        answers = self._ctypes.byref(flags), self._ctypes.byref(active)
        self._call("GetDeviceCount", self._ctypes.byref(count))
        return [n for n in range(count.value) if state(n, *answers) == 0 and active.value]

    def is_busy(self, device: int) -> bool:
        """Whether its default stream has work left. The calling thread stays on that device."""
        number = self._ctypes.byref(self._ctypes.c_int(_THREAD_LOCAL_CAPTURE))
        self._call("SetDevice", device)  # First, or the next call makes a context on device 0.
        self._call("ThreadExchangeStreamCaptureMode", number)  # Else a query spoils any capture.
        self._call("StreamIsCapturing", None, number)  # It fails if the query would, even so.
        return self._call("StreamQuery", None) == _NOT_READY

    def query_an_event(self) -> None:
        """As a dump of the Flight Recorder does. It is never recorded, and never destroyed."""
        if not self._event:
            where = self._ctypes.byref(self._event)
            self._call("EventCreateWithFlags", where, _EVENT_WITHOUT_TIMING)
        self._call("EventQuery", self._event)

    def _call(self, name: str, *arguments: Any) -> int:
        code = int(_function(("hip" if self._is_hip else "cuda") + name)(*arguments))
        if code not in (0, _NOT_READY):
            raise RuntimeError(f"{name} failed with error {code}")
        return code


def has_default_device() -> bool:
    """`torch.get_default_device` may start CUDA."""
    contexts = sys.modules["torch"]._GLOBAL_DEVICE_CONTEXT
    return getattr(contexts, "device_context", None) is not None
