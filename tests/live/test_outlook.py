"""What is seen and heard of a job: the live view, early warnings and alerts."""

import http.server
import json
import queue
import signal
import socket
import subprocess
import threading

import pytest
from harness import UNHANG, until
from prometheus_client.parser import text_string_to_metric_families

import unhang


def top(*words):
    return subprocess.run([*UNHANG, "top", *words], capture_output=True, text=True)


@pytest.mark.slow
def test_top_shows_who_waits_for_whom_and_the_slow_rank_is_named_once(job):
    job.write("""
        def main(rank):
            data = Data(lambda _: time.sleep(0.1 * rank), 10**6)
            for step, _ in enumerate(DataLoader(data, num_workers=1)): dist.barrier()
        ranks(main)
    """).start().until_output("slow.loading")
    assert sorted(path.name for path in job.run_dir.iterdir()) == ["timeline.jsonl", "verdict.json"]
    picture = top(job.run_dir).stdout
    rows = [line.split() for line in picture.splitlines() if line[:2] in ("0 ", "1 ")]
    (data_0, peers_0), (data_1, peers_1) = ([int(cell[:-1]) for cell in row[4:6]] for row in rows)
    assert data_1 > data_0 and peers_0 > peers_1, picture
    assert "loading sample" in picture and "Rank 1 spends" in picture
    job.process.terminate()
    assert job.wait().err.count("(slow.") == 1
    assert "no job is running there now" in top(job.run_dir).stdout
    assert top(job.folder / "nowhere").returncode == 2


@pytest.mark.slow
def test_a_leak_is_announced_with_its_process_before_it_ends_the_job(job):
    job.write("""
        kept = []
        def load(_): kept.append(open(os.devnull)); time.sleep(0.1)
        for _ in DataLoader(Data(load, 10**6), num_workers=1): pass
    """)
    (log := job.folder / "log").touch()
    job.start("--termination-log", "log", prefix=["prlimit", "--nofile=2000"])
    job.until_output("descriptors will run out")
    until(lambda: "will run out" in log.read_text())
    assert "most of all in rank 0's worker 0" in job.err
    job.expect("none")


@pytest.fixture
def inbox():
    received = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port, received
        server.shutdown()


@pytest.mark.parametrize("scheme", ["json", "http"])
def test_a_verdict_is_sent_once(job, inbox, scheme):
    job.env["UNHANG_NOTIFY"] = f"{scheme}://127.0.0.1:{inbox[0]}/hook"
    job.write("raise KeyError", prelude="").run()
    message = inbox[1].get(timeout=60)
    assert "process.exception" in message["title"] and "train.py:1" in message["message"]
    assert message.keys() >= {"version", "type", "attachments", "fixes"}
    assert (message["event"], message["job_id"], message["culprits"][0]["line"]) == (
        "failure",
        "run",
        1,
    )
    assert inbox[1].get(timeout=60)["event"] == "end" and inbox[1].empty()


def test_a_restart_and_the_end_are_sent_recorded_and_counted(job, inbox):
    job.write("import os\nif not os.path.exists('once'): open('once', 'w'); os.abort()", prelude="")
    url = f"http://127.0.0.1:{inbox[0]}/"
    job.run("--restarts", "1", "--notify", url, "--metrics-file", "job.prom")
    failure, restart, end = (inbox[1].get(timeout=60) for _ in range(3))
    assert [it["type"] for it in (failure, restart, end)] == ["failure", "warning", "success"]
    assert [it["event"] for it in (failure, restart, end)] == ["failure", "restart", "end"]
    assert (restart["cause"], end["cause"], end["exit_code"]) == ("process.native-crash", "none", 0)
    events = list(map(json.loads, (job.run_dir / "timeline.jsonl").read_text().splitlines()))
    assert [it["event"] for it in events] == ["start", "failure", "restart", "end"]
    assert unhang.explain(job.run_dir).summary.startswith("Finished after 1 restart; ")
    families = text_string_to_metric_families((job.folder / "job.prom").read_text())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["unhang_restarts"], values["unhang_running"]) == (1, 0)


def test_an_endpoint_that_never_answers_holds_up_no_restart(job):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"json://user:hunter2@127.0.0.1:{deaf.getsockname()[1]}/?rto=9999"
        job.run(
            "--notify", url, "--restarts", "1", command=["sh", "-c", "test -e once || ! touch once"]
        )
    assert job.code == 0 and "could not be delivered" in job.err and "hunter2" not in job.err


def test_a_failure_goes_to_the_termination_log_and_names_the_slurm_job(job):
    (job.folder / "log").write_text("the job's own words\n")
    job.env.update(SLURM_JOB_ID="77", SLURM_JOB_NODELIST="gpu[1-2]", SLURMD_NODENAME="gpu2")
    job.write("raise KeyError", prelude="").run("--termination-log", "log")
    job.expect("process.exception", host="gpu2")
    assert "Slurm job 77, on gpu[1-2]." in job.err
    assert (
        (job.folder / "log").read_text().startswith("the job's own words\nRank 0 raised KeyError")
    )


def test_a_warning_signal_that_would_kill_the_launcher_goes_to_its_ranks(job):
    job.write("""
        def main(rank):
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
            open(f"ready-{rank}", "w")
            while True: time.sleep(0.1)
        ranks(main)
    """).start()
    until(lambda: len(list(job.folder.glob("ready-*"))) == 2)
    until(lambda: "2 ranks" in top(job.run_dir).stdout)
    shown = json.loads(top("--json", job.run_dir).stdout)
    assert [rank["rank"] for rank in shown["ranks"]] == [0, 1] and shown["ranks"][0]["memory"] > 0
    job.process.send_signal(signal.SIGUSR1)
    assert job.wait().code == 0


def test_a_warning_signal_ends_a_worker_only_if_its_rank_has_no_handler(job):
    job.write("""
        def load(key):
            if key == 1: os.kill(os.getpid(), signal.SIGUSR1)
        loader = DataLoader(Data(load, 4), num_workers=1, prefetch_factor=1, collate_fn=len,
                            worker_init_fn=lambda _: ready.wait())
        ready = torch.multiprocessing.Event()
        batches = iter(loader)
        signal.signal(signal.SIGUSR1, print)
        ready.set()
        print("batches:", len(list(batches)), flush=True)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        list(loader)
    """).run()
    assert "batches: 4" in job.out and "User defined signal 1" in job.err


def test_of_a_job_array_only_the_own_task_is_requeued(job):
    for name in ("squeue", "scontrol"):
        (job.folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls; echo RUNNING\n')
        (job.folder / name).chmod(0o755)
    job.env.update(SLURM_JOB_ID="70", SLURM_ARRAY_JOB_ID="70", SLURM_ARRAY_TASK_ID="9")
    job.env["PATH"] = f"{job.folder}:{job.env['PATH']}"
    job.run("--requeue", command=["sh", "-c", "kill -USR1 $PPID; exec sleep 60"])
    calls = (job.folder / "calls").read_text()
    assert calls.endswith("--jobs 70_9\nscontrol requeue 70_9\n")
