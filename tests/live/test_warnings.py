"""The wiring of `slow.*` and `--check-finite`. policy/test_slow.py has the decisions."""

import pytest
from harness import free_port, torchrun, until

import unhang

TRAINING = """
model = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
def train(x): optimizer.zero_grad(); model(x).square().sum().backward(); optimizer.step()
class Rows:
    def __len__(self): return 40
    def __getitem__(self, key): return torch.tensor([torch.nan if key == 29 else 1.0])
rows = torch.utils.data.Subset(Rows(), range(8, 40))
"""
BATCH = [28, 29, 30, 31]


def first_warning(job):
    return until(lambda: job.verdict.get("warnings"))[0]


def line_of(job):
    return job.script.read_text().partition("# here")[0].count("\n") + 1


@pytest.mark.parametrize(
    ("loop", "batch"),
    [
        ("for x in DataLoader(rows, 4, num_workers=2): train(x)", BATCH),
        ("for x in DataLoader(rows, 4): train(x); list(DataLoader(range(9)))", BATCH),
        ("import unhang\nfor x in unhang.DataLoader(rows, 4, num_workers=1): train(x)", BATCH),
        ("import unhang\nfor x in unhang.DataLoader(rows, 4): train(x)", BATCH),
        ("for x, _ in zip(DataLoader(rows, 4), DataLoader(range(9))): train(x)", [*BATCH, 5]),
        (
            "import itertools\nfor x, _ in itertools.pairwise(DataLoader(rows, 4)): train(x)",
            [*BATCH, 32, 33, 34, 35],
        ),
    ],
)
def test_the_first_nan_is_named_with_its_batch(job, loop, batch):
    job.write(TRAINING + loop).run("--check-finite").expect("none")
    found = first_warning(job)
    assert found["batch"] == batch and "loss was first not finite in step 6" in found["summary"]
    assert "numerics.non-finite" in unhang.explain(job.run_dir).summary


def test_a_scalers_skipped_steps_and_a_mask_are_no_alarm_but_a_bad_gradient_is(job):
    source = """
mask = torch.nn.Parameter(torch.tensor(-torch.inf)); optimizer.add_param_group({"params": [mask]})
for fused in False, True:
    scaler, own = torch.amp.GradScaler("cpu"), torch.optim.Adam(model.parameters(), fused=fused)
    for x in DataLoader(rows, 4):
        own.zero_grad(); scaler.scale(model(x).sum()).backward(); scaler.step(own); scaler.update()
optimizer.zero_grad(); scaler.scale(model(torch.ones(1)).sum()).backward()
scaler.scale(torch.tensor(torch.inf, requires_grad=True)).backward(); scaler.step(optimizer)
train(torch.ones(1))
(model.weight - model.weight.detach()).sqrt().sum().backward()
optimizer.step()  # here
"""
    found = first_warning(job.write(TRAINING + source).run("--check-finite"))
    assert "weights were first" in found["summary"] and found["culprits"][0]["line"] == line_of(job)


def test_a_bad_gradient_is_laid_at_every_batch_of_its_step(job):
    source = """
for n, x in enumerate(DataLoader(range(8), 2)):
    (model.weight - model.weight.detach() + (n != 2)).sqrt().sum().backward()
    if n % 2: optimizer.step(); optimizer.zero_grad()
"""
    assert first_warning(job.write(TRAINING + source).run("--check-finite"))["batch"] == [
        4,
        5,
        6,
        7,
    ]


def test_a_checkpoint_of_nans_is_a_warning_without_the_option(job):
    source = "import unhang\ntrain(rows[21]); unhang.Checkpointer('saved', model=model).save()"
    assert "--check-finite" in first_warning(job.write(TRAINING + source).run())["fixes"][0]


def test_a_signal_that_comes_in_a_collection_still_reaches_the_job(job):
    job.write("""
        import gc
        def interrupt(*_): raise KeyError
        signal.signal(signal.SIGALRM, interrupt)
        held = [[n] for n in range(10**6)]
        try: signal.setitimer(signal.ITIMER_REAL, 0.001); gc.collect(); time.sleep(60)
        except KeyError: print("interrupted", len(gc.callbacks))
    """).run()
    assert job.out == "interrupted 1\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("time.sleep(0.1)", "slow.rank"),
        ("gc.collect()", "slow.gc"),
        ("torch.save(Slow(), io.BytesIO())", "slow.checkpoint"),
    ],
)
def test_the_rank_and_the_line_are_named(job, extra, cause):
    job.write(f"""
        import gc, io
        class Slow:
            def __reduce__(self): time.sleep(0.1); return int, ()
        def main(rank):
            optimizer, held = torch.optim.SGD([torch.ones(1)]), [[n] for n in range(rank * 10**6)]
            while True:
                dist.barrier(); optimizer.step(); time.sleep(0.01)
                if rank == 1: {extra}  # here
        ranks(main)
    """).start()
    found = first_warning(job)
    assert found["cause"] == cause and found["gain"] > 0.4
    assert [(it["rank"], it["line"]) for it in found["culprits"]] == [(1, line_of(job))]


@pytest.mark.slow
def test_warnings_of_another_node_reach_the_first(job):
    source = """
dist.init_process_group("gloo")
for step in range(10**6):
    is_late = dist.get_rank() == 1
    train(rows[21 if is_late and step == 5 else 0]); dist.barrier()
    if is_late: time.sleep(0.1)  # here
"""
    other, port = type(job)(job.folder / "other"), free_port()
    other.folder.mkdir()
    other.env, other.script = job.env, job.write(TRAINING + source).script
    for number, node in enumerate((job, other)):
        place = "--nnodes=2", f"--node-rank={number}", f"--master-port={port}"
        node.start("--check-finite", launcher=torchrun(1, *place))
    until(lambda: len(other.verdict.get("warnings", ())) == 2)
    nan, late = job.until_output("slow.rank").verdict["warnings"]
    assert nan["culprits"][0]["rank"] == 1 and "slow.rank" not in other.err
    assert [(it["rank"], it["line"]) for it in late["culprits"]] == [(1, line_of(job))]
