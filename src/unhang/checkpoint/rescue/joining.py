"""Decides what each rank's own state was at the end of a step, from the records that it has left.

A rank can die after the step's last all-reduce, while the others finish the step. It has then left
only its early record, from the end of its backward pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

SAMPLE = "#sample"  # The part that holds a few of the weights.


class Dropped(Exception):
    """Why a step cannot be rescued."""


@dataclass(frozen=True)
class Part:
    data: bytes  # A pickle.
    tensors: tuple[tuple[str, str, tuple[int, ...], bytes], ...] = ()  # Key, dtype, shape, values.


@dataclass(frozen=True)
class Record:
    number: int  # Of the update of the weights.
    is_final: bool
    steps: int  # As the Checkpointer counts them at the step's end.
    backwards: int  # In this update.
    parts: Mapping[str, Part]
    history: Mapping[str, int] = field(default_factory=dict)  # A checksum of each part's past.
    late: frozenset[str] = frozenset()  # The parts that have ever changed after a backward pass.
    common: frozenset[str] = frozenset()  # Those that go by the step alone, as a scheduler does.


Records = Mapping[tuple[int, bool], Record]  # Of one rank, by number and whether it is final.


def parts_at(number: int, rank: int, own: Records, survivor: Records) -> dict[str, Part]:
    """Raises Dropped."""
    final, their_final = own.get((number, True)), survivor.get((number, True))
    known = final or own.get((number, False))
    theirs = survivor.get((number, final is not None))
    if not own:
        raise Dropped(f"the record of rank {rank} is gone with its node")
    if known is None or theirs is None or their_final is None:
        raise Dropped(f"rank {rank} has left no record of that step")
    if (known.steps, theirs.steps) != (their_final.steps,) * 2:
        raise Dropped(f"rank {rank} was at another step")
    if known.parts[SAMPLE] != theirs.parts[SAMPLE]:
        raise Dropped(f"rank {rank} had other weights")
    if final is not None:
        return dict(final.parts)
    if known.backwards != theirs.backwards or known.parts.keys() != their_final.parts.keys():
        raise Dropped(f"rank {rank} has left no record of that step's last backward pass")
    found = {}
    for name in known.parts.keys() - {SAMPLE}:
        if (part := _inferred(name, number, own, survivor)) is None:
            raise Dropped(
                f"rank {rank} did not finish that step, and its {name.lstrip('#')} may change "
                "after the backward pass in a way that the other ranks do not show"
            )
        found[name] = part
    return found


def note_on_unfinished(number: int, records: Mapping[int, Records]) -> str:
    """No survivor can show what only that rank would have done, such as an evaluation."""
    rank = min((rank for rank, own in records.items() if (number, True) not in own), default=None)
    return "" if rank is None else f". Rank {rank} had not run its code after that backward pass"


def _inferred(name: str, number: int, own: Records, survivor: Records) -> Part | None:
    def part(records: Records, back: int, is_final: bool) -> Part | None:
        record = records.get((number - back, is_final))
        return record.parts.get(name) if record else None

    early, their_early = own[number, False], survivor[number, False]
    before = part(own, 1, False), part(own, 1, True)
    is_seen = None not in before  # In the step before.
    was_changed = name in early.late or (is_seen and before[0] != before[1])
    is_changed = part(survivor, 0, False) != part(survivor, 0, True)
    if not (was_changed or is_changed):
        is_known = is_seen or name.startswith("#") or name in early.common
        return early.parts[name] if is_known else None
    is_alike = (
        early.parts[name] == part(survivor, 0, False)
        and early.history.get(name) == their_early.history.get(name)
        and before[1] == part(survivor, 1, True)
    )
    # A running loss is alike too, until its first change.
    return part(survivor, 0, True) if is_alike and (was_changed or name in early.common) else None
