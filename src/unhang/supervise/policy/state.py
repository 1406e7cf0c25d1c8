"""What the state machine takes in, keeps, and asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from unhang.diagnose.verdict import Verdict
from unhang.evidence.facts import Evidence, Exit, Host, Key, Progress
from unhang.supervise.policy.pace import Pace
from unhang.supervise.policy.restart import Attempt
from unhang.supervise.policy.timing import TIMING, Timing

ADVANCING = Progress("advancing")
_NO_VERDICT = Verdict("none", "unknown", "")


class Phase(Enum):
    STARTING = auto()  # The attempt has no verdict yet.
    RUNNING = auto()  # The verdict is "none".
    STALLED = auto()
    FAILED = auto()  # A process has, and the command is still running.
    STOPPING = auto()  # We have killed the ranks, and wait for torchrun to start new ones.
    OVER = auto()


@dataclass(frozen=True)
class Options:
    kill_after: float | None = None
    restarts: int = 0
    runs_python: bool = True  # Going by the command's name. Then a missing probe is worth a word.
    timing: Timing = TIMING
    standby: bool = False


@dataclass(frozen=True)
class Work:
    """What the attempt has done so far, on all nodes."""

    steps: Mapping[int | None, int] = field(default_factory=dict)  # By rank.
    has_worked: bool = False
    saved: tuple[float, int] | None = None  # The Unix time and step of its last checkpoint.


@dataclass(frozen=True)
class Leader:
    """What another node's supervisor has decided. It leads, or has left a final verdict."""

    verdict: Verdict | None = None
    is_present: bool = True
    is_shown: bool = False
    is_ending: bool = False
    no_restart_reason: str | None = None


@dataclass(frozen=True)
class Loss:
    """A rank has died under torchrun, which will now end the others."""

    has_survivors: bool = False
    are_others_done: bool = True  # None of them would do anything with more time, but a rescue.
    is_agent_the_command: bool = True


@dataclass(frozen=True)
class Observation:
    time: float = 0.0  # Unix time, which the job's own records use.
    moved: bool = False  # A counter has, on any node.
    stepped: bool = False  # That of steps or batches.
    was_suspended: bool = False
    snapshot: Evidence | None = None  # The one that was asked for, with its `progress`.
    has_failures: bool = False  # A rank has ended or raised.
    failures: Evidence | None = None  # Given when that has changed, and at the command's end.
    exit: Exit | None = None  # The command's.
    exit_code: int = 0  # As a shell gives it.
    signal: Exit | None = None  # The latest that asked the job to end.
    warned_at: float | None = None  # By Slurm, of the time limit.
    host: Host = field(default_factory=Host)
    limits: tuple[str, ...] = ()
    skipped: tuple[Key, ...] = ()
    work: Work = Work()
    is_save_certain: bool = False  # Else the last checkpoint may be any file that it wrote.
    is_reached: bool = True  # By any probe.
    agent_would_restart: bool = False
    agent_has_restarted: bool = False
    loss: Loss | None = None
    rescue: Literal["ready", "saving"] | None = None  # Of the Checkpointers on this node.
    was_not_launched: bool = False  # A signal came before the restart, or the command is gone.
    # In a job on several nodes:
    own_ranks: tuple[int, ...] | None = None
    own_evidence: Evidence | None = None
    leader: Leader | None = None
    has_failed_elsewhere: bool = False  # Another node's command has.
    has_outlived_the_leader: bool = False


@dataclass(frozen=True)
class Stalls:
    """The snapshots that may yet explain a failure."""

    latest: Evidence | None = None  # Of the present stall.
    ended: tuple[float, float] | None = None  # When that seemed to end, and after how long.
    with_waiters: Evidence | None = None  # The last in which ranks waited for others.
    with_waiters_at: float = 0.0


@dataclass(frozen=True)
class State:
    options: Options
    pace: Pace
    phase: Phase = Phase.STARTING
    since: float = 0.0  # In that phase.
    verdict: Verdict = _NO_VERDICT
    progress: Progress = ADVANCING
    stalls: Stalls = Stalls()
    asked_at: float | None = None  # For a snapshot that has not come yet.
    votes: int = 0  # Snapshots in a row that have called for a kill.
    kill_reason: str | None = None  # The kill is decided, and waits for a rescue.
    rescue_asked_at: float | None = None
    lost_at: float | None = None
    announced: object = None
    limits: tuple[str, ...] = ()
    notes: frozenset[str] = frozenset()  # What has been said, and is not to be said again.
    adopted: tuple[Verdict, Evidence | None] | None = None  # The leader's, with our own evidence.
    signal: Exit | None = None
    interruption: Exit | None = None  # The first signal that the job has not survived.
    interrupted_at: float = 0.0
    began_at: float = 0.0  # This and the next are Unix times.
    first_step_at: float | None = None
    attempts: tuple[Attempt, ...] = ()  # Those that are over.
    restarts: int = 0  # Ours, not torchrun's.
    exit_code: int = 0  # Of the last launch.

    @classmethod
    def initial(cls, options: Options, now: float) -> State:
        return cls(options, Pace.begun(options.timing, now))

    @property
    def timing(self) -> Timing:
        return self.options.timing


@dataclass(frozen=True)
class Snapshot:
    from_outside: bool = False
    will_kill: bool = False


@dataclass(frozen=True)
class Publish:
    """To the run folder and, unless it is the leader's own, to the other nodes."""

    verdict: Verdict
    evidence: Evidence | None = None
    is_adopted: bool = False
    has_failed: bool = False
    no_restart_reason: str | None = None


@dataclass(frozen=True)
class Show:
    verdict: Verdict
    is_adopted: bool = False


@dataclass(frozen=True)
class Note:
    text: str
    is_alert: bool = False


@dataclass(frozen=True)
class Rescue:
    """Have the ranks save their last completed step, and take no other."""


@dataclass(frozen=True)
class Kill:
    """Every process of the job."""


@dataclass(frozen=True)
class KillRanks:
    """They and their children, but not torchrun."""

    culprits: frozenset[int | None]


@dataclass(frozen=True)
class Leave:
    """Let the other nodes know that our command is over."""

    ends_the_job: bool


@dataclass(frozen=True)
class EndOrphans:
    """The DataLoader workers whose rank has died."""


@dataclass(frozen=True)
class Restart:
    last_verdict: Verdict
    by_agent: bool = False  # torchrun has started the new ranks already.


@dataclass(frozen=True)
class Requeue:
    refusal: str | None = None  # Why the signal that came is no reason to, after all.


Action = (
    Snapshot
    | Publish
    | Show
    | Note
    | Rescue
    | Kill
    | KillRanks
    | Leave
    | EndOrphans
    | Restart
    | Requeue
)
