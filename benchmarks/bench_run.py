"""What `unhang run` costs, beside the bare job. The two take turns, and medians are compared."""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from measuring import UNHANG, heading, row

ROUNDS = 5
DDP = """
import sys, time, statistics, torch, torch.distributed as dist
def main(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store{time_of_start}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer, times = torch.optim.SGD(model.parameters(), lr=0.01), []
    data = [torch.randn(16)] * (8 * int(sys.argv[2]))
    for batch in torch.utils.data.DataLoader(data, batch_size=8, num_workers=1):
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
        time.sleep(0.018)
        times.append(time.perf_counter())
        if len(times) == 20 and rank == 0: print("warm", flush=True)
    if rank == 0: print((times[-1] - times[20]) / (len(times) - 21), flush=True)
time_of_start = time.time_ns()
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""  # noqa: E501
SAMPLES = """
import time, torch
data = {data}
loader = torch.utils.data.DataLoader(data, batch_size=32, collate_fn=len)
def once():
    began = time.perf_counter()
    return (sum(loader), time.perf_counter() - began)[1] / len(data)
print(min(once() for _ in range(5)))
"""


def supervised(scratch):
    return [*UNHANG, "run", "--run-dir", f"{scratch}/run", "--"]


def printed(command):
    return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def wall_time(command):
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - began


def compare(measure, scratch, *arguments):
    job = [sys.executable, "-c", *arguments]
    pairs = [(measure(job), measure(supervised(scratch) + job)) for _ in range(ROUNDS)]
    return [statistics.median(side) for side in zip(*pairs, strict=True)]


def step_cost(scratch, pairs):
    """The median ratio, with its standard error. Who goes first alternates, so drift cancels."""
    job, ratios, steps = [sys.executable, "-c", DDP, scratch, "150"], [], []
    for pair in range(pairs):
        commands = {"bare": job, "ours": supervised(scratch) + job}
        times = {name: printed(commands[name]) for name in sorted(commands, reverse=pair % 2)}
        ratios.append(times["ours"] / times["bare"] - 1)
        steps.append(times["bare"])
    medians = [statistics.median(random.Random(n).choices(ratios, k=pairs)) for n in range(999)]
    return statistics.median(steps), statistics.median(ratios), statistics.stdev(medians)


def watching_cost(scratch, turns=40):
    """In one job, whose supervisor is stopped for every other second. The hooks run all along."""
    source = DDP.replace("print((times[-1] - times[20]) / (len(times) - 21),", "print(*times,")
    job = [sys.executable, "-c", source, scratch, str(100 * turns)]
    spans = []
    with subprocess.Popen(supervised(scratch) + job, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        for number in [signal.SIGSTOP, signal.SIGCONT] * turns:
            supervisor.send_signal(number)
            began = time.perf_counter()
            time.sleep(1)
            spans.append((began, time.perf_counter()))
        times = list(map(float, supervisor.stdout.read().split()))
    inside = ([at for at in times if began < at < ended] for began, ended in spans)
    steps = [(own[-1] - own[0]) / (len(own) - 1) for own in inside if len(own) > 1]
    ratios = [on / off - 1 for off, on in zip(steps[::2], steps[1::2], strict=False)]
    medians = [statistics.median(random.Random(n).choices(ratios, k=turns)) for n in range(999)]
    return statistics.median(ratios), statistics.stdev(medians)


def supervisor_load(scratch, steps):
    command = [*supervised(scratch), sys.executable, "-c", DDP, scratch, str(steps)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        process = psutil.Process(run.pid)
        run.stdout.readline()
        process.cpu_percent()
        run.stdout.readline()
        return process.cpu_percent(), process.memory_info().rss / 2**20


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    heading("unhang run")
    with tempfile.TemporaryDirectory() as scratch:
        step, cost, error = step_cost(scratch, 4 * ROUNDS)
        row(f"DDP step of {step * 1000:.1f} ms, two ranks", f"{cost:+.2%} ± {error:.2%}", "1%")
        row(
            "the same, with the supervisor stopped in turns",
            "{:+.2%} ± {:.2%}".format(*watching_cost(scratch)),
            "1%",
        )
        for name, data in [
            ("a sample", "range(200_000)"),
            ("a sample of a Subset", "torch.utils.data.Subset(range(200_000), range(200_000))"),
        ]:
            bare, ours = compare(printed, scratch, SAMPLES.format(data=data))
            row(name, f"{(ours - bare) * 1e6:+.2f} µs", "1 µs")
        bare, ours = compare(wall_time, scratch, "import torch")
        row(f"start and end of a job of {bare:.1f} s", f"{ours - bare:+.2f} s", "0.5 s")
        for steps in (200, 2000):
            cpu, memory = supervisor_load(scratch, steps)
            row(f"supervisor, {steps} steps", f"{cpu:.1f}% of a core, {memory:.0f} MB", "2%, 80 MB")


if __name__ == "__main__":
    main()
