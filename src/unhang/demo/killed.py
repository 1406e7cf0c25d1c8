"""A DDP training with no periodic checkpoint, whose rank 1 is killed once."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import unhang

STEPS, KILLED_AT, STEP_S = 80, 67, 0.2


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpointer = unhang.Checkpointer(folder, rescue=True, model=model, optimizer=optimizer)
    first, killed = checkpointer.load(), folder / "killed"
    for step in range(first, STEPS):
        if rank == 1 and step == KILLED_AT and not killed.exists():
            killed.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16)).square().mean()
        loss.backward()
        optimizer.step()
        checkpointer.step()
        if rank == 0 and step == first and killed.exists():
            print(f"step {step:2}  {time.time() - float(killed.read_text()):.1f} s after the kill")
        elif rank == 0 and (step % 10 == 0 or step == KILLED_AT - 1):
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)
        time.sleep(STEP_S)  # Time for the standby to get ready.
    checkpointer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
