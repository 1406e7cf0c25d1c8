"""What `rescue=True` adds to a step of two ranks. Trainings with it and without take turns."""

import os
import statistics
import sys
import tempfile
import time
import warnings

from measuring import row

STEPS, TURN = 1200, 40


def steps_of(folder, rescue, blocks, workers, device):
    import torch

    import unhang

    def block():
        return torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.1)

    layers = (layer for _ in range(blocks) for layer in block())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    rows = torch.utils.data.TensorDataset(torch.randn(8 * STEPS, 16))
    loader = unhang.DataLoader(rows, 8, shuffle=True, num_workers=workers)
    things = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    checkpointer = unhang.Checkpointer(folder, every=10**6, rescue=rescue, **things)
    for _ in checkpointer.epochs(1):
        for (batch,) in loader:
            began = time.perf_counter(), time.process_time()
            optimizer.zero_grad()
            model(batch.to(device, non_blocking=True)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            checkpointer.step()
            yield time.perf_counter() - began[0], time.process_time() - began[1]


def turn(job):
    return [
        statistics.median(times) for times in zip(*(next(job) for _ in range(TURN)), strict=True)
    ]


def main(rank, scratch, device):
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    for blocks, workers in (1, 2), (1, 8), (50, 2):
        folder = f"{scratch}/{blocks}-{workers}"
        jobs = [steps_of(f"{folder}-{on}", on, blocks, workers, device) for on in (False, True)]
        turns = [[*map(turn, jobs)] for _ in range(STEPS // TURN)]
        for job in jobs:
            list(job)
        step_ms = 1000 * statistics.median(without[0] for without, _ in turns)
        wall, cpu = (1000 * statistics.median(b[n] - a[n] for a, b in turns) for n in (0, 1))
        if rank == 0:
            what = f"rescue=True, {7 * blocks} tensors, {workers} workers"
            row(what, f"{wall:+.2f} ms ({cpu:+.2f} of CPU) on {step_ms:.1f} ms", "1 ms")
    torch.distributed.destroy_process_group()


def report(device="cpu"):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(main, (scratch, device), 2, start_method="fork")


if __name__ == "__main__":
    report(*sys.argv[1:])
