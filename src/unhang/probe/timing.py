"""Says where a process's time goes: a clock around garbage collections, and samples of a stack."""

from __future__ import annotations

import gc
import sys
from functools import partial
from itertools import accumulate, repeat
from operator import sub
from time import monotonic_ns

from ..compat import cuda
from . import layout, stacks
from .link import link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .stacks import Place

_NOTICEABLE_NS = 5_000_000


class Timing:
    def __init__(self) -> None:
        self._collecting = [0, 0]  # When the last collection began, and the time of them all.
        self.forget()

    def forget(self) -> None:
        self._numbers: dict[tuple[Place, ...], int] = {}

    def watch_collections(self) -> None:
        """The callback runs no Python code, in which the error of a signal's handler would be lost.

        Python calls it with "start" or "stop", and so reads a property that advances an iterator.
        """
        cell, clock = self._collecting, iter(monotonic_ns, None)
        lengths = map(sub, clock, map(cell.__getitem__, repeat(0)))
        starts = map(cell.__setitem__, repeat(0), clock)
        stops = map(cell.__setitem__, repeat(1), accumulate(lengths))
        phases = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
        gc.callbacks.append(partial(getattr, type("CollectionClock", (), phases)()))

    def sample(self) -> None:
        """Of the thread that trains. Each stack is sent once, and is then known by its number."""
        slots, (began, total) = link.slots, self._collecting
        collected, slots[layout.GC_NS] = total - slots[layout.GC_NS], total
        # A collection holds the GIL, so a request that came during one is answered at its end.
        is_late = collected > _NOTICEABLE_NS and monotonic_ns() - began < collected + _NOTICEABLE_NS
        ident = slots[layout.STEP_THREAD] or slots[layout.BATCH_THREAD] or stacks.main_ident() or 0
        stack = tuple(stacks.stack(stacks.other_threads(only=(ident,)).get(ident)))
        if stack not in self._numbers:
            if len(self._numbers) == layout.STACKS_KEPT:
                self.forget()
            self._numbers[stack] = len(self._numbers)
            link.offer("sampled", {"number": self._numbers[stack], "frames": stack})
        slots[layout.STACK], slots[layout.WAS_COLLECTING] = self._numbers[stack], is_late
        slots[layout.HAS_GPU] = "torch.cuda" in sys.modules and cuda.is_initialized()
        slots[layout.STACKS_SAMPLED] += 1


timing = Timing()
