"""Generated trainings. One that is stopped and resumed must end as one with no Checkpointer."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import traceback
from pathlib import Path

import hypothesis
import torch
import torch.distributed as dist
from checkpoint.holdings import Holdings, described, holdings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import unhang
from unhang.checkpoint import directory

EPOCHS, BATCHES = 2, 3
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adam": functools.partial(torch.optim.Adam, lr=0.05),
}
SCHEDULERS = {
    "exponential": lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.7),
    "milestones": lambda optimizer, _: lr_scheduler.MultiStepLR(optimizer, [1, 2, 4], 0.5),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, 0.1, steps, cycle_momentum=False
    ),
}


@dataclasses.dataclass(frozen=True)
class Training:
    holdings: list
    stops: list  # The steps after which it saves and is stopped.
    optimizer: str
    scheduler: str
    schedules_at: str
    accumulates: int
    clears_gradients: str
    unfreezes: bool
    loop: str
    background: bool
    replicas: str


MID_ACCUMULATION = Training(
    holdings=[("kept", ("tensor", torch.float32))],
    stops=[5],
    optimizer="adam",
    scheduler="exponential",
    schedules_at="top",
    accumulates=2,
    clears_gradients="after, and at the top",
    unfreezes=True,
    loop="plain",
    background=True,
    replicas="zero",
)


def trainings(replicas):
    steps = st.integers(1, EPOCHS * BATCHES)
    return st.builds(
        Training,
        holdings=st.lists(holdings, max_size=3),
        stops=st.lists(steps, min_size=1, max_size=2, unique=True).map(sorted),
        optimizer=st.sampled_from(list(OPTIMIZERS)),
        scheduler=st.sampled_from(list(SCHEDULERS)),
        schedules_at=st.sampled_from(["step", "top", "bottom"]),
        accumulates=st.integers(1, 3),
        clears_gradients=st.sampled_from(["after", "before", "after, and at the top", "to zero"]),
        unfreezes=st.booleans(),
        loop=st.sampled_from(["plain", "wrapped", "by hand"]),
        background=st.booleans(),
        replicas=st.sampled_from(replicas),
        # After the last batch, a job that fetches by hand has not shown that the pass is over.
    ).filter(lambda it: it.loop != "by hand" or all(stop % BATCHES for stop in it.stops))


class Stop(Exception):
    pass


class Counter:
    """Stands where the Checkpointer would, and saves nothing."""

    steps, epochs = 0, range

    def step(self):
        self.steps += 1


class Job:
    def __init__(self, training, seed):
        self.training, self.rank = training, dist.get_rank() if dist.is_initialized() else 0
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        self.late = torch.nn.Parameter(torch.randn(()), requires_grad=False)
        self.held = held = Holdings.of(training.holdings, self.rank)
        self.forward, make = self.model, OPTIMIZERS[training.optimizer]
        if training.replicas in ("ddp", "zero"):
            self.forward = torch.nn.parallel.DistributedDataParallel(self.model)
        parameters = [*self.model.parameters(), *held.parameters]
        if training.replicas == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.optimizer = ZeroRedundancyOptimizer(parameters, make.func, **make.keywords)
        else:
            self.optimizer = make(parameters)
        steps = EPOCHS * (BATCHES if training.schedules_at == "step" else 1)
        self.scheduler = SCHEDULERS[training.scheduler](self.optimizer, steps)
        # Only the second input differs between ranks, so their weights begin with equal values.
        points = [torch.tensor([0.0, n * n + self.rank]) for n in range(2 * BATCHES)]
        self.loader = unhang.DataLoader(points, 2, shuffle=True)

    def things(self):
        things = {name: vars(self)[name] for name in ("optimizer", "scheduler", "loader")}
        return things | {"model": self.forward, "notes": self.held.notes, "late": {0: self.late}}

    def run(self, checkpointer, stop_at=None):
        training = self.training
        for epoch in checkpointer.epochs(EPOCHS):
            self.top(epoch)
            for get_batch in self.batches(checkpointer, epoch):
                self.step(checkpointer.steps, get_batch)
                checkpointer.step()
                if checkpointer.steps == stop_at:
                    checkpointer.wait()
                    raise Stop
            if training.schedules_at == "bottom":
                self.scheduler.step()
            if epoch == EPOCHS - 1:
                break  # A last save would only cost time.
        held, optimizer = self.held, getattr(self.optimizer, "optim", self.optimizer)
        parts = self.model.state_dict(), self.late, held.notes, held.references
        # torch's load casts or copies what is here, so only the values count.
        values = str(optimizer.state_dict()), str(self.scheduler.state_dict())
        return described(parts, {}), values, torch.rand(()).item()

    def batches(self, checkpointer, epoch):
        if self.training.loop == "by hand":  # The pass begins in the middle of a step.
            batches = _wrapped(self.loader)
            left = (epoch + 1) * BATCHES - checkpointer.steps
            return itertools.repeat(lambda: next(batches), left)
        batches = _wrapped(self.loader) if self.training.loop == "wrapped" else self.loader
        return ((lambda batch=batch: batch) for batch in batches)

    def top(self, epoch):
        training = self.training
        if training.loop == "by hand":  # What the top does is then not undone.
            return
        self.held.top(epoch)
        if training.clears_gradients == "after, and at the top":
            self.optimizer.zero_grad()
        if training.schedules_at == "top":
            self.scheduler.step()
        if training.unfreezes and epoch == 1 and training.scheduler != "one cycle":
            self.optimizer.add_param_group({"params": [self.late.requires_grad_()]})

    def step(self, step, get_batch):
        training, held = self.training, self.held
        if training.clears_gradients == "before" and step % training.accumulates == 0:
            self.optimizer.zero_grad()
        is_update = (step + 1) % training.accumulates == 0
        with getattr(None if is_update else self.forward, "no_sync", contextlib.nullcontext)():
            output = self.forward(get_batch()) + torch.rand(2, 2) + sum(it() for it in held.terms)
            output = output + self.late + sum(weight.sin().sum() for weight in held.parameters)
            output.cos().mean().backward()
        if is_update:
            self.optimizer.step()
            if training.clears_gradients != "before":
                self.optimizer.zero_grad(set_to_none=training.clears_gradients != "to zero")
        if training.schedules_at == "step":
            self.scheduler.step()
        held.step(step)


def _wrapped(loader):
    """As a progress bar does."""
    yield from loader


def check(training, folder):
    expected = Job(training, seed=0).run(Counter())
    for seed, stop_at in enumerate([*training.stops, None]):
        job = Job(training, seed)
        options = {"every": stop_at or 99, "background": training.background}
        with contextlib.suppress(Stop):
            found = job.run(unhang.Checkpointer(folder, **options, **job.things()), stop_at)
    assert found == expected, (found, expected)


def check_on_all_ranks(count, is_seeded):
    """Rank 0 draws the trainings."""

    def together(task):
        dist.broadcast_object_list(box := [task])
        if box[0] is None:
            return None
        failure, failures = "", [None] * dist.get_world_size()
        try:
            check(*box[0])
        except AssertionError:
            failure = traceback.format_exc()
        dist.all_gather_object(failures, failure)
        return failures

    # Shrinking would take minutes.
    @hypothesis.settings(
        max_examples=count,
        derandomize=is_seeded,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(trainings(["own", "ddp", "zero"]))
    @hypothesis.example(MID_ACCUMULATION)
    def draw(training):
        with tempfile.TemporaryDirectory() as folder:
            failures = together((training, folder))
        assert not any(failures), failures

    if dist.get_rank() == 0:
        draw()
        together(None)
    while dist.get_rank() > 0 and together(None):
        pass


def check_rescue(training, folder):
    """Nothing is saved but by the rescue that follows each stop."""
    updates = [stop - stop % training.accumulates for stop in training.stops]
    hypothesis.assume(training.loop != "by hand" or all(step % BATCHES for step in updates))
    expected = Job(training, seed=0).run(Counter())
    for seed, stop_at in enumerate([*training.stops, None]):
        job = Job(training, seed if directory.names_in(Path(folder)) else 0)
        checkpointer = unhang.Checkpointer(folder, every=99, rescue=True, **job.things())
        with contextlib.suppress(Stop):
            found = job.run(checkpointer, stop_at)
        last_update = stop_at and stop_at - stop_at % training.accumulates
        # A parameter group that was added after the last update drops the rescue.
        if last_update and not (training.unfreezes and last_update <= BATCHES < stop_at):
            assert directory.names_in(Path(folder))[0].step == last_update
    assert found == expected, (found, expected)
