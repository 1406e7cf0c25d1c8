"""A loader's position as pickles, of which most stay the same from one step to the next."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from unhang.loader import history
from unhang.loader.resume import resuming
from unhang.loader.resume.cursor import SamplerCursor
from unhang.loader.resume.fitting import description_of
from unhang.loader.resume.generators import GLOBAL, States
from unhang.loader.resume.position import Lookahead, Position, Progress

_OF_THE_PASS = "at_start", "at_first_draw", "first_keys", "draws"
_POSITIONS_A_SEARCH = 32


class Positions:
    def __init__(self, name: str, loader: Any) -> None:
        self._names = [*itertools.islice(names(name), 3 + loader.num_workers)]
        self._history = history.of(loader)
        self._loader, self._description = loader, description_of(loader)
        self._doubts: dict[str, Any] = {}
        self._count = 0
        self._latest: tuple[object, dict[str, bytes]] = None, {}
        self._last: dict[int, tuple[object, bytes]] = {}

    def pickled(self) -> dict[str, bytes]:
        """By name. Without the global generators, which a record holds anyway."""
        place = self._place()
        if place is None or place != self._latest[0]:
            position = resuming.position_of(self._loader)
            has_state = position.sampler or position.snapshot is not None or position.is_over
            pickles = dict(zip(self._names, self._pickles(position), strict=False))
            self._latest = None if has_state else place, pickles
        return self._latest[1]

    def _place(self) -> object:
        """It changes whenever the position does, but for a sampler's or a dataset's own state."""
        cursor = self._history.record
        if not isinstance(cursor, SamplerCursor) or cursor.generators is None:
            return None
        position = cursor.position
        return cursor, position.handed, position.is_over, cursor.generators.not_global()

    def _pickles(self, position: Position) -> list[bytes]:
        # They only make a resume warn, and take a search to find.
        if self._count % _POSITIONS_A_SEARCH == 0 or any(self._doubts.values()):
            self._doubts = resuming.doubts(self._loader, position)
        self._count += 1
        fields = vars(position)  # To pickle a class by its name would take as long as all the rest.
        fields.update(self._doubts, lookahead=vars(position.lookahead))
        fields["now"] = {path: it for path, it in position.now.items() if path not in GLOBAL}
        of_the_pass = {name: fields.pop(name).copy() for name in _OF_THE_PASS}
        slow = [self._description, of_the_pass, *map(vars, fields.pop("workers"))]
        return [pickle.dumps(fields), *map(self._pickled, itertools.count(), slow)]

    def _pickled(self, number: int, piece: object) -> bytes:
        last, data = self._last.get(number, (None, b""))
        try:
            is_same = piece == last
        except (RuntimeError, ValueError):  # Keys that are tensors or arrays have no one truth.
            is_same = False
        if not is_same:
            self._last[number] = piece, (data := pickle.dumps(piece))
        return data


def names(name: str) -> Iterator[str]:
    return (f"{name} ({number})" for number in itertools.count())


def state_from(pickles: list[bytes], generators: States) -> dict[str, Any]:
    fields, description, of_the_pass, *workers = map(pickle.loads, pickles)
    position = Position(**fields, **of_the_pass, workers=[Progress(**each) for each in workers])
    position.now, position.lookahead = generators | position.now, Lookahead(**fields["lookahead"])
    return resuming.state_from(description, position)
