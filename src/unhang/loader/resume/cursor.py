"""Walks a loader's sampler for one pass, and keeps the position. It outlives an early `break`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils import data

from ...compat.iterating import is_iterable
from .. import history, reporting
from . import replay, shards, stateful, unsaved
from .generators import Generators
from .keys import plain
from .position import Position, with_changes

_FULL_SEARCHES = 2  # The second pass's finds the generators that were made on first use.
_DRAWING_ONLY_AT_FIRST = (
    *(list, tuple, range),
    *(data.SequentialSampler, data.DistributedSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)
_STOCK = frozenset({*_DRAWING_ONLY_AT_FIRST, data.RandomSampler})


def generators_of(loader: Any, along: Iterable[str] | None = None) -> Generators:
    names = ("generator", "dataset", "collate_fn", "sampler", "batch_sampler")
    return Generators({name: getattr(loader, name) for name in names}, along)


def samplers_of(loader: Any) -> dict[str, Any]:
    batches = loader.batch_sampler
    if batches is None:
        return {"sampler": loader.sampler}
    if type(batches) is data.BatchSampler:
        return {"sampler": batches.sampler}
    return {"batch_sampler": batches}


def values_of(loader: Any) -> unsaved.Values:
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    samplers = samplers_of(loader).items()
    return unsaved.values_of(roots | {n: s for n, s in samplers if type(s) not in _STOCK})


def epoch_keeper(loader: Any) -> Any:
    """The sampler, or failing that the dataset, on which the job calls `set_epoch`."""
    batches = loader.batch_sampler
    for thing in (batches, getattr(batches, "sampler", None), loader.sampler, loader.dataset):
        if hasattr(type(thing), "set_epoch"):
            with contextlib.suppress(Exception):  # It may be a property that raises.
                if type(getattr(thing, "epoch", None)) is int:
                    return thing
    return None


def _may_draw_later(sampler: Any) -> bool:
    """Watching the generators takes a few µs a batch, which torch's own samplers are spared."""
    if type(sampler) is data.RandomSampler:
        return sampler.generator is not None and (
            sampler.replacement or sampler.num_samples > len(sampler.data_source)
        )
    return type(sampler) not in _DRAWING_ONLY_AT_FIRST and not stateful.is_stateful(sampler)


class SamplerCursor:
    """Make it just before the sampler's iterator, since that may draw random numbers."""

    def __init__(self, loader: Any, resumed: Position | None, is_kept: bool) -> None:
        self.position = resumed or Position(checksum=0)
        self.generators: Generators | None = None
        self.refresh: Callable[[], object] = lambda: None  # The iterator's part of the position.
        # With no workers, while a batch is being made: its order, once that is drawn.
        self.unfinished: list[tuple[int, Any, Any]] | None = None
        self._is_resumed = resumed is not None
        self._has_drawn = self._has_searched = False
        self._samplers = samplers_of(loader)
        ((self._name, self._sampler),) = self._samplers.items()
        self._keys: Iterator[Any] = iter(())
        self._replay: replay.Replay | None = None
        self._is_kept = is_kept
        self._after_first_draw: tuple[int, dict[str, Any]] | None = None
        if not is_kept:
            return
        known = history.of(loader)
        along = known.generator_paths if known.searches >= _FULL_SEARCHES and not resumed else None
        self.generators = generators = generators_of(loader, along)
        known.generator_paths, known.searches = generators.paths, known.searches + 1
        known.values_at_start = values_of(loader)
        if known.first_values is None:  # It is a copy of a loader.
            known.first_values = known.values_at_start
        if resumed is None:
            self._note_start(loader, generators, known)
        else:
            self._return_to_start(loader, generators)
        if not is_iterable(loader):
            may_draw = _may_draw_later(self._sampler)
            self._replay = replay.Replay(generators, self.position, replay.add_keys, may_draw)

    def _note_start(self, loader: Any, generators: Generators, known: history.History) -> None:
        position, keeper = self.position, epoch_keeper(loader)
        position.at_start = generators.packed()
        position.epoch = None if keeper is None else keeper.epoch
        position.follows_break = (
            known.record.was_left_early if known.record else known.was_left_early
        )
        with contextlib.suppress(Exception):  # Some have no state until they have begun.
            position.sampler = stateful.states_of(self._samplers)

    def _return_to_start(self, loader: Any, generators: Generators) -> None:
        position, keeper = self.position, epoch_keeper(loader)
        if keeper is not None and position.epoch is not None:
            keeper.set_epoch(position.epoch)
        generators.restore(position.at_start)
        if self._name not in position.sampler or position.sampler_ended:
            return
        if position.drawn:
            position.now = position.now | generators.set_by(
                lambda: stateful.load(self._sampler, position.sampler, self._name), position.now
            )
        else:
            stateful.spend(self._sampler, position.sampler[self._name], position.follows_break)
            generators.search()
            generators.restore(position.at_start)

    def follow(self, loader: Any, keys: Iterator[Any]) -> None:
        """`keys` is the iterator that torch has made of the sampler."""
        position, batches, source = self.position, loader.batch_sampler, None
        if position.cut_at is not None:
            source = keys = iter(shards.rest(shards.sampler_of(loader), position.cut_at))
        if type(batches) is data.BatchSampler:
            twin = copy.copy(batches)  # The same batches, but the sampler's iterator is in sight.
            twin.sampler = source or _Tap(batches.sampler, self._took_up_for_batches)
            self._keys = iter(twin)
        else:
            self._keys = self._took_up(keys)
        if self._is_resumed and self._replay is not None:
            self._catch_up(self._replay)

    def _took_up(self, iterator: Iterator[Any]) -> Iterator[Any]:
        position = self.position
        if iterator is not self._sampler:
            self._samplers["iterator"] = iterator
        if self._is_resumed and position.drawn and not position.sampler_ended:
            if iterator is not self._sampler:
                stateful.load(iterator, position.sampler, "iterator")
            elif not stateful.holds(iterator, position.sampler, self._name):  # It has rewound.
                stateful.load(iterator, position.sampler, self._name)
        return iterator

    def _took_up_for_batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """With a short last batch the sampler has ended, and may have reset its state."""
        self._took_up(iterator)
        if not any(map(stateful.is_stateful, self._samplers.values())):
            return iterator
        # To call `iter` on one that is its own iterator could rewind it.
        keys = map(next, itertools.repeat(iterator))
        return itertools.chain(keys, _noting_the_end(self.position))

    def _catch_up(self, walk: replay.Replay) -> None:
        position = self.position
        if position.sampler and position.sampler_ended:
            take_up_ended_samplers(self._samplers, position.sampler, was_left_early=False)
        elif not position.sampler and position.drawn:
            if position.checksum is None and position.first_keys:  # An earlier release's state.
                is_same = self._again_by_first_keys(walk)
            else:
                is_same = walk.again(position.drawn, self._keys.__next__, position.sampler_ended)
            if not is_same:
                reporting.warn(
                    "the sampler's order is not what it was, so this epoch may lose or double "
                    "samples. Give it a seeded generator of its own, or state_dict and "
                    "load_state_dict"
                )

    def _again_by_first_keys(self, walk: replay.Replay) -> bool:
        position, first = self.position, list[Any]()

        def take() -> None:
            keys = next(self._keys)
            first[:] = first or [plain(keys)]

        walk.again(position.drawn, take, position.sampler_ended)
        return replay.fingerprint(first) == replay.fingerprint(plain(position.first_keys))

    def draw(self) -> Any:
        """The next batch's keys. Raises StopIteration."""
        position = self.position
        if position.sampler_ended:
            raise StopIteration
        if not self._has_drawn:
            self._has_drawn = True
            stateful.note_use(self._sampler)
        try:
            if self._replay is None:
                keys = next(self._keys)
            else:
                keys = self._replay.take(position.drawn, self._keys.__next__)
        except StopIteration:
            position.sampler_ended = True
            raise
        position.drawn += 1
        if position.drawn == 1:
            position.first_keys = [plain(keys)]
        if self._is_kept and self._after_first_draw is None:
            self._after_first_draw = position.drawn, {}
            with contextlib.suppress(Exception):
                self._after_first_draw = position.drawn, stateful.states_of(self._samplers)
        return keys

    @property
    def is_over(self) -> bool:
        return self.position.is_over

    @property
    def was_left_early(self) -> bool:
        return self.position.was_left_early

    def abandon(self) -> None:
        self.position.is_abandoned |= not self.position.is_over
        self.position.is_over = True

    def mark(self) -> Position:
        """A copy of the position, which later batches leave alone."""
        assert self.generators is not None
        self.refresh()
        position, states = self.position, self.position.sampler
        if position.handed and not self._has_searched:
            self._has_searched = True
            self.generators.search()
        if position.cut_at is not None:
            states = {}
        elif self._has_drawn:  # Until then, a sampler may not have applied what was loaded.
            states = stateful.states_of(self._samplers)
        is_past_it = self._replay is None and position.snapshot is not None  # A stateful stream.
        again = [] if is_past_it else self.unfinished or []
        return with_changes(
            position,
            handed=position.handed - len(again),
            is_in_batch=self.unfinished is not None,
            now=self.generators.packed(),
            sampler=states,
            is_state_stuck=position.is_state_stuck or self._is_stuck(states),
            draws=[] if states else position.draws,
            workers=[progress.copy() for progress in position.workers],
            exhausted=list(position.exhausted),
            orders=[*again, *position.orders],
        )

    def _is_stuck(self, states: dict[str, Any]) -> bool:
        drawn, first = self._after_first_draw or (0, {})
        has_moved = self.position.drawn > drawn and not self.position.sampler_ended
        return bool(first) and has_moved and stateful.are_equal(first, states)


def take_up_ended_samplers(
    samplers: dict[str, Any], states: dict[str, Any], was_left_early: bool
) -> None:
    for name in states.keys() & samplers.keys() - {"iterator"}:
        stateful.spend(samplers[name], states[name], was_left_early)


def _noting_the_end(position: Position) -> Iterator[Any]:
    position.sampler_ended = True
    yield from ()


@dataclasses.dataclass
class _Tap:
    sampler: Any
    took_up: Callable[[Iterator[Any]], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.took_up(iter(self.sampler))
