"""Runs one job from start to end. Whatever goes wrong here, the job goes on."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unhang.collect.live.job import LiveJob
from unhang.probe import layout
from unhang.supervise.launch.command import Command, Healing

if TYPE_CHECKING:
    from unhang.diagnose.verdict import Verdict
    from unhang.supervise.output.console import Console


@dataclass(frozen=True)
class Settings:
    command: Sequence[str]
    run_dir: Path | None = None
    kill_after: float | None = None
    healing: Healing | None = None
    restarts: int = 0
    requeue: Callable[[], None] | None = None
    nvml: bool = True
    ras: bool = True
    standby: bool = False
    check_finite: bool = False
    metrics_file: Path | None = None

    @property
    def variables(self) -> dict[str, str]:
        wanted = {
            layout.RESTARTS_VARIABLE: self.restarts or self.requeue,
            layout.STANDBY_VARIABLE: self.standby,
            layout.FINITE_VARIABLE: self.check_finite,
        }
        return {name: "1" for name, is_wanted in wanted.items() if is_wanted}


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    verdict: Verdict | None  # None when unhang itself failed.
    died_of_ctrl_c: bool = False


def supervise(settings: Settings, console: Console) -> Outcome:
    """Raises CannotStart."""
    command = Command(settings.command, settings.healing, settings.restarts > 0, settings.variables)
    job = None
    try:
        job = LiveJob()
        command.address = job.hub.address
    except Exception as error:
        _give_up(console, error)
    command.start()
    verdict, exit_code = (None, None) if job is None else watch(settings, command, job, console)
    if exit_code is None:
        command.wait()
        exit_code = command.exit_code
    command.signals.stop()
    return Outcome(exit_code, verdict, exit_code == 128 + signal.SIGINT and command.was_signalled)


def watch(
    settings: Settings, command: Command, job: LiveJob, console: Console
) -> tuple[Verdict | None, int | None]:
    """The last verdict and the exit code, unless unhang itself has failed."""
    try:
        return _loop(settings, command, job, console)
    except Exception as error:
        _give_up(console, error)
        return None, None
    finally:
        job.hub.close()


def _loop(
    settings: Settings, command: Command, job: LiveJob, console: Console
) -> tuple[Verdict, int]:
    # The engine is imported only now, while the job is starting.
    from unhang.collect.gpu.watch import Sources
    from unhang.supervise.loop import Loop
    from unhang.supervise.policy.state import Options

    runs_python = os.path.basename(settings.command[0]).startswith("python")
    sources = Sources(settings.nvml, settings.ras)
    loop = Loop(
        command, job, settings.run_dir, console, settings.requeue, sources, settings.metrics_file
    )
    options = Options(settings.kill_after, settings.restarts, runs_python, standby=settings.standby)
    state = loop.run(options)
    return state.attempts[-1].verdict, state.exit_code


def _give_up(console: Console, error: Exception) -> None:
    console.note(f"internal error ({error!r}). The job goes on, but is not watched.")
