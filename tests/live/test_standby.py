"""Most of these jobs import a small library of their own making, and no torch."""

import json
import os
import re
import signal
import sys
import textwrap

import pytest
from harness import free_port, torchrun, until

PRELUDE = """\
import json, os, signal, sys, time
is_warm = "library" in sys.modules
def log(**facts):
    with open("log", "a") as file: print(json.dumps({"is_warm": is_warm, **facts}), file=file)
def fail_once():
    if os.path.exists("go"): return
    while not os.path.exists("go"): time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""
STATE = """
def state():
    import threading
    # The signals from 32 on are the C library's own.
    masks = [line[7:] for line in open("/proc/self/status") if line[:4] in ("SigB", "SigI", "SigC")]
    return dict(
        variables=dict(os.environ), arguments=sys.argv, path=sys.path, folder=os.getcwd(),
        signals=[int(mask, 16) % 2**31 for mask in masks], command=open("/proc/self/cmdline").read(), threads=threading.active_count(),
        files=[n for n in sorted(os.listdir("/proc/self/fd")) if int(n) < 100],
        has_session=os.getsid(0) == os.getpid(), score=open("/proc/self/oom_score_adj").read(),
    )
"""  # noqa: E501


def library(job, source="", name="library"):
    folder = job.folder / "site-packages"
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    job.env["PYTHONPATH"] = str(folder)


def start(job, source, **settings):
    job.write(source, PRELUDE + STATE)
    return job.start("--restarts", "1", "--standby", **settings)


def restarted(job, when="the standby is ready"):
    job.until_output(when)
    (job.folder / "go").touch()
    job.wait()
    until(lambda: not job.survivors())
    return list(map(json.loads, (job.folder / "log").read_text().splitlines()))


def test_a_warm_attempt_is_like_a_cold_one(job):
    library(job, """
        import os, random
        LEVEL, SEED = os.environ.get("LEVEL"), random.random()
        os.environ["SET_BY_LIBRARY"] = "1"
    """)  # fmt: skip
    (job.folder / "own.py").write_text("open('runs', 'a').write('.'); import library")
    cold, warm = restarted(start(job, """
        before = state()
        os.environ["LEVEL"] = "debug"
        import own, library
        log(before=before, after=state(), level=library.LEVEL, seed=library.SEED, runs=open("runs").read())
        fail_once()
        sys.exit(7)
    """))  # fmt: skip  # noqa: E501
    assert (cold["is_warm"], warm["is_warm"], job.code) == (False, True, 7)
    assert (warm["before"], warm["after"], warm["level"]) == (
        cold["before"],
        cold["after"],
        "debug",
    )
    assert warm["seed"] != cold["seed"] and warm["runs"] == ".."
    assert re.search(r"1 interpreter, with [\d.]+ MB", job.err)


def test_a_launchers_children_are_its_own_with_their_files_and_variables(job):
    library(job)
    found = restarted(start(job, """
        import library, subprocess
        if "RANK" in os.environ:
            log(port=os.environ.pop("PORT"), parent=str(os.getppid()), state=state())
            print("output", flush=True); os.write(int(sys.argv[1]), b"passed"); fail_once()
            signal.raise_signal(signal.SIGUSR2)
        read, write = os.pipe()
        variables = {**os.environ, "RANK": "0", "PORT": str(os.getpid())}
        child = subprocess.run(
            [sys.executable, __file__, str(write)], env=variables, pass_fds=[write],
            stdout=subprocess.PIPE, start_new_session=True,
        )
        print(child.stdout, os.read(read, 9), child.returncode)
        sys.exit(child.returncode == -9)
    """))  # fmt: skip
    cold, warm = found
    assert warm["is_warm"] and warm["port"] == warm["parent"] and warm["state"] == cold["state"]
    assert job.out.endswith(f"b'output\\n' b'passed' {-signal.SIGUSR2}\n")


@pytest.mark.parametrize(
    ("source", "before", "reason"),
    [
        ("import random; random.random()", "import random; random.seed(0)", "random generator"),
        (
            "import logging; logging.basicConfig()",
            "import logging; logging.basicConfig()",
            "logger",
        ),
        ("import own", "", "it imports the job's own own"),
        ("import sys; sys.argv[1]", "sys.argv.append('x')", "it raised IndexError"),
        ("import colorsys", "import colorsys", "a module colorsys of its own"),
    ],
)
def test_an_import_whose_time_matters_is_left_to_the_script(job, source, before, reason):
    library(job, source)
    for name in "own", "colorsys":
        (job.folder / f"{name}.py").touch()
    found = restarted(start(job, f"{before}\nimport library\nlog(); fail_once()"))
    assert [it["is_warm"] for it in found] == [False, False] and job.code == 0
    assert job.err.count(reason) == 1


def test_another_value_before_the_import_starts_it_cold(job):
    library(job, "import os; LEVEL = os.environ.get('LEVEL')")
    _, second = restarted(start(job, """
        if os.path.exists("go"): os.environ["LEVEL"] = "resumed"
        import library
        log(level=library.LEVEL); fail_once()
    """))  # fmt: skip
    assert second == {"is_warm": False, "level": "resumed"} and "gives LEVEL another" in job.err


def test_but_a_script_that_has_acted_is_not_run_twice(job):
    library(job, "import os; LEVEL = os.environ.get('LEVEL')")
    _, second = restarted(start(job, """
        os.mkdir(name := str(os.getpid())); os.environ["LEVEL"] = name
        import library
        log(); fail_once()
    """))  # fmt: skip
    assert second["is_warm"] and job.code == 0 and "loaded with the old value" in job.err


@pytest.mark.slow
def test_an_import_after_a_new_default_dtype_is_left_to_the_script(job):
    library(job, "import torch; TENTH = torch.tensor(0.1)")
    cold, warm = restarted(start(job, """
        import torch; torch.set_default_dtype(torch.float64)
        import library
        log(tenth=library.TENTH.item()); fail_once()
    """))  # fmt: skip
    assert cold == warm and "torch's default dtype" in job.err


def test_a_library_that_has_changed_starts_it_cold(job):
    library(job, "VERSION = 1")
    start(job, "import library\nlog(version=library.VERSION); fail_once()")
    job.until_output("the standby is ready")
    library(job, "VERSION = 22")
    assert restarted(job)[1]["version"] == 22 and "library.py has changed" in job.err


def test_a_package_that_is_run_is_the_users_wherever_it_is(job):
    library(job)
    (job.folder / "site-packages" / "trainer").mkdir()
    library(job, "open('runs', 'a').write('.'); import library", "trainer/__init__")
    library(job, PRELUDE + "log(); fail_once()", "trainer/__main__")
    start(job, "", command=[sys.executable, "-m", "trainer"]).until_output("the standby is ready")
    assert (job.folder / "runs").read_text() == "."
    assert len(restarted(job)) == 2


def test_a_shell_script_is_not_run_early(job):
    library(job)
    command = ["sh", "-c", f"echo started; exec {sys.executable} train.py"]
    found = restarted(
        start(job, "import library\nlog(); fail_once()", command=command), "start cold"
    )
    assert job.out == "started\n" * 2 and not found[1]["is_warm"]
    assert job.err.count("cold") == 1


def test_the_standby_dies_with_unhang_even_in_an_import_that_hangs(job):
    library(job, """
        import os, time
        if os.path.exists("log"): print(os.getpid(), file=open("held", "w"), flush=True); time.sleep(999)
    """)  # fmt: skip  # noqa: E501
    start(job, "import library\nlog(); time.sleep(999)")
    pid = int(job.until_file("held", "\n"))
    job.process.kill()
    until(lambda: pid not in [process.pid for process in job.survivors()])
    assert len((job.folder / "log").read_text().splitlines()) == 1


def test_an_import_that_outlasts_the_release_is_progress(job):
    for number in range(40):
        library(job, "", f"part{number}")
    library(job, """
        import os, time
        if os.path.exists("log"):
            open("importing", "w")
            while not os.path.exists("go"): time.sleep(0.01)
            for number in range(40): __import__(f"part{number}"); time.sleep(0.15)
    """)  # fmt: skip
    job.write("import library\nlog(); fail_once()", PRELUDE)
    job.start("--restarts", "1", "--standby", "--kill-after", "60")
    until((job.folder / "importing").exists)
    assert restarted(job, when="")[1]["is_warm"] and job.code == 0
    assert "has the probe" not in job.err and job.verdict["limits"] == []


def test_a_hang_is_never_laid_at_the_standby(job):
    library(job)
    job.write("import library\nif not is_warm: time.sleep(999)  # here", PRELUDE)
    job.run("--restarts", "1", "--standby", "--kill-after", "6")
    culprits = job.verdict["attempts"][0]["culprits"]
    assert job.code == 0 and [it["line"] for it in culprits] == [PRELUDE.count("\n") + 2]


def test_it_needs_restarts(job):
    assert job.write("", "").run("--standby").code == 2 and "--restarts" in job.err


TRAINING = """
is_warm = "torch._dynamo" in sys.modules
import torch, torch.distributed as dist, unhang
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.Adam(model.parameters())
checkpointer = unhang.Checkpointer("saved", every=99, rescue=True, model=model, optimizer=optimizer)
log(seed=torch.initial_seed(), step=checkpointer.load())
for step in range(checkpointer.steps, 9):
    if (step, dist.get_rank()) == (7, 1) and not os.path.exists("go"):
        print("waits to fail")
        while not os.path.exists("go"): torch.optim.SGD([torch.ones(1)]).step(); time.sleep(0.1)
        {fault}
    optimizer.zero_grad(); model(torch.ones(2)).sum().backward(); optimizer.step()
    checkpointer.step()
dist.destroy_process_group()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def check_is_warm_and_rescued(found):
    assert [(it["is_warm"], it["step"]) for it in found] == [(False, 0)] * 2 + [(True, 7)] * 2
    assert len({it["seed"] for it in found}) == 4


@pytest.mark.parametrize(
    ("standalone", "fault"),
    [
        (False, KILL),
        pytest.param(False, "time.sleep(999)", marks=pytest.mark.slow),
        pytest.param(True, KILL, marks=pytest.mark.slow),
        pytest.param(True, "os.kill(os.getpid(), signal.SIGSTOP)", marks=pytest.mark.slow),
    ],
)
def test_under_torchrun_no_step_is_lost(job, standalone, fault):
    launcher = [*torchrun(2)[:4], "--standalone"] if standalone else torchrun(2)
    job.write(TRAINING.format(fault=fault), PRELUDE)
    job.start("--restarts", "1", "--standby", "--kill-after", "10", launcher=launcher)
    job.until_output("waits to fail")
    check_is_warm_and_rescued(restarted(job))
    assert job.code == 0 and "cold" not in job.err


@pytest.mark.slow
def test_nor_on_two_nodes(job):
    job.write(TRAINING.format(fault=KILL), PRELUDE)
    other = type(job)(job.folder / "other")
    other.folder.mkdir()
    other.env, other.script, port = job.env, job.script, free_port()
    for name in "go", "log", "saved":
        os.symlink(job.folder / name, other.folder / name)
    (job.folder / "saved").mkdir()
    for number, node in enumerate((job, other)):
        place = "--nnodes=2", f"--node-rank={number}", f"--master-port={port}"
        node.start("--restarts", "1", "--standby", launcher=torchrun(1, *place))
    other.until_output("waits to fail").until_output("the standby is ready")
    check_is_warm_and_rescued(restarted(job))
    assert (job.code, other.wait().code) == (0, 0)


@pytest.mark.slow
def test_a_survivor_that_ignores_sigterm_in_order_to_save_keeps_its_time(job):
    job.write("""
        if os.environ["RANK"] == "1":
            while not os.path.exists("saving"): time.sleep(0.01)
            sys.exit(3)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open("saving", "w") as file:
            for _ in range(30): print(".", end="", file=file, flush=True); time.sleep(0.1)
    """, PRELUDE).run("--kill-after", "600", launcher=torchrun(2))  # fmt: skip
    assert (job.folder / "saving").read_text() == "." * 30
