import subprocess
import sys

import pytest
from harness import UNHANG

from unhang.cli.main import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a command"),
        (["run"], "give the command to run"),
        (["run", "--", "no-such-trainer"], "no such command"),
        (["run", "--", "/etc/passwd"], "not an executable file"),
        (["run", "--kill-after", "soon", "--", "true"], "not a positive number"),
        (["run", "--kill-after", "-1", "--", "true"], "not a positive number"),
        (["run", "--bogus", "--", "true"], "--bogus"),
        (["run", "--notify", "bogus://secret", "--", "true"], "cannot use bogus:// URL"),
        (["run", "--requeue", "--", "true"], "only inside a Slurm job"),
        (["doctor", "--python", "no-such-python"], "no such interpreter"),
        (["run", "--metrics-file", "no/such.prom", "--", "true"], "a folder that exists"),
        (["demo", "bogus"], "stuck-sample"),
    ],
)
def test_a_wrong_call_gets_one_line_and_leaves_nothing(words, message, tmp_path):
    done = subprocess.run([*UNHANG, *words], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in done.stderr


def test_off_linux_run_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert main(["run", "--", "true"]) == 2
    assert "needs Linux" in capsys.readouterr().err


def test_importing_unhang_imports_neither_torch_nor_the_command_line():
    check = "import sys, unhang; assert not {'torch', 'unhang.cli'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_variable_sets_an_option_and_the_command_line_outranks_it(job):
    job.env.update(UNHANG_RESTARTS="1", UNHANG_HEAL="0")
    assert "restarting (1 of 1)" in job.run(command=["false"]).err
    assert "restarting (" not in job.run("--restarts", "0", command=["false"]).err
    job.env.update(UNHANG_KILL_AFTER="soon")
    assert job.run(command=["true"]).code == 2 and "UNHANG_KILL_AFTER" in job.err


def test_bash_completes_an_option():
    script = """source <("$@" --completion bash)
        COMP_WORDS=(unhang run --kill); COMP_CWORD=2; _shtab_unhang; echo "${COMPREPLY[@]}" """
    done = subprocess.run(["bash", "-c", script, "-", *UNHANG], capture_output=True, text=True)
    assert done.stdout == "--kill-after\n"


@pytest.mark.slow
def test_the_demo_job_that_is_killed_goes_on_from_the_same_step(job):
    done = job.run_bare(*UNHANG, "demo", "killed")
    assert done.returncode == 0 and "rescued step 67" in done.stderr
    assert "the standby is ready" in done.stderr and "step 67  " in done.stdout
