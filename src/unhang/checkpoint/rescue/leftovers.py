"""What a rescue keeps in the folder until it is a checkpoint, and what a load does with that."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from unhang.checkpoint import directory, lock
from unhang.checkpoint.ranks import Ranks
from unhang.checkpoint.rescue import assembly, joining, ring
from unhang.checkpoint.rescue.joining import Dropped, Records
from unhang.checkpoint.rescue.weights import Weights
from unhang.loader import reporting

FORMAT = 1
_NAME = re.compile(r"\.rescue-(\d+)-(\d+)-(\w+)\.(draft|weights|dropped)")
_FILE, _SUMS = "weights.pt", "sums.json"


def claim(folder: Path, run: str, number: int, steps: int, kind: str) -> Path | None:
    """A new folder for the first rank that asks. None for the others."""
    path = folder / f".rescue-{steps}-{number}-{run}.{kind}"
    try:
        path.mkdir()
    except FileExistsError:
        return None
    if is_saved(folder, steps) or (kind == "draft" and path.with_suffix(".weights").exists()):
        path.rmdir()
        return None
    return path


def is_saved(folder: Path, steps: int) -> bool:
    return any(name.step >= steps for name in directory.names_in(folder)[:1])


def leave_weights(draft: Path, weights: Weights, check: Callable[[], None]) -> None:
    with (draft / _FILE).open("wb") as file:
        torch.save({"format": FORMAT, **vars(weights)}, file)
        file.flush()
        os.fsync(file.fileno())
    (draft / _SUMS).write_text(json.dumps(directory.sums_of([draft / _FILE])))
    check()
    draft.rename(draft.with_suffix(".weights"))


def take_up(folder: Path, ranks: Ranks) -> None:
    """All ranks call it before a load. Those on each node give the records that it holds."""
    held: list[lock.Lock] = []
    newest = ranks.first(lambda: _newest(folder, held))
    if newest is not None:
        steps, number, run, kind = _parsed(newest)
        is_read = kind == "weights" and os.environ.get("LOCAL_RANK", "0") == "0"
        found = ranks.each(lambda: _records(folder, run, number) if is_read else {})
        records = {rank: own for node in found for rank, own in node.items()}
        ranks.first(lambda: _finish(folder / newest, steps, records))
    for name in filter(_NAME.fullmatch, os.listdir(folder) if held else []):
        shutil.rmtree(folder / name, ignore_errors=True)


def _parsed(name: str) -> tuple[int, int, str, str]:
    match = _NAME.fullmatch(name)
    assert match is not None
    return int(match[1]), int(match[2]), match[3], match[4]


def _newest(folder: Path, held: list[lock.Lock]) -> str | None:
    """Nothing is touched while another job has the folder."""
    with contextlib.suppress(OSError, lock.FolderInUse):
        if names := list(filter(_NAME.fullmatch, os.listdir(folder))):
            held.append(lock.acquire(folder))
            open_ones = [name for name in names if not name.endswith(".dropped")]
            newer = [name for name in open_ones if not is_saved(folder, _parsed(name)[0])]
            return max(newer, key=lambda n: (n.endswith(".weights"), _parsed(n)), default=None)
    return None


def _records(folder: Path, run: str, number: int) -> dict[int, Records]:
    found: dict[int, Records] = {}
    with contextlib.suppress(OSError):
        for rank, file in ring.open_all(f"{ring.prefix_for(folder)}{run}-").items():
            found[rank] = ring.read(file, number)
            os.close(file)
    return found


def _finish(path: Path, steps: int, records: dict[int, Records]) -> None:
    try:
        if path.suffix == ".draft":
            raise Dropped("the rank that was saving it did not finish")
        directory.verify(path, json.loads((path / _SUMS).read_bytes()))
        fields = torch.load(path / _FILE, map_location="cpu", weights_only=True)
        if fields.pop("format") > FORMAT:
            raise Dropped("a later unhang has written it")
        weights = Weights(**fields)
        stored, draft = assembly.joined(weights, records), path.with_suffix(".draft")
        draft.mkdir(exist_ok=True)
        saved = assembly.write(draft, weights, stored, lambda: None)
        note = joining.note_on_unfinished(weights.number, records)
        reporting.warn(f"rescued step {steps}, as {saved}{note}")
    except Exception as error:
        reporting.warn(dropped(steps, error))


def dropped(steps: int, error: Exception) -> str:
    return f"the rescue of step {steps} is dropped, and the last checkpoint serves: {reason(error)}"


def reason(error: Exception) -> str:
    is_ours = isinstance(error, (Dropped, directory.Damaged, OSError))
    return (str(error) if is_ours else f"{type(error).__name__}: {error}").partition("\n")[0]
