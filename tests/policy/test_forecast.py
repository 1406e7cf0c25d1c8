import random
import statistics

import pytest

from unhang.diagnose.verdict import Culprit
from unhang.supervise.policy.accounting import share_waited_on_gpu
from unhang.supervise.policy.forecast import Forecast, Reading

GB = 1 << 30
WORKER = Culprit(1, pid=7, worker=0)


def warnings(use, seconds=7200):
    forecast, found = Forecast(), []
    for now in range(seconds):
        used = int(use(now))
        found += forecast.add(
            now, [Reading("memory", used, 64 * GB - used, {Culprit(0): 5, WORKER: used})]
        )
    return found


def test_a_slow_leak_under_a_saw_tooth_is_announced_once():
    (warning,) = warnings(lambda now: 8 * GB + now * 2e6 + now % 300 * 1e7)
    assert (warning.cause, warning.culprits) == ("host.out-of-memory", (WORKER,))
    assert "most of all in rank 1's worker 0 (pid 7)" in warning.summary


def test_a_use_that_doubles_within_minutes_is_announced_even_with_hours_left():
    assert len(warnings(lambda now: GB / 3 + now * 8e6, seconds=200)) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda now: 8 * GB + now % 300 * 1e7,
        lambda now: 8 * GB + 40 * GB * (now > 900),
        lambda now: 8 * GB + now * 1e3,
    ],
    ids=["saw-tooth", "step", "too slow to matter"],
)
def test_what_is_no_leak_is_not(use):
    assert warnings(use) == []


@pytest.mark.parametrize("step_s", [0.02, 0.15, 2])
@pytest.mark.parametrize("late", [0, 0.8])
def test_the_watchdogs_delay_neither_hides_a_straggler_nor_makes_one(step_s, late):
    """Four all_reduces a step. Rank 0's finish at once, and rank 1's wait for rank 0."""
    generator, shares = random.Random(0), {}
    for rank, waited_s in enumerate((0, late * step_s)):
        backlogs = []
        for now in (generator.uniform(10, 1000) for _ in range(200)):
            polled_at = now - generator.uniform(0, 0.1)
            backlogs.append(4 * ((now + waited_s) // step_s - polled_at // step_s))
        shares[rank] = share_waited_on_gpu(statistics.fmean(backlogs), 4, step_s)
    assert (shares[1] - shares[0] > 0.4) == (late > 0 and step_s > 0.1)
