"""Numbers, ranks and samples, as a person would write them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from unhang.diagnose import code
from unhang.diagnose.purposes import purpose_of
from unhang.evidence.facts import Error, Exit, Key, Loading, Operation, Process, Progress, Stack
from unhang.evidence.text import printable

_RANGES_SHOWN = 4
_FSDP = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
_DDP = ("torch.autograd.graph", "torch.nn.parallel.distributed")


def ranks(numbers: Iterable[int | None]) -> str:
    """For example "rank 3", or "ranks 0-2, 5"."""
    known = sorted({number for number in numbers if number is not None})
    if len(known) < 2:
        return f"rank {known[0]}" if known else "a process"
    ranges: list[list[int]] = []
    for number in known:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in ranges[:_RANGES_SHOWN]]
    rest = sum(b - a + 1 for a, b in ranges[_RANGES_SHOWN:])
    return "ranks " + ", ".join(shown) + (f" and {rest} more" if rest else "")


def who(processes: Sequence[Process]) -> str:
    first, owners = processes[0], ranks(process.rank for process in processes)
    if first.role == "launcher":
        return "the launcher"
    if first.role == "rank":
        return owners
    kind = "worker" if first.role == "worker" else "child process"
    of = "" if owners == "a process" else f" of {owners}"
    if len(processes) > 1:
        return f"{len(processes)} {'workers' if kind == 'worker' else 'child processes'}{of}"
    if first.worker is None:
        return f"a {kind}{of}"
    return f"{owners}'s worker {first.worker}" if of else f"worker {first.worker}"


def agreeing(subject: str, singular: str, plural: str) -> str:
    """A subject from `ranks` or `who`, and the form of the verb that goes with it."""
    return f"{subject} {plural if _is_plural(subject) else singular}"


def fitted_to(subject: str, phrase: str) -> str:
    """`phrase` is worded for one."""
    for one, several in (("was ", "were "), ("is ", "are "), ("lost its ", "lost their ")):
        if phrase.startswith(one) and _is_plural(subject):
            return several + phrase.removeprefix(one)
    return phrase


def _is_plural(subject: str) -> bool:
    return subject.startswith("ranks") or subject[0].isdigit()


def sentence(text: str) -> str:
    return text[0].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def duration(seconds: float, precisely: bool = False) -> str:
    if precisely and (seconds < 0.01 or 1 <= seconds < 10):
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.2g} ms"
    if seconds < 0.001:
        return "under 1 ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: int) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GB"
    if 0 < count < 2**20:
        return f"{count / 2**10:.0f} KB"
    return f"{count / 2**20:.{count < 10 * 2**20:d}f} MB".replace(".0 ", " ")


def progress(found: Progress, stalled_s: float | None = None) -> str:
    if found.state == "unobservable":
        return found.doing
    if found.state == "stalled":
        how_long = f" for {duration(stalled_s)}" if stalled_s else ""
        still = f", and only {found.doing}" if found.doing else ""
        return f"The job has been stalled{how_long}{still}."
    doing = f": {ranks([found.rank])} is {found.doing}" if found.doing else ""
    return f"The job is {found.state}{doing}."


def batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count} batches"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def key(value: Key) -> str:
    return shortened(json.dumps(value, ensure_ascii=False), 80)


def work(loading: Loading | None) -> str:
    """What is being done to the dataset, to follow "while" or "has been"."""
    if loading is None or loading.phase == "idle":
        return ""
    if loading.phase == "sample":
        return f"loading sample {key(loading.key)}"
    if loading.shard:
        return f"reading shard {shortened(printable(loading.shard), 120)}"
    if loading.batch:
        rest = loading.batch_size - len(loading.batch)
        more = f" and {rest} more" if rest > 0 else ""
        return f"loading a batch of samples {', '.join(map(str, loading.batch))}{more}"
    return {
        "starting": "starting up",
        "batch": "loading a batch",
        "stream": f"producing item {loading.count} of its iterable dataset",
        "collate": "collating a batch",
    }[loading.phase]


def at(frames: Stack) -> str:
    where = code.place(code.user_frame(frames))
    return f" at {where}" if where else ""


def first_line(error: Error) -> str:
    lines = error.message.strip().splitlines()
    return shortened(": ".join(filter(None, (error.type, *lines[:1]))), 200)


def operation(op: Operation) -> str:
    if op.name in ("send", "recv"):
        peer = "any rank" if op.peer is None else f"rank {op.peer}"
        return f"send to {peer}" if op.name == "send" else f"recv from {peer}"
    if op.name == "new_group" and op.group:
        return f"new_group #{op.group}"
    if code.passes_through(op.frames, *_FSDP):
        owner = "FSDP's "
    elif _is_ddps(op):
        owner = "DDP's "
    else:
        owner = ""
    number = "" if op.seq is None else f" #{op.seq}"
    group = "" if op.group in (None, "0") else f" of group {shortened(op.group or '', 12)}"
    if op.mesh_dimension:
        group = f" along the mesh's {shortened(printable(op.mesh_dimension), 24)}"
    return f"{owner}{op.name}{number}{group}"


def called(callers: Iterable[int], op: Operation) -> str:
    sizes = f" ({op.sizes})" if op.sizes else ""
    sizes += "" if op.root is None else f" with rank {op.root} as its root"
    purpose = purpose_of(op)
    why = f", for {purpose.words}" if purpose and purpose.words else ""
    return f"{ranks(callers)} called {operation(op)}{sizes}{at(op.frames)}{why}"


def _is_ddps(op: Operation) -> bool:
    if op.frames:
        return op.seq is not None and code.passes_through(op.frames[-1:], *_DDP)
    return op.in_backward and op.name == "all_reduce"


def enqueued(op: Operation, frames: Stack) -> str:
    """With the line that enqueued it on a GPU, which the host may have left long ago."""
    if op.backend != "nccl":
        return operation(op)
    where = at(frames) or (" in a backward pass" if op.in_backward else "")
    return operation(op) + (f", enqueued{where}" if where else "")


def ended(ending: Exit) -> str:
    if ending.signal:
        return f"died of {ending.signal}"
    return "vanished" if ending.code is None else f"exited with code {ending.code}"
