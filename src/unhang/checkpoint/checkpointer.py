"""`unhang.Checkpointer`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from unhang.checkpoint import directory, reading, replicas, tensors
from unhang.checkpoint.epoch import Epoch
from unhang.checkpoint.preemption import PreemptionHandler
from unhang.checkpoint.ranks import Ranks
from unhang.checkpoint.rescue import leftovers
from unhang.checkpoint.rescue.rescuer import Rescue
from unhang.checkpoint.rescue.triggers import Loop
from unhang.checkpoint.state import Snapshot, State, put_random
from unhang.checkpoint.writing import Writer
from unhang.loader import reporting


class Checkpointer:
    """Saves a training's whole state, and takes it up again. Every rank makes the same calls.

        checkpointer = unhang.Checkpointer("ckpt", model=model, optimizer=opt, loader=loader)
        for epoch in checkpointer.epochs(10):
            for batch in loader:
                ...
                checkpointer.step()

    Args:
        folder: One that all ranks share, and that no other job saves to.
        every: The steps between two saves. With None, `epochs` saves after each epoch.
        keep: How many checkpoints to keep. The last one with finite weights is kept besides.
        background: Write in a thread, from a copy in host memory.
        rescue: When a rank dies, hangs or raises, a surviving replica saves the last completed
            step. A value that is not a bool is one of the things.
        things: By any name, objects with `state_dict` and `load_state_dict`, random generators,
            tensors, arrays, and containers of these and of plain values. They are loaded in place.
            The global random generators and the parameters' gradients are always saved.

    Attributes:
        steps: How many steps have been taken, those before the loaded checkpoint included.

    Raises:
        TypeError: A thing holds something that could not be saved.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int = 3,
        background: bool = False,
        rescue: Any = False,
        **things: Any,
    ) -> None:
        if not isinstance(rescue, bool):
            things["rescue"], rescue = rescue, False
        for name, count in ("every", 1 if every is None else every), ("keep", keep):
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}")
        self._state = State(things)
        self._folder, self._every = Path(folder).absolute(), every
        self._ranks = Ranks()
        self._writer = Writer(self._folder, keep, self._ranks)
        self._thread = ThreadPoolExecutor(1, "unhang-checkpoint") if background else None
        self._saving: Future[Path] | None = None  # The latest save, until `wait` has seen it.
        self._preemption = PreemptionHandler(self._ranks)
        self._epoch = Epoch(self._state, self._ranks.warn)
        self._rescue: Rescue | None = None
        if rescue:
            self._rescue = Rescue(
                self._folder, self._state, self._epoch, self._ranks, self._preemption
            )
        self._has_loaded = self._has_claimed = self._has_saved_non_finite = False
        self.steps = self._steps_at_top = 0
        warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable")
        reporting.send_event("checkpointer")

    def epochs(self, count: int) -> Iterator[int]:
        """Load the newest checkpoint, and give the numbers of the epochs that are left.

        Raises OSError if the save after the last epoch fails.
        """
        if not self._has_loaded:
            self.load()
        loop = Loop() if self._rescue is not None else None
        try:
            while self._epoch.number < count:
                self._epoch.begin()
                yield self._epoch.number
                self._epoch.end()
                if self._every is None or self._epoch.number == count:
                    self._save()
                self._steps_at_top = self.steps
            self.wait()
        except GeneratorExit:
            if self._rescue and loop and loop.is_left_by_an_error():
                self._rescue.before_leaving()
            raise
        except Exception:
            if self._rescue is not None:
                self._rescue.before_leaving()
            raise
        finally:
            self._epoch.stop_watching()
            self._let_go()

    def step(self) -> None:
        """Call it at the end of each step. It saves when that is due, or a signal has asked."""
        if not self._has_claimed:  # A second job is refused now, and not at its first save.
            with contextlib.suppress(OSError):
                self._ranks.first(self._writer.claim)
            self._has_claimed = True
        self._preemption.listen()
        self.steps += 1
        self._epoch.note_step()
        if self._rescue is not None:
            # With `every`, the job has chosen to resume in the middle of an epoch.
            self._rescue.note_step(
                self.steps, bool(self._every) or not self._epoch.would_start_over
            )
            self._writer.own_ids.add(self._rescue.run)
        is_asked, must_end = self._preemption.agree()
        if is_asked or (self._every and self.steps % self._every == 0):
            self._save()
        if is_asked and (path := self._finish_saving()):
            self._ranks.warn(f"saved {path}, as a signal asked")
        if must_end:
            self._ranks.each(self._writer.release)  # No rank ends before rank 0 has said that.
            self._preemption.end()

    def save(self) -> None:
        """Save now. Raises OSError if that fails; for a save in the background, `wait` does."""
        self._save()
        if self._thread is None:
            self.wait()

    def wait(self) -> None:
        """Return once the latest save is done, or raise its error."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        """Wait likewise, and give the signals and the folder back. The end of `epochs` does so."""
        try:
            if self._rescue is not None and sys.exc_info()[1] is not None:
                self._rescue.before_leaving()
            self.wait()
        finally:
            self._let_go()

    def load(self) -> int:
        """Take up the newest whole checkpoint, and return its step: 0 if there is none."""
        self._finish_saving()
        if not self._has_loaded:
            self._state.note_set_up()
        if self._rescue is not None:
            self._rescue.forget()
        leftovers.take_up(self._folder, self._ranks)
        while True:
            with contextlib.suppress(reading.Removed):  # By a job that is still saving there.
                step = self._load_newest()
                self._has_loaded = True
                return step

    def _load_newest(self) -> int:
        names = self._ranks.first(self._writer.survey)
        for number, name in enumerate(names):
            path = self._folder / str(name)
            try:
                snapshot, manifest = reading.read(path, self._state, self._ranks)
            except directory.Damaged as damage:
                self._writer.damaged.add(name)
                self._ranks.warn(f"passing over {path}: {damage}")
                continue
            self._put(snapshot, is_own=self._ranks.rank < manifest.world_size)
            self.steps, self._saving = name.step, None
            self._ranks.warn(f"resuming from {path}")
            if manifest.finite is False:
                self._ranks.warn(f"its weights are not finite. {self._way_back(names[number:])}")
            return name.step
        if names:
            raise RuntimeError(
                f"no checkpoint in {self._folder} can be read. To start afresh, use another folder"
            )
        return 0

    def _put(self, snapshot: Snapshot, is_own: bool) -> None:
        self._ranks.each(lambda: self._epoch.load(self._state.put(snapshot), is_own))
        if is_own:
            put_random(snapshot.outline)

    def _save(self) -> None:
        """A failure to write is warned of, and kept for `wait`: it is no reason to end the job."""
        with self._preemption.deferring():
            self._finish_saving()
            if all(self._ranks.each(lambda: self._epoch.is_resuming)):
                return  # The job has yet to reach the place of the checkpoint that it has loaded.
            if not self._has_loaded:
                self._ranks.first(self._writer.check_is_new)
                self._has_loaded = True
            self._has_claimed = True  # The save does that, maybe in a thread with the same group.
            taken: list[Snapshot] = []

            def take() -> str | None:
                taken.append(self._state.take(self._epoch.state()))
                return self._state.first_non_finite()

            non_finite = next(filter(None, self._ranks.each(take)), None)
            if non_finite is not None and not self._has_saved_non_finite:
                self._has_saved_non_finite = True
                reporting.send_event("saved non-finite", step=self.steps)
            share = replicas.divide(taken[0], self._ranks)
            if self._rescue is not None:
                self._rescue.note_save(share)
            # A job that does not count its steps has made progress although the step is the same.
            supersedes, step = self.steps > self._steps_at_top, self.steps
            news = {"steps": reporting.steps(), "at": time.time()}

            def write() -> Path:
                try:
                    path = self._writer.write(share, step, non_finite is None, supersedes)
                except OSError as error:
                    self._ranks.warn(
                        f"could not save a checkpoint: {error}. The others are untouched"
                    )
                    raise
                reporting.send_event("checkpoint", **news)
                if non_finite:
                    way_back = self._way_back(directory.names_in(self._folder))
                    self._ranks.warn(f"saved {path}, but {non_finite} is not finite. {way_back}")
                return path

            if self._thread is not None:
                share.tensors = tensors.copied_to_host(share.tensors)
                self._saving = self._preemption.saving = self._thread.submit(write)
                return
            saving: Future[Path] = Future()
            try:
                saving.set_result(write())
            except OSError as error:
                saving.set_exception(error)
            self._saving = saving

    def _finish_saving(self) -> Path | None:
        """Where the latest save went. None if it failed, which has been warned of."""
        with contextlib.suppress(OSError):
            return None if self._saving is None else self._saving.result()
        return None

    def _let_go(self) -> None:
        if self._saving is None or self._saving.done():
            self._writer.release()
        self._preemption.close()
        if self._rescue is not None:
            self._rescue.stop()

    def _way_back(self, names: list[directory.Name]) -> str:
        finite = directory.last_finite(self._folder, names)
        if not finite:
            return "No checkpoint with finite weights is there"
        return f"{finite[0]} is kept: to go on from it, move the later ones out of the folder"
