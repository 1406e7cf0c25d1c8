"""Names the cause, rank, worker, sample and line when a PyTorch job hangs or crashes."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unhang.checkpoint.checkpointer import Checkpointer
    from unhang.collect.logs.decoding import UnreadableInput
    from unhang.diagnose.verdict import Culprit, Verdict
    from unhang.explaining import explain
    from unhang.loader.check.report import BadSample, DataReport, check
    from unhang.loader.dataloader import DataLoader
    from unhang.watching import watch

__version__ = "0.1.0"

__all__ = [
    "BadSample",
    "Checkpointer",
    "Culprit",
    "DataLoader",
    "DataReport",
    "UnreadableInput",
    "Verdict",
    "__version__",
    "check",
    "explain",
    "watch",
]

# Imported on first use, so that `import unhang` stays quick and needs no torch.
_HOMES = {
    "BadSample": "loader.check.report",
    "Checkpointer": "checkpoint.checkpointer",
    "Culprit": "diagnose.verdict",
    "DataLoader": "loader.dataloader",
    "DataReport": "loader.check.report",
    "UnreadableInput": "collect.logs.decoding",
    "Verdict": "diagnose.verdict",
    "check": "loader.check.report",
    "explain": "explaining",
    "watch": "watching",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
