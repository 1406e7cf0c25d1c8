"""`unhang.watch`: starts a supervisor beside this process, and loads the probe into it."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from unhang.probe import layout

_PACKAGE = Path(__file__).resolve().parent
_START = """
import sys
sys.path[:] = sys.argv[1:]
from unhang.supervise.launch.adopted import main
main()
"""
_START_S = 60
_once = threading.Lock()


def watch(
    run_dir: str | os.PathLike[str] | None = None,
    kill_after: float | None = None,
    notify: str | None = None,
) -> None:
    """Supervise this process and its children from now on, as `unhang run` does with these options.

    It does nothing under `unhang run` or when called again. It raises ValueError for an option that
    cannot be used. After any other failure it says so, and the job goes on unwatched.
    """
    if kill_after is not None and not 0 < kill_after < float("inf"):
        raise ValueError("kill_after must be a positive number of seconds")
    options = {
        "run_dir": os.fspath(run_dir or ""),
        "kill_after": kill_after,
        "notify": notify or "",
    }
    with _once:
        if "_unhang" in sys.modules or layout.ADDRESS_VARIABLE in os.environ:
            return
        try:
            answer = _start_supervisor(json.dumps({**options, "pid": os.getpid()}))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            print(f"unhang: this process is not watched: {_reason(error)}", file=sys.stderr)
            return
        if "error" in answer:
            raise ValueError(answer["error"].replace("--notify", "notify"))
        _load_probe(answer["address"])


def _start_supervisor(options: str) -> dict[str, str]:
    if sys.platform != "linux":
        raise OSError("watching a live job needs Linux")
    # The job's own modules may have the names of those that the supervisor imports.
    own = {"", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else ""))}
    paths = [*(path for path in map(str, sys.path) if path not in own), str(_PACKAGE.parent)]
    done = subprocess.run(
        [sys.executable, "-c", _START, *paths],
        input=options.encode(),
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C, and a notebook's interrupt, are for the job.
        timeout=_START_S,
    )
    return dict(json.loads(done.stdout.splitlines()[-1] if done.stdout else ""))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) else "its supervisor did not start"


def _load_probe(address: str) -> None:
    """In the way that each Python which it starts from now on will."""
    boot = _PACKAGE / "boot"
    os.environ[layout.ADDRESS_VARIABLE] = address
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(boot), os.getenv("PYTHONPATH")]))
    spec = importlib.util.spec_from_file_location("_unhang_boot", boot / "sitecustomize.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    del sys.modules[spec.name]
