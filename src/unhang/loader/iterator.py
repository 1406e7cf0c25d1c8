"""Deals batches to the workers and hands them over, in the very order of torch's iterator."""

from __future__ import annotations

import copy
import os
import select
import time
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ..compat import iterating
from . import history
from .fetching import listed, source_of
from .history import Options
from .resume import resuming
from .resume.cursor import SamplerCursor, generators_of
from .resume.position import Position, Progress
from .workers.slot import Task, WorkerSlot
from .workers.worker import WorkerConfig

_INSPECT_EVERY_S = 0.1
_NOTICEABLE_S = 0.01
_FAREWELL_S = 5  # As long as torch gives a worker to finish its sample.


class Iterator(iterating.BaseIterator):  # type: ignore[misc]
    """The base class draws the seed and walks the sampler, so both are exactly torch's."""

    replaces_workers = True
    base_seed: Any

    def __init__(self, loader: Any, options: Options) -> None:
        resumed = resuming.take_loaded(loader)
        self._draw_seed(loader, resumed)
        self._options, self._history = options, history.of(loader)
        self._in_order = getattr(loader, "in_order", True)
        context = loader.multiprocessing_context or torch.multiprocessing
        self._config = WorkerConfig(
            source_of(loader),
            loader.worker_init_fn,
            loader.num_workers,
            self.base_seed,
            loader.prefetch_factor,
            dict(getattr(loader.dataset, "__dict__", {})) if _is_inherited(context) else {},
            options.keeps_state,
            loader.persistent_workers,
        )
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._slots: list[WorkerSlot] = []
        self._pinner = None
        if self.pins:
            prepare, self._pin = iterating.pinning(self.pin_device)
            self._pinner = ThreadPoolExecutor(1, "unhang-pin", prepare)
        self._shutdown_workers = weakref.finalize(
            self, _close, self._slots, self._pinner, os.getpid()
        )
        try:
            for number in range(loader.num_workers):
                handed = resumed.workers[number] if resumed and resumed.workers else Progress()
                slot = WorkerSlot(number, self._config, context, options, self._history, handed)
                self._slots.append(slot)
            self._begin(loader, True, None if resumed is None or resumed.is_over else resumed)
            if self.is_persistent:
                self._history.values_at_fork = self._history.values_at_start
        except BaseException:
            self._shutdown_workers()
            raise

    def _draw_seed(self, loader: Any, resumed: Position | None) -> None:
        if resumed is None:
            super().__init__(loader)
            return
        generators = generators_of(loader)
        before = generators.packed()
        super().__init__(loader)
        generators.restore(before)
        self.base_seed = resumed.base_seed

    @property
    def _workers(self) -> list[Any]:
        """torch's name for them, which tools and tests look for."""
        return [slot.handle.child for slot in self._slots]

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._history.announce_pass()
        self._begin(loader, first_iter, None)

    def _begin(self, loader: Any, first_iter: bool, resumed: Position | None) -> None:
        self.cursor = cursor = SamplerCursor(loader, resumed, self._options.keeps_state)
        self.position = position = cursor.position
        super()._reset(loader, first_iter)
        cursor.follow(loader, self.sampler_iterator)
        position.base_seed, self.yielded = self.base_seed, position.handed
        position.workers = [slot.handed for slot in self._slots]
        position.exhausted = position.exhausted or [False] * len(self._slots)
        # As under torch, persistent workers still finish the last pass, and draw its random values.
        self._dealt: deque[tuple[WorkerSlot, Task]] = deque()
        self._inspected_at = self._served_at = time.monotonic()
        for slot in self._slots:
            slot.recover()
            if resumed is None or not slot.handed.passes:
                slot.submit(Task(begins=True))
        if cursor.generators is not None:
            settle = weakref.WeakMethod(self._settle)
            cursor.refresh = lambda: (method := settle()) and method()
            self._history.record = cursor
            cursor.generators.restore(position.now)
        orders, position.orders = position.orders, []
        for order in orders:
            self._send(*order)
        if not (resumed and self._config.source.is_stream):  # It has the orders that it had.
            for _ in range(self._config.prefetch * len(self._slots) - len(orders)):
                self._deal()

    def _settle(self) -> None:
        """Wait for what persistent workers still do of a pass that was left early."""
        is_over = self.position.is_over
        while any(task.begins or is_over for slot in self._slots for task in slot.pending):
            self._serve(_INSPECT_EVERY_S)
        for slot in self._slots if is_over else ():
            slot.count_all_as_handed()

    def _deal(self) -> None:
        if not (self._in_order or any(map(self._has_room, self._slots))):
            return  # It has resumed with more orders than its workers take.
        try:
            keys = self.cursor.draw()
        except StopIteration:
            return
        position = self.position
        for _ in self._slots:
            slot, position.turn = self._slots[position.turn], (position.turn + 1) % len(self._slots)
            if not position.exhausted[slot.number] and (self._in_order or self._has_room(slot)):
                # They may have to be sent again, and a sampler may fill the same list anew.
                keys = keys.clone() if isinstance(keys, torch.Tensor) else copy.copy(keys)
                self._send(slot.number, keys, position.spare)
                if self._options.skip_samples and not self._config.source.is_stream:
                    position.spare = next(iter(listed(self._config.source, keys)), None)
                return

    def _send(self, number: int, keys: Any, spare: Any) -> None:
        slot, task = self._slots[number], Task(keys, spare=spare)
        slot.submit(task)
        self._dealt.append((slot, task))
        self.position.orders.append((number, keys, spare))

    def _has_room(self, slot: WorkerSlot) -> bool:
        return sum(holder is slot for holder, _ in self._dealt) < self._config.prefetch

    def _next_data(self) -> Any:
        self._history.note_position(self.cursor)
        while self._dealt and self._slots:
            for slot in self._slots:
                slot.recover()
                slot.return_buffers()
            slot, task = entry = self._await_task()
            task.unpickle()
            index = self._dealt.index(entry)
            del self._dealt[index], self.position.orders[index]
            if task.reply is not None:
                slot.handed.advance(task.order, task.reply)
            if task.has_batch or task.error:
                self.position.handed += 1
            if not (task.has_batch or task.error) or not slot.is_alive:
                self.position.exhausted[slot.number] = self._config.source.is_stream
            self._deal()
            if task.error is not None:
                self._history.last_error = task.error
                task.error.reraise()
            if task.has_batch:
                self.last_keys = task.keys  # For --check-finite.
                return self._hand_over(task)
        self.finish()
        raise StopIteration

    def finish(self) -> None:
        self.position.is_over = True
        if not self.is_persistent:
            self._shutdown_workers()

    def _hand_over(self, task: Task) -> Any:
        if task.skips:
            self._history.admit(task.skips, self.dataset, self._options.skip_samples)
        if self._pinner is None:
            return task.batch
        self._serve(0)  # So that the next batches are pinned while the job works on this one.
        for each in (task, *(dealt for _, dealt in self._dealt if dealt.unpickle())):
            if not isinstance(each.batch, Future):
                each.batch = self._pinner.submit(self._pin, each.batch)
        return task.batch.result()

    def _await_task(self) -> tuple[WorkerSlot, Task]:
        began = time.monotonic()
        while True:
            for entry in (self._dealt[0],) if self._in_order else self._dealt:
                if entry[1].is_done:
                    self._note_pace(began)
                    return entry
            if self.timeout > 0 and time.monotonic() - began > self.timeout:
                raise RuntimeError(f"DataLoader timed out after {self.timeout} seconds")
            self._serve(_INSPECT_EVERY_S)

    def _note_pace(self, asked_at: float) -> None:
        """The workers are ahead from a step that outlasts its wait, until the reverse."""
        now = time.monotonic()
        step, wait, self._served_at = asked_at - self._served_at, now - asked_at, now
        if max(step, wait) > _NOTICEABLE_S:
            for slot in self._slots:
                slot.handle.leases.is_ahead = step > wait

    def _serve(self, timeout_s: float) -> None:
        poll, busy = select.poll(), {}
        for slot in self._slots:
            if slot.pending:
                channel = slot.handle.channel
                busy[channel.socket.fileno()] = slot
                poll.register(
                    channel.socket, select.POLLIN | (select.POLLOUT if channel.unsent else 0)
                )
        for descriptor, events in poll.poll(timeout_s * 1000):
            if events & select.POLLOUT:
                busy[descriptor].handle.channel.flush()
            busy[descriptor].receive()
        if time.monotonic() - self._inspected_at >= _INSPECT_EVERY_S:
            self._inspected_at = time.monotonic()
            for slot in busy.values():
                if slot.pending:
                    slot.inspect()


def _is_inherited(context: Any) -> bool:
    """Otherwise the dataset is pickled, and what it keeps out of that must stay out."""
    return bool(context.get_start_method() == "fork")


def _close(slots: list[WorkerSlot], pinner: ThreadPoolExecutor | None, owner: int) -> None:
    if os.getpid() != owner:  # A forked copy has no workers of its own.
        return
    if pinner is not None:
        pinner.shutdown(wait=False, cancel_futures=True)
    handles = [slot.handle for slot in slots if slot.is_alive]
    slots.clear()
    for handle in handles:
        handle.ask_to_stop()
    deadline = time.monotonic() + _FAREWELL_S
    try:
        for handle in handles:
            handle.close(deadline)
    finally:
        for handle in handles:  # After a Ctrl-C in the above, this kills the rest.
            handle.release()
