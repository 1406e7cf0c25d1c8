"""A training that is struck once, at a named place. Each attempt's ranks are forked."""

import contextlib
import hashlib
import os
import signal
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import unhang
from unhang.checkpoint.rescue import ring

EPOCHS, BATCHES = 3, 4


class Noisy:
    def __len__(self):
        return 2 * 4 * BATCHES

    def __getitem__(self, index):
        return torch.randn(4) + index


@dataclass
class Training:
    ranks: int = 2
    accumulates: int = 1
    notes: str = "steps"  # What a dict holds: also "loss", which is each rank's own.
    wrap: str = "ddp"
    nodes: bool = False  # Each rank has a /dev/shm of its own.
    device: str = "cpu"
    workers: int = 0
    every: int = 5

    def attempt(self, folder, victim=None, step=None, place=None, how="kill"):
        """Returns each rank's hash of weights and buffers, for those that have finished."""
        Path(folder).mkdir(exist_ok=True)
        arguments = folder, uuid.uuid4().hex, (victim, step, place), how
        failures = torch.multiprocessing.ProcessExitedException
        with contextlib.suppress(failures, torch.multiprocessing.ProcessRaisedException):
            torch.multiprocessing.start_processes(
                self._main, arguments, self.ranks, start_method="fork"
            )
        return [path.read_text() for path in sorted(Path(folder).glob("hash-*"))]

    def _main(self, rank, folder, store, fault, how):
        dist.init_process_group(
            "gloo", f"file://{Path(store).absolute()}", rank=rank, world_size=self.ranks
        )
        if self.nodes:
            ring.FOLDER = Path(folder, f"shm-{rank}").absolute()
            ring.FOLDER.mkdir(exist_ok=True)

        def at(place):
            if fault == (rank, checkpointer.steps + 1, place):
                if how == "raise":
                    raise ValueError("struck")
                os.kill(os.getpid(), signal.SIGKILL)

        torch.manual_seed(rank)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
        model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 2)).to(self.device)
        if self.wrap == "fsdp":
            torch.distributed.fsdp.fully_shard(model)
        elif self.wrap == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        each_step = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        sampler = torch.utils.data.DistributedSampler(Noisy(), 2, rank % 2)
        loader = unhang.DataLoader(Noisy(), 4, sampler=sampler, num_workers=self.workers)
        notes = {"steps": 0, "loss": 0.0}
        things = dict(model=model, optimizer=optimizer, loader=loader, notes=notes)  # noqa: C408
        checkpointer = unhang.Checkpointer(
            Path(folder, "saved"),
            every=self.every,
            rescue=True,
            each_step=each_step,
            each_epoch=each_epoch,
            **things,
        )
        optimizer.register_step_post_hook(lambda *_: at("update"))
        for epoch in checkpointer.epochs(EPOCHS):
            sampler.set_epoch(epoch)
            for batch in loader:
                at("top")
                is_update = (checkpointer.steps + 1) % self.accumulates == 0
                with contextlib.nullcontext() if is_update else model.no_sync():
                    loss = model(batch.to(self.device)).square().mean()
                    at("forward")
                    loss.backward()
                if is_update:
                    at("backward")
                    optimizer.step()
                    optimizer.zero_grad()
                    each_step.step()
                notes["steps"] += 1
                notes["loss"] += loss.item() if self.notes == "loss" else 0
                at("bottom")
                checkpointer.step()
            each_epoch.step()
        values = (
            str(notes),
            *(str(it.tolist()) for it in model.state_dict().values() if self.wrap != "fsdp"),
        )
        Path(folder, f"hash-{rank}").write_text(
            hashlib.sha256("".join(values).encode()).hexdigest()
        )


def check(training, *fault, between=lambda: None, **how):
    expected = training.attempt("undisturbed")
    assert len(expected) == training.ranks
    assert training.attempt("struck", *fault, **how) == []
    print("saved:", *sorted(name for name in os.listdir("struck/saved") if name[0] != "."))
    between()
    assert training.attempt("struck") == expected
    assert not [name for name in os.listdir("struck/saved") if name.startswith(".rescue")]
