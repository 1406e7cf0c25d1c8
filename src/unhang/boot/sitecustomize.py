"""Starts the probe and any healing, then the sitecustomize that this file hides.

Any interpreter that the job starts reads this, so it must parse on all of them, Python 2 included.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_held_by = os.environ.pop("UNHANG_PROBE_HOLD", None)
_standby = None


def _start():
    # type: () -> object
    # Loaded by path under a name of its own: the job may have another unhang, or none.
    package = type(sys)("_unhang")
    package.__path__ = [os.path.dirname(_folder)]
    sys.modules["_unhang"] = package
    load = __import__("_unhang.probe.isolation", fromlist=["*"]).load
    names = ["_unhang.probe.imports", "_unhang.loader.heal", "_unhang.probe.start"]
    if "UNHANG_PROBE_STANDBY" in os.environ and sys.version_info >= (3, 10):
        names.append("_unhang.probe.standby.holding")
    modules = load(*names)
    imports = modules[0].ImportWatcher()
    modules[1].start(imports)
    modules[2].start(imports, _held_by is not None)
    return modules[3] if len(modules) > 3 else None


def _run_the_hidden_one():
    # type: () -> None
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


try:
    if sys.version_info >= (3, 9) and "_unhang" not in sys.modules:
        try:  # noqa: SIM105
            _standby = _start()
        except Exception:
            pass  # The supervisor tells the user that no probe reached it.
    _run_the_hidden_one()
finally:
    try:
        if _held_by is not None:
            _standby.Hold(_held_by).until_released()  # type: ignore[attr-defined]
        elif _standby is not None:
            _standby.learn()  # type: ignore[attr-defined]
    except BaseException:
        if _held_by is not None:
            os._exit(1)  # Python would go on to the script, beside the job that is running.
