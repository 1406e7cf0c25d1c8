"""Says why a job is slow, from where its ranks' time has gone."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from unhang.diagnose import code, wording
from unhang.diagnose.causes import warning
from unhang.diagnose.causes.cause import Cause
from unhang.diagnose.verdict import Culprit, Verdict
from unhang.evidence.facts import Frame
from unhang.evidence.timing import Account, Block, Part

FEWEST_BLOCKS = 7
HORIZONS = (40, 300)  # In blocks. A cost that comes now and then needs a long one.
_LEFT_OUT = 2  # Of the heaviest blocks and of the lightest, so that a single pause is no cost.
_LARGE, _SLOWER, _LEVEL = 0.2, 1.5, 0.25
_CROWDED_BLOCKS, _THROTTLED = 4, 0.5
_OWN_COSTS: dict[Part, tuple[Cause, str]] = {
    "data": (warning.LOADING, "waiting for batches"),
    "gc": (warning.GC, "collecting garbage"),
    "saving": (warning.CHECKPOINT, "saving"),
}
_PERSISTENT = (
    "Pass `persistent_workers=True` to the DataLoader, so that its workers start only once.",
    "Or make the epochs longer.",
)
_NO_LINE = (
    "Its Python code does nothing that the others' does not. Compare its batches' sizes, its GPU's "
    "clock and its host's load with theirs.",
)
_NOT_COMPARED = (
    "The others are under other supervisors, so its lines were not compared with theirs. Look for "
    "work that only it does, and compare its batches' sizes and its host's load with theirs.",
)

Lines = dict[Frame, float]


@dataclass(frozen=True)
class Waits:
    """The shares of their time that the job's ranks wait for each other."""

    least: float = 0.0
    usual: float = 0.0

    @classmethod
    def of(cls, shares: Iterable[float]) -> Waits:
        known = list(shares) or [0.0]
        return cls(min(known), statistics.median_high(known))


def share(blocks: Sequence[Block], part: Part) -> float:
    return _trimmed(blocks, lambda block: block.shares[part])


def warnings(accounts: Sequence[Account], of_all_nodes: Waits | None = None) -> list[Verdict]:
    """The accounts are those of one node."""
    found = list(_too_few_cpus(accounts))
    count = min((len(account.blocks) for account in accounts), default=0)
    if count < FEWEST_BLOCKS:
        return found

    def of_the_last(length: int) -> tuple[list[Account], Waits]:
        recent = [replace(it, blocks=it.blocks[-length:]) for it in accounts]
        return recent, of_all_nodes or Waits.of(share(it.blocks, "peers") for it in recent)

    is_short_of_cpus, late = bool(found), list[Verdict]()
    for recent, waits in map(of_the_last, sorted({min(count, most) for most in HORIZONS})):
        # A rank that waits for others anyway would gain nothing.
        awaited = [it for it in recent if share(it.blocks, "peers") <= waits.least + _LEVEL]
        found += filter(None, (_own_cost(awaited, part) for part in _OWN_COSTS))
        late += _late_ranks(awaited, recent, waits)
    recent, waits = of_the_last(FEWEST_BLOCKS)
    is_level = waits.usual - waits.least < _LARGE
    late = late or list(_slower_steps(recent) if is_level else ())
    return found if is_short_of_cpus else found + late


def _trimmed(blocks: Sequence[Block], value: Callable[[Block], float]) -> float:
    kept = sorted(blocks, key=value)[_LEFT_OUT:-_LEFT_OUT] or blocks
    return sum(value(it) * it.seconds for it in kept) / sum(it.seconds for it in kept)


def _margin(blocks: Sequence[Block]) -> float:
    """Three standard errors of a share near the threshold, where it is known from samples."""
    return 1.2 / math.sqrt(max(sum(min(sum(it.lines.values()), 50) for it in blocks), 1))


def _gain(blocks: Sequence[Block], part: Part) -> float:
    """A host that runs ahead of its GPU costs nothing while the GPU has work."""
    idle = [block.gpu_idle for block in blocks if block.gpu_idle is not None]
    if len(idle) < len(blocks) // 2:
        return 0
    return min(share(blocks, part), statistics.fmean(idle))


def _own_cost(awaited: Sequence[Account], part: Part) -> Verdict | None:
    def is_large(blocks: Sequence[Block]) -> bool:
        is_sampled = part == "saving" or blocks[-1].gpu_idle != 1
        return _gain(blocks, part) >= _LARGE + is_sampled * _margin(blocks)

    culprits = [it for it in awaited if is_large(it.blocks)]
    if not culprits:
        return None
    (cause, doing), blocks = _OWN_COSTS[part], [b for it in culprits for b in it.blocks]
    spent = statistics.fmean(share(it.blocks, part) for it in culprits)
    gain = statistics.fmean(_gain(it.blocks, part) for it in culprits)
    lines = _samples(blocks, part)
    if part == "data":
        lines += _sum(block.loading for block in blocks)
    place = _foremost(lines)
    subject = wording.agreeing(wording.ranks(it.rank for it in culprits), "spends", "spend")
    found = _warning(cause, f"{subject} {spent:.0%} of the time {doing}", culprits, place, gain)
    starting = statistics.fmean(_trimmed(it.blocks, lambda b: b.starting) for it in culprits)
    if part == "data" and starting > spent / 2:
        words = "Most of that is the wait for each epoch's first batch, while the loader starts."
        return replace(found, evidence=(words, *found.evidence), fixes=_PERSISTENT)
    return found


def _late_ranks(
    awaited: Sequence[Account], everyone: Sequence[Account], waits: Waits
) -> Iterator[Verdict]:
    def gap(it: Account) -> float:
        return waits.usual - share(it.blocks, "peers")

    def is_late(it: Account) -> bool:
        explained = sum(_gain(it.blocks, part) for part in _OWN_COSTS)
        return gap(it) >= _LARGE + 1.5 * _margin(it.blocks) and explained < gap(it) / 2

    if culprits := list(filter(is_late, awaited)):
        others = [it for it in everyone if it not in culprits]
        theirs = [block for it in others for block in it.blocks]
        own, gain = [block for it in culprits for block in it.blocks], min(map(gap, culprits))
        place = _most_added(own, theirs, gain) if theirs else _only_large(own, gain)
        subject = wording.agreeing(wording.ranks(it.rank for it in culprits), "keeps", "keep")
        summary = f"{subject} the others waiting for {waits.usual:.0%} of the time"
        found = _warning(warning.RANK, summary, culprits, place, gain)
        waiting = tuple(it.rank for it in others)
        fixes = (found.fixes if place else _NO_LINE) if theirs else _NOT_COMPARED
        yield replace(found, waiting_ranks=waiting, fixes=fixes)


def _slowdown(account: Account, blocks: Sequence[Block]) -> float | None:
    """The share of a step that is new, if all these blocks are much slower than its fastest."""
    if not account.fastest:
        return None
    before = _step_s(account.fastest)
    is_slower = min(block.step_s for block in blocks) >= _SLOWER * before
    # A step that takes more batches than it did, as in a ramp of the batch size, is no slower.
    then, now = (
        statistics.median(b.batches / b.steps for b in it) for it in (account.fastest, blocks)
    )
    has_grown = then > 0 and now / then > _step_s(blocks) / before / _SLOWER
    return 1 - before / _step_s(blocks) if is_slower and not has_grown else None


def _slower_steps(accounts: Sequence[Account]) -> Iterator[Verdict]:
    gains = [_slowdown(it, it.blocks) or 0 for it in accounts]
    now, before = ([b for it in accounts for b in getattr(it, n)] for n in ("blocks", "fastest"))
    if all(gains) and sum(_gain(now, part) for part in _OWN_COSTS) < min(gains) / 2:
        times = (wording.duration(_step_s(blocks), precisely=True) for blocks in (before, now))
        summary = "steps have slowed from {} to {}".format(*times)
        place = _most_added(now, before, min(gains))
        yield _warning(warning.STEP, summary, accounts, place, min(gains))


def _too_few_cpus(accounts: Sequence[Account]) -> Iterator[Verdict]:
    recent = [replace(it, blocks=it.blocks[-_CROWDED_BLOCKS:]) for it in accounts]
    recent = [it for it in recent if len(it.blocks) == _CROWDED_BLOCKS]
    threads = sum(statistics.median_high(b.cpu.threads for b in it.blocks) for it in recent)

    crowded = [it for it in recent if _is_crowded(it.blocks, threads)]
    culprits = crowded or [it for it in recent if all(map(_is_throttled, it.blocks))]
    if not culprits:
        return
    first, who = culprits[0], wording.ranks(it.rank for it in culprits)
    cpu = first.blocks[-1].cpu
    if crowded:
        summary = f"{wording.agreeing(who, 'keeps', 'keep')} {threads} threads busy on {cpu.cpus:g}"
        summary += " CPU" if cpu.cpus == 1 else " CPUs"
        gain = _slowdown(first, first.blocks)
    else:
        summary = f"{wording.agreeing(who, 'is', 'are')} throttled to {cpu.cpus:g} CPUs by a cgroup"
        gain = min(cpu.waiting_s / max(cpu.threads, 1) / first.blocks[-1].seconds, 1)
    fitting = max(int(cpu.cpus / len(accounts)), 1)
    found = _warning(warning.CPU, summary, culprits, None, gain, threads=fitting)
    yield found if crowded else replace(found, fixes=("Raise the job's CPU limit.",))


def _is_crowded(blocks: Sequence[Block], threads: int) -> bool:
    """In all but one. `threads` are those of all the node's ranks."""
    pools = (it.cpu for it in blocks if it.cpu.threads > 1 and threads > 1.5 * it.cpu.cpus)
    return sum(cpu.waiting_s > cpu.running_s / 2 for cpu in pools) >= len(blocks) - 1


def _is_throttled(block: Block) -> bool:
    return block.cpu.throttled > _THROTTLED and block.cpu.waiting_s > _LARGE * block.seconds


def _step_s(blocks: Sequence[Block]) -> float:
    return statistics.median(block.step_s for block in blocks)


def _sum(counts: Iterable[Mapping[Frame, int]]) -> Counter[Frame]:
    total: Counter[Frame] = Counter()
    for each in counts:
        total.update(each)
    return total


def _samples(blocks: Iterable[Block], part: Part | None = None) -> Counter[Frame]:
    items = (item for block in blocks for item in block.lines.items())
    return _sum({place: n} for (own, place), n in items if place and part in (None, own))


def _foremost(lines: Counter[Frame]) -> Frame | None:
    """None where the time is spread over many."""
    places = (place for place, n in lines.most_common(1) if n >= max(lines.total() / 3, 3))
    return next(places, None)


def _only_large(blocks: Sequence[Block], gain: float) -> Frame | None:
    """The line, if only one takes enough of the time to account for the gain."""
    lines = _samples(blocks)
    large = [place for place, count in lines.items() if count >= gain / 2 * lines.total()]
    return large[0] if len(large) == 1 else None


def _most_added(blocks: Sequence[Block], usual: Sequence[Block], gain: float) -> Frame | None:
    """The line that takes the most more of a step than it usually does."""

    def seconds_a_step(own: Sequence[Block]) -> Lines:
        count = sum(n for block in own for n in block.lines.values())
        return {place: n / count * _step_s(own) for place, n in _samples(own).items()}

    now, before = seconds_a_step(blocks), seconds_a_step(usual)
    added = {place: seconds - before.get(place, 0) for place, seconds in now.items()}
    place = max(added, key=added.__getitem__, default=None)
    return place if place and added[place] >= gain * _step_s(blocks) / 2 else None


def _warning(
    cause: Cause,
    summary: str,
    culprits: Sequence[Account],
    place: Frame | None,
    gain: float | None,
    **values: object,
) -> Verdict:
    where, (file, line) = code.place(place), (place.file, place.line) if place else (None, None)
    texts = (fix for fix in cause.fixes if isinstance(fix, str))
    fixes = [fix.format(where=where, **values) for fix in texts if where or "{where}" not in fix]
    seconds, steps = (sum(getattr(b, n) for b in culprits[0].blocks) for n in ("seconds", "steps"))
    step = wording.duration(seconds / steps, precisely=True)
    won = "" if gain is None else f" A fix would win back up to {gain:.0%} of the time."
    return Verdict(
        cause.id,
        "likely",
        wording.sentence(summary + (f", mostly at {where}" if where else "")),
        tuple(Culprit(it.rank, it.host, it.pid, file=file, line=line) for it in culprits),
        evidence=(f"A step takes {step} on average.{won}",),
        fixes=tuple(fixes) or ("No one line stands out. Profile a few steps with torch.profiler.",),
        gain=None if gain is None else round(gain, 2),
    )
