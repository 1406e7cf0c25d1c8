"""Publishes the key of the sample that is being loaded, in a worker or in the rank itself.

torch's own fetch code runs unchanged. It is handed keys that announce themselves as it takes them.
"""

from __future__ import annotations

import functools
import os
from time import monotonic_ns

from ..compat import loading
from ..compat.patching import attempt, hide_frame
from . import layout, shards, stacks, warning_signals
from .crashes import crash_log
from .inherited import inherited
from .layout import KEY, KEY_LENGTH, PHASE, SAMPLES
from .link import link
from .responder import responder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from ..compat.patching import Function

_BATCH_KEYS, _LONGEST_KEY = 16, 120

_forwarders: dict[object, Function] = {}
_worker_pid = _failed_pid = 0
_map_at_failure = b""


def watch_fetches(data: Any) -> None:
    for_maps, for_streams = loading.fetcher_classes()
    for_maps.fetch = _watched(for_maps.fetch, _announce_keys)
    for_streams.fetch = _watched(for_streams.fetch, _announce_items)
    _forwarders.update(loading.key_forwarders(data))
    for name, parts in (("Subset", lambda subset: [subset.dataset]), ("StackDataset", _stacked)):
        wrapper = getattr(data, name, None)
        if wrapper is not None and hasattr(wrapper, "__getitems__"):
            wrapper.__getitems__ = _watched_wrapper(wrapper.__getitems__, parts)


def watch_workers() -> None:
    loading.around_worker_start(crash_log.step_aside, worker_started)
    loading.on_relayed_error(_description, _report)
    loading.on_pinning_thread_death(lambda error: _report(_description(error, "pin memory")))
    for fetcher in loading.fetcher_classes():
        fetcher.__init__ = _then_idle(fetcher.__init__)


def worker_started(_result: None) -> None:
    global _worker_pid
    _worker_pid = os.getpid()
    link.slots[PHASE] = layout.STARTING
    link.send("worker", attempt(inherited.at_start) or {})
    crash_log.aim()
    responder.start()
    attempt(warning_signals.leave_to_rank)


def _then_idle(original: Function) -> Function:
    """Making the fetcher calls the dataset's __iter__, and is the last step of a worker's start."""

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        link.slots[PHASE] = layout.STARTING
        try:
            original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            link.slots[PHASE] = layout.IDLE

    return init


def _watched(original: Function, announce: Function) -> Function:
    @functools.wraps(original)
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        slots, began, then = link.slots, monotonic_ns(), layout.IDLE
        try:
            batch = original(self, announce(self, possibly_batched_index))
            slots[SAMPLES] += slots[PHASE] == layout.STREAM  # One item, with no batching.
            return batch
        except BaseException as error:
            hide_frame(error)
            if not isinstance(error, StopIteration):
                attempt(_fetch_failed, error)
            if isinstance(error, SystemExit) and _worker_pid == os.getpid():
                then = slots[PHASE]  # The worker dies in this sample.
            raise
        finally:
            slots[PHASE] = then
            slots[layout.LOADING_NS] += monotonic_ns() - began

    return fetch


def _announce_keys(fetcher: Any, keys: Any) -> Any:
    dataset = fetcher.dataset
    if not fetcher.auto_collation:
        link.slots[PHASE] = layout.SAMPLE
        link.slots[SAMPLES] += 1
        _publish(dataset, keys)
        return keys
    if getattr(dataset, "__getitems__", None):
        link.slots[PHASE], link.slots[KEY_LENGTH] = layout.BATCH, 0
        link.slots[SAMPLES] += 1
        attempt(_publish_batch, dataset, keys)
        return keys
    return _one_by_one(dataset, keys)


def _watched_wrapper(original: Function, parts: Function) -> Function:
    """For torch's datasets whose __getitems__ asks their `parts` for one sample at a time."""

    @functools.wraps(original)
    def getitems(self: Any, indices: Any) -> Any:
        batched = any(getattr(part, "__getitems__", None) for part in parts(self))
        if link.slots[PHASE] == layout.BATCH and type(indices) is list and not batched:
            indices = _AnnouncedKeys(indices)
            indices.dataset = self
        try:
            return original(self, indices)
        except BaseException as error:
            hide_frame(error)
            raise

    return getitems


class _AnnouncedKeys(list):  # type: ignore[type-arg]
    dataset: Any

    def __iter__(self) -> Iterator[Any]:
        return _one_by_one(self.dataset, super().__iter__())


def _stacked(stack: Any) -> Any:
    return stack.datasets.values() if isinstance(stack.datasets, dict) else stack.datasets


def _one_by_one(dataset: Any, keys: Iterable[Any]) -> Iterator[Any]:
    slots = link.slots
    table = _key_table(dataset)
    slots[PHASE], slots[KEY_LENGTH] = layout.SAMPLE, 0
    for key in keys:
        try:
            slots[KEY] = key if table is None else table[key]
        except (TypeError, ValueError, LookupError):
            _publish(dataset, key)
            table = ()  # The keys are not plain numbers, so all the rest take this way too.
        slots[SAMPLES] += 1
        yield key
    slots[PHASE] = layout.COLLATE


def _key_table(dataset: Any) -> Any:
    """The quick way to the user's key: None if it is the key itself, else a Subset's indices."""
    if getattr(type(dataset), "__getitem__", None) not in _forwarders:
        return None
    indices = vars(dataset).get("indices")
    is_last = type(indices) in (list, range) and _key_table(dataset.dataset) is None
    return indices if is_last else ()


def _users_key(dataset: Any, key: Any) -> Any:
    while forward := _forwarders.get(getattr(type(dataset), "__getitem__", None)):
        dataset, key = forward(dataset, key)
    return key


def described_key(dataset: Any, key: Any) -> str:
    """Anything but a number or a short text may hold the sample itself."""
    key = attempt(_users_key, dataset, key)
    number = attempt(range(1 << 62).__getitem__, key) if hasattr(key, "__index__") else None
    is_plain = type(key) is int or (type(key) is str and len(ascii(key)) <= _LONGEST_KEY)
    return repr(key if is_plain else f"<{type(key).__name__}>" if number is None else number)


def _publish(dataset: Any, key: Any) -> None:
    """Publish the key that the user's own __getitem__ will receive."""
    try:
        key = _users_key(dataset, key)
        if not isinstance(key, (str, tuple, list)):
            link.slots[KEY] = key
            link.slots[KEY_LENGTH] = 0
            return
        text = attempt(repr, key[: layout.KEY_BYTES]).encode()[: layout.KEY_BYTES]
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        # Any other object may hold the sample itself.
        text = repr(key if key is None else f"<{type(key).__name__}>").encode()
    link.publish_text(text)


def _publish_batch(dataset: Any, keys: Any) -> None:
    """Only plain numbers, and only the first."""
    table = _key_table(dataset)
    if type(keys) is list and table != ():
        own = keys[:_BATCH_KEYS] if table is None else [table[key] for key in keys[:_BATCH_KEYS]]
        if set(map(type, own)) == {int}:
            link.publish_text(repr((len(keys), *own)).encode())


class _CountedTurns(list):  # type: ignore[type-arg]
    """An iterable dataset is asked for one item for each element of this list."""

    def __iter__(self) -> Iterator[None]:
        slots = link.slots
        for turn in super().__iter__():
            yield turn
            slots[SAMPLES] += 1
        slots[PHASE] = layout.COLLATE


def _announce_items(fetcher: Any, turns: Any) -> Any:
    link.slots[PHASE], link.slots[KEY_LENGTH] = layout.STREAM, 0
    if fetcher.auto_collation and type(turns) is list:
        return _CountedTurns(turns)
    return turns


def _fetch_failed(error: BaseException) -> None:
    global _map_at_failure, _failed_pid
    attempt(shards.of_error, error)
    _map_at_failure = bytes(link.bytes[: layout.KEY_START + layout.KEY_BYTES])
    if _worker_pid != os.getpid():
        _report(_description(error, "DataLoader worker"))
    elif _failed_pid != _worker_pid:  # Its rank will pass on only one worker's error.
        _failed_pid = _worker_pid
        body = {"map": _map_at_failure, "frames": stacks.describe_error(error)[0]["frames"]}
        link.send("failed", {**body, **inherited.after(error)})


def _description(error: BaseException, where: str) -> dict[str, Any] | None:
    body: dict[str, Any] = {"pid": os.getpid(), "error": stacks.describe_error(error)}
    if "pin memory" in where:
        return {**body, "origin": "pinning"}
    if any(name == "fetch" for _, _, name in body["error"][0]["frames"]):
        body["map"] = _map_at_failure
    return {**body, "origin": "sample"} if "DataLoader worker" in where else None


def _report(body: dict[str, Any] | None) -> None:
    if body is not None:
        link.send("error", body)
