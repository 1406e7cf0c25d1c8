"""Writes checkpoints to a folder, on all ranks together, and removes the old ones."""

from __future__ import annotations

import contextlib
import errno
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from unhang.checkpoint import directory, lock
from unhang.checkpoint.directory import Manifest, Name
from unhang.checkpoint.ranks import Ranks
from unhang.checkpoint.replicas import Share
from unhang.compat import checkpointing

_FULL_BELOW_BYTES = 1 << 20


class Writer:
    """Only rank 0 has the lock, and knows what the folder should hold.

    Attributes:
        damaged: The checkpoints that a load has passed over.
        own_ids: Those of this job's saves and rescues. A save may fail after it has its name.
    """

    def __init__(self, folder: Path, keep: int, ranks: Ranks) -> None:
        self._folder, self._keep, self._ranks = folder, keep, ranks
        self._lock: lock.Lock | None = None
        # What this job has seen or written. The newest has its id, since it can be replaced.
        self._known: dict[Name, str | None] | None = None
        self.own_ids: set[str] = set()
        self.damaged: set[Name] = set()

    def survey(self) -> list[Name]:
        """The checkpoints, newest first. What this job saves from now on follows on from them."""
        names = directory.names_in(self._folder)
        self._known = {name: self._id_of(name) for name in names[:1]} | dict.fromkeys(names[1:])
        return names

    def check_is_new(self) -> None:
        """For a job that saves although it has not loaded."""
        if names := self.survey():
            raise ValueError(
                f"{self._folder} holds checkpoints up to step {names[0].step}: call load() before "
                "the first step, or use another folder"
            )

    def claim(self) -> None:
        """Raises FolderInUse if another job writes here, or has done so since this one loaded.

        The second holds where there are no locks, and when the other job has ended.
        """
        self._lock = lock.acquire(self._folder, self._lock)
        if self._known is not None and (name := self._first_foreign(self._known)) is not None:
            self.release()
            raise lock.FolderInUse(
                f"{self._folder} is in use: another job has saved {name} there since this one "
                "began. Give each job a folder of its own, or load again"
            )

    def _first_foreign(self, known: dict[Name, str | None]) -> Name | None:
        for name in directory.names_in(self._folder):
            if name in known and known[name] is None:
                continue
            manifest = directory.manifest_if_readable(self._folder / str(name))
            if manifest is None or manifest.id == known.get(name):
                continue
            if manifest.id.partition("-")[0] in self.own_ids:
                continue
            # The user may have copied an old one back, and an earlier attempt may save once more.
            is_old = name < max(known, default=name)
            if not (is_old or lock.is_restart(lock.this_attempt(), manifest.attempt)):
                return name
        return None

    def release(self) -> None:
        self._lock = None

    def write(self, share: Share, step: int, is_finite: bool, supersedes: bool) -> Path:
        """Raises OSError on every rank if the checkpoint is not whole. Others are then untouched.

        With `supersedes`, it takes the place of the last checkpoint, if that is of the same step.
        """
        ranks = self._ranks
        draft = ranks.first(lambda: self._prepare(step))
        try:
            sums = _write_files(draft, share.tensors, ranks)
            manifest = Manifest(
                world_size=ranks.count,
                files=sums,
                ranks_differ=bool(share.differing),
                differing=share.differing,
                finite=is_finite,
                attempt=lock.this_attempt(),
                id=uuid.uuid4().hex,
            )
            return ranks.first(lambda: self._commit(draft, step, manifest, supersedes))
        except (OSError, lock.FolderInUse):
            if ranks.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def _prepare(self, step: int) -> Path:
        self.claim()
        directory.sweep(self._folder)
        # The ranks of an earlier attempt may still be writing a draft of this step.
        draft = self._folder / f".{Name(step)}-{uuid.uuid4().hex[:8]}.draft"
        draft.mkdir()
        return draft

    def _commit(self, draft: Path, step: int, manifest: Manifest, supersedes: bool) -> Path:
        self.claim()
        last = next((it for it in directory.names_in(self._folder) if it.step == step), None)
        name = Name(step, 0 if last is None else last.repeat + 1)
        self.own_ids.add(manifest.id)
        directory.commit(draft, name, manifest)
        with contextlib.suppress(OSError):  # The checkpoint is whole, whatever else fails.
            if last is not None and (last in self.damaged or (supersedes and manifest.finite)):
                directory.replace(self._folder, last, name)
                name = last
            self.damaged.discard(name)
            directory.prune(self._folder, name, self._keep, self.damaged)
        self.survey()
        return self._folder / str(name)

    def _id_of(self, name: Name) -> str | None:
        manifest = directory.manifest_if_readable(self._folder / str(name))
        return None if manifest is None else manifest.id


def writer_and_planner(draft: Path) -> tuple[Any, Any]:
    # To copy ahead, torch waits on the thread's current GPU. In a new thread that is GPU 0.
    writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
    return writer, dcp.DefaultSavePlanner(flatten_state_dict=False)


def _write_files(draft: Path, tensors: dict[str, Any], ranks: Ranks) -> directory.Sums:
    def own_sums() -> directory.Sums:
        metadata = [draft / ".metadata"] if ranks.rank == 0 else []
        return directory.sums_of([*draft.glob(f"__{ranks.rank}_*"), *metadata])

    try:
        writer, planner = writer_and_planner(draft)
        dcp.save(tensors, storage_writer=writer, planner=planner, process_group=ranks.group)
    except dcp.CheckpointException as error:
        cause = _cause_of(error)
        raise ranks.first(lambda: _as_os_error(cause, draft.parent)) from cause
    return {name: value for part in ranks.each(own_sums) for name, value in part.items()}


def write_alone(draft: Path, tensors: dict[str, Any]) -> None:
    """Without the other ranks."""
    try:
        checkpointing.save_alone(tensors, *writer_and_planner(draft))
    except dcp.CheckpointException as error:
        raise _as_os_error(_cause_of(error), draft.parent) from error


def _cause_of(error: Any) -> Exception:
    cause = next(iter(error.failures.values()))[0]
    if not isinstance(cause, Exception):  # Ctrl-C, or an exit from a signal's handler.
        raise cause from None
    return cause


def _as_os_error(cause: BaseException, folder: Path) -> OSError:
    """torch's writer turns a full disk into a complaint about a position in a zip file."""
    if isinstance(cause, OSError):
        return cause
    if shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
        return OSError(errno.ENOSPC, "No space left on device", str(folder))
    return OSError(f"{type(cause).__name__}: {cause}")
