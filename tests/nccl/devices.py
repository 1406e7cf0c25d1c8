"""Checks of rescue and standby that hold on a simulated device and on a real one."""

import re

from harness import torchrun

PRELUDE = """\
import os, signal, sys, time
is_warm = "torch" in sys.modules
import torch, torch.distributed as dist, unhang
assert not torch._C._cuda_hasPrimaryContext(0) and not torch.cuda.is_initialized()
dist.init_process_group("nccl")
model = torch.nn.Linear(8, 8).cuda()
model.register_buffer("small", torch.zeros(8, device="cuda"))
ddp, batch = torch.nn.parallel.DistributedDataParallel(model), torch.ones(8, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
checkpointer = unhang.Checkpointer("saved", every=999, rescue=True, model=ddp, optimizer=optimizer)
def keep_busy(seconds): torch.cuda._sleep(seconds * 10**9)
def step(before=lambda: None, inside=lambda: None):
    before(); optimizer.zero_grad(); ddp(batch).sum().backward(); optimizer.step()
    with torch.no_grad():  # A simulated device computes nothing, but it fills.
        model.weight.fill_(checkpointer.steps + 1); inside()
        model.bias.fill_(checkpointer.steps + 1); model.small.fill_(checkpointer.steps + 1)
    checkpointer.step()
"""
# DDP itself waits for the device in its first ten steps, to time them.
FIRST_STEPS = """
for _ in checkpointer.epochs(1):
    for _ in range(13): step()
    torch.cuda.synchronize()
"""
# What follows those, and the step that is rescued.
RESCUES = {
    "no step waits for the device": (
        """
        step(before=lambda: keep_busy(4)); step(); step()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        """,
        16,
    ),
    "the host is two steps ahead": ("step(before=lambda: keep_busy(15)); step()", 13),
    "the device is in an update": ("step(inside=lambda: keep_busy(15))", 0),
}
LOAD = """
steps = checkpointer.load()
print("found", steps, {x for it in model.state_dict().values() for x in it.flatten().tolist()})
"""


def check_rescue(job, name):
    more, expected = RESCUES[name]
    body = "\n".join(f"    {line.strip()}" for line in more.splitlines())
    job.write(f"{FIRST_STEPS}{body}\n    1 / 0", PRELUDE)
    failed = job.run_bare(*torchrun(1), job.script)
    assert "ZeroDivisionError" in failed.stderr, failed.stderr
    loaded = job.write(LOAD, PRELUDE).run_bare(*torchrun(1), job.script)
    if expected:
        assert f"found {expected} {{{expected}.0}}" in loaded.stdout, failed.stderr + loaded.stderr
    else:
        assert "found 0" in loaded.stdout and "in the middle of an update" in failed.stderr


def check_standby(job):
    source = """
        print("warm:", is_warm, flush=True)
        while not is_warm:
            step(); time.sleep(0.1)
            if os.path.exists("go"): os.kill(os.getpid(), signal.SIGKILL)
    """
    job.env.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    job.write(source, PRELUDE).start("--restarts", "1", "--standby", launcher=torchrun(1))
    job.until_output("the standby is ready")
    trace = job.env.get("CUDASIM_TRACE")
    assert trace is None or (job.folder / trace).read_text().count("a context is created") == 1
    (job.folder / "go").touch()
    assert job.wait().code == 0 and re.findall(r"warm: (\w+)", job.out) == ["False", "True"], (
        job.err
    )
    assert "cold" not in job.err
