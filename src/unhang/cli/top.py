"""`unhang top`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from unhang.cli.usage import AddCommand, UsageError
from unhang.evidence import status
from unhang.evidence.status import Status

_EXAMPLES = """\
examples:
  unhang top                  the newest run under .unhang
  unhang top --once runs/42   one picture, as when the output is not a terminal
"""
_PATIENCE_S, _ALL_NODES_S = 5, 1.3
_PIPED_LINES = 1000


def register(add_command: AddCommand) -> None:
    parser = add_command(
        "top",
        help="a live view of a job under `unhang run`",
        description="Shows each rank's pace, waits and memory. Ctrl-C leaves the job as it is.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--once", action="store_true", help="print one picture and exit")
    parser.add_argument("--json", action="store_true", help="print it once, as JSON")
    parser.add_argument("run_dir", nargs="?", type=Path, metavar="RUN_DIR")
    parser.set_defaults(action=_top)


def _top(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    from unhang.report.top import render, to_json

    viewer, console = _Viewer(_folder(options.run_dir)), Console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the screen is put back.
    with contextlib.suppress(KeyboardInterrupt):
        nodes = viewer.first_news()
        if options.json:
            print(to_json(nodes))
            return 0
        if nodes and (options.once or not sys.stdout.isatty()):
            console.print(render(nodes, console.height if sys.stdout.isatty() else _PIPED_LINES))
            return 0
        if nodes:
            with Live(console=console, auto_refresh=False, screen=True) as live:
                while nodes:
                    live.update(render(nodes, console.height), refresh=True)
                    time.sleep(1)
                    nodes = viewer.news()
        print(f"unhang: no job is running there now. {viewer.last_word()}")
    return 0


def _folder(given: Path | None) -> Path:
    found = [given / "verdict.json"] if given else list(Path(".unhang").glob("*/verdict.json"))
    found = [path for path in found if os.path.isfile(path)]
    if not found:
        raise UsageError(f"{given or '.unhang'} holds no run: start one with `unhang run`")
    return max(found, key=lambda path: path.parent.stat().st_mtime).parent


class _Viewer:
    """It goes by what changes in the files, since the hosts' clocks may differ."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = {path: (node, 0.0) for path, node in self._read().items()}

    def _read(self) -> dict[Path, Status]:
        from unhang.evidence import stored

        found = {}
        for path in self._folder.glob(f"{status.PREFIX}*"):
            with contextlib.suppress(OSError, ValueError):
                found[path] = stored.typed(stored.parse(path.read_bytes()), Status)
        return found

    def news(self) -> list[Status]:
        now = time.monotonic()
        try:
            (self._folder / status.WATCHED).write_text(os.urandom(4).hex())
        except OSError as error:
            raise UsageError(f"cannot ask in {self._folder}: {error.strerror}") from error
        before, self._seen = self._seen, {}
        for path, node in self._read().items():
            is_same = path in before and before[path][0].serial == node.serial
            self._seen[path] = before[path] if is_same else (node, now)
        return [node for node, at in self._seen.values() if at and now - at < 2 * _PATIENCE_S]

    def first_news(self) -> list[Status]:
        deadline = time.monotonic() + _PATIENCE_S
        while not self.news() and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(_ALL_NODES_S if self.news() else 0)
        return self.news()

    def last_word(self) -> str:
        from unhang.evidence.text import printable

        try:
            return printable(
                str(json.loads((self._folder / "verdict.json").read_bytes())["summary"])
            )
        except (OSError, ValueError, KeyError, TypeError):
            return ""
