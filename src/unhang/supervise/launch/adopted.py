"""The supervisor that `unhang.watch()` starts, for a process that is running already."""

from __future__ import annotations

import json
import os
import signal
import sys
from pathlib import Path

from unhang.collect import procfs
from unhang.collect.live.job import LiveJob
from unhang.collect.live.peer import Peer
from unhang.supervise import supervisor
from unhang.supervise.launch import teardown
from unhang.supervise.launch.command import Command
from unhang.supervise.output.alerts import Alerts, CannotNotify
from unhang.supervise.output.console import Console


class Adopted(Command):
    """It is not our child, so no signal is passed on, and its status may not be known."""

    def __init__(self, pid: int) -> None:
        super().__init__([sys.executable], None, may_restart=False, variables={})
        procfs.adopt(pid)
        self.pid, self.job = pid, LiveJob()
        self._peer: Peer | None = None
        self.signals.listen()

    def reap(self) -> dict[int, int]:
        hub = self.job.hub
        self._peer = next((peer for peer in hub.peers if peer.pid == self.pid), self._peer)
        if self.status is None and not teardown.is_alive(self.pid):
            hub.pump(0)
            hub.refresh()
            status = self._peer and _status_of(self._peer)
            self.status, self.is_status_known = status or 0, status is not None
        return {}


def _status_of(peer: Peer) -> int | None:
    if peer.wait_status is not None:
        return peer.wait_status
    if peer.crash is not None and peer.crash.signal:
        return signal.Signals[peer.crash.signal]
    if (told := peer.told.get("exiting")) is None:
        return None
    return int(told.get("code", bool(told.get("error")))) % 256 << 8


def main() -> None:
    """Takes its options from standard input, and answers with an address or an error."""
    options = json.load(sys.stdin)
    if os.fork():  # The job must not find a child that it has not started.
        os._exit(0)
    command, console = Adopted(options["pid"]), Console()
    try:
        urls = options["notify"].split()
        console.alerts = Alerts(urls, console.note) if urls else None
    except CannotNotify as error:
        print(json.dumps({"error": str(error)}), flush=True)
        os._exit(1)
    print(json.dumps({"address": command.job.hub.address}), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    run_dir = Path(options["run_dir"]) if options["run_dir"] else None
    settings = supervisor.Settings(command.words, run_dir, options["kill_after"])
    supervisor.watch(settings, command, command.job, console)
    console.close()
    os._exit(0)
