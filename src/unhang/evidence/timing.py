"""Where a rank's time has gone, and when its numbers went bad."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from unhang.evidence.facts import Frame, Key

Part = Literal["data", "peers", "gc", "saving", "rest"]
COSTS: tuple[Part, ...] = ("data", "peers", "gc", "saving")


@dataclass(frozen=True)
class Cpu:
    """Of the threads that compute."""

    threads: int = 0
    cpus: float = 1
    running_s: float = 0.0
    waiting_s: float = 0.0  # For a CPU.
    throttled: float = 0.0  # The share of its cgroup's periods.


@dataclass(frozen=True)
class Block:
    """Some whole steps. A pause, however long, lies in one block."""

    seconds: float
    steps: int
    shares: Mapping[Part, float] = field(default_factory=dict)
    lines: Mapping[tuple[Part, Frame | None], int] = field(default_factory=dict)  # Samples.
    loading: Mapping[Frame, int] = field(default_factory=dict)  # Samples of its workers.
    starting: float = 0.0  # The share that went into the first batch of each pass.
    gpu_idle: float | None = 1.0  # A share. None on a GPU that was not asked.
    cpu: Cpu = Cpu()
    batches: int = 0

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps


@dataclass(frozen=True)
class Account:
    rank: int
    blocks: tuple[Block, ...]  # The latest last.
    fastest: tuple[Block, ...] = ()
    host: str | None = None
    pid: int | None = None


@dataclass(frozen=True)
class NonFinite:
    rank: int
    step: int
    what: Literal["loss", "weight", "save"]
    host: str | None = None
    pid: int | None = None
    place: Frame | None = None
    keys: tuple[Key, ...] = ()
    batches: int = 0  # Those that the keys are of.
    optimizers: int = 1
