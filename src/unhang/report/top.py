"""The live view. However many ranks there are, it shows those that stand out."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from unhang.diagnose import wording
from unhang.evidence.status import RankStatus, Status
from unhang.evidence.text import printable

_INCIDENTS, _OTHER_LINES = 3, 5
_MEASURES: tuple[Callable[[RankStatus], float], ...] = (
    lambda rank: -rank.steps,
    lambda rank: rank.data_wait,
    lambda rank: -rank.peer_wait,  # Whoever waits least is whom the others wait for.
    lambda rank: _memory(rank),
)


def to_json(nodes: Sequence[Status]) -> str:
    ranks = sorted((rank for node in nodes for rank in node.ranks), key=lambda rank: rank.rank)
    shown = {
        "format": 1,
        "running": bool(nodes),
        "progress": next((node.progress for node in nodes if node.progress), ""),
        "ranks": list(map(dataclasses.asdict, ranks)),
        "incidents": sorted(text for node in nodes for text in node.incidents),
    }
    return json.dumps(shown, indent=2)


def render(nodes: Sequence[Status], height: int) -> RenderableType:
    ranks = sorted((rank for node in nodes for rank in node.ranks), key=lambda rank: rank.rank)
    incidents = sorted(text for node in nodes for text in node.incidents)[-_INCIDENTS:]
    room = max(height - _OTHER_LINES - 2 * len(incidents), 1)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("rank", "host", "step", "steps/s", "data wait", "peer wait", "memory"):
        table.add_column(
            name,
            justify="left" if name in ("rank", "host") else "right",
            no_wrap=True,
            max_width=16,
        )
    table.add_column("now", no_wrap=True, overflow="ellipsis", max_width=40)
    shown = ranks if len(ranks) <= room else _standing_out(ranks, room - 1)
    has_workers = sum(1 + len(rank.workers) for rank in ranks) <= room
    for row in (row for rank in shown for row in _rows(rank, has_workers)):
        table.add_row(*(Text(printable(cell)) for cell in row))
    hidden = len(ranks) - len(shown)
    lines = [f"... and {hidden} more ranks, nearer to the median"] if hidden else []
    lines += ["", *incidents] if incidents else []
    progress = printable(next((node.progress for node in nodes if node.progress), ""))
    return Group(
        Text(_headline(ranks), "bold"),
        Text(progress, no_wrap=True, overflow="ellipsis"),
        table,
        *(Text(printable(line)) for line in lines),
    )


def _headline(ranks: Sequence[RankStatus]) -> str:
    if not ranks:
        return "No rank is running."
    rate, data, peers = (
        statistics.median(getattr(rank, name) for rank in ranks)
        for name in ("steps_a_second", "data_wait", "peer_wait")
    )
    count = f"{len(ranks)} rank{'s' * (len(ranks) > 1)}"
    waits = f"{data:.0%} waiting for data, {peers:.0%} for peers"
    return f"{count}; the median: {rate:.3g} steps/s, {waits}"


def _standing_out(ranks: Sequence[RankStatus], count: int) -> list[RankStatus]:
    """The worst by each measure in turn."""
    orders = [sorted(ranks, key=measure, reverse=True) for measure in _MEASURES]
    chosen = {id(rank): rank for worst in zip(*orders, strict=True) for rank in worst}
    return list(chosen.values())[:count]


def _memory(rank: RankStatus) -> int:
    return rank.memory + sum(worker.memory for worker in rank.workers)


def _rows(rank: RankStatus, has_workers: bool) -> Iterator[tuple[str, ...]]:
    busy = next((worker for worker in rank.workers if worker.doing != "idle"), None)
    is_behind = busy and not has_workers and rank.doing == "waiting for a batch"
    doing = f"worker {busy.number} is {busy.doing}" if busy and is_behind else rank.doing
    memory = wording.size(rank.memory if has_workers else _memory(rank))
    shares = f"{rank.data_wait:.0%}", f"{rank.peer_wait:.0%}"
    yield (
        str(rank.rank),
        rank.host,
        str(rank.steps),
        f"{rank.steps_a_second:.3g}",
        *shares,
        memory,
        doing,
    )
    for worker in rank.workers if has_workers else ():
        yield (
            "",
            f"worker {worker.number}",
            "",
            "",
            "",
            "",
            wording.size(worker.memory),
            worker.doing,
        )
