"""The private parts of torch.distributed: its table of groups, and its Flight Recorders."""

from __future__ import annotations

import functools
import os
import sys

from .patching import attempt, hide_frame, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .patching import Function

# Gloo records in the first; NCCL and RCCL in the second, which CPU builds lack.
HOST_RECORDER, DEVICE_RECORDER = "_dump_fr_trace", "_dump_nccl_trace"
_TIMING = "TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"
_RECORDER_SIZE = "2000"  # The default from torch 2.11 on. In 2.8 to 2.10 it is 0, which is off.


def c10d() -> Any:
    """None when torch is not imported, or was built without torch.distributed."""
    return sys.modules.get("torch.distributed.distributed_c10d")


def on_default_group(report: Function) -> None:
    """Call report(rank, world size, backend) on joining, and report() on leaving."""

    def changed(_result: None, pg: Any) -> None:
        if pg is None:
            report()
        else:
            report(int(pg.rank()), int(pg.size()), str(c10d().get_backend(pg)))

    observe(c10d(), "_update_default_pg", after=changed)
    if c10d().is_initialized():
        changed(None, c10d()._get_default_group())


def on_rendezvous(report: Function) -> None:
    """Call report(url, rank, world size) before init_process_group looks for its store."""
    observe(c10d(), "rendezvous", before=report)


def store_of_default_group() -> dict[str, Any]:
    """Raises unless it is a TCPStore."""
    store = c10d()._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    version = sys.modules["torch"].__version__.split(".")[:2]
    return {"store": (str(store.host), int(store.port)), "torch": tuple(map(int, version))}


def keep_keys_apart(rendezvous: Any, prefix: str) -> None:
    """Put every key of this process's job under a prefix, in a store that its agent hosts."""
    original = rendezvous._create_c10d_store

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        return sys.modules["torch.distributed"].PrefixStore(prefix, original(*args, **kwargs))

    rendezvous._create_c10d_store = create


def on_transfer(report: Function) -> None:
    """Call report(group, "send" or "recv", group rank of the peer or None). Gloo records none."""

    def posted(name: str, group: Any, args: tuple[Any, ...]) -> None:
        report(str(group.group_name), name[:4], None if name == "recv_anysource" else int(args[1]))

    for name in ("send", "recv", "recv_anysource"):
        around_group_method(name, posted)


def around_group_method(name: str, before: Function, after: Function | None = None) -> None:
    """Call before(name, group, args), and after(those, what before returned, the result)."""
    original = getattr(c10d().ProcessGroup, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        noted = attempt(before, name, self, args)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if after is not None:
            attempt(after, name, self, args, noted, result)
        return result

    # pybind11 takes a Python method for an override, unless the calling frame bears its name.
    plain: Any = method
    plain.__code__ = plain.__code__.replace(co_name=name)
    setattr(c10d().ProcessGroup, name, method)


def has_host_recorder() -> bool:
    return hasattr(sys.modules["torch"]._C._distributed_c10d, HOST_RECORDER)


def _size_variables() -> tuple[str, ...]:
    """The first that is set counts. A torch that knows both warns of the second."""
    names = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
    return names if has_host_recorder() else names[1:]


def turn_recorder_on() -> None:
    """torch reads these as it makes its first group, and until then the job may set its own."""

    def set_default(*_args: Any, **_kwargs: Any) -> None:
        names = _size_variables()
        if not any(name in os.environ for name in names):
            os.environ[names[0]] = _RECORDER_SIZE
        if _may_time():
            os.environ[_TIMING[0]] = "1"

    observe(c10d(), "_new_process_group_helper", before=set_default)


def _may_time() -> bool:
    """Only start times tell a GPU that waits in a collective from one that has not got there."""
    torch = sys.modules["torch"]
    # With a single connection, timed events keep NCCL's kernels from overlapping with others.
    is_one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
    is_set = any(name in os.environ for name in _TIMING)
    return torch.version.cuda is not None and not (is_one_queue or is_set)


def variable_that_turns_watchdog_off() -> str | None:
    name = next((name for name in _BLOCKING_WAIT if name in os.environ), None)
    return name if name and os.environ[name].lower() in ("1", "y", "yes", "t", "true") else None


def variable_that_turns_recorder_off() -> str | None:
    name = next((name for name in _size_variables() if name in os.environ), None)
    return name if name and int(os.environ[name]) <= 0 else None


def nccl_backends() -> dict[Any, Any]:
    """By group. A group may have one beside another for the CPU."""
    device = sys.modules["torch"].device("cuda")
    found = {group: attempt(group._get_backend, device) for group in list(c10d()._world.pg_map)}
    return {group: b for group, b in found.items() if type(b).__name__ == "ProcessGroupNCCL"}


def has_failed_communicator() -> bool:
    """torch says so from 2.7 on."""
    return any(backend.get_error().name == "COMM_ERROR" for backend in nccl_backends().values())


def sequence_numbers() -> list[tuple[bool, int]]:
    """Whether each group is NCCL's, and how many operations it has begun. It needs no recorder."""
    nccl = nccl_backends()
    return [
        (group in nccl, int(attempt(nccl.get(group, group)._get_sequence_number_for_group) or 0))
        for group in list(c10d()._world.pg_map)
    ]


def groups() -> dict[str, dict[str, Any]]:
    """The groups that this rank is in, by name. Members stand in the order of their group ranks."""
    world, nccl = c10d()._world, nccl_backends()
    found = {}
    for group, name in list(world.pg_names.items()):
        places = world.pg_group_ranks.get(group, {})
        found[str(name)] = {
            "members": [int(rank) for rank in sorted(places, key=places.get)],
            "backend": "nccl" if group in nccl else str(world.pg_map[group][0]),
            # Gloo's number also counts sends and receives, so it differs between ranks.
            "entered": attempt(nccl[group]._get_sequence_number_for_group)
            if group in nccl
            else None,
        }
    return found


def recorder_status(recorder: str) -> dict[str, dict[str, str]] | None:
    """Enqueued and completed operations by group, in microseconds. None without that recorder."""
    native = sys.modules["torch"]._C._distributed_c10d
    if hasattr(native, recorder + "_json"):
        dump = sys.modules["json"].loads(getattr(native, recorder + "_json")(False))
    elif hasattr(native, recorder):
        dump = sys.modules["pickle"].loads(getattr(native, recorder)(False))
    else:
        return None
    return dict(dump["pg_status"])


def recorder_entries(recorder: str) -> list[dict[str, Any]]:
    """The recorded operations, oldest first. It holds the GIL for up to 30 ms."""
    torch, own = sys.modules["torch"], sys._getframe().f_code
    lazy = torch.__getattr__

    def not_for_us(name: str) -> Any:
        # To name its frames the dump looks for torch._inductor, which would import 800 modules
        # behind the job's back.
        if sys._getframe(1).f_code is own:
            raise AttributeError(name)
        return lazy(name)

    vars(torch)["__getattr__"] = not_for_us
    try:
        dump = getattr(torch._C._distributed_c10d, recorder)()
    finally:
        vars(torch)["__getattr__"] = lazy
    return list(sys.modules["pickle"].loads(dump).get("entries", ()))


def _outermost_call(frame: FrameType | None) -> FrameType | None:
    call = None
    while frame is not None:
        if frame.f_globals is vars(c10d()):
            call = frame
        frame = frame.f_back
    return call


def call_name(frame: FrameType) -> str | None:
    if call := _outermost_call(frame):
        return call.f_code.co_name
    is_backward = frame.f_globals.get("__name__", "").startswith("torch.autograd")
    return "the collectives of backward" if is_backward else None


def call_arguments(frame: FrameType | None) -> dict[str, Any]:
    """The group, root, rank and world size of the torch.distributed call on a stack."""
    call = _outermost_call(frame)
    if call is None:
        return {}
    given = call.f_locals
    if call.f_code.co_name == "init_process_group":
        names = ("rank", "world_size")
        return {name: int(given[name]) for name in names if given.get(name, -1) >= 0}
    world = c10d()._world
    if call.f_code.co_name == "new_group":  # Groups are named by a count, which has been taken.
        return {"group": str(world.group_count - 1)}
    name = world.pg_names.get(given.get("group") or world.default_pg)
    roots = [given[side] for side in ("src", "dst") if type(given.get(side)) is int]
    rooted = {"root": roots[0], "name": call.f_code.co_name} if roots else {}
    return rooted if name is None else {"group": str(name), **rooted}


def unused_parameters(error: BaseException) -> list[str]:
    """DDP's error gives only their places among the parameters that need a gradient."""
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    numbers = text.partition("did not receive grad for rank ")[2].partition(":")[2].split("\n")[0]
    trace = error.__traceback__
    while numbers and trace is not None:
        if trace.tb_frame.f_globals.get("__name__") == "torch.nn.parallel.distributed":
            names = _reduced_parameters(trace.tb_frame.f_locals["self"])
            return [names[int(number)] for number in numbers.split() if names and number.isdigit()]
        trace = trace.tb_next
    return []


def _reduced_parameters(ddp: Any) -> list[str]:
    """Those that needed a gradient when DDP was made. The job may have frozen some since."""
    weights = {n: w for n, w in ddp.module.named_parameters() if n not in ddp.parameters_to_ignore}
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    count = ddp._get_ddp_logging_data()["num_parameter_tensors"]
    return next((names for names in (trained, list(weights)) if len(names) == count), [])


def may_have_aborted() -> bool:
    """Whether NCCL may have given up on a collective. Before 2.7, torch does not say."""
    errors = (
        attempt(lambda b: b.get_error().name, backend) for backend in nccl_backends().values()
    )
    return any(error != "SUCCESS" for error in errors)
