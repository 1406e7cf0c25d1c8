"""The iterator with no workers. Of bad samples, it can skip only those that raise."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..compat import iterating
from . import history, reporting
from .fetching import Fetching, Source, listed, source_of
from .history import Options
from .resume import resuming, stateful
from .resume.cursor import SamplerCursor
from .resume.generators import Generators
from .resume.position import Position
from .resume.replay import Replay, add_batch
from .transport.channel import Order


class InProcessIterator(iterating.InProcessIterator):  # type: ignore[misc]
    fetcher: Any

    def __init__(self, loader: Any, options: Options) -> None:
        resumed, source = resuming.take_loaded(loader), source_of(loader)
        self.cursor = cursor = SamplerCursor(loader, resumed, options.keeps_state)
        self.position = position = cursor.position
        self._history = known = history.of(loader)
        self._replay: Replay | None = None
        self._has_begun = False
        self._note_first_batch: Callable[[], object] | None = None
        if resumed is not None:
            self._begin_again(loader, source)
        else:
            if options.keeps_state:
                position.snapshot = stateful.snapshot(None, source.dataset)
            super().__init__(loader)
        cursor.follow(loader, self.sampler_iterator)
        fetcher = self.fetcher
        if options.skip_samples and not source.is_stream:
            self.fetcher = _Skipping(source, known, options.skip_samples, position)
        if cursor.generators is None:
            return
        is_held = stateful.is_stateful(iterating.iterator_of(fetcher))
        is_stateful = is_held or stateful.is_stateful(source.dataset)
        if source.is_stream:
            self._replay = Replay(cursor.generators, position, add_batch, may_draw=not is_stateful)
        if resumed is not None:
            self._catch_up(loader, cursor.generators)
        # A generator must end when the job lets go of it, as it would under torch.
        reach, first = (lambda: fetcher) if is_held else weakref.ref(fetcher), position.handed
        early: list[bytes | None] = []
        cursor.refresh = lambda: _take_snapshot(position, first, reach(), source.dataset, early)
        if is_stateful and source.is_stream:
            self._note_first_batch = lambda: early.append(
                stateful.snapshot(reach(), source.dataset)
            )
        known.record = cursor

    def _begin(self, loader: Any) -> Any:
        super().__init__(loader)
        return self.fetcher

    def _begin_again(self, loader: Any, source: Source) -> None:
        position, generators = self.position, self.cursor.generators
        assert generators is not None
        if position.snapshot is not None and position.handed:
            position.now = stateful.resume(
                position.snapshot,
                source.dataset,
                lambda: self._begin(loader),
                generators,
                position.now,
            )
            return
        if position.snapshot is not None:
            stateful.resume_between_passes(
                position.snapshot, source.dataset, source.is_stream, position.follows_break
            )
            generators.search()
            generators.restore(position.at_start)
        super().__init__(loader)

    def _catch_up(self, loader: Any, generators: Generators) -> None:
        position = self.position
        if self._replay is not None and position.snapshot is None:
            turns = next(iterating.keys_of(loader))
            if not self._replay.again(position.handed, lambda: self.fetcher.fetch(turns)):
                reporting.warn(
                    "a loader resumes, but its iterable dataset gives other data when it is read "
                    "again, so samples may be lost or doubled. Give it a seeded generator of its "
                    "own, or state_dict and load_state_dict"
                )
        generators.search()
        generators.restore(position.now)
        self.yielded = position.handed

    def _next_index(self) -> Any:
        orders = self.position.orders  # Those that workers had been given before a resume.
        keys = orders.pop(0)[1] if orders else self.cursor.draw()
        self.position.handed += 1
        self.last_keys = keys  # For --check-finite.
        self.cursor.unfinished = [(0, keys, self.position.spare)]
        if not self._has_begun and not iterating.has_ended(self.fetcher):
            self._has_begun = True
            stateful.note_use(self.dataset)
        return keys

    def _next_data(self) -> Any:
        if self._note_first_batch is not None and self._has_begun:
            self._note_first_batch()
            self._note_first_batch = None
        self._history.note_position(self.cursor)
        self.cursor.unfinished = []
        try:
            if self._replay is None:
                batch = super()._next_data()
            else:
                batch = self._replay.take(self.position.handed, super()._next_data)
        except Exception as error:  # Not a Ctrl-C: the job has had this in place of the batch.
            self.cursor.unfinished = None
            if isinstance(error, StopIteration):
                self.finish()
            raise
        self.cursor.unfinished = None
        return batch

    def finish(self) -> None:
        self.position.is_over = True


def _take_snapshot(
    position: Position, first: int, fetcher: Any, dataset: Any, early: list[bytes | None]
) -> None:
    """Until it gives a batch, a dataset may not have begun its pass or applied what was loaded."""
    if position.handed > first:
        position.snapshot = stateful.snapshot(fetcher, dataset)
        has_moved = position.handed > first + 1 and position.snapshot is not None
        position.is_state_stuck = has_moved and position.snapshot in early


class _Skipping:
    def __init__(self, source: Any, known: history.History, limit: int, position: Position) -> None:
        self._source, self._history, self._limit, self._position = source, known, limit, position
        # The generators are the job's own here, and are not ours to wind back.
        self._fetching = Fetching(source, [0] * 8, "in the DataLoader", rewind=lambda: None)

    def fetch(self, keys: Any) -> Any:
        may_skip, spare = self._limit - len(self._history.skipped), self._position.spare
        order = Order(keys, False, self._history.avoid, spare, may_skip, False, [], [])
        self._position.spare = next(iter(listed(self._source, keys)), None)
        batch = self._fetching.load(order)
        self._history.admit(self._fetching.skipped, self._source.dataset, self._limit)
        return batch
