"""Sets a rescue up, and carries it out."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

from unhang.checkpoint import finite, parameters, replicas
from unhang.checkpoint.epoch import Epoch
from unhang.checkpoint.preemption import PreemptionHandler
from unhang.checkpoint.ranks import Ranks
from unhang.checkpoint.rescue import assembly, joining, leftovers, ring, weights
from unhang.checkpoint.rescue.joining import Dropped
from unhang.checkpoint.rescue.recording import Recorder
from unhang.checkpoint.rescue.steps import Steps
from unhang.checkpoint.rescue.triggers import Triggers
from unhang.checkpoint.rescue.weights import Mark, Weights
from unhang.checkpoint.state import State
from unhang.compat import distributed
from unhang.loader import reporting

_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 0.25, 10
_AFTER_SIGTERM_S = 1  # A job that is only pre-empted takes its next step, and saves as usual.
_HOLD_S = 5  # From a rescue that the supervisor asked for, until it has ended the job.
_NO_LOADER = "the Checkpointer holds no unhang.DataLoader, so the epoch would begin again"
_SILENT_S = 5.0  # A driver that is stuck must not keep the supervisor waiting.


class Rescue:
    """
    Attributes:
        run: Tells this attempt's records and rescues from those of others.
    """

    def __init__(
        self, folder: Path, state: State, epoch: Epoch, ranks: Ranks, preemption: PreemptionHandler
    ) -> None:
        self._folder, self._state, self._epoch = folder, state, epoch
        self._ranks, self._preemption = ranks, preemption
        self.run = ""
        self._steps: Steps | None = self._new_steps()
        self._files: dict[int, int] = {}  # The rings of the ranks on this node.
        self._replicated: set[str] = set()
        self._stream: Any = None
        self._busy = threading.RLock()
        self._outcome: tuple[object, bool] = None, False  # The latest try, and whether it saved.
        self._has_failed = self._is_lost = self._is_off = False
        self._has_begun = False  # Unlike those, it is the same on all ranks.
        self._close: Any = None
        self._pid, self._told_at = os.getpid(), 0.0
        weak = weakref.WeakMethod(self.now)
        preemption.rescue = lambda: bool((now := weak()) and now())

    def _new_steps(self) -> Steps:
        optimizers = list(parameters.optimizers(self._state.held()).values())
        return Steps(Recorder(self._state, self._epoch), optimizers)

    def note_step(self, steps: int, can_resume: bool) -> None:
        """All ranks call it. The first call compares their weights."""
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        if (own := self._steps) is not None:
            own.note_step(steps)
            if own.error is not None or not can_resume:
                self._turn_off(own.error or Dropped(_NO_LOADER))

    def _begin(self) -> None:
        self._steps = steps = self._steps or self._new_steps()
        ranks, found = self._ranks, dict[str, Any]()
        self.run = ranks.first(lambda: uuid.uuid4().hex)
        prefix = f"{ring.prefix_for(self._folder)}{self.run}-"

        def begin() -> str:
            if self._is_off:
                return f"it was turned off on rank {ranks.rank}"
            try:
                self._remove_old_rings()
                steps.begin(f"{prefix}{ranks.rank}", has_replicas=ranks.count > 1)
                mark = steps.mark(steps.recorder.take())
                found.update(weights.replicated(self._state, steps.recorder, mark)[1])
            except Exception as error:
                return leftovers.reason(error)
            return ""

        reason = next(filter(None, ranks.each(begin)), "")
        if not reason and (unequal := replicas.unequal(found, ranks)):
            reason = f"{unequal[0]} is not the same on all ranks, so no rank has a replica of it"
        if reason:
            if not self._is_off:
                ranks.warn(_off(reason))
            steps.close(removes=True)
            self._steps, self._is_off = None, True
            return
        self._replicated, self._files = set(found), ring.open_all(prefix)
        if all(ranks.each(lambda: len(self._files) == ranks.count)) and steps.ring:
            steps.ring.path.unlink()  # Every rank has it open, so nothing is ever left behind.
        self._stream = torch.cuda.Stream(steps.device) if steps.device.type == "cuda" else None
        self._close = weakref.finalize(self, _close, Triggers(self), self._files)
        self._close.atexit = False
        reporting.send_event("rescue", state="ready")

    def _remove_old_rings(self) -> None:
        """This job has the folder, so no other that has used it can still need them."""
        for path in ring.FOLDER.glob(f"{ring.prefix_for(self._folder)}*"):
            if self.run not in path.name:
                with contextlib.suppress(OSError):
                    path.unlink()

    def note_save(self, share: replicas.Share) -> None:
        prefix = replicas.own_key(self._ranks.rank, "")
        own = {key.removeprefix(prefix) for key in share.tensors if key.startswith(prefix)}
        unequal = sorted(own & self._replicated) or share.differing
        if unequal and self._close is not None and not self._is_off:
            self._turn_off(Dropped(f"{unequal[0]} is no longer the same on all ranks"))

    def _turn_off(self, error: Exception) -> None:
        reporting.warn(_off(leftovers.reason(error)))
        self._is_off = True
        self._stop_recording()

    def forget(self) -> None:
        """A load has put other weights in."""
        if self._steps is not None:
            self._steps.marks.clear()

    def stop(self) -> None:
        """All ranks call it. A further step begins anew."""
        self._has_begun = False
        self._stop_recording()

    def _stop_recording(self) -> None:
        """After a failure, the next load may need this rank's records."""
        with self._busy:
            steps, close, self._steps, self._close = self._steps, self._close, None, None
            if steps is not None and os.getpid() == self._pid:
                steps.close(removes=not self._has_failed)
            if close is not None:
                close()
                reporting.send_event("rescue", state="over")

    @property
    def is_in_a_step(self) -> bool:
        return self._steps is not None and self._steps.backwards > 0

    def before_leaving(self) -> None:
        """The job's own thread calls it."""
        if os.getpid() == self._pid:
            with self._preemption.deferring():
                self.now()

    def after_sigterm(self, cut_short: threading.Event) -> None:
        steps = self._steps
        before = steps and list(steps.marks)[-1:]
        is_cut_short = cut_short.wait(_AFTER_SIGTERM_S + self._patience_s())
        has_stepped = steps and [*map(id, list(steps.marks)[-1:])] != [*map(id, before or [])]
        if not (is_cut_short or has_stepped):
            self.now(self._patience_s())

    def when_asked(self) -> None:
        patience_s = self._patience_s()
        reporting.send_event("rescue", state="saving", for_s=patience_s + _SILENT_S)
        self._is_lost = True
        self.now(patience_s)
        reporting.send_event("rescue", state="over")

    def _patience_s(self) -> float:
        return min(_LEAST_PATIENCE_S + 2 * self._preemption.step_s, _MOST_PATIENCE_S)

    def now(self, patience_s: float = 0) -> bool:
        """True if the last completed step has been rescued. It never raises."""
        with self._busy:
            steps, mark = self._steps, None
            if steps is None or steps.ring is None:
                return False
            self._has_failed = True
            # The device may still be at an update that the host has ended.
            if self._stream is not None:
                patience_s = self._patience_s()
            try:
                with steps.at_a_completed_step(patience_s) as mark:
                    if mark is not None and mark is not self._outcome[0]:
                        self._outcome = mark, False
                        self._outcome = mark, self._save(steps, mark)
                    if self._is_lost:  # A further step would be lost.
                        steps.shut_until = time.monotonic() + _HOLD_S
            except Exception as error:
                self._drop(steps, mark, error)
            if not self._is_lost:
                reporting.send_event("rescue", state="ready")
            return self._outcome[1]

    def _save(self, steps: Steps, mark: Mark) -> bool:
        draft = leftovers.claim(self._folder, self.run, mark.number, mark.steps, "draft")
        if draft is None:
            return False
        try:
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                found = self._read(steps, mark)
                reporting.send_event("rescue", state="saving")
                if len(self._files) == self._ranks.count:
                    records = {r: ring.read(file, mark.number) for r, file in self._files.items()}
                    stored = assembly.joined(found, records)
                    path = assembly.write(draft, found, stored, lambda: self._check(steps, mark))
                    note = joining.note_on_unfinished(mark.number, records)
                    reporting.warn(f"rescued step {mark.steps}, as {path}{note}")
                else:
                    leftovers.leave_weights(draft, found, lambda: self._check(steps, mark))
                    reporting.warn(f"saved the weights of step {mark.steps}, for the next load")
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        reporting.send_event("checkpoint", steps=mark.optimizer_steps, at=time.time())
        return True

    def _check(self, steps: Steps, mark: Mark) -> None:
        """On the CPU, the weights are written from the job's own memory."""
        if self._stream is None:
            steps.check_is_whole(mark)

    def _read(self, steps: Steps, mark: Mark) -> Weights:
        steps.check_is_whole(mark)
        nodes, tensors = weights.replicated(self._state, steps.recorder, mark)
        if self._ranks.count > 1 and (new := sorted(mark.large.keys() - self._replicated)):
            raise Dropped(f"{new[0]} is too large to record, and may differ between the ranks")
        tensors = weights.on_host(tensors, self._go_on)
        steps.check_is_whole(mark)
        if self._stream is not None and self._ranks.count > 1 and distributed.may_have_aborted():
            raise Dropped("NCCL may have given up on an all-reduce before the last update")
        for key, tensor in tensors.items():
            may_be_so = self._state.is_meant_to_be_infinite(key) or key in mark.large
            if not (may_be_so or all(map(math.isfinite, finite.extremes(tensor)))):
                raise Dropped(f"{key} is not finite")
        place = self.run, self._ranks.rank, self._ranks.count, mark.number, mark.steps
        return Weights(*place, nodes, self._state.parameters(), tensors)

    def _go_on(self) -> None:
        if time.monotonic() > self._told_at + 1:
            self._told_at = time.monotonic()
            reporting.send_event("rescue", state="saving", for_s=_SILENT_S)

    def _drop(self, steps: Steps, mark: Mark | None, error: Exception) -> None:
        """The first rank that finds so says so."""
        known = mark or next(reversed(steps.marks), None)
        is_first = True
        with contextlib.suppress(OSError):
            if known is not None:
                place = self._folder, self.run, known.number, known.steps + (mark is None)
                is_first = leftovers.claim(*place, "dropped") is not None
        if is_first and mark is None:
            others = "another rank's rescue or " * (self._ranks.count > 1)
            reporting.warn(
                f"on rank {self._ranks.rank}, {leftovers.reason(error)}, so {others}the last "
                "checkpoint has to serve"
            )
        elif is_first and mark is not None:
            reporting.warn(leftovers.dropped(mark.steps, error))


def _off(reason: str) -> str:
    return f"rescue is off, and the periodic checkpoints serve: {reason}"


def _close(triggers: Triggers, files: dict[int, int]) -> None:
    triggers.close()
    while files:
        os.close(files.popitem()[1])
