"""The private parts of torch's DataLoader. A missing one raises, and the probe reports that."""

from __future__ import annotations

import functools
import sys

from .patching import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .patching import Function

ITERATOR_MAKERS = frozenset({"__iter__", "_get_iterator"})  # Methods of a DataLoader.


def _module(name: str) -> Any:
    return sys.modules["torch.utils.data." + name]


def replace_iterator(loader_class: Any, make: Function) -> None:
    """The stock method stays within reach as `__wrapped__`."""
    loader_class._get_iterator = functools.wraps(loader_class._get_iterator)(make)


def fetcher_classes() -> tuple[Any, Any]:
    """The classes that turn keys into a batch: for map datasets, and for iterable ones."""
    fetch = _module("_utils.fetch")
    return fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher


def around_worker_start(before: Function, after: Function) -> None:
    """Call both around the first act of a worker, which is to replace the crash handlers."""
    signals = _module("_utils.signal_handling")
    observe(signals, "_set_worker_signal_handlers", before=before, after=after)


def on_relayed_error(describe: Function, report: Function) -> None:
    """Workers and the pinning thread pack an error for their rank, which raises it batches later.

    describe(error, where) is called on packing, and report(what that returned) on raising.
    """

    def packed(_result: None, wrapper: Any, exc_info: Any = None, where: str = "") -> None:
        wrapper._unhang = describe((exc_info or sys.exc_info())[1], where)

    wrapper_class = sys.modules["torch._utils"].ExceptionWrapper
    observe(wrapper_class, "__init__", after=packed)
    observe(wrapper_class, "reraise", before=lambda wrapper: report(wrapper._unhang))


def on_pinning_thread_death(report: Function) -> None:
    observe(_module("_utils.pin_memory"), "_pin_memory_loop", failed=report)


def batch_method(iterator_class: Any) -> str:
    """The name of the method that produces one batch."""
    # torch's own __next__ warns with a stack level, which a wrapper around it would shift.
    stock = getattr(_module("dataloader"), "_BaseDataLoaderIter", None)
    inherited = iterator_class.__next__ is getattr(stock, "__next__", None)
    return "_next_data" if inherited and hasattr(iterator_class, "_next_data") else "__next__"


def remember_keys() -> None:
    """Have each stock iterator keep the keys of the batches that are on their way."""

    def drawn(keys: Any, iterator: Any) -> None:
        if not getattr(iterator, "_in_order", True):
            return
        kept = vars(iterator).setdefault("_unhang_keys", {})
        kept[getattr(iterator, "_send_idx", -1)] = keys.copy() if type(keys) is list else keys

    observe(_module("dataloader")._BaseDataLoaderIter, "_next_index", after=drawn)


def last_keys(iterator: Any) -> tuple[Any, list[Any]]:
    """The dataset, and the keys of the batch that it has just given, where they are known."""
    own = vars(iterator)
    keys = own.get("_unhang_keys", {}).pop(own.get("_rcvd_idx", 0) - 1, None)
    keys = own.get("last_keys", keys)
    if keys is None or own.get("_dataset_kind") != _module("dataloader")._DatasetKind.Map:
        return None, []
    return own["_dataset"], keys if type(keys) is list else [] if own["_auto_collation"] else [keys]


def worker_pids(iterator: object) -> list[int]:
    """In the order of the workers' ids."""
    return [int(worker.pid) for worker in getattr(iterator, "_workers", ())]


def draws_each_once(random_sampler: Any) -> bool:
    return not random_sampler.replacement and random_sampler._num_samples is None


def key_forwarders(data: Any) -> dict[object, Function]:
    """For each __getitem__ of torch's that only passes a key on: the next dataset and key."""
    return {
        data.Subset.__getitem__: _inside_subset,
        data.ConcatDataset.__getitem__: _inside_concatenation,
    }


def _inside_subset(subset: Any, key: Any) -> tuple[Any, Any]:
    if type(subset.indices).__module__ not in ("builtins", "numpy", "torch"):
        return None, None  # Indexing an object of the job's a second time could change it.
    return subset.dataset, subset.indices[key]


def _inside_concatenation(whole: Any, key: Any) -> tuple[Any, Any]:
    ends = whole.cumulative_sizes
    key = key + ends[-1] if key < 0 else key
    part = sys.modules["bisect"].bisect_right(ends, key)
    return whole.datasets[part], key - ends[part - 1] if part else key


def spawn_index(process: object) -> int | None:
    """The index that `torch.multiprocessing.spawn` gave a process, if it started it."""
    state = vars(process)
    if getattr(state.get("_target"), "__module__", None) != "torch.multiprocessing.spawn":
        return None
    return int(state["_args"][1])
