"""What costs a job time or spoils it, without ending it."""

from __future__ import annotations

from unhang.diagnose.causes.cause import Cause

LOADING = Cause(
    "slow.loading",
    symptom="Steps wait for batches.",
    reason="Loading takes longer than training on what it brings.",
    fixes=(
        "Speed up {where}, or do its work once, ahead of the training.",
        "Raise `num_workers`, if there are CPUs to spare or the loading mostly waits.",
    ),
)
RANK = Cause(
    "slow.rank",
    symptom="Most ranks wait in collectives, and a few do not.",
    reason="Those few have more to do in each step, or slower hardware.",
    fixes=("Run {where} less often, or in a thread of its own.",),
)
GC = Cause(
    "slow.gc",
    symptom="Steps pause while Python collects garbage.",
    reason="A full collection walks every Python object, and holds the GIL meanwhile.",
    fixes=(
        "Call `gc.freeze()` once the data and the model are built, so that collections skip them.",
        "Or call `gc.disable()`, and `gc.collect()` every few hundred steps on all ranks at once.",
    ),
)
CHECKPOINT = Cause(
    "slow.checkpoint",
    symptom="Much of the time goes into saves.",
    reason="The job saves too often for the speed of its disk.",
    fixes=(
        "Save less often at {where}, or to a faster disk.",
        "Or write in a thread, as `unhang.Checkpointer(..., background=True)` does.",
    ),
)
CPU = Cause(
    "slow.cpu",
    symptom="The job's threads wait for CPUs.",
    reason="It has more threads than CPUs, or its cgroup's quota is used up.",
    fixes=(
        "Set `OMP_NUM_THREADS={threads}`, and look for a later call of `torch.set_num_threads`.",
        "Or give the job more CPUs.",
    ),
)
STEP = Cause(
    "slow.step",
    symptom="Steps have become slower than they were.",
    reason="The job has begun to do more in a step, or something that it uses has slowed down.",
    fixes=("Look at what has begun or grown at {where}, such as a list, a cache or the input.",),
)
NON_FINITE = Cause(
    "numerics.non-finite",
    symptom="A loss or a weight is NaN or infinite.",
    reason="A sample holds such a value, an operation is given one that it cannot take, such as "
    "the log of 0, or the training has diverged. DDP then spreads it to every rank.",
    fixes=(
        "Load that batch's samples alone, and test them with `torch.isfinite`.",
        "If they are sound, repeat the step under `torch.autograd.detect_anomaly()`. If the loss "
        "had been rising, lower the learning rate or clip the gradients.",
        "Resume from a checkpoint before that step.",
    ),
)
CAUSES = (LOADING, RANK, GC, CHECKPOINT, CPU, STEP, NON_FINITE)
