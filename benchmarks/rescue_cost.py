"""What `rescue=True` adds to a step. Two trainings take turns in one process."""

import statistics
import sys
import tempfile
import time

from measuring import row

STEPS, TURN = 1500, 50


def steps_of(folder, rescue, blocks, workers, device):
    import torch

    import unhang

    def block():
        return torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.1)

    model = torch.nn.Sequential(*(layer for _ in range(blocks) for layer in block())).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    rows = torch.utils.data.TensorDataset(torch.randn(8 * STEPS, 16))
    loader = unhang.DataLoader(rows, 8, shuffle=True, num_workers=workers)
    things = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    checkpointer = unhang.Checkpointer(folder, every=10**6, rescue=rescue, **things)
    for _ in checkpointer.epochs(1):
        for (batch,) in loader:
            began = time.perf_counter()
            optimizer.zero_grad()
            model(batch.to(device, non_blocking=True)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            checkpointer.step()
            yield time.perf_counter() - began


def cost(blocks, workers, device):
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [steps_of(f"{scratch}/{on}", on, blocks, workers, device) for on in (False, True)]
        turns = [
            [statistics.median(next(job) for _ in range(TURN)) for job in jobs]
            for _ in range(STEPS // TURN)
        ]
        for job in jobs:
            list(job)
    return statistics.median(a for a, _ in turns), statistics.median(b - a for a, b in turns)


def report(device="cpu"):
    for blocks, workers in (1, 2), (1, 8), (50, 2):
        step_s, added_s = cost(blocks, workers, device)
        what = f"rescue=True, {7 * blocks} tensors, {workers} workers"
        row(what, f"{added_s * 1000:+.2f} ms on {step_s * 1000:.1f} ms", "1 ms")


if __name__ == "__main__":
    report(*sys.argv[1:])
