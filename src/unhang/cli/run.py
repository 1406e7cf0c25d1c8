"""`unhang run`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from unhang.cli.usage import AddCommand, UsageError, add_gpu_options, count, need_linux, seconds

if TYPE_CHECKING:
    from unhang.supervise.output.console import Console
    from unhang.supervise.supervisor import Outcome, Settings

_EXAMPLES = """\
examples:
  unhang run -- python train.py
  unhang run --kill-after 300 --restarts 3 -- torchrun --nproc-per-node 8 train.py
  unhang run --heal --skip-samples 10 -- python train.py
"""


def register(add_command: AddCommand) -> None:
    parser = add_command(
        "run",
        help="supervise any launch command, unmodified",
        usage="unhang run [OPTIONS] -- COMMAND...",
        description="Runs a command, and says why if it hangs or crashes.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="where verdict.json and the evidence go (default: .unhang/<run id>)",
    )
    parser.add_argument(
        "--kill-after",
        type=seconds,
        metavar="SECONDS",
        help="end a job stalled this long, and a proven deadlock at once (default: never)",
    )
    parser.add_argument(
        "--restarts",
        type=count,
        default=0,
        metavar="N",
        help="launch again, up to N times, after a failure that a restart can cure",
    )
    parser.add_argument(
        "--standby",
        action="store_true",
        help="with --restarts: keep the next attempt's interpreters ready, at a cost in memory",
    )
    parser.add_argument(
        "--heal",
        action="store_true",
        help="put unhang's loader under every stock DataLoader in the job",
    )
    parser.add_argument(
        "--skip-samples",
        type=count,
        default=0,
        metavar="N",
        help="replace up to N samples that fail twice, in each loader (implies --heal)",
    )
    parser.add_argument(
        "--sample-timeout",
        type=seconds,
        metavar="SECONDS",
        help="replace a worker that spends this long on one sample (implies --heal)",
    )
    parser.add_argument(
        "--even-ranks",
        choices=("stop", "pad"),
        help="when a rank runs out of batches, stop all, or repeat its last (implies --heal)",
    )
    parser.add_argument(
        "--check-finite",
        action="store_true",
        help="warn of the first loss or weight that is NaN or infinite, with its batch",
    )
    parser.add_argument(
        "--metrics-file",
        type=Path,
        metavar="FILE",
        help="keep the job's figures there, in Prometheus's text format",
    )
    parser.add_argument(
        "--notify",
        metavar="URL",
        help="send each verdict there: Apprise URLs, with spaces between, or http(s) for JSON",
    )
    parser.add_argument(
        "--requeue",
        action="store_true",
        help="under Slurm, requeue after the signal that comes before the time limit",
    )
    parser.add_argument(
        "--termination-log",
        type=Path,
        default="/dev/termination-log",
        metavar="FILE",
        help="add a failure's summary to this file, if it exists (default: Kubernetes')",
    )
    add_gpu_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(action=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError("give the command to run, as in `unhang run -- python train.py`")
    _check(options)
    need_linux("watching a live job")
    return _start(command, options)


def _check(options: argparse.Namespace) -> None:
    if options.requeue and "SLURM_JOB_ID" not in os.environ:
        raise UsageError("--requeue works only inside a Slurm job")
    if options.standby and not options.restarts:
        raise UsageError("--standby needs --restarts N")
    if (path := options.metrics_file) and (os.path.isdir(path) or not os.path.isdir(path.parent)):
        raise UsageError(f"--metrics-file: {path} must name a file in a folder that exists")
    if path and os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"--metrics-file: {path} is no plain file, and would be replaced")


def _start(command: list[str], options: argparse.Namespace) -> int:
    from unhang.supervise.launch.command import Healing
    from unhang.supervise.launch.signals import die_of_ctrl_c
    from unhang.supervise.output import schedulers
    from unhang.supervise.output.alerts import Alerts, CannotNotify
    from unhang.supervise.output.console import Console
    from unhang.supervise.supervisor import Settings

    console = Console()
    console.termination_log = options.termination_log
    try:
        console.alerts = Alerts(options.notify.split(), console.note) if options.notify else None
    except CannotNotify as error:
        raise UsageError(str(error)) from error
    healing = Healing(options.skip_samples, options.sample_timeout, options.even_ranks)
    requeuer = schedulers.Requeuer(console.note)
    settings = Settings(
        command,
        options.run_dir,
        options.kill_after,
        healing if options.heal or healing != Healing() else None,
        options.restarts,
        requeuer.requeue if options.requeue else None,
        nvml=not options.no_nvml,
        ras=not options.no_ras,
        standby=options.standby,
        check_finite=options.check_finite,
        metrics_file=options.metrics_file,
    )
    outcome = supervised(settings, console)
    if outcome.verdict is not None and outcome.verdict.cause != "none":
        schedulers.write_termination_log(options.termination_log, outcome.verdict)
    requeuer.close()
    console.close()
    if outcome.died_of_ctrl_c:
        die_of_ctrl_c()
    os._exit(outcome.exit_code)  # Python would wait for a thread that is blocked in a write.


def supervised(settings: Settings, console: Console) -> Outcome:
    from unhang.supervise.launch.command import CannotStart
    from unhang.supervise.supervisor import supervise

    try:
        return supervise(settings, console)
    except CannotStart as error:
        raise UsageError(str(error)) from error
