"""Publishes how far each DataLoader has got, whether the rank waits for it, and its exhaustion."""

from __future__ import annotations

import functools
import sys
import weakref
from _thread import get_ident
from time import monotonic_ns, time_ns
from types import FunctionType, GeneratorType

from ..compat import loading
from ..compat.patching import Method, attempt, hide_frame, observe
from . import layout, stacks
from .inherited import inherited
from .layout import BATCHES, IN_PASS, LATEST, STATE, TOTAL
from .link import link
from .responder import responder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from ..compat.patching import Function

# A loader's row is the index of its first slot. Loaders are told apart by name, which is the same
# on every rank: where one is first iterated, its class, and the classes of what it reads.
_rows: dict[str, int] = {}
_told: dict[int, dict[str, object]] = {}  # By row.
_names: dict[int, tuple[object, str]] = {}  # By id(loader).
_lengths: dict[int, tuple[object, int]] = {}  # By id(loader).
_iterators: dict[int, tuple[object, int]] = {}  # By id(iterator).
_datasets: dict[int, Any] = {}  # By row, a weak reference to the one that its last pass covered.
_repeats: set[int] = set()  # The rows that have been through that dataset.
_counting_methods: set[object] = set()
batch_observers: list[Function] = []  # Each is given the iterator, and whether its pass is new.


def forget() -> None:
    _rows.clear()
    _iterators.clear()
    _datasets.clear()
    _repeats.clear()


def watch_loaders(data: Any) -> None:
    base = data.DataLoader

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(base, cls).__init_subclass__(**kwargs)
        attempt(_watch_class, cls)

    classes = [base]
    for cls in classes:  # `unhang.watch()` may come after some are defined.
        classes += [below for below in cls.__subclasses__() if below not in classes]
        _watch_class(cls)
    observe(base, "__len__", after=_measured)
    base.__init_subclass__ = classmethod(init_subclass)


def _watch_class(cls: Any) -> None:
    if type(vars(cls).get("__iter__")) is not FunctionType:
        return
    original = vars(cls)["__iter__"]

    @functools.wraps(original)
    def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        row, began = attempt(_begin_pass, self, cls.__name__), monotonic_ns()
        waited = link.slots[layout.WAITED_NS]
        try:
            iterator = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if row is not None:
                link.slots[row + STATE] = layout.OPEN
                _note_wait(waited + monotonic_ns() - began, is_start=True)
        if row is None:
            return iterator
        if type(iterator) is GeneratorType:
            return _counted_generator(iterator, row)
        attempt(_follow, iterator, row)
        return iterator

    cls.__iter__ = Method(begin, original)


def _remember(table: dict[int, tuple[object, Any]], thing: object, value: object) -> None:
    key = id(thing)
    table[key] = weakref.ref(thing, lambda _: table.pop(key, None)), value


def _measured(length: int, loader: object) -> None:
    """A loop over range(len(loader)) ends without exhausting it. We never ask ourselves."""
    _remember(_lengths, loader, length)
    prefix = _names.get(id(loader), (None, "\0"))[1]
    for row in (row for name, row in _rows.items() if name.startswith(prefix)):
        link.slots[row + layout.LENGTH] = length


def _begin_pass(loader: Any, class_name: str) -> int | None:
    attempt(responder.start)
    inherited.expects_fork = True
    if id(loader) not in _names:
        file, line, _ = stacks.stack(sys._getframe())[-1]
        sources = [type(vars(loader).get(name)).__name__ for name in ("dataset", "sampler")]
        _remember(_names, loader, f"{file.rpartition('/')[2]}:{line} {' '.join(sources)}")
    name = f"{_names[id(loader)][1]} {class_name}"
    if name not in _rows:
        if len(_rows) == layout.LOADER_ROWS:
            return None
        _rows[name] = layout.LOADERS_START + len(_rows) * layout.ROW_SLOTS
        times_out = bool(vars(loader).get("timeout"))
        size = vars(loader).get("batch_size") if vars(loader).get("drop_last") is True else None
        _told[_rows[name]] = {"name": name, "drops_below": size if type(size) is int else None}
        link.send("loader", {"row": _rows[name], **_told[_rows[name]], "times_out": times_out})
    row, slots = _rows[name], link.slots
    attempt(_note_repeat, loader, row)
    was_empty = slots[row + layout.PASSES] and not slots[row + IN_PASS]
    slots[row + layout.EMPTY_PASSES] = slots[row + layout.EMPTY_PASSES] + 1 if was_empty else 0
    slots[row + layout.LENGTH] = _lengths.get(id(loader), (None, 0))[1]
    slots[row + layout.PASSES] += 1
    slots[row + IN_PASS] = 0
    slots[row + STATE] = layout.WAITING
    return row


def _note_repeat(loader: Any, row: int) -> None:
    dataset, sampler = vars(loader)["dataset"], vars(loader)["sampler"]
    is_same = row in _datasets and _datasets.pop(row)() is dataset
    has_ended = link.slots[row + STATE] == layout.EXHAUSTED
    is_repeat = is_same and (has_ended or row in _repeats)
    if is_repeat != (row in _repeats):
        _repeats.symmetric_difference_update({row})
        link.send("repeats", {"rows": sorted(_repeats)})
    if _takes_every_sample(sampler, vars(loader)["batch_sampler"]):
        _datasets[row] = weakref.ref(dataset)


def _takes_every_sample(sampler: object, batch_sampler: object) -> bool:
    """But for the few that `drop_last` leaves out."""
    data = sys.modules["torch.utils.data"]
    if batch_sampler is not None and type(batch_sampler) is not data.BatchSampler:
        return False
    sampler = vars(batch_sampler)["sampler"] if batch_sampler is not None else sampler
    if type(sampler) is data.RandomSampler:
        return loading.draws_each_once(sampler)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler)


def _follow(iterator: Any, row: int) -> None:
    cls = type(iterator)
    name = loading.batch_method(cls)
    if getattr(cls, name) not in _counting_methods:
        setattr(cls, name, Method(_counting(getattr(cls, name)), getattr(cls, name)))
        _counting_methods.add(getattr(cls, name))
    _remember(_iterators, iterator, row)
    if getattr(cls, "replaces_workers", False):  # So no wait for it is for good.
        link.send("loader", {"row": row, **_told[row], "times_out": True})
    if pids := loading.worker_pids(iterator):
        link.send("workers", {"pids": pids})


def _counting(original: Function) -> Function:
    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        followed = _iterators.get(id(self))
        try:
            # Already waiting: a subclass's method has called its parent's, and counts the batch.
            if followed is None or link.slots[followed[1] + STATE] == layout.WAITING:
                return original(self)
            return _advance(original, self, followed[1])
        except BaseException as error:
            hide_frame(error)
            raise

    return next_batch


def _counted_generator(batches: Generator[Any, Any, Any], row: int) -> Generator[Any, Any, Any]:
    sent = None
    try:
        while True:
            sent = yield _advance(
                batches.send, sent, row
            )  # In no variable, which would keep it alive.
    except StopIteration as end:
        return end.value
    except BaseException as error:
        hide_frame(error)
        raise
    finally:
        batches.close()


def _advance(produce: Function, argument: Any, row: int) -> Any:
    slots, began = link.slots, monotonic_ns()
    slots[row + STATE], waited = layout.WAITING, slots[layout.WAITED_NS]
    try:
        batch = produce(argument)
    except BaseException as error:
        slots[row + STATE] = layout.EXHAUSTED if isinstance(error, StopIteration) else layout.OPEN
        slots[row + layout.EXHAUSTED_NS] = time_ns()
        _note_wait(waited + monotonic_ns() - began, is_start=True)  # Workers end with the pass.
        hide_frame(error)
        raise
    slots[row + STATE] = layout.OPEN
    _note_wait(waited + monotonic_ns() - began, is_start=not slots[row + IN_PASS])
    for observer in batch_observers if argument is not None else ():
        attempt(observer, argument, not slots[row + IN_PASS])
    slots[row + IN_PASS] += 1
    slots[row + TOTAL] += 1
    slots[row + LATEST] = slots[BATCHES] = slots[BATCHES] + 1
    slots[layout.BATCH_THREAD] = get_ident()
    return batch


def _note_wait(total_ns: int, is_start: bool) -> None:
    """A total, so that a loader around another one does not count the same wait again."""
    if is_start:
        link.slots[layout.STARTING_NS] += total_ns - link.slots[layout.WAITED_NS]
    link.slots[layout.WAITED_NS] = total_ns
