"""Simulated ranks, on a fake clock."""

import itertools
import random
import tracemalloc
from dataclasses import replace

import pytest

from unhang.diagnose import numerics, slow
from unhang.evidence import timeline
from unhang.evidence.facts import Frame
from unhang.evidence.timing import COSTS, Account, Block, Cpu, NonFinite
from unhang.supervise.output.timeline import Timeline
from unhang.supervise.policy.accounting import Ledger, Look

TORCH = "/env/site-packages/torch"
INSIDE = {
    "data": (Frame(f"{TORCH}/utils/data/dataloader.py", 1, "__next__"), Frame("data.py", 5, "f")),
    "saving": (Frame(f"{TORCH}/serialization.py", 1, "save"), Frame("slow_file.py", 9, "flush")),
}
LINES = {"work": 10, "data": 11, "saving": 12, "peers": 13, "gc": 14, "extra": 15}


class Folder:
    def __init__(self, path):
        self.path = path

    def later(self, write):
        write()


def looks(step, seconds, seed=0, gpu_busy=None):
    """`step(number)` gives the seconds of each part of that step."""
    chance, now, tick, polls, busy = random.Random(seed), 0.0, 0.0, 0, 0
    spent = dict.fromkeys(LINES, 0.0)
    for number in itertools.count():
        for part, length in step(number).items():
            while tick < now + length:
                polls, busy = polls + 1, busy + (chance.random() < (gpu_busy or 0))
                yield Look(
                    tick,
                    number,
                    (Frame("train.py", LINES[part], "main"), *INSIDE.get(part, ())),
                    was_collecting=part == "gc",
                    unfinished=part == "peers",
                    waited_s=spent["data"],
                    gc_s=spent["gc"],
                    **{"has_gpu": True, "polls": polls, "busy_polls": busy} if gpu_busy else {},
                )
                tick += chance.uniform(0.2, 0.3)
            now, spent[part] = now + length, spent[part] + length
        if now > seconds:
            return


def warnings(*steps, seconds=60, cpu=None, **options):
    """Each cause's first warning, when the ranks are judged at every block."""
    ledgers, found = [Ledger(lambda _: cpu or Cpu()) for _ in steps], {}
    ranks = (looks(step, seconds, seed, **options) for seed, step in enumerate(steps))
    for seen in zip(*ranks, strict=False):
        ended = [ledger.add(look) for ledger, look in zip(ledgers, seen, strict=True)]
        accounts = [Account(n, tuple(it.blocks), it.fastest) for n, it in enumerate(ledgers)]
        for warning in slow.warnings(accounts) if ended[0] else ():
            found.setdefault(warning.cause, warning)
    return list(found.values())


def each(period=1, since=0, **parts):
    return lambda n: {"work": 0.03, **(parts if n >= since and n % period == 0 else {})}


def once(at, **parts):
    return lambda n: {"work": 0.03, **(parts if n == at else {})}


@pytest.mark.parametrize(
    ("steps", "cause", "ranks", "line", "gain"),
    [
        ((each(data=0.03), each(data=0.03)), "slow.loading", [0, 1], 5, 0.5),
        ((each(peers=0.06), each(data=0.06)), "slow.loading", [1], 5, 0.67),
        ((each(extra=0.06), each(peers=0.06)), "slow.rank", [0], 15, 0.67),
        ((each(4, peers=0.3), each(4, gc=0.3)), "slow.gc", [1], 14, 0.71),
        ((each(10, saving=0.7), each(10, peers=0.7)), "slow.checkpoint", [0], 12, 0.7),
        ((each(since=300, extra=0.07),) * 2, "slow.step", [0, 1], 15, 0.7),
    ],
)
def test_one_warning_names_the_rank_the_line_and_the_gain(steps, cause, ranks, line, gain):
    (found,) = warnings(*steps)
    assert (found.cause, [it.rank for it in found.culprits]) == (cause, ranks)
    assert found.culprits[0].line == line and found.gain == pytest.approx(gain, abs=0.15)


def test_a_long_save_that_comes_now_and_then_shows_in_time():
    (found,) = warnings(each(500, saving=20), seconds=600)
    assert found.cause == "slow.checkpoint"


@pytest.mark.parametrize(
    "steps",
    [
        (each(data=0.003, peers=0.02), each(gc=0.002, peers=0.021)),
        (once(500, extra=100), once(500, peers=100)),
        (once(500, saving=30), once(500, peers=30)),
        (lambda n: {"work": 0.03, "data": 3 * (n < 3)},),
        (lambda n: {"work": 0.3 if n < 30 else 0.03},),
        (each(100, saving=0.3), each(100, peers=0.3)),
    ],
    ids=["level", "an evaluation", "a save", "slow first batches", "warm-up", "quick saves"],
)
def test_no_warning_for(steps):
    assert warnings(*steps, seconds=600) == []


def test_a_step_that_takes_more_batches_is_no_slower():
    fast, ramped = (Block(1.6, n, dict.fromkeys(COSTS, 0), batches=16) for n in (16, 4))
    assert slow.warnings([Account(0, (ramped,) * 7, (fast,) * 3)]) == []
    assert slow.warnings([Account(0, (replace(ramped, batches=4),) * 7, (fast,) * 3)]) != []


def test_a_standing_cost_hides_no_later_slowdown():
    def step(number):
        return {"work": 0.03, "gc": 0.02, "extra": 0.15 * (number > 2000)}

    assert [it.cause for it in warnings(step, seconds=150)] == ["slow.gc", "slow.step"]


def test_a_file_of_the_users_own_is_no_timeline_of_ours(tmp_path):
    (tmp_path / "timeline.jsonl").write_text('{"mine": 1}')
    Timeline(Folder(tmp_path)).add(timeline.Event(0, "start"))
    assert (tmp_path / "timeline.jsonl").read_text() == '{"mine": 1}'
    assert len(timeline.parse((tmp_path / "timeline-2.jsonl").read_bytes())) == 1


def test_a_node_that_starts_late_takes_nothing_from_the_timeline(tmp_path):
    first, late = Timeline(Folder(tmp_path)), Timeline(Folder(tmp_path))
    for node, kind in (first, "start"), (first, "stall"), (late, "start"), (first, "end"):
        node.add(timeline.Event(0, kind))
    events = timeline.parse((tmp_path / "timeline.jsonl").read_bytes())
    assert [it.event for it in events] == ["start", "stall", "end"]


def test_a_host_that_waits_while_its_gpu_works_costs_nothing():
    assert warnings(each(data=0.05), gpu_busy=0.97) == []
    (found,) = warnings(each(data=0.1), gpu_busy=0.45)
    assert found.cause == "slow.loading" and found.gain == pytest.approx(0.55, abs=0.2)


@pytest.mark.parametrize(
    ("cpu", "words"),
    [
        (Cpu(16, 2, running_s=3, waiting_s=20), "16 threads busy on 2 CPUs"),
        (Cpu(1, 0.5, running_s=0.7, waiting_s=0.8, throttled=1), "throttled to 0.5 CPUs"),
        (Cpu(8, 8, running_s=12, waiting_s=0.1), None),
        (Cpu(1, 2, running_s=0.3, waiting_s=1.2), None),  # Another job has the CPUs.
    ],
)
def test_threads_that_wait_for_cpus(cpu, words):
    found = warnings(each(), cpu=cpu)
    assert [words in it.summary for it in found] == [True] * bool(words)


def test_a_nan_is_laid_at_the_first_loss_and_never_at_shared_weights():
    spread = [NonFinite(rank, 7, "weight") for rank in (0, 2)]
    losses = NonFinite(3, 8, "loss"), NonFinite(1, 7, "loss", keys=(4,))
    found = numerics.warning([*spread, *losses], has_peers=True)
    assert [(it.rank, it.sample) for it in found.culprits] == [(1, 4)]
    assert numerics.warning([spread[0], losses[0]], has_peers=True).culprits == ()


def test_memory_and_the_timeline_stay_flat_over_a_million_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0)
    ledger, record, sizes = Ledger(), Timeline(Folder(tmp_path)), []
    record.add(timeline.Event(0, "start"))
    tracemalloc.start()
    for tick in range(100_000):  # Ten steps in each, and ever new lines.
        now, steps = tick / 4, 10 * tick
        block = ledger.add(Look(now, steps, (Frame("train.py", tick // 9, "main"),)))
        record.add_blocks([block] if block else [], ranks=1)
        record.end_span(now, 1, steps)
        if tick % 50 == 0:
            record.add(timeline.Event(now, "checkpoint", 1, steps))
        if tick % 25_000 == 24_999:
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    content = (tmp_path / "timeline.jsonl").read_bytes()
    events = timeline.parse(content)
    assert max(sizes) < 1.5 * sizes[0] and len(content) < 100_000 and events[0].event == "start"
    assert sum(it.steps for it in events) == pytest.approx(1e6, rel=0.02)
