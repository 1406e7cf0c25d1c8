import pytest
from nccl.faults import PRELUDE

LOADING = """
    class Rows:
        def __len__(self): return 10**6
        def __getitem__(self, key): time.sleep(0.1); return key
    def main(rank):
        optimizer = torch.optim.SGD([ones()])
        for step, _ in zip(range(130), DataLoader(Rows())):
            torch.cuda.synchronize(); torch.cuda._sleep({kernel_ms} * 10**6)
            dist.all_reduce(ones()); optimizer.step()
    ranks(main)
"""


@pytest.mark.parametrize(("kernel_ms", "causes"), [(10, ["slow.loading"]), (150, [])])
def test_a_wait_for_data_counts_only_while_the_gpu_has_no_work(job, kernel_ms, causes):
    job.env["CUDASIM_SLEEP"] = "1"
    steps = 250 if causes else 130
    job.write(LOADING.format(kernel_ms=kernel_ms).replace("130", str(steps)), PRELUDE).run()
    assert [it["cause"] for it in job.verdict["warnings"]] == causes and job.code == 0, job.err


def test_check_finite_never_waits_for_the_gpu(job):
    source = """
        def main(rank):
            model = torch.nn.Linear(8, 8).cuda(); optimizer = torch.optim.SGD(model.parameters())
            def step(): model(ones()).sum().backward(); optimizer.step()
            step(); torch.cuda._sleep(4 * 10**9); step(); step()
            assert not torch.cuda.current_stream().query()
        ranks(main, 1)
    """
    job.write(source, PRELUDE).run("--check-finite")
    assert job.code == 0 and job.verdict["limits"] == [], job.err
