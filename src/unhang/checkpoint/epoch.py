"""Where in its epoch a training is.

A resumed job runs the epoch's code again from the top, and that code may change the state: it steps
a scheduler, clears the gradients or resets a sum. So the loaded state is put back once more, when
the loader's pass begins.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unhang.checkpoint import top
from unhang.checkpoint.state import Snapshot, State, put_random
from unhang.loader import history
from unhang.loader.resume import resuming
from unhang.loader.resume.generators import Generators, States


@dataclass(frozen=True)
class _Start:
    """Of a loader's first pass in this epoch."""

    ids: dict[str, int]  # Of what the job held then.
    top: top.Top


class Epoch:
    def __init__(self, state: State, warn: Callable[[str], None]) -> None:
        self.number, self._warn = 0, warn
        self._state, self._loaders = state, state.loaders()
        self._earlier: dict[str, object] | None = None  # Each loader's last pass before this epoch.
        self._trained: dict[str, object] = {}  # Its last pass in which a step was taken.
        self._spent: list[str] = []
        self._random: States = {}  # At the top.
        self._starts: dict[str, _Start] = {}
        self._loaded_start: dict[str, Any] | None = None
        self._to_put_back: tuple[str, Snapshot] | None = None  # When that loader's pass begins.
        self._was_under_way = False  # When the loaded checkpoint was saved.
        self._in_mid_pass: list[str] = []  # The loaders that were so then.
        self._outer_generators: set[int] = set()  # The ids of the frames that run the epochs.

    @property
    def is_resuming(self) -> bool:
        return self._to_put_back is not None

    @property
    def would_start_over(self) -> bool:
        """After a resume from here."""
        return self._earlier is not None and not self._loaders

    def begin(self) -> None:
        self._warn_if_it_starts_over()
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._outer_generators = {id(frame) for frame in frames if _is_generator(frame)}
        self._earlier = {name: self._record(name) for name in self._loaders}
        start, self._loaded_start = self._loaded_start, None
        # A pass that the job has begun since the load will not begin again.
        if (
            start is not None
            and start["loader"] in self._loaders
            and not self._record(start["loader"])
        ):
            self._to_put_back = start["loader"], self._state.copy(start["replaced"])
            top.put(self._state.held(), start["top"])
        generators = Generators({})
        # The top draws what it drew before. The resumed loader then puts the generators right.
        if self.is_resuming or self._passes_to_resume():
            generators.restore(self._random)
        self._random = generators.read()
        at_top = top.take(self._state.held()) if self._loaders else {}
        for name, loader in self._loaders.items():
            history.of(loader).before_pass = functools.partial(self._start_pass, name, at_top)

    def _passes_to_resume(self) -> list[str]:
        loaded = {name: history.of(loader).loaded for name, loader in self._loaders.items()}
        return [name for name, position in loaded.items() if position and not position.is_over]

    def _warn_if_it_starts_over(self) -> None:
        if self._was_under_way and not self._loaders:
            self._warn(
                f"epoch {self.number} was under way, and its loop begins again: the Checkpointer "
                "holds no unhang.DataLoader"
            )
        for name in self._in_mid_pass:
            resuming.end_if_dropped(self._loaders[name])
            if (record := self._record(name)) and record.is_over:
                self._warn(
                    f"the resume is not exact: {name} was read between load() and epochs(), so it "
                    "begins its pass again. Read it before load()"
                )
        self._was_under_way, self._in_mid_pass = False, []

    def _start_pass(self, name: str, at_top: top.Top) -> None:
        if not _is_inside_a_step(self._outer_generators):
            held = self._state.held()
            self._starts[name] = _Start(self._state.ids(), top.changed(at_top, held))
        if self._to_put_back is not None and self._to_put_back[0] == name:
            snapshot, self._to_put_back = self._to_put_back[1], None
            self._state.put(snapshot, is_copy=True)
            put_random(snapshot.outline)

    def note_step(self) -> None:
        self._give_up_resuming()
        for name, loader in self._loaders.items():
            resuming.end_if_dropped(loader)
            if (record := self._record(name)) and not record.is_over:
                self._trained[name] = record

    def end(self) -> None:
        self._give_up_resuming()
        self.stop_watching()
        for loader in self._loaders.values():
            resuming.end_if_dropped(loader)
        self.number, self._earlier, self._trained, self._spent = self.number + 1, None, {}, []
        self._starts, self._loaded_start = {}, None

    def stop_watching(self) -> None:
        self._to_put_back = None
        for loader in self._loaders.values():
            history.of(loader).before_pass = None

    def _give_up_resuming(self) -> None:
        if self._to_put_back is not None:
            name, self._to_put_back = self._to_put_back[0], None
            self._warn(
                f"the resume is not exact: the checkpoint was saved in a loop over {name}, and "
                "this job has gone on without one"
            )

    def state(self) -> dict[str, Any]:
        earlier, records = self._earlier or {}, {name: self._record(name) for name in self._loaders}
        begun = [name for name in earlier if records[name] is not earlier[name]]
        over = [name for name in begun if records[name].is_over]
        if over and len({*over, *self._spent}) == len(self._loaders):
            return {"number": self.number + 1, "spent": [], "random": {}}
        spent = [name for name in over if self._trained.get(name) is records[name]]
        spent += [name for name in self._spent if records[name] is earlier.get(name)]
        start = self._loaded_start or self._start_among({*begun} - {*over}, spent)
        state = {"number": self.number, "spent": spent, "random": self._random, "start": start}
        return state | {"is_under_way": self._earlier is not None}

    def _start_among(self, under_way: set[str], spent: list[str]) -> dict[str, Any] | None:
        """The outermost loop that is under way, or else the last one that has been trained on."""
        names = [name for name in self._starts if name in under_way]
        names += [name for name in reversed(self._starts) if name in spent]
        if not names:
            return None
        start = self._starts[names[0]]
        return {"loader": names[0], "top": start.top, "replaced": self._state.replaced(start.ids)}

    def load(self, state: dict[str, Any], is_own: bool) -> None:
        self._loaders = self._state.loaders()
        self.number, self._random = state["number"], state["random"] if is_own else {}
        self._loaded_start, self._to_put_back = state.get("start"), None
        self._was_under_way = state.get("is_under_way", False)
        self._in_mid_pass = self._passes_to_resume()
        self._spent = [name for name in state["spent"] if name in self._loaders]
        for name in self._spent:
            history.of(self._loaders[name]).is_spent = True

    def _record(self, name: str) -> Any:
        return history.of(self._loaders[name]).record


def _is_inside_a_step(outer_generators: set[int]) -> bool:
    """Whether this pass begins because the job has asked for a batch with `next`: of a generator
    around the loader, or of an iterator that had ended.

    The step may then have begun already, and what it has done must not be undone.
    """
    if sys.exc_info()[0] is StopIteration:
        return True
    frame: Any = sys._getframe()
    while frame.f_back is not None and id(frame) not in outer_generators:
        callee, frame = frame, frame.f_back
        if _is_generator(callee) and not _is_generator(frame):
            done = [it for it in dis.get_instructions(frame.f_code) if it.offset <= frame.f_lasti]
            return done[-1].opname != "FOR_ITER"
    return False


def _is_generator(frame: Any) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
