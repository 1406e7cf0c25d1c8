"""Decodes a probe's messages. The loader sends some too, and may be of another release."""

from __future__ import annotations

import ast
import time
from typing import Annotated, Any, Literal

import msgspec

from unhang.probe import entries, layout

Body = dict[str, Any]

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Status = Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]
_LAST_ROW = layout.LOADERS_START + (layout.LOADER_ROWS - 1) * layout.ROW_SLOTS
_Row = Annotated[int, msgspec.Meta(ge=layout.LOADERS_START, le=_LAST_ROW)]
_Chain = Annotated[list[Body], msgspec.Meta(min_length=1)]
_Stack = list[tuple[str, int, str]]
_Text = Annotated[str, msgspec.Meta(min_length=1)]

# The fields that are used without a look, by the kind of message. Others pass as they are.
_REQUIRED: dict[str, dict[str, Any]] = {
    "hello": {
        "pid": int,
        "parent": int,
        "variables": dict[str, str],
        "forked": bool,
        "lost_threads": list[Body],
    },
    "answering": {"tid": int},
    "cell": {"file": str, "number": int},
    "checkpoint": {"steps": _Count},
    "cold": {"reason": str},
    "collectives": {"groups": dict[str, Body], "entries": list[Body], "transfers": list[Any]},
    "dismissed": {"pid": int},
    "error": {"origin": str, "error": _Chain},
    "failed": {
        "map": bytes,
        "frames": _Stack,
        "files": list[tuple[str, bool]],
        "sockets": list[str],
        "modules": list[str],
    },
    "gpu": {"oom": Body, "has_graphs": bool, "link_error": str | None},
    "import": {"number": int, "name": str, "obstacle": str, "bytes": _Count, "program": str},
    "joined": {"rank": int, "world_size": int},
    "joining": {
        "address": str,
        "rank": int,
        "world_size": int,
        "frames": _Stack,
        "set_at": dict[str, _Stack],
    },
    "launch": {
        "executable": str,
        "arguments": list[str],
        "variables": dict[str, str],
        "folder": str,
    },
    "limit": {"cannot_see": str},
    "loader": {"row": _Row, "name": str, "times_out": bool},
    "lost": {"pid": int, "died": bool, "stack": list[Any], "dump": str},
    "non-finite": {
        "step": _Count,
        "what": Literal["loss", "weight"],
        "frames": _Stack,
        "keys": list[_Text],
        "batches": _Count,
        "optimizers": _Count,
    },
    "obstacle": {"name": str, "reason": str},
    "read": {"path": _Text},
    "reaped": {"pid": int, "status": _Status},
    "released": {"variables": dict[str, str]},
    "repeats": {"rows": list[int]},
    "replaced": {"pid": int},
    "rescue": {"state": Literal["ready", "saving", "over"]},
    "sampled": {"number": _Count, "frames": _Stack},
    "saved non-finite": {"step": _Count},
    "skipped": {"key": _Text},
    "spawned": {"index": int},
    "stack": {"frames": _Stack},
    "stale": {"reason": str},
    "too large": {"kind": str},
    "unforked": {"bytes": _Count},
    "unused": {"names": list[str]},
    "unread": {"paths": list[str]},
    "unrecorded": {"variable": str},
    "workers": {"pids": list[int]},
    "wrote": {"path": _Text, "how": Literal["write", "append", "rename"], "steps": _Count},
}
_OPTIONAL: dict[str, dict[str, Any]] = {
    "cell": {"text": str},
    "exiting": {"frames": list[Any], "error": _Chain | None},
    "gpu": {"entries": list[Body] | None},
    "hello": {"memfd": tuple[int, int, int]},
    "joined": {"stderr": tuple[str, _Count] | None, "torch": list[int]},
    "rescue": {"for_s": float},
    "threads": {"variables": dict[str, str], "call": Body},
    "worker": {"memory": _Count, "sockets": list[str]},
    "workers": {"first": int},
}


def decode(data: bytes) -> tuple[str, Body] | None:
    """None for a message that cannot be used."""
    try:
        kind, body = ast.literal_eval(data.decode())
        body = {"at": time.time(), **body}
        optional = {name: form for name, form in _OPTIONAL.get(kind, {}).items() if name in body}
        for name, form in {"at": float, **_REQUIRED.get(kind, {}), **optional}.items():
            msgspec.convert(body[name], form)
        if kind == "collectives":
            for group in body["groups"].values():
                group["members"] = entries.from_ranges(group["members"])
    except Exception:  # literal_eval alone has five kinds of error.
        return None
    return (kind, body) if isinstance(kind, str) else None
