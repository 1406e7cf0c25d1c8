"""`unhang.watch()`, in jobs that were started without unhang."""

import json

import pytest
from harness import torchrun, until

import unhang


def run(job, source, prelude="import os, sys, time, unhang\n", command=()):
    done = job.write(source, prelude).run_bare(*command)
    (job.folder / "err").write_text(done.stderr)
    until(lambda: not job.survivors())
    return done


def test_a_healthy_job_sees_no_child_and_leaves_no_process(job):
    done = run(job, """
        unhang.watch("run"); unhang.watch("again")
        try: os.wait()
        except ChildProcessError: print("no child")
    """)  # fmt: skip
    assert (done.returncode, done.stdout, done.stderr) == (0, "no child\n", "")
    last = json.loads((job.run_dir / "timeline.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["cause"]) == ("end", "none") and not (job.folder / "again").exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise KeyError", "process.exception"), ("ctypes.string_at(0)", "process.native-crash")],
)
def test_a_failure_is_named(job, fault, cause):
    assert cause in run(job, f"import ctypes; unhang.watch('run')\n{fault}  # here").stderr
    job.expect(cause, [0])


def test_after_torch_a_hung_worker_is_named_and_ended(job):
    done = run(job, """
        import torch
        class Loader(torch.utils.data.DataLoader): pass
        class Rows:
            def __len__(self): return 9
            def __getitem__(self, key):
                return time.sleep(999) if key == 5 else key  # here
        unhang.watch("run", kill_after=4)
        list(Loader(Rows(), num_workers=1))
    """)  # fmt: skip
    job.expect("loader.worker-hang", [0], sample=5)
    assert done.returncode != 0


def test_ranks_that_each_call_it_get_one_verdict(job):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        unhang.watch("run", kill_after=8)
        dist.barrier()
        if dist.get_rank() == 1: time.sleep(999)  # here
        dist.barrier()
    """
    done = run(job, source, command=[*torchrun(2), job.script])
    job.expect("process.stuck", [1])
    assert done.stderr.count("(process.stuck,") == 1, done.stderr


def test_under_unhang_run_it_does_nothing(job):
    assert job.write("import unhang; unhang.watch('inner', kill_after=1)", "").run().code == 0
    assert not (job.folder / "inner").exists()


def test_a_wrong_option_raises(job):
    with pytest.raises(ValueError, match="kill_after"):
        unhang.watch(kill_after=0)
    assert "ValueError: notify: " in run(job, "unhang.watch(notify='bogus://x')").stderr
