import os
import signal
import stat
import subprocess
import sys
import venv

import psutil
import pytest
from harness import until

# Its output depends on every random stream, the sample order, the start method and the threads.
TRAINING = """
import multiprocessing, pickle, random, numpy
class Noisy:
    def __len__(self): return 24
    def __getitem__(self, i): return torch.rand(4) + i + random.random() + numpy.random.rand()
torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for workers in (0, 2):
    data = torch.utils.data.Subset(Noisy(), range(3, 21))
    loader = DataLoader(data, batch_size=4, shuffle=True, num_workers=workers)
    for batch in loader:
        model(batch).sum().backward(); optimizer.step()
        print(batch.sum().item(), model.weight.sum().item())
print(type(iter(loader)), multiprocessing.get_start_method(), sys.path, random.random())
print(pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
list(DataLoader(Data(lambda i: 1 / 0)))
"""
WAITS = "import os, sys\nprint('ready')\nsys.stdin.readline()\nprint('done')\n"
COUNTS_SIGNALS = """
import signal, sys
seen = []
def note(number, frame):
    seen.append(number); print("got", number)
    if number == signal.SIGUSR2: print("all", seen); sys.exit(5)
for name in ("TERM", "INT", "HUP", "USR1", "USR2"): signal.signal(getattr(signal, "SIG" + name), note)
print("ready"); sys.stdin.read()
"""  # noqa: E501


def test_results_output_and_tracebacks_are_as_without_unhang(job):
    bare = job.write(TRAINING).run_bare()
    job.run()
    assert (job.out, job.code) == (bare.stdout, bare.returncode)
    if sys.version_info >= (3, 11):
        assert job.err.partition("\nunhang:")[0] == bare.stderr


def test_a_healthy_job_hears_nothing_and_gets_private_files(job):
    job.write("print(sum(1 for _ in DataLoader(Data(length=2000))))\n").start()
    written = until(lambda: list(job.run_dir.glob("verdict.json")))[0].stat()
    job.until_output("2000").wait().expect("none")
    assert (job.code, job.err) == (0, "")
    assert sorted(file.name for file in job.run_dir.iterdir()) == ["timeline.jsonl", "verdict.json"]
    assert stat.S_IMODE(job.run_dir.stat().st_mode) == 0o700
    assert stat.S_IMODE(written.st_mode) == 0o600


def test_the_jobs_own_loader_classes_behave_and_pickle_as_before(job):
    job.write("""
        import cloudpickle, pickle
        class Echo(DataLoader):
            def __iter__(self): yield (yield)
        class Lazy(list):
            def __getitem__(self, i): print("drawn"); return i
        batches = iter(Echo([0])); next(batches)
        print(batches.send(5), b"unhang" in cloudpickle.dumps(Echo))
        print(list(pickle.loads(cloudpickle.dumps(Echo))([0])))
        list(DataLoader(torch.utils.data.Subset([7], Lazy([0]))))
    """)
    assert job.run().out == "5 False\n[None, None]\ndrawn\n"


def test_a_sweep_that_tolerates_a_failed_trial_is_healthy(job):
    job.write("""
        def trial():
            for batch in DataLoader(Data()): raise FloatingPointError
        child = torch.multiprocessing.Process(target=trial); child.start(); child.join()
    """).run().expect("none")
    assert "unhang:" not in job.err


@pytest.mark.slow
def test_a_compiled_step_still_makes_one_graph(job):
    job.write("""
        model = torch.nn.Linear(4, 1)
        optimizer, graphs = torch.optim.Adam(model.parameters()), []
        step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(0) or graph)
        for _ in range(3): model(torch.ones(4)).backward(); step()
        print(len(graphs))
    """)
    bare = job.run_bare()
    assert (job.run().out, job.err.count("\n")) == (bare.stdout, bare.stderr.count("\n"))


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137)])
def test_the_exit_code_is_the_jobs(job, script, code):
    assert job.run(command=["sh", "-c", script]).code == code


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_whether_sent_to_us_or_to_the_group(job, send):
    job.write(COUNTS_SIGNALS, prelude="").start(stdin=subprocess.PIPE, start_new_session=True)
    job.until_output("ready")
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
    for number in numbers:
        send(job.process.pid, number)
        job.until_output(f"got {int(number)}\n")
    job.process.send_signal(signal.SIGUSR2)
    assert job.wait().code == 5
    assert f"all {[*map(int, numbers), int(signal.SIGUSR2)]}" in job.out


def test_sigterm_to_a_shell_script_ends_only_the_script(job):
    job.write(WAITS, prelude="")
    job.start(command=["sh", "-c", f"{sys.executable} train.py; true"], stdin=subprocess.PIPE)
    job.until_output("ready").process.terminate()
    job.wait().expect("process.terminated", [])
    assert job.code == 143
    job.process.communicate(b"\n")
    job.until_output("done")


def test_a_daemon_that_the_job_leaves_running_stays(job):
    job.run(command=["sh", "-c", "sleep 999 &"])
    assert until(lambda: [p.name() for p in job.survivors()] == ["sleep"])


def test_the_job_carries_on_when_the_supervisor_is_killed(job):
    job.write(WAITS + "print(len(list(DataLoader(Data(), num_workers=2))))\n")
    job.start(stdin=subprocess.PIPE).until_output("ready")
    supervisor = psutil.Process(job.process.pid)
    assert supervisor.net_connections("inet") == []
    supervisor.kill()
    job.process.communicate(b"\n")
    until(lambda: not job.survivors())
    assert (job.out, job.err) == ("ready\ndone\n32\n", "")


@pytest.mark.parametrize("options", ["ro", "size=4k,nr_inodes=1"])
def test_a_run_folder_that_takes_nothing_costs_one_line(job, tmpfs, options):
    job.run_dir.mkdir()
    job.write("print('trained'); 1 / 0\n", prelude="").run(prefix=tmpfs(job.run_dir, options))
    assert (job.out, job.code, job.err.count("cannot write")) == ("trained\n", 1, 1)
    assert "process.exception" in job.err


def test_a_probe_that_cannot_start_is_not_noticed_by_the_job(job):
    limited = ["sh", "-c", 'ulimit -f 0; "$@" && exit 9', "sh", sys.executable]
    assert (
        job.write("import os\nos.fork() and os.wait()\n", prelude="").run(launcher=limited).code
        == 9
    )


def test_a_job_that_closes_every_descriptor_keeps_its_files_to_itself(job):
    source = """
        import os, socket
        os.closerange(3, 100)
        pairs = [socket.socketpair() for _ in range(4)]
        os.fork() or os._exit(0)
        os.wait()
        for one, other in pairs + [pair[::-1] for pair in pairs]:
            one.send(b"mine")
            assert other.recv(999) == b"mine"
    """
    assert job.write(source, prelude="").run().code == 0


def test_the_jobs_own_faulthandler_still_prints(job):
    job.write("import faulthandler; faulthandler.enable()\nctypes.string_at(0)  # here\n").run()
    job.expect("process.native-crash", [0])
    assert "Fatal Python error: Segmentation fault" in job.err
    assert "responder" not in job.err


def test_a_job_in_another_environment_keeps_its_own_sitecustomize_and_sees_no_unhang(job):
    venv.create(job.folder / "env", symlinks=True)
    (job.folder / "extra").mkdir()
    (job.folder / "extra/sitecustomize.py").write_text("print('customised')")
    job.env.pop("PYTHONPATH", None)
    job.write("import unhang  # here\n", prelude="")
    job.run(launcher=["sh", "-c", 'PYTHONPATH=$PYTHONPATH:extra env/bin/python "$0"'])
    job.expect("process.exception", [0])
    assert (job.out, "No module named 'unhang'" in job.err) == ("customised\n", True)


def test_a_job_that_cannot_be_seen_is_said_so_and_never_killed(job):
    job.write(WAITS, prelude="")
    job.start("--kill-after", "1", launcher=[sys.executable, "-I"], stdin=subprocess.PIPE)
    job.until_output("has not reached").process.communicate(b"\n")
    job.wait().expect("none", confidence="unknown")
    assert job.code == 0


def test_a_torch_that_is_not_understood_is_said_so(job):
    (job.folder / "torch.py").write_text("")
    job.write("import torch\n" + WAITS, prelude="").start(stdin=subprocess.PIPE)
    job.until_output("hides its samples").process.communicate(b"\n")
    assert job.wait().code == 0


@pytest.mark.slow
def test_a_pause_is_announced_taken_back_and_then_known(job):
    job.write("""
        def save(wait): wait()
        for wait, _ in zip([sys.stdin.readline, lambda: time.sleep(12)], DataLoader(Data())):
            save(wait)
    """).start(stdin=subprocess.PIPE)
    job.until_output("process.stuck").expect("process.stuck", [0], "likely")
    job.process.communicate(b"\n")
    job.wait().expect("none")
    assert (job.code, job.err.count("process.stuck"), job.err.count("ended by itself")) == (0, 1, 1)


@pytest.mark.slow
def test_a_look_at_a_waiting_rank_imports_nothing_into_it(job):
    job.write("""
        def main(rank):
            dist.barrier()
            modules = set(sys.modules)
            while rank == 1 and not os.path.exists("go on"): time.sleep(0.05)
            dist.barrier()
            print(sorted(set(sys.modules) - modules))
        ranks(main)
    """).start()
    job.until_output("waiting in barrier #2")
    (job.folder / "go on").touch()
    assert job.wait().out.replace("\n", "") == "[][]"
