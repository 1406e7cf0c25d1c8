"""Standard error, which we share with the job, and the alerts."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from unhang.collect.background import Background
from unhang.diagnose import history
from unhang.diagnose.verdict import Verdict, gist
from unhang.evidence.timeline import Event, line
from unhang.supervise.output import schedulers
from unhang.supervise.policy.timing import TIMING

if TYPE_CHECKING:
    from unhang.supervise.output.alerts import Alerts


class Console:
    """It may be closed, or a pipe that nobody reads. Then our words are lost, and nothing else."""

    def __init__(self) -> None:
        self.alerts: Alerts | None = None
        self.termination_log: Path | None = None
        self._writer, self._log_writer = Background(), Background()
        self._sent: object = None
        self._stream = sys.stderr

    def show(self, verdict: Verdict) -> None:
        from unhang.report import text

        # The job's last line may be an unfinished progress bar.
        self._write(lambda stream: text.show(verdict, stream, lead="\n"))
        if self.alerts is not None and gist(verdict) != self._sent:
            self._sent = gist(verdict)
            title = f"unhang on {os.uname().nodename}: {verdict.cause}"
            kind = "stall" if verdict.progress == "stalled" else "failure"
            self.alerts.send(title, text.render(verdict), kind, verdict)

    def note(self, words: str, is_alert: bool = False) -> None:
        from unhang.report import text

        self._write(lambda stream: text.note(words, stream))
        if is_alert and self.alerts is not None:
            self._sent = None
            self.alerts.send(f"unhang on {os.uname().nodename}", words, "note")

    def warn(self, warning: Verdict) -> None:
        from unhang.report import text

        if self.alerts is not None:
            title = f"unhang on {os.uname().nodename}: {warning.cause}"
            self.alerts.send(title, text.render(warning), "warning", warning)
        if warning.cause.startswith("host."):
            self._warn_of_shortage(" ".join((warning.summary, *warning.fixes)))
        else:
            self._write(lambda stream: text.show(warning, stream, lead="\n"))

    def tell_of(self, event: Event, verdict: Verdict) -> None:
        """A restart, with the verdict of the attempt before it, or the end."""
        if self.alerts is not None:
            title, fields = (
                f"unhang on {os.uname().nodename}: {event.event}",
                json.loads(line(event)),
            )
            words = verdict.summary.rstrip(".") + history.with_warnings(verdict.warnings)
            self.alerts.send(title, words, event.event, verdict, fields)

    def _warn_of_shortage(self, words: str) -> None:
        """Out of memory, Kubernetes kills us with the job, and then it is too late for words."""
        self.note(words)
        if (path := self.termination_log) is not None:
            lines = [f"unhang, at {time.strftime('%F %T')}: {words}"]
            self._log_writer.submit(lambda: schedulers.add_to_termination_log(path, lines))

    def close(self) -> None:
        if self.alerts is not None:
            self.alerts.close()
        self._writer.drain(TIMING.output_s)

    def _write(self, write: Callable[[TextIO], None]) -> None:
        if (stream := self._stream) is not None:
            self._writer.submit(lambda: write(stream))
