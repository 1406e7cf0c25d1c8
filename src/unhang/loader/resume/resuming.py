"""A loader's position as the plain values of `state_dict`, and back into a loader."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...compat import iterating
from ...compat.iterating import is_iterable
from .. import history, reporting
from ..fetching import source_of
from . import cursor, keys, stateful, unsaved
from .fitting import description_of, fitted
from .generators import Generators, plain_states
from .position import Lookahead, Position, Progress, with_changes

FORMAT = 1
_SNAPSHOTS = ("snapshot", "origin", "snapshot_at_start")
_KEYS = ("orders", "spare", "first_keys", "skipped")
_STATES = ("now", "at_start", "at_first_draw")


def state_of(loader: Any, position: Position | None = None) -> dict[str, Any]:
    position = position_of(loader, position)
    return state_from(description_of(loader), with_changes(position, **doubts(loader, position)))


def state_from(description: dict[str, Any], position: Position) -> dict[str, Any]:
    return {"format": FORMAT, "loader": description, "position": _plain(position)}


def position_of(loader: Any, position: Position | None = None) -> Position:
    """Still packed, and without its `doubts`, which is much quicker."""
    known = history.of(loader)
    position = (
        position
        or known.loaded
        or (known.record.mark() if known.record else Position(is_over=True))
    )
    if position.is_over and not known.loaded:
        keeper = cursor.epoch_keeper(loader)
        position = dataclasses.replace(
            position,
            now=cursor.generators_of(loader).packed(),
            epoch=None if keeper is None else keeper.epoch,
            sampler=stateful.states_of(cursor.samplers_of(loader)),
            snapshot=None if loader.num_workers else stateful.snapshot(None, loader.dataset),
            workers=position.workers if loader.persistent_workers else [],
        )
    return with_changes(position, skipped=list(known.skipped), avoid=sorted(known.avoid))


def doubts(loader: Any, position: Position) -> dict[str, Any]:
    """The fields from which a resume can tell that it may not be exact."""
    known = history.of(loader)
    if known.loaded:
        return {}
    at_fork = known.values_at_fork
    return {
        "unsaved": _unsaved(loader, position),
        "has_other_loop": known.has_other_loop,
        "set_before_fork": None if at_fork is None else _set_for_workers(loader, at_fork),
    }


def _unsaved(loader: Any, position: Position) -> unsaved.Unsaved:
    """In mid-epoch, what is walked again is checked by what it gives."""
    known, now = history.of(loader), cursor.values_of(loader)
    walked = "sampler.", "batch_sampler.", *(["dataset."] if is_iterable(loader) else [])
    of_walked = {path: now.pop(path) for path in list(now) if path.startswith(walked)}
    if not position.is_over:
        is_read_again = is_iterable(loader) and position.snapshot is None
        return {} if is_read_again else unsaved.changed(known.first_values or {}, now)
    if not known.searches:  # It has had no pass.
        return {}
    # What the job changes between passes, it is likely to change again after a resume.
    carried = unsaved.carried(known.values_at_start, of_walked, known.searches == 1)
    if loader.num_workers:
        return {path: was for path, was in carried.items() if not path.startswith("dataset.")}
    return carried | unsaved.changed(known.values_at_start, now)


def _set_for_workers(loader: Any, values: unsaved.Values) -> unsaved.Unsaved:
    changed = unsaved.changed(history.of(loader).first_values or {}, values)
    return {
        path: it for path, it in changed.items() if path.startswith(("dataset.", "collate_fn."))
    }


def _say_what_is_missing(loader: Any, position: Position) -> None:
    values = cursor.values_of(loader)
    if position.set_before_fork is not None:
        differing = position.set_before_fork.items() ^ _set_for_workers(loader, values).items()
        if names := sorted({path for path, _ in differing}):
            reporting.warn(
                f"a loader resumes, and its new workers see another {', '.join(names)} than the "
                "old ones did: persistent workers keep the dataset as it was when they started. "
                "For such changes to reach them in every epoch, pass persistent_workers=False"
            )
    lacking = unsaved.lacking(position.unsaved, values)
    unsaved.report([*lacking, *(path for worker in position.workers for path in worker.unsaved)])
    in_workers = is_iterable(loader) and any(worker.is_state_stuck for worker in position.workers)
    if not position.is_over and (position.is_state_stuck or in_workers):
        reporting.warn(
            "a loader resumes, but the state_dict of its sampler or iterable dataset did not "
            "change from batch to batch, so this epoch may double samples. Have it hold the place"
        )
    if position.is_in_batch and not position.is_over:
        reporting.warn(
            "a loader resumes from a state that was taken in the middle of a batch. That batch "
            "gets new random values, and a sampler or stream with state_dict may lose its samples"
        )
    if position.has_other_loop:
        reporting.warn(
            "a loader resumes only one of the loops that the job had open on it, so samples may "
            "be lost or doubled. Give each loop a loader of its own"
        )
    position.is_state_stuck = position.is_in_batch = position.has_other_loop = False


def load_state(loader: Any, state: Mapping[str, Any]) -> None:
    """Nothing is changed unless the state fits."""
    ours = description_of(loader)
    saved, position = _parsed(state, ours)
    for other in state.get("other_ranks", ()):
        if other["loader"]["rank"] == ours["rank"]:
            saved, position = _parsed(other, ours)
    position = fitted(loader, position, saved, ours)
    known, generators = history.of(loader), cursor.generators_of(loader)
    known.skipped, known.avoid = list(position.skipped), frozenset(position.avoid)
    known.record, known.loaded, known.is_spent = None, position, False
    known.other_passes.clear()
    known.was_left_early = position.is_over and position.was_left_early
    position.now = position.now or generators.packed()
    _have_generators_made(loader, position, generators)
    if position.is_over:
        keeper, was_left_early = cursor.epoch_keeper(loader), position.was_left_early
        if keeper is not None and position.epoch is not None:
            keeper.set_epoch(position.epoch)
        cursor.take_up_ended_samplers(cursor.samplers_of(loader), position.sampler, was_left_early)
        if position.snapshot is not None:
            stateful.resume_between_passes(
                position.snapshot, loader.dataset, is_iterable(loader), was_left_early
            )
        generators.search()
    generators.restore(position.now)


def _have_generators_made(loader: Any, position: Position, generators: Generators) -> None:
    """Many a generator is made on first use. It must be there before its state can be restored."""
    (sampler,) = cursor.samplers_of(loader).values()
    # What is walked again from the start of its pass makes by itself those that it made then.
    earlier = position.now if position.is_over else position.at_start

    def use(needed: Iterable[str], roots: tuple[str, ...], take: Callable[[], object]) -> None:
        if any(path.startswith(roots) for path in set(needed) - generators.paths):
            with contextlib.suppress(Exception):
                take()
            generators.search()

    if not position.sampler:
        use(earlier, ("sampler", "batch_sampler"), lambda: next(iter(sampler)))
    if not loader.num_workers and (not is_iterable(loader) or position.snapshot is None):
        needed = earlier if is_iterable(loader) else position.now
        use(needed, ("dataset", "collate_fn"), lambda: _load_first_batch(loader, position))


def _load_first_batch(loader: Any, position: Position) -> None:
    source = source_of(loader)
    iterating.fetcher(
        source.dataset, source.is_stream, source.batched, source.collate, source.drop_last
    ).fetch(position.first_keys[0] if position.first_keys else next(iterating.keys_of(loader)))


def take_loaded(loader: Any) -> Position | None:
    """The position for a pass that is about to begin. A later epoch drops what was left of it."""
    known, keeper = history.of(loader), cursor.epoch_keeper(loader)
    position, known.loaded = known.loaded, None
    if position and keeper is not None and position.epoch is not None:
        position.is_over |= keeper.epoch > position.epoch
    if position:
        _say_what_is_missing(loader, position)
    if position and position.is_over:
        if not loader.persistent_workers or not position.workers:
            return None
        for progress in position.workers:
            progress.is_between_passes = True
    return position


def end_if_dropped(loader: Any) -> None:
    """Count the latest pass as over if the job has let go of its iterator, as after a `break`."""
    known = history.of(loader)
    if known.record is None or known.iterator is None:
        return
    if iterating.alone_holds_its_iterator(loader) or known.iterator() is None:
        known.record.abandon()


def _opened(snapshot: bytes | None) -> Any:
    return None if snapshot is None else pickle.loads(snapshot)


def _closed(states: Any) -> bytes | None:
    """A state holds values and never a pickle, so that loading one need run no code."""
    return None if states is None else pickle.dumps(states)


def _plain(position: Position) -> dict[str, Any]:
    lookahead = position.lookahead
    return {
        **vars(position),
        **{name: plain_states(getattr(position, name)) for name in _STATES},
        **{name: keys.plain(getattr(position, name)) for name in _KEYS},
        "key_types": {name: keys.types_of(getattr(position, name)) for name in _KEYS},
        "draws": [(number, plain_states(states)) for number, states in position.draws],
        "workers": [_plain_progress(progress) for progress in position.workers],
        "snapshot": _opened(position.snapshot),
        "lookahead": {**vars(lookahead), "states": list(map(plain_states, lookahead.states))},
    }


def _plain_progress(progress: Progress) -> dict[str, Any]:
    return {
        **vars(progress),
        "states": plain_states(progress.states),
        "states_at_start": plain_states(progress.states_at_start),
        "first_keys": keys.plain(progress.first_keys),
        "key_types": {"first_keys": keys.types_of(progress.first_keys)},
        **{name: _opened(getattr(progress, name)) for name in _SNAPSHOTS},
    }


def _parsed(state: Mapping[str, Any], names: Iterable[str]) -> tuple[dict[str, Any], Position]:
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        raise ValueError("this is not the state of an unhang.DataLoader")
    if state["format"] > FORMAT:
        raise ValueError(
            f"this loader state has format {state['format']}, and this unhang reads up to "
            f"{FORMAT}: upgrade it"
        )
    try:
        position = Position(**_known(Position, state["position"]))
        position.lookahead = Lookahead(**_known(Lookahead, state["position"]["lookahead"]))
        position.workers = [
            Progress(**_known(Progress, progress)).copy()
            for progress in state["position"]["workers"]
        ]
        position.orders, position.exhausted = list(position.orders), list(position.exhausted)
        position.draws = [(number, dict(states)) for number, states in position.draws]
        position.snapshot = _closed(position.snapshot)
        for progress in position.workers:
            vars(progress).update({name: _closed(getattr(progress, name)) for name in _SNAPSHOTS})
        return {name: state["loader"][name] for name in names}, position
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("this loader state is damaged") from error


def _known(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """A later release may add fields without a new format."""
    names = {field.name for field in dataclasses.fields(kind)}
    types = dict(given).get("key_types", {})
    return {name: keys.typed(given[name], types.get(name)) for name in names.intersection(given)}
