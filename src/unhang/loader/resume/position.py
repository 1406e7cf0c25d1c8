"""How far a loader has got, counting only the batches that the job has been handed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..transport.channel import Order, Reply
from .generators import States

_Record = TypeVar("_Record", "Progress", "Position")


def with_changes(record: _Record, **changes: Any) -> _Record:
    """As `dataclasses.replace`, in a tenth of the time: a rescue copies these at each step."""
    twin = object.__new__(type(record))
    twin.__dict__ = vars(record) | changes
    return twin


@dataclass
class Progress:
    """What one worker has done. Its replacement, or its heir after a resume, catches up with it."""

    states: States = field(default_factory=dict)
    first_keys: list[Any] = field(default_factory=list)  # Those of its first batch, if it had one.
    passes: int = 0
    snapshot: Any = None  # Of a stateful dataset, after the last batch.
    # A stream is read again from the start of its pass, or from the snapshot that was resumed.
    origin: Any = None
    snapshot_at_start: Any = None
    states_at_start: States = field(default_factory=dict)
    batches: int = 0
    checksum: int | None = 0  # None when there is nothing to compare with.
    is_resumed: bool = False  # It has had no batch since.
    is_between_passes: bool = False
    is_in_pass: bool = False  # It has given a batch, and its stream has not ended.
    follows_break: bool = False  # That was so when the latest pass began.
    is_state_stuck: bool = False  # Its last batch left the snapshot as it was.
    unsaved: list[str] = field(default_factory=list)  # See `unsaved.py`.

    def advance(self, order: Order, reply: Reply) -> None:
        self.states.update(reply.states)
        self.checksum, self.unsaved = reply.checksum, reply.unsaved or self.unsaved
        self.is_state_stuck = bool(reply.serialized and reply.snapshot) and (
            reply.snapshot == self.snapshot
        )
        self.is_resumed = self.is_between_passes = False
        if order.begins:
            self.passes, self.batches, self.states_at_start = self.passes + 1, 0, dict(self.states)
            if self.snapshot is not None:
                self.follows_break = self.is_in_pass
            self.origin, self.snapshot, self.snapshot_at_start = None, None, reply.snapshot
        else:
            self.batches, self.first_keys = self.batches + 1, self.first_keys or [order.keys]
            self.snapshot = reply.snapshot
            self.is_in_pass = reply.serialized is not None or reply.error is not None

    def copy(self) -> Progress:
        return with_changes(self, states=dict(self.states))


@dataclass
class Lookahead:
    """What `even_ranks` had loaded beyond a position."""

    states: list[States] = field(default_factory=list)  # The rank's generators before each load.
    handed: int = 0  # Of those batches and their repeats.


@dataclass
class Position:
    """One pass. The generators here are those of the rank's own process."""

    is_over: bool = False
    is_abandoned: bool = False  # It is over, though batches were left.
    follows_break: bool = False  # The pass before this one was left early.
    handed: int = 0
    now: States = field(default_factory=dict)
    # The sampler is walked again from the start, unless it keeps a state of its own.
    at_start: States = field(default_factory=dict)
    at_first_draw: States = field(default_factory=dict)
    epoch: int | None = None
    drawn: int = 0
    first_keys: list[Any] = field(default_factory=list)
    checksum: int | None = None  # Of the keys, or with no workers of a stream's batches.
    draws: list[tuple[int, States]] = field(default_factory=list)  # See `Replay`.
    sampler_ended: bool = False
    sampler: dict[str, Any] = field(default_factory=dict)  # With none drawn, before the pass.
    cut_at: int | None = None  # After a change of world size: how much of the epoch was done.
    # With workers. Each order is a worker's number, the keys, and a spare key.
    base_seed: int | None = None
    workers: list[Progress] = field(default_factory=list)
    exhausted: list[bool] = field(default_factory=list)
    orders: list[tuple[int, Any, Any]] = field(default_factory=list)
    turn: int = 0
    spare: Any = None
    # Without. With no batch handed, the snapshot is from before the pass.
    snapshot: Any = None
    lookahead: Lookahead = field(default_factory=Lookahead)
    skipped: list[Any] = field(default_factory=list)
    avoid: list[str] = field(default_factory=list)
    # Reasons why a resume may not be exact.
    is_state_stuck: bool = False  # The sampler's or stream's is as it was after the first batch.
    is_in_batch: bool = False  # It was taken while a batch was being made, as after a signal.
    has_other_loop: bool = False  # The job was in the middle of another pass too.
    unsaved: dict[str, Any] = field(default_factory=dict)  # See `unsaved.py`.
    set_before_fork: dict[str, Any] | None = None  # By the job, in what persistent workers hold.

    @property
    def was_left_early(self) -> bool:
        """If no further batch is taken: do its sampler or stream stand in the middle of a pass?"""
        if not self.drawn:
            return self.follows_break
        return not self.sampler_ended and (self.is_abandoned or not self.is_over)
