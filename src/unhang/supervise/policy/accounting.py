"""Divides one rank's time among its parts, from a look at it in each tick."""

from __future__ import annotations

import functools
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from unhang.diagnose import code
from unhang.evidence.facts import Frame, Stack
from unhang.evidence.frames import is_in, own_part
from unhang.evidence.timing import COSTS, Block, Cpu, Part

_BLOCK_S, _BLOCK_STEPS, _BLOCKS_KEPT, _FASTEST_OF = 1.5, 2, 300, 3
_LINES_A_BLOCK = 32
_WATCHDOG_POLL_S = 0.1
_WORTH_A_LOOK = 0.1
_LOADERS = ("torch.utils.data", "torchdata", "unhang.loader")
_SAVERS = {
    "torch.serialization": ("save",),
    "torch.distributed.checkpoint": ("save", "async_save", "save_state_dict"),
    "safetensors": ("save_file", "save_model"),
    "unhang.checkpoint": ("_save", "_finish_saving"),
    "accelerate": ("save_state",),
    "transformers": ("_save_checkpoint", "save_pretrained"),
    "lightning": ("save_checkpoint",),
    "pytorch_lightning": ("save_checkpoint",),
}


@dataclass(frozen=True)
class Look:
    """The counts are since the process began."""

    at: float
    steps: int
    stack: Stack | None = None  # None if it has not answered since the last look.
    was_collecting: bool = False
    batches: int = 0
    unfinished: int = 0  # Collectives.
    collectives: int = 0
    waited_s: float = 0.0  # For batches, in any thread,
    starting_s: float = 0.0  # and of that for the first of a pass.
    gc_s: float = 0.0
    has_gpu: bool = False
    is_on_nccl: bool = False
    polls: int = 0  # Of its GPU,
    busy_polls: int = 0  # and those that found it at work.


class Ledger:
    def __init__(self, read_cpu: Callable[[float], Cpu] = lambda _: Cpu()) -> None:
        self.blocks: deque[Block] = deque(maxlen=_BLOCKS_KEPT)
        self.fastest: tuple[Block, ...] = ()
        self._read_cpu, self._is_warm = read_cpu, False
        self._last: Look | None = None
        self.begin_again()

    def begin_again(self, first: Look | None = None) -> None:
        self._first, self._unanswered, self._ticks, self._backlog = first, 0, 0, 0
        self._lines: Counter[tuple[Part, Frame | None]] = Counter()
        self._loading: Counter[Frame] = Counter()

    @property
    def waits_for_data(self) -> bool:
        return self._has_lately("data")

    @property
    def may_starve_its_gpu(self) -> bool:
        is_on_gpu = self._last is not None and self._last.has_gpu
        return is_on_gpu and self._has_lately("data", "gc", "saving")

    def _has_lately(self, *parts: Part) -> bool:
        latest = (self.blocks[-n] for n in range(1, min(len(self.blocks), 40) + 1))
        return any(block.shares[part] > _WORTH_A_LOOK for block in latest for part in parts)

    def add_workers(self, stacks: Iterable[Stack]) -> None:
        self._loading.update(filter(None, map(code.user_frame, stacks)))

    def add(self, look: Look) -> Block | None:
        """The block that this look ends. The first one is warm-up, and does not count."""
        if self._last is not None and look.steps < self._last.steps:  # Those were mere batches.
            self.blocks.clear()
            self.fastest, self._first, self._is_warm = (), None, False
        has_stepped = self._last is not None and look.steps != self._last.steps
        self._last, first = look, self._first
        if first is None:
            self.begin_again(look if has_stepped else None)
            return None
        self._note_sample(look)
        is_whole = look.at - first.at >= _BLOCK_S and look.steps - first.steps >= _BLOCK_STEPS
        if not (has_stepped and is_whole):
            return None
        block, was_warm, self._is_warm = self._block(first, look), self._is_warm, True
        self.begin_again(look)
        if was_warm:
            self.blocks.append(block)
            self._note_fastest()
        return block if was_warm else None

    def _note_sample(self, look: Look) -> None:
        """An answer that is late, as after a hold of the GIL, stands for each tick that it took."""
        self._unanswered, self._ticks = self._unanswered + 1, self._ticks + 1
        self._backlog += look.unfinished
        if look.stack is not None:
            part, place = _part_of(look.stack)
            if look.was_collecting and part == "rest":
                part = "gc"
            elif look.unfinished and part == "rest" and not look.is_on_nccl:
                part = "peers"
            self._lines[part, place] += self._unanswered
            self._unanswered = 0

    def _block(self, first: Look, last: Look) -> Block:
        seconds, steps = last.at - first.at, last.steps - first.steps
        count = max(self._lines.total(), 1)
        shares = {
            part: sum(n for (own, _), n in self._lines.items() if own == part) / count
            for part in COSTS
        }
        # The clock is exact, but also runs for a thread that loads ahead of the training.
        shares["data"] = min((last.waited_s - first.waited_s) / seconds, 2 * shares["data"], 1)
        shares["gc"] = min((last.gc_s - first.gc_s) / seconds, 1)
        if last.is_on_nccl:  # A collective is counted when it is enqueued, and again at its end.
            each = (last.collectives - first.collectives) / 2 / steps
            shares["peers"] = share_waited_on_gpu(
                self._backlog / self._ticks, each, seconds / steps
            )
        polls, busy = last.polls - first.polls, last.busy_polls - first.busy_polls
        return Block(
            seconds,
            steps,
            shares,
            dict(self._lines.most_common(_LINES_A_BLOCK)),
            dict(self._loading.most_common(_LINES_A_BLOCK)),
            (last.starting_s - first.starting_s) / seconds,
            1 - busy / polls if polls else None if last.has_gpu else 1.0,
            self._read_cpu(seconds),
            last.batches - first.batches,
        )

    def _note_fastest(self) -> None:
        def pace(blocks: tuple[Block, ...]) -> float:
            return statistics.median(block.step_s for block in blocks)

        if len(self.blocks) >= _FASTEST_OF:
            latest = tuple(self.blocks[n] for n in range(-_FASTEST_OF, 0))
            self.fastest = min(self.fastest or latest, latest, key=pace)


@functools.lru_cache(maxsize=1024)
def _part_of(stack: Stack) -> tuple[Part, Frame | None]:
    """And the user's line: in a save, the one that has asked for it."""
    stack = own_part(stack)
    for depth, frame in enumerate(stack):
        if any(frame.function in names and is_in(frame, of) for of, names in _SAVERS.items()):
            return "saving", code.user_frame(stack[:depth])
        if is_in(frame, *_LOADERS):
            return "data", code.user_frame(stack[depth:])
    return "rest", code.user_frame(stack)


def share_waited_on_gpu(backlog: float, collectives: float, step_s: float) -> float:
    """From a rank's mean count of unfinished NCCL collectives, and how many a step has.

    NCCL's watchdog notices an end only at its next poll, so every rank nearly always has some.
    By Little's law, their count over their rate is the time that each takes, with that delay.
    """
    waited_s = backlog / collectives * step_s - _WATCHDOG_POLL_S / 2 if collectives > 0 else 0
    # In a step that is shorter than the poll, the delay's own scatter must not pass for a wait.
    return min(max(waited_s / max(step_s, _WATCHDOG_POLL_S), 0), 1)
