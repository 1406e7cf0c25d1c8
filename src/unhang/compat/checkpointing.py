"""What the Checkpointer takes from the private side of torch."""

from __future__ import annotations

import sys
from typing import Any

import torch

# All that torch.distributed.checkpoint pickles into `.metadata`, besides paths and dtypes.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
}


def unwrapped(thing: Any) -> Any:
    """The model inside DDP or torch.compile, so that a checkpoint does not depend on either."""
    wrappers = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    while isinstance(thing, torch.nn.Module):
        inner = thing.module if isinstance(thing, wrappers) else getattr(thing, "_orig_mod", None)
        if inner is None:
            break
        thing = inner
    return thing


def ddp_of(thing: Any) -> Any:
    """The DistributedDataParallel that this is, or that it is the compiled form of. Else None."""
    inner = getattr(thing, "_orig_mod", thing) if isinstance(thing, torch.nn.Module) else None
    return inner if isinstance(inner, torch.nn.parallel.DistributedDataParallel) else None


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer of this rank's share, if this is a ZeroRedundancyOptimizer. Else None."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not isinstance(optimizer, module.ZeroRedundancyOptimizer):
        return None
    if optimizer._overlap_with_ddp:
        raise NotImplementedError("with overlap_with_ddp, it has no state until DDP has run")
    return optimizer.optim


def save_alone(tensors: dict[str, Any], writer: Any, planner: Any) -> None:
    """As torch.distributed.checkpoint's `save`, without the other ranks."""
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    saver._save_state_dict(tensors, writer, no_dist=True, planner=planner)


def flattened(tensors: list[Any]) -> Any:
    """One after the other, in one call for them all."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def versions_of(tensors: list[Any]) -> list[int]:
    """Each goes up with a change in place."""
    return [tensor._version for tensor in tensors]


def buffer_places(module: Any, path: str) -> list[tuple[str, dict[str, Any], str]]:
    """The key of each buffer that a state holds, and the dict and name under which it is kept."""
    return [
        (f"{prefix}.{name}", part._buffers, name)
        for prefix, part in module.named_modules(prefix=path, remove_duplicate=False)
        for name in part._buffers
        if name not in part._non_persistent_buffers_set
    ]


def scaler_state(scaler: Any) -> dict[str, Any] | None:
    """A GradScaler's, with tensors in the place of the numbers that would take a sync to read."""
    if type(scaler).state_dict is not torch.amp.GradScaler.state_dict or scaler._scale is None:
        return None
    names = "growth_factor", "backoff_factor", "growth_interval"
    settings = {name: getattr(scaler, f"_{name}") for name in names}
    return {"scale": scaler._scale, **settings, "_growth_tracker": scaler._growth_tracker}
