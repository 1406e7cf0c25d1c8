"""Wraps other people's functions so that neither their callers nor their tracebacks can tell."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Function = Callable[..., Any]


def attempt(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call our own code from the job's thread. If it fails, the result is None."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return None


def raised_by_signal_handler(error: Exception) -> bool:
    # A handler of the job's may run, and raise, in the middle of our code. That error is not ours.
    handlers = [_signal.getsignal(number) for number in range(1, _signal.NSIG)]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code in codes:
            return True
        trace = trace.tb_next
    return False


def name_thread(name: str) -> None:
    try:
        with open("/proc/thread-self/comm", "wb", buffering=0) as file:
            file.write(name.encode())
    except OSError:
        return


def hide_frame(error: BaseException) -> None:
    """Drop the catching frame from a traceback, before a bare `raise` (Python 3.11 and later)."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def observed(
    original: Function,
    *,
    before: Function | None = None,
    after: Function | None = None,
    failed: Function | None = None,
) -> Function:
    """`original`, with calls to before(*args), after(result, *args) and failed(error)."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            attempt(before, *args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            if failed is not None:
                attempt(failed, error)
            raise
        if after is not None:
            attempt(after, result, *args, **kwargs)
        return result

    return wrapper


def observe(owner: object, name: str, **observers: Function) -> None:
    """Replace a function or method with an observed one."""
    setattr(owner, name, observed(getattr(owner, name), **observers))


class Method:
    """Our method on a class of the job's, which cloudpickle may copy: the copy has the original."""

    def __init__(self, ours: Function, original: Function) -> None:
        self._ours, self._original = ours, original

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._ours.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__getitem__, ((self._original,), 0)


def replace_builtin(module: Any, name: str, function: Function) -> None:
    """Like a builtin, the replacement pickles by name and does not bind as a method."""
    namespace = {
        "__call__": staticmethod(function),
        "__reduce__": lambda self: name,
        "__module__": module.__name__,
        "__doc__": getattr(module, name).__doc__,
    }
    replacement = type(name, (), namespace)()
    replacement.__name__ = replacement.__qualname__ = name
    setattr(module, name, replacement)


def as_part_of_importlib(function: Function) -> Function:
    """A warning at an import is laid at the importing line, past the frames of this name."""
    plain: Any = getattr(function, "__func__", function)
    plain.__code__ = plain.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def observe_imports(around: Function) -> None:
    """Have around(load, name, *args) load each module that is not loaded yet."""
    machinery: Any = sys.modules["_frozen_importlib"]
    machinery._find_and_load = functools.partial(around, machinery._find_and_load)
