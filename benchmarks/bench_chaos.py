"""A training under seeded faults must end, unattended, with the weights of an undisturbed one.

The faults are signals from this process, so they strike at any instruction.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import rescue_cost
from measuring import UNHANG, heading, row

SIGNALS = {
    "kill": signal.SIGKILL,
    "segfault": signal.SIGSEGV,
    "stop": signal.SIGSTOP,
    "hang": signal.SIGALRM,
}
IN_A_SAVE, IN_A_RESCUE = "kill in a save", "kill, and another in the rescue"
KINDS = (*SIGNALS, "kill", "segfault", IN_A_SAVE, IN_A_RESCUE)
STEPS_AN_EPOCH, PAUSE_S, KILL_AFTER_S, PATIENCE_S = 25, 0.01, 3, 120


@dataclass
class Outcome:
    kind: str
    seconds: float  # From the fault to the next attempt's first step.
    lost_steps: int


class Training:
    def __init__(self, folder, options=None, rescue=False, pause_s=PAUSE_S):
        """With no `options`, there is no supervisor."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        run = [*UNHANG, "run", f"--kill-after={KILL_AFTER_S}", *options, "--"] if options else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        script = Path(__file__).with_name("chaos_train.py"), str(pause_s)
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CHAOS": str(folder)}
        self.folder, self.events = folder, []
        (folder / "events").touch()
        self._news = (folder / "events").open()
        with (folder / "log").open("w") as log:
            command = [*run, *torchrun, *script, "rescue" if rescue else "plain"]
            settings = {"cwd": folder, "env": os.environ | variables, "stdout": log, "stderr": log}
            self.job = psutil.Popen(command, **settings)

    def until(self, condition, seconds=PATIENCE_S, poll_s=0.002):
        deadline = time.monotonic() + seconds
        while not (found := condition()) and time.monotonic() < deadline:
            time.sleep(poll_s)
            self.events += map(json.loads, self._news.readlines())
        return found

    def next_event(self, what, after, count=1):
        def found():
            return [event for event in self.events[after:] if event[1] == what][count - 1 :]

        if not self.until(lambda: found() or self.job.poll() is not None) or not found():
            sys.exit((self.folder / "log").read_text()[-6000:])
        return found()[0]

    def wait_for_standby(self):
        """Only the first says that it is ready, so this goes by the CPU time of the others."""

        def used():
            ranks = {event[3] for event in self.events}
            with contextlib.suppress(psutil.Error):
                found = (p for p in self.job.children(recursive=True) if p.pid not in ranks)
                return sum(sum(p.cpu_times()[:2]) for p in found if p.ppid() not in ranks)

        before = -1
        while (now := used()) is None or now - before > 0.2:
            before = now or 0
            self.until(lambda: False, 1.5)

    def strike(self, kind, chance):
        self.next_event("step", len(self.events), 2 * chance.randrange(3, 30))
        pids = {event[2]: event[3] for event in self.events[-50:]}
        victim = chance.randrange(2)
        if kind == IN_A_SAVE:
            self.until(lambda: list(self.folder.glob("checkpoints/.step-*.draft")))
        time.sleep(chance.uniform(0, 0.01 if kind == IN_A_SAVE else 3 * PAUSE_S))
        struck_at, mark = time.time(), len(self.events)
        os.kill(pids[victim], SIGNALS.get(kind, signal.SIGKILL))
        drafts = "checkpoints/.rescue-*.draft"
        if kind == IN_A_RESCUE and self.until(lambda: list(self.folder.glob(drafts)), 2):
            time.sleep(chance.uniform(0, 0.02))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[1 - victim], signal.SIGKILL)
        resumed = self.next_event("resumed", mark)
        at = self.events.index(resumed)
        completed = max(event[4] for event in self.events[max(at - 10, 0) : at])
        return Outcome(kind, self.next_event("step", at)[0] - struck_at, completed - resumed[4])

    def end(self, epoch=None):
        """The last epoch, each rank's hash of weights and buffers, and the processes left."""
        epoch = self.events[-1][4] // STEPS_AN_EPOCH + 2 if epoch is None else epoch
        (self.folder / "draft").write_text(str(epoch))
        (self.folder / "draft").rename(self.folder / "last-epoch")
        self.job.wait(PATIENCE_S + epoch)
        hashes = [path.read_text() for path in sorted(self.folder.glob("weights-*"))]
        return epoch, hashes, self.processes()

    def processes(self):
        known = psutil.process_iter(["environ"])
        return [p for p in known if (p.info["environ"] or {}).get("CHAOS") == str(self.folder)]


@contextlib.contextmanager
def training(*arguments, **options):
    with tempfile.TemporaryDirectory() as name:
        made = Training(Path(name), *arguments, **options)
        try:
            yield made
        finally:
            for process in made.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()


def under_faults(kinds, seed, standby, rescue, is_timed=False):
    """Exits unless the training ends as an undisturbed one does."""
    chance, outcomes = random.Random(seed), []
    with training([f"--restarts={2 * len(kinds)}", *["--standby"] * standby], rescue) as job:
        for kind in kinds:
            if standby and is_timed:
                job.next_event("step", len(job.events))
                job.wait_for_standby()
            outcomes.append(job.strike(kind, chance))
        epoch, hashes, left = job.end()
        log = (job.folder / "log").read_text()
        said = [line for line in log.splitlines() if "rescue" in line]
    if unplanned := log.count("unhang: restarting") - len(kinds):
        row("restarts that no fault has caused", str(unplanned), "0")
    with training(pause_s=0) as undisturbed:
        _, expected, _ = undisturbed.end(epoch)
    if hashes != expected or len(hashes) != 2 or left:
        sys.exit("\n".join([*said, f"{hashes}, and not {expected}. Left behind: {left}"]))
    return outcomes


def median_s(outcomes, kind):
    return statistics.median(outcome.seconds for outcome in outcomes if outcome.kind == kind)


def speed(kills, seed):
    kinds = ["kill"] * kills + ["hang"] * 2
    cold = under_faults(kinds, seed, standby=False, rescue=False)
    warm = under_faults(kinds, seed, standby=True, rescue=True, is_timed=True)
    before, after = median_s(cold, "kill"), median_s(warm, "kill")
    row("kill to next step, --restarts", f"{before:.2f} s", "")
    row("with --standby and rescue=True", f"{after:.2f} s, {before / after:.1f} times", "8 times")
    hangs = f"{median_s(cold, 'hang'):.1f} s, then {median_s(warm, 'hang'):.1f} s"
    row(f"hang to next step, --kill-after {KILL_AFTER_S}", hangs, "")


def exactness(count, seed):
    kinds = random.Random(seed).sample((KINDS * count)[:count], count)
    outcomes = under_faults(kinds, seed, standby=True, rescue=True)
    row(f"{count} faults", "identical weights, no process left", "identical")
    for kind in dict.fromkeys(KINDS):
        lost = [outcome.lost_steps > 0 for outcome in outcomes if outcome.kind == kind]
        row(f"  {kind}", f"{lost.count(False)} of {len(lost)} lost no step", "")
    single = [outcome.lost_steps <= 0 for outcome in outcomes if outcome.kind != IN_A_RESCUE]
    row("single faults that lost no step", f"{statistics.fmean(single):.1%}", "95%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--kills", type=int, default=7, help="that are timed, each way")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="only the faults")
    options = parser.parse_args()
    heading(f"chaos, seed {options.seed}")
    if not options.short:
        rescue_cost.report()
        speed(options.kills, options.seed)
    if options.faults:
        exactness(options.faults, options.seed)


if __name__ == "__main__":
    main()
