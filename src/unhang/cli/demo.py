"""`unhang demo`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from unhang.cli import run
from unhang.cli.usage import AddCommand, UsageError, need_linux

_FAULTS = {
    "stuck-sample": "a worker on rank 1 waits for a server that never answers",
    "worker-crash": "a decoder on rank 1 reads a null pointer",
    "uneven-data": "rank 1 has fewer batches than rank 0",
    "exception": "rank 1 raises a KeyError",
    "killed": "rank 1 is killed, and the job goes on from the same step",
}


def register(add_command: AddCommand) -> None:
    parser = add_command(
        "demo",
        help="a real two-rank job with a real fault",
        description="Trains on two ranks under torchrun, on the CPU, until a fault strikes.",
        epilog="faults:\n" + "\n".join(f"  {name:14}{what}" for name, what in _FAULTS.items()),
    )
    parser.add_argument(
        "fault", nargs="?", choices=_FAULTS, default="stuck-sample", metavar="FAULT"
    )
    parser.set_defaults(action=_demo)


def _demo(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("the demo needs torch in this environment: `pip install torch`")
    need_linux("watching a live job")
    import socket
    import tempfile

    from unhang.supervise.output.console import Console
    from unhang.supervise.supervisor import Settings

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    scripts = Path(__file__).parent.parent / "demo"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}"]
    print(f"Training on two ranks. Soon {_FAULTS[options.fault]}.", flush=True)
    console = Console()
    if options.fault == "killed":
        with tempfile.TemporaryDirectory() as folder:
            command += [str(scripts / "killed.py"), folder]
            outcome = run.supervised(Settings(command, restarts=1, standby=True), console)
        console.close()
        return outcome.exit_code
    command += [str(scripts / "train.py"), options.fault]
    outcome = run.supervised(Settings(command, kill_after=10), console)
    console.close()
    return 0 if outcome.verdict and outcome.verdict.culprits else outcome.exit_code or 1
