"""Real CUDA and NCCL."""

import sys
from pathlib import Path

import pytest
import torch
from harness import torchrun
from nccl import devices

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

NCCL = """
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
ones = torch.ones(8, device="cuda")
dist.all_reduce(ones); ones.sum().item()
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("torch.empty(1 << 40, device='cuda')", "gpu.out-of-memory"),
        ("torch.ones(2).cuda()[torch.tensor([5]).cuda()].item()", "gpu.device-assert"),
        ("torch.cuda.set_device(99)", "gpu.device-assignment"),
        (
            "torch.ones(1).cuda(); list(DataLoader(Data(lambda i: torch.ones(1).cuda()), num_workers=1))",  # noqa: E501
            "gpu.fork-after-init",
        ),
        ("list(DataLoader([torch.ones(1).cuda()], pin_memory=True))", "loader.pin-memory"),
    ],
)
def test_cuda_errors_are_named(job, source, cause):
    job.write(f"{source}  # here\n").run().expect(cause, [0])


def test_nccls_recorder_counts_as_progress(job):
    job.write(NCCL + "for _ in range(40): dist.all_reduce(ones); time.sleep(0.5)\n")
    assert job.run("--kill-after", "15", launcher=torchrun(1)).code == 0
    assert job.verdict["limits"] == []


@two_gpus
def test_a_rank_that_has_not_queued_the_collective_is_found(job):
    source = "if rank == 1: time.sleep(999)  # here\ndist.all_reduce(ones)\nones.sum().item()\n"
    job.write(NCCL + source).start(launcher=torchrun(2)).until_verdict()
    job.expect("process.stuck", [1])
    assert job.verdict["waiting_ranks"] == [0]


@two_gpus
def test_different_sizes_on_nccl_are_a_mismatch(job):
    source = (
        "big = torch.ones(1 << 20 + 4 * rank, device='cuda')\ndist.all_reduce(big)\nbig.cpu()\n"
    )
    job.write(NCCL + source).run("--kill-after", "60", launcher=torchrun(2))
    job.expect("collective.mismatch", [0, 1])


@pytest.mark.parametrize("fault", ["1, 8, 'forward'", "0, 9, 'update'", "1, 7, 'bottom'"])
def test_a_rescue_of_two_ranks_on_one_gpu_is_exact(job, fault):
    source = f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        from checkpoint.rescues import Training, check
        check(Training(device="cuda"), {fault})
    """
    job.env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that the ranks can be forked.
    done = job.write(source).run_bare(sys.executable, job.script)
    assert done.returncode == 0 and "rescued step" in done.stderr, done.stderr


@pytest.mark.parametrize("name", devices.RESCUES)
def test_a_rescue_goes_by_the_device_and_not_by_the_host(job, name):
    devices.check_rescue(job, name)


def test_the_standby_leaves_cuda_alone(job):
    devices.check_standby(job)


def test_check_finite_names_the_step_and_never_waits(job):
    job.write("""
        model = torch.nn.Linear(1, 1).cuda(); optimizer = torch.optim.SGD(model.parameters())
        good, bad = torch.tensor([[1.0], [torch.nan]]).cuda()
        def step(x): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
        step(good); torch.cuda._sleep(6 * 10**9); step(good); step(bad); step(good)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize(); step(good)
    """).run("--check-finite")
    assert job.code == 0 and "loss was first not finite in step 3" in job.err, job.err
