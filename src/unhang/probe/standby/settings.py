"""The process-wide settings that a script and an import may both change, so that order matters."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from ...compat import cuda
from ...compat.patching import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    Changes = dict[str, str | None]

_DTYPE, _DEVICE = "torch's default dtype", "torch's default device"
READ_UNSEEN = {_DTYPE, _DEVICE}  # By any import that makes a tensor.
_WARNING = 30
# Native libraries and Python itself read these out of our sight.
_READ_NATIVELY = (
    *("PYTHON", "LD_", "LC_", "LANG", "PATH", "TZ", "MALLOC_", "GLIBC_", "UNHANG_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "CUDA_", "HIP_", "ROCR_", "NCCL_", "GLOG_", "TF_"),
    "TORCHELASTIC_RESTART_COUNT",  # The probe has gone by it.
)


def is_read_natively(variable: str) -> bool:
    return variable.startswith(_READ_NATIVELY)


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
    """None stands for a variable that is gone."""
    return {n: new.get(n) for n in old.keys() | new.keys() if old.get(n) != new.get(n)}


def apply(changed: Changes) -> None:
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def variables_in(entries: list[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry)


def given_variables() -> dict[str, str]:
    """As the process was started with them."""
    with open("/proc/self/environ", "rb") as file:
        return variables_in(file.read().split(b"\0"))


def read() -> dict[str, object]:
    """By the words for each. Those of a module that is not loaded yet are left out."""
    modules = sys.modules
    readers = {
        "Python's random generator": lambda: hash(modules["random"].getstate()),
        "NumPy's random generator": _numpy_state,
        "torch's random generator": lambda: bytes(modules["torch"].get_rng_state().tolist()),
        _DTYPE: lambda: modules["torch"].get_default_dtype(),
        _DEVICE: cuda.has_default_device,
        "torch's deterministic mode": lambda: modules[
            "torch"
        ].are_deterministic_algorithms_enabled(),
        "torch's matmul precision": lambda: modules["torch"].get_float32_matmul_precision(),
        "the root logger": _root_logger,
        "the working directory": os.getcwd,
        "sys.stdout": lambda: sys.stdout,
        "sys.excepthook": lambda: sys.excepthook,
    }
    found = {name: attempt(reader) for name, reader in readers.items()}
    found.update((f"the handler of signal {n}", _signal.getsignal(n)) for n in range(1, 32))
    return {name: value for name, value in found.items() if value is not None}


def differing(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    return {name for name in old.keys() & new.keys() if old[name] != new[name]}


def _root_logger() -> object:
    """basicConfig acts only once, so it counts even in the import that first loads logging."""
    root = getattr(sys.modules.get("logging"), "root", None)
    return (_WARNING,) if root is None else (root.level, *root.handlers)


def _numpy_state() -> object:
    _, words, *rest = sys.modules["numpy.random"].get_state()
    return words.tobytes(), rest


def inherited_by_children() -> list[bytes]:
    """What a child of this thread would start with, beside its variables and descriptors."""
    names = b"Umask", b"Uid", b"Gid", b"Groups", b"SigBlk", b"SigIgn", b"Cpus_allowed", b"Mems_"
    with (
        open("/proc/thread-self/status", "rb") as status,
        open("/proc/self/limits", "rb") as limits,
    ):
        lines = [line for line in status if line.startswith(names)]
        return [*lines, limits.read(), b"%d" % os.nice(0)]


def origin_of(module: str) -> str:
    """The file that its package has come from, or would come from."""
    package = module.partition(".")[0]
    spec = getattr(sys.modules.get(package), "__spec__", None)
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = spec or next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    return getattr(spec, "origin", None) or ""
