"""Follows the training's steps: records each, and knows which one the weights are those of."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from unhang.checkpoint import parameters
from unhang.checkpoint.rescue import recording, ring, weights
from unhang.checkpoint.rescue.joining import SAMPLE, Dropped
from unhang.checkpoint.rescue.recording import Recorder, Taken
from unhang.checkpoint.rescue.weights import Mark, Moment
from unhang.compat.checkpointing import versions_of
from unhang.compat.patching import raised_by_signal_handler
from unhang.loader import reporting

_POLL_S = 0.002


class Steps:
    """Its hooks never raise. After an error it records no more.

    Attributes:
        error: A hook only keeps it, since torch is walking the hooks that `close` removes.
        shut_until: No update of the weights begins before that time.
    """

    def __init__(self, recorder: Recorder, optimizers: list[Any]) -> None:
        self.recorder = recorder
        self.error: Exception | None = None
        self._gate, self.shut_until = threading.RLock(), 0.0
        self.device = torch.device("cpu")
        self.ring: ring.Ring | None = None
        self.marks: deque[Mark] = deque(maxlen=ring.UPDATES)
        self.backwards = self._number = self._steps = 0
        self._optimizers, self._stepped = optimizers, set[int]()
        self._has_replicas = False
        self._early: dict[str, bytes] = {}
        self._history: dict[str, int] = {}
        self._late: frozenset[str] = frozenset()
        self._gradients: dict[int, tuple[int, int]] | None = {}  # None: they are cleared unseen.
        self._hooked: dict[int, tuple[Any, Any]] = {}
        self._hooked_form: object = None
        self._handles: list[Any] = []
        for optimizer in optimizers:
            try:
                self._handles.append(optimizer.register_step_pre_hook(_hook(self._before_update)))
            except AttributeError:
                name = type(optimizer).__name__
                self.error = Dropped(f"{name} takes no hooks. Give the optimizer that it wraps")

    def begin(self, name: str, has_replicas: bool) -> None:
        """At the first step. Raises Dropped or OSError."""
        self._has_replicas = has_replicas
        if self.error is not None:
            raise self.error
        if not self._optimizers:
            raise Dropped("the Checkpointer holds no optimizer")
        self.device = recording.device_of(
            [p for it in self._optimizers for p in parameters.of_optimizer(it)]
        )
        taken = self.recorder.take()
        self.device = recording.device_of(
            [*self.recorder.parameters.values(), *taken.large.values()]
        )
        self.ring = ring.Ring(name, taken.small, self.device)

    def note_step(self, steps: int) -> None:
        """In the middle of gradient accumulation, there is nothing whole to record."""
        stepped, self._stepped, self._steps = self._stepped, set(), steps
        if self.ring is None or not stepped:
            return
        resting = [it for it in self._optimizers if id(it) not in stepped]
        if resting and any(
            p.grad is not None for it in resting for p in parameters.of_optimizer(it)
        ):
            return
        self._guarded(self._record_the_end)

    def _record_the_end(self) -> None:
        taken, is_ahead = self.recorder.take(), self.device.type == "cuda"
        early, self._early = self._early, {}
        for name, data in taken.data.items() if self._has_replicas else ():
            if name not in self._late and early.get(name, data) != data:
                self._late |= {name}
            if name in self._late:  # Only then may another rank's have to stand in for it.
                self._history[name] = zlib.crc32(data, self._history.get(name, 0))
        self._write(taken, is_final=True)
        self.marks.append(
            self.mark(taken, weights.kept_on_host(self.recorder.left_out) if is_ahead else None)
        )
        while len(self.marks) > 1 and self.marks[1].end.has_come():
            self.marks.popleft()
        self._number, self.backwards = self._number + 1, 0
        if self._hooked_form is not self.recorder.form:
            self._hook_gradients()
        for optimizer, (first, _) in self._hooked.items():
            if self._gradients is not None and first.grad is not None:
                self._gradients[optimizer] = _state_of(first.grad)

    def mark(self, taken: Taken, on_host: Any = None) -> Mark:
        return Mark(
            self._number,
            self._steps,
            reporting.steps(),
            Moment(self.device),
            self.recorder.form,
            self.recorder.versions(taken.large),
            taken.large,
            {key for part, own in taken.small.items() if part != SAMPLE for key in own},
            on_host,
        )

    def _write(self, taken: Taken, is_final: bool) -> None:
        assert self.ring is not None
        fields = {
            "number": self._number,
            "is_final": is_final,
            "steps": self._steps + (not is_final),
            "backwards": self.backwards,
            "history": self._history,
            "late": self._late,
            "common": self.recorder.common,
        }
        self.ring.write(fields, taken.data, taken.small)

    def _hook_gradients(self) -> None:
        """A model's first parameter gets its gradient last, just before the last all-reduce."""
        for optimizer in self._optimizers:
            members = (p for group in optimizer.param_groups for p in group["params"])
            first = next((p for p in members if p.requires_grad), None)
            hooked, handle = self._hooked.get(id(optimizer), (None, None))
            if first is not None and first is not hooked:
                if handle is not None:
                    handle.remove()
                hook = _hook(self._in_backward, id(optimizer))
                self._hooked[id(optimizer)] = first, first.register_hook(hook)
        self._hooked_form = self.recorder.form

    def _in_backward(self, optimizer: int) -> None:
        self._guarded(lambda: self._record_early(optimizer))

    def _record_early(self, optimizer: int) -> None:
        self.backwards += 1
        self._check_is_cleared(self._hooked[optimizer][0].grad, optimizer)
        ddps = self.recorder.ddps.values()
        is_last = not ddps or any(ddp.require_backward_grad_sync for ddp in ddps)
        if is_last and self._has_replicas:
            taken = self.recorder.take(looks_again=False)
            self._early = taken.data
            self._write(taken, is_final=False)

    def _check_is_cleared(self, gradient: Any, optimizer: int) -> None:
        """A rescue holds no gradients."""
        left = (self._gradients or {}).pop(optimizer, None)
        if gradient is not None and left == _state_of(gradient):
            if gradient.any():
                raise Dropped("the gradients are not cleared between two steps")
            self._gradients = None

    def _before_update(self, optimizer: Any) -> None:
        while True:
            with self._gate:
                if (left := self.shut_until - time.monotonic()) <= 0:
                    self._stepped.add(id(optimizer))
                    if self.marks and self.marks[-1].next_update is None:
                        self._guarded(self._note_update)
                    return
            time.sleep(left)

    def _note_update(self) -> None:
        mark = self.marks[-1]
        versions = self.recorder.versions(mark.large)
        mark.is_changed = versions != mark.versions
        mark.next_update = Moment(self.device)
        if versions[1] != mark.versions[1]:
            raise Dropped("a large buffer or tensor changes outside the optimizer's step")

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            if self.ring is None or self.error is not None:
                return
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise Dropped("the step runs in a CUDA graph")
            work()
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            self.error = error.with_traceback(None)
            self.marks.clear()

    @contextlib.contextmanager
    def at_a_completed_step(self, patience_s: float) -> Iterator[Mark | None]:
        """The step that the weights are those of. Meanwhile the host begins no update.

        It waits for one that is under way, and raises Dropped if that does not end.
        """
        deadline = time.monotonic() + patience_s
        while True:
            with self._gate:
                marks = list(self.marks)
                mark = next((it for it in reversed(marks) if it.end.has_come()), None)
                if not marks or (mark is not None and mark.is_current()):
                    yield mark
                    return
            if time.monotonic() >= deadline:
                raise Dropped("the weights are in the middle of an update")
            time.sleep(_POLL_S)

    def check_is_whole(self, mark: Mark) -> None:
        """Call it before and after the weights are read."""
        is_latest = mark.next_update is None
        is_changed = is_latest and self.recorder.versions(mark.large) != mark.versions
        if not mark.is_current():
            raise Dropped("the weights are in the middle of an update")
        if is_changed or mark.is_changed or mark.form != self.recorder.present_form():
            raise Dropped("the weights have changed since that step")

    def close(self, removes: bool) -> None:
        for handle in (*self._handles, *(handle for _, handle in self._hooked.values())):
            handle.remove()
        self.marks.clear()
        own, self.ring = self.ring, None
        if own is not None:
            own.close(removes)


def _state_of(gradient: Any) -> tuple[int, int]:
    return id(gradient), versions_of([gradient])[0]


def _hook(method: Any, *arguments: object) -> Callable[..., None]:
    """The job's model must not keep its Checkpointer alive. torch.compile would trace the hook."""
    weak = weakref.WeakMethod(method)

    def hook(first: Any, *_rest: object) -> None:
        if not torch.compiler.is_compiling() and (bound := weak()) is not None:
            bound(*(arguments or [first]))

    marked: Callable[..., None] = torch.utils.hooks.unserializable_hook(hook)
    return marked
