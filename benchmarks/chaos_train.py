"""Two-rank DDP with shuffling, augmentation, dropout and BatchNorm, for bench_chaos to strike."""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

import unhang

BATCH, SAMPLES, SAVE_EVERY = 8, 400, 10


class Augmented:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        point = torch.linspace(0, index / SAMPLES, 16) + torch.randn(16) / 10
        point = point.flip(0) if random.random() < 0.5 else point
        return point * numpy.random.uniform(0.8, 1.2), index % 4


def log(what, step):
    with open("events", "a") as file:
        file.write(json.dumps([time.time(), what, rank, os.getpid(), step]) + "\n")


def is_last(epoch):
    """The benchmark names the last epoch once it has struck for the last time."""
    return Path("last-epoch").exists() and epoch >= int(Path("last-epoch").read_text())


signal.signal(signal.SIGALRM, lambda *_: time.sleep(3600))  # A hang, wherever the rank is.
dist.init_process_group("gloo")
rank, pause_s, rescue = dist.get_rank(), float(sys.argv[1]), sys.argv[2] == "rescue"
torch.manual_seed(rank)
layers = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.2)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*layers, torch.nn.Linear(32, 4))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 37)
sampler = torch.utils.data.DistributedSampler(Augmented())
loader = unhang.DataLoader(Augmented(), BATCH, sampler=sampler, num_workers=2)
things = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
checkpointer = unhang.Checkpointer("checkpoints", every=SAVE_EVERY, rescue=rescue, **things)
log("resumed", checkpointer.load())
for epoch in checkpointer.epochs(10**6):
    sampler.set_epoch(epoch)
    for points, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        time.sleep(pause_s)
        loss.backward()
        optimizer.step()
        scheduler.step()
        time.sleep(pause_s)  # A rank that dies here is a step behind the other.
        log("step", checkpointer.steps + 1)
        checkpointer.step()
    if is_last(epoch):
        break
state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
Path(f"weights-{rank}").write_text(hashlib.sha256(state).hexdigest())
dist.destroy_process_group()
