"""Writers and readers that open their files in native code, and torch's other native helpers."""

from __future__ import annotations

from .patching import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .patching import Function


def on_torch_save(serialization: Any, wrote: Function) -> None:
    """Call wrote(path) as torch.save begins a file. torch.load opens its files in Python."""
    writer = serialization._open_zipfile_writer_file
    observe(writer, "__init__", after=lambda _result, _writer, name: wrote(name))


def on_safetensors(module: Any, wrote: Function, read: Function) -> None:
    def saved(
        _result: None, _tensors: Any = None, filename: Any = None, *_: Any, **__: Any
    ) -> None:
        wrote(filename)

    observe(module, "save_file", after=saved)
    observe(module, "load_file", before=lambda filename, *_, **__: read(filename))


def never_compile(torch: Any, function: Function) -> None:
    """Between two graphs, torch.compile takes up every Python function that is called."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def are_finite(torch: Any, tensors: list[Any]) -> Any:
    """A tensor with an answer for each, from a few kernels for them all."""
    largest = torch._foreach_norm(tensors, float("inf"))
    return torch.stack(largest).isfinite()
