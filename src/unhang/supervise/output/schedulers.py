"""What Slurm and Kubernetes are told."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from unhang.collect.background import Background
from unhang.evidence.text import printable
from unhang.supervise.policy.timing import TIMING

if TYPE_CHECKING:
    from unhang.diagnose.verdict import Verdict

_TERMINATION_BYTES = 4096  # Kubernetes keeps the last that many.


def write_termination_log(path: Path, verdict: Verdict) -> None:
    lines = [f"{verdict.summary} ({verdict.cause}, {verdict.confidence})", *verdict.fixes[:1]]
    Background().result(lambda: add_to_termination_log(path, lines), TIMING.output_s, None)


def add_to_termination_log(path: Path, lines: list[str]) -> None:
    """The kubelet makes the file, so elsewhere there is none. What the job wrote there stays."""
    text = "".join(f"{printable(line)}\n" for line in lines).encode()[: _TERMINATION_BYTES // 2]
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as f:
        f.write(text)


def _own_job() -> str:
    """One task of an array has the array's own id, which to Slurm's commands means all of them."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")


class Requeuer:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._job = note, _own_job()
        self._is_ours_to_do = os.environ.get("SLURM_PROCID", "0") == "0"
        self._caller = Background()

    def requeue(self) -> None:
        """Once, however often it is asked."""
        is_due, self._is_ours_to_do = self._is_ours_to_do, False
        if is_due:
            self._caller.submit(self._requeue)

    def close(self) -> None:
        self._caller.drain(2 * TIMING.slurm_s)

    def _requeue(self) -> None:
        """A job that has been cancelled gets the same signal, and must stay so."""
        try:
            if _slurm("squeue", "--noheader", "--format=%T", "--jobs", self._job) == "RUNNING":
                self._note(f"requeuing Slurm job {self._job}.")
                _slurm("scontrol", "requeue", self._job)
        except (OSError, subprocess.SubprocessError) as error:
            self._note(f"cannot requeue: {str(getattr(error, 'stderr', None) or error).strip()}")


def _slurm(*command: str) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMING.slurm_s,
        check=True,
    )
    return done.stdout.strip()


def job_id(run_dir: Path) -> str:
    """The scheduler's, or else the name of the run folder."""
    return os.getenv("SLURM_JOB_ID") or os.path.basename(os.path.abspath(run_dir))
