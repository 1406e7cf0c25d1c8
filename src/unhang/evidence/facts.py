"""The facts that every collector produces and the engine reads."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from unhang.evidence.source import Source
from unhang.evidence.timeline import Event

# A sample's key as JSON holds it: a number, a string, or a list of keys.
Key = Any
Role = Literal["rank", "worker", "helper", "launcher"]
Phase = Literal["idle", "starting", "sample", "batch", "stream", "collate"]
# "lock" is a wait with no timeout that only a thread of the same process can end; "futex" is any
# other wait for a thread, "asleep" any other system call, and "disk" an uninterruptible one.
ThreadState = Literal["running", "lock", "futex", "asleep", "disk"]
# "uncaught" ends the process. "sample" and "pinning" are passed on to the rank, and "queue" is
# printed and dropped. "background" ended another thread, or is cut off in a log, and "logged"
# is a line of a log that complains.
Origin = Literal["uncaught", "sample", "pinning", "queue", "background", "logged"]
# A "silent" node has stopped posting, and one that is "cut off" is known to live. The other three
# are said of the host of the job's store, by a node that has lost it.
Absence = Literal["silent", "cut off", "closed", "frozen", "unreachable"]
# How one thread waits for another. "native" is a wait inside compiled code, for the threads that
# run no Python.
EdgeKind = Literal[
    "batch", "join", "task", "queue", "event", "lock", "child", "pipe", "socket", "native"
]
State = Literal["advancing", "working", "idle", "stalled", "unobservable"]


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True, slots=True)
class Quote:
    """Where in a log a fact stands. A file that is not text has line 0."""

    file: str
    line: int
    text: str


Stack = tuple[Frame, ...]  # Outermost first.


@dataclass(frozen=True, slots=True)
class Loading:
    """What a worker, or a rank without workers, is doing with the dataset."""

    phase: Phase
    key: Key = None
    count: int = 0  # Samples begun so far.
    usual_s: float | None = None
    batch: tuple[int, ...] = ()  # The first keys, where the dataset loads a batch in one call,
    batch_size: int = 0  # and how many there are.
    shard: str | None = None  # Of a stream.


@dataclass(frozen=True, slots=True)
class Error:
    type: str
    message: str
    frames: Stack = ()
    at: float = 0.0
    origin: Origin = "uncaught"
    loading: Loading | None = None
    earlier: tuple[Error, ...] = ()  # What it was raised from or during, the latest first.
    in_handler: bool = False  # It was raised during the earlier one, and not from it.
    quote: Quote | None = None
    # Its class and that class's bases, as "module.Name". A log does not show them.
    classes: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return ": ".join(filter(None, (self.type, self.message)))


@dataclass(frozen=True, slots=True)
class Edge:
    """What a thread waits for: a thread of its own process, or another process on its host."""

    kind: EdgeKind
    tid: int | None = None
    pid: int | None = None


@dataclass(frozen=True, slots=True)
class Channel:
    """What a thread is blocked on: a full pipe, its standard input, a terminal or a TCP socket."""

    kind: Literal["pipe", "terminal", "socket", "fifo"]  # A "fifo" is still being opened.
    # A "queued" connection is to a server on this host that has not accepted it.
    action: Literal["read", "write", "connect", "queued"] = "read"
    stream: Literal["stdin", "stdout", "stderr"] | None = None
    peers: tuple[int, ...] = ()  # The job's processes that have a pipe's other end open.
    address: str = ""  # Of a socket's peer, or a named pipe's path.
    has_timeout: bool = False  # Or may have one.
    output: str = ""  # Of one that reads its input: the file that it prints to, if any.


@dataclass(frozen=True, slots=True)
class AwaitedFile:
    """A path that a thread tries again and again, or whose lock it waits for."""

    path: str
    action: Literal["check", "create", "lock"] = "check"
    age_s: float | None = None  # Since its last change. None if it does not exist.
    is_folder: bool = False
    holder: int | None = None  # The pid that has its lock or, with no lock, has it open.
    holder_program: str = ""

    @property
    def is_named_lock(self) -> bool:
        return bool(re.search(r"(?<![bc])lock|lck|mutex", self.path.rpartition("/")[2], re.I))


@dataclass(frozen=True, slots=True)
class Thread:
    name: str = ""
    frames: Stack = ()  # Empty for a thread of a native library.
    main: bool = False
    daemon: bool = True
    state: ThreadState | None = None
    library: str = ""  # The native library in which it sleeps.
    lock_holder: Literal["itself", "gone"] | None = None  # Known only for a pthread mutex.
    calls_wait: bool = False  # Its innermost line calls a method named wait.
    wants: str = ""  # The name of the lock that its innermost line takes.
    holds: tuple[str, ...] = ()  # The names of those that it is inside of, going by the source.
    handling: Error | None = None  # It is in the except or finally block of this error.
    tid: int | None = None
    trains: bool = False  # It took the process's last step or, with no optimiser, its last batch.
    waits_for: tuple[Edge, ...] = ()
    at_prompt: bool = False  # It reads from a terminal on which its user sees the prompt.
    waits_for_gpu: bool = False  # In a sync, a copy or a launch. /proc may call that running.
    channel: Channel | None = None
    file: AwaitedFile | None = None
    start_call: Stack = ()  # The user's line that started it.


@dataclass(frozen=True, slots=True)
class Exit:
    """How a process died. With neither code nor signal, only that it is gone is known."""

    at: float = 0.0
    code: int | None = None
    signal: str | None = None
    frames: Stack = ()
    in_native_thread: bool = False  # Then `frames` is where the main thread happened to be.
    oom_killed: bool = False
    quote: Quote | None = None
    overrun: tuple[int, int] | None = None  # The bytes that Gloo was sent, and those it expected.
    unharmed_at: float | None = None  # When another rank had been killed, and this one not yet.


@dataclass(frozen=True, slots=True)
class Loader:
    name: str  # The same on every rank.
    passes: int
    batches: int  # In the current pass.
    total: int
    state: Literal["open", "waiting", "exhausted"]
    latest: bool = False  # It gave the rank's last batch.
    times_out: bool = False
    length: int | None = None  # Known only if the job has asked for it.
    empty_passes: int = 0  # In a row, just before this one.
    exhausted_at: float | None = None
    is_repeat: bool = False  # An earlier pass went through all of the same dataset.
    drops_below: int | None = None  # Its batch size, if it has `drop_last`.

    @property
    def place(self) -> str:
        """Where it is first iterated. Its name ends in three classes."""
        place = self.name.rsplit(" ", 3)[0]
        return place if ":" in place else ""

    @property
    def is_spent(self) -> bool:
        return self.state == "exhausted" or self.batches == self.length

    @property
    def is_cycling_empty(self) -> bool:
        return self.empty_passes > 2 and not self.batches


@dataclass(frozen=True, slots=True)
class Operation:
    """A collective, send or receive. `seq` counts the collectives of its group and backend."""

    name: str
    group: str | None = None
    backend: str = ""
    seq: int | None = None
    sizes: str = ""
    peer: int | None = None  # A global rank.
    root: int | None = None  # Of a broadcast, reduce, gather or scatter.
    timeout_s: float | None = None
    frames: Stack = ()
    started: bool | None = None  # On the GPU, as opposed to queued.
    quote: Quote | None = None
    batch: int | None = None  # Sends and receives with the same number run together.
    at: float | None = None  # When it was enqueued.
    in_backward: bool = False  # Autograd's own thread enqueued it, so it has no frames.
    mesh_dimension: str = ""  # The name that a DeviceMesh has for its group.
    is_inferred: bool = False  # From the ranks' counts alone, which prove nothing.


@dataclass(frozen=True, slots=True)
class Transfer:
    """How many sends to, or receives from, one peer a rank has posted."""

    name: str
    group: str
    peer: int | None
    count: int


@dataclass(frozen=True, slots=True)
class Communication:
    pending: tuple[Operation, ...] = ()  # Oldest first.
    last: Operation | None = None
    entered: dict[str, int] = field(default_factory=dict)  # The last seq, by "backend:group".
    transfers: tuple[Transfer, ...] = ()  # The latest last.
    call_group: str | None = None  # The group of the torch.distributed call on its stack.
    finished: tuple[Operation, ...] = ()  # Its last few collectives, oldest first.
    is_complete: bool = False  # Its GPU runs no operation that is not on record.
    is_timed: bool = False  # So an operation on a GPU that is not `started` is only queued.
    link_error: str | None = None  # NCCL's asynchronous error. Its text may be empty.


@dataclass(frozen=True, slots=True)
class Gpu:
    """What NVML says of a device that a process uses."""

    index: int
    utilisation: int | None = None  # In percent.
    memory_used: int | None = None
    memory_total: int | None = None
    faults: tuple[str, ...] = ()  # Each follows "GPU 3", such as "has fallen off the bus".
    warnings: tuple[str, ...] = ()  # Likewise, but work on it can go on.


@dataclass(frozen=True, slots=True)
class Assignment:
    """Where the job last set an environment variable."""

    name: str
    frames: Stack


@dataclass(frozen=True, slots=True)
class Joining:
    """What a rank gave to init_process_group, as arguments or through variables."""

    address: str  # Such as "tcp://node01:29500" or "file:///tmp/store".
    rank: int
    world_size: int
    is_waiting: bool = True  # It is not known to have met the other ranks.
    frames: Stack = ()
    launched: dict[str, str] = field(default_factory=dict)  # The variables from its launcher.
    assignments: tuple[Assignment, ...] = ()


@dataclass(frozen=True, slots=True)
class Shared:
    """A descriptor that a worker has had in common with its rank since the fork."""

    kind: Literal["file", "socket"]  # A socket only if the code that failed or waits uses it.
    name: str  # The path, or the address of the far end.
    has_moved: bool = False  # Its one offset has, since the fork.
    opened_at: Stack = ()  # The lines that may have opened it, going by the source.


@dataclass(frozen=True, slots=True)
class WorkerMemory:
    private: int  # The bytes that no other process shares.
    allocated: int  # Those of them that are new since its start. The rest are copies.


@dataclass(frozen=True, slots=True)
class Memory:
    """What a rank and its workers held, when those held the most."""

    own: int
    workers: tuple[WorkerMemory, ...] = ()


@dataclass(frozen=True, slots=True)
class PartialSave:
    """The latest checkpoint of a series, which has less than those before it."""

    path: str
    lacks: tuple[str, ...]  # The files of a folder that are missing or short.
    last_whole: str
    age_s: float


@dataclass(frozen=True, slots=True)
class Process:
    role: Role = "rank"
    rank: int | None = None  # For a worker or helper, that of its owner.
    worker: int | None = None
    pid: int | None = None
    owner: int | None = None  # The pid of the rank that it works for.
    host: str | None = None
    trains: bool = False  # It has joined a group, taken a step or a batch, or was given a rank.
    backend: str | None = None
    steps: int | None = None
    stopped: bool = False
    alarm_set: bool = False  # A timer will interrupt whatever it waits in.
    ignores_queues: bool = False  # The code on its stacks names no method of a queue or an event.
    threads: tuple[Thread, ...] = ()
    forked: bool = False
    lost_threads: tuple[Thread, ...] = ()  # Its parent's other threads, at the fork.
    ended_threads: tuple[Thread, ...] = ()  # The last few that the user's code had started.
    task_error: Error | None = None  # The last that a pool has put in a future, with no message.
    start_call: Stack = ()  # The user's line, in its parent, that started it.
    child_of: Literal["multiprocessing", "pool"] | None = None
    loading: Loading | None = None
    loaders: tuple[Loader, ...] = ()
    communication: Communication | None = None
    errors: tuple[Error, ...] = ()
    began_at: float | None = None
    progressed_at: float | None = None
    stepped_at: float | None = None  # Its last step or batch.
    seen_at: float | None = None
    left_group_at: float | None = None
    exiting_at: float | None = None  # When its main code was over.
    exit_call: Stack = ()
    requested_code: int | None = None  # What it gave to sys.exit. The exit itself may still hang.
    ending: Exit | None = None
    descriptors: int | None = None
    descriptor_limit: int | None = None
    quote: Quote | None = None  # Where its stacks or its record were read.
    program: str | None = None  # The name of its executable, if it runs without the probe.
    gpus: tuple[Gpu, ...] = ()
    gpu_is_busy: bool = False  # Its default stream has work left, or its driver does not answer.
    gpu_oom: Error | None = None  # The last time that it ran out of GPU memory, caught or not,
    gpu_ooms: int = 0  # and how often it has.
    joining: Joining | None = None  # Until its first step.
    first_failure: Loading | None = None  # What a worker was loading when it first raised.
    shared: tuple[Shared, ...] = ()
    memory: Memory | None = None
    partial_save: PartialSave | None = None  # It failed to read that, before its first step.
    cells: dict[str, int] = field(default_factory=dict)  # A notebook's, by their code's file name.
    unused_parameters: tuple[str, ...] = ()  # That DDP has failed over, by name.
    unforked_memory: int = 0  # The bytes that a fork leaves out. Known after a worker's crash.


@dataclass(frozen=True, slots=True)
class Host:
    setting: Literal["docker", "kubernetes", "slurm", "windows"] | None = None
    shm_size: int | None = None
    shm_least_free: int | None = None  # Of late: the memory is given back when its user dies.
    disk_free: dict[str, int] = field(default_factory=dict)  # By folder.
    memory_limit: int | None = None
    task_limit: int | None = None
    environment: dict[str, str] = field(default_factory=dict)  # Versions, and a few variables.


@dataclass(frozen=True, slots=True)
class Absent:
    """A node that is out of touch."""

    host: str
    ranks: tuple[int, ...]
    how: Absence


@dataclass(frozen=True, slots=True)
class Stall:
    seconds: float | None
    usual_s: float | None = None  # The usual time between two steps.
    activity: str = ""  # What it still does, which both a slow job and a loop would: "prints".


@dataclass(frozen=True, slots=True)
class Progress:
    """Whether a job moves, and at what."""

    state: State
    rank: int | None = None
    # Such as "saving model.pt, 2.1 MB so far". If it is stalled, as in `Stall.activity`, and if it
    # is unobservable, a sentence with the reason.
    doing: str = ""


@dataclass(frozen=True, slots=True)
class Evidence:
    processes: tuple[Process, ...] = ()
    world_size: int | None = None
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    host: Host = Host()
    stall: Stall | None = None
    progress: Progress | None = None  # Known while the counters stand still.
    ending: Exit | None = None  # Of the command as a whole.
    interruption: Exit | None = None  # A signal from outside that asked the job to end.
    # If SIGKILL followed before the job had ended: what it was doing, as in `Progress`, or "".
    cut_short: str | None = None
    before: Evidence | None = None  # The stall that led up to a failure.
    kept_pace: bool | None = None  # Up to the interruption, steps came at their usual pace.
    was_shut_down: bool = False  # A watchdog or launcher was seen to take the job down.
    is_partial: bool = False  # Only what the job chose to print is known: silence proves nothing.
    skipped: tuple[Key, ...] = ()  # The samples that unhang's loader has replaced.
    limits: tuple[str, ...] = ()  # What could not be seen, as sentences.
    absent: tuple[Absent, ...] = ()
    unresponsive: tuple[Process, ...] = ()  # The ranks that do not answer NCCL's RAS.
    node: int | None = None  # Of a job on several: the first rank of the node that saved this,
    launch: int = 0  # and how many launches came before.
    sources: tuple[Source, ...] = ()  # Read only after a stall or a failure.
    timeline: tuple[Event, ...] = ()  # Of a run folder.
