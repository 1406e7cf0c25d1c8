"""The state of a process's random generators, so that another can go on from there."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import packing
from .search import reachable

States = dict[str, Any]  # By the path to each generator. Packed, or in plain values.

GLOBAL = frozenset({"random", "torch", "numpy"})


def plain_states(states: States) -> States:
    return {path: packing.plain(state) for path, state in states.items()}


class Generators:
    """Python's, NumPy's and torch's global generators, and those that `roots` lead to.

    `along` are the `paths` of an earlier search. It is much quicker to look only there.
    """

    def __init__(self, roots: dict[str, object], along: Iterable[str] | None = None) -> None:
        self._roots = roots
        self._generators: dict[str, Any] = {}
        self._readers: dict[str, Callable[[], Any]] = {}
        self._kinds: tuple[type, ...] = (random.Random, torch.Generator)
        self.states: States = {}  # As of the last call of `changes`.
        self._add("random", random._inst)
        self._add("torch", torch.default_generator)
        if "numpy" in sys.modules:
            numpy = importlib.import_module("numpy.random")
            self._kinds += (numpy.Generator, numpy.RandomState, numpy.SeedSequence)
            self._add("numpy", numpy.mtrand._rand)
        self.search(along)

    def _add(self, path: str, generator: Any) -> None:
        if self._generators.get(path) is not generator:
            self._generators[path], self._readers[path] = generator, packing.reader_of(generator)

    @property
    def paths(self) -> frozenset[str]:
        return frozenset(self._generators)

    def search(self, along: Iterable[str] | None = None) -> None:
        """Call it again after the first batch: many datasets make their generator on first use."""
        for path, found in reachable(self._roots, self._kinds, along):
            if not isinstance(found, random.SystemRandom):
                self._add(path, found)
            if seeds := packing.seeds_of(found):
                self._add(f"{path}.seed_seq", seeds)

    def knows(self, states: States) -> bool:
        return states.keys() <= self._generators.keys()

    def packed(self) -> States:
        return {path: read() for path, read in self._readers.items()}

    def not_global(self) -> States:
        return {path: self._readers[path]() for path in self._readers.keys() - GLOBAL}

    def read(self) -> States:
        """In plain values."""
        return plain_states(self.packed())

    def changes(self) -> States:
        """Bring `states` up to date, and return those that differ from the last time."""
        states, moved = self.states, {}
        for path, read in self._readers.items():
            if (state := read()) != states.get(path):
                states[path] = moved[path] = state
        return moved

    def restore(self, states: States) -> None:
        for path in states.keys() & self._generators.keys():
            packing.restore(self._generators[path], states[path])

    def set_by(self, load: Callable[[], object], saved: States) -> States:
        """Call an object's `load_state_dict`, and return the states that it sets itself.

        Those count for more than the `saved` ones: it may wind its generator back to shuffle again.
        They are the ones that it leaves the same from two different starts.
        """
        start = self.packed()
        self.restore(saved)
        held = {path for path, state in self.packed().items() if state != start[path]} - GLOBAL
        if held:
            load()
            self.search(self.paths)
        first = self.packed()
        self.restore(start)
        load()
        self.search()
        second = self.packed()
        return {path: second[path] for path in held if first[path] == second[path]}
