"""What the probe and the supervisor agree on.

Each process owns one memfd, and passes it to each supervisor with its first message:

    64-bit slots | the current key, as text | slots | from MAP_BYTES on, what faulthandler writes

Whatever changes with each sample or step goes in a slot. Rare events are messages, each the
`ascii()` of a (kind, dict) pair.
"""

import os

# With spaces between, the innermost first. Each is unhang-<pid>-<start in Unix seconds>-<random>.
ADDRESS_VARIABLE = "UNHANG_PROBE_ADDRESS"
# With a space between each: skip_samples, sample_timeout or 0, even_ranks, cloudpickle's folder.
HEAL_VARIABLE = "UNHANG_PROBE_HEAL"
RESTARTS_VARIABLE = "UNHANG_PROBE_RESTARTS"  # Set under --restarts and --requeue.
STANDBY_VARIABLE = "UNHANG_PROBE_STANDBY"  # Set under --standby.
FINITE_VARIABLE = "UNHANG_PROBE_FINITE"  # Set under --check-finite.
# For an interpreter that is to wait: the descriptors of the socket that releases it, and its plan.
HOLD_VARIABLE = "UNHANG_PROBE_HOLD"
OWN_THREAD = "unhang"  # The kernel's name for each thread that we start in the job.
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
FUTEX_PRIVATE = 0x80
MESSAGE_BYTES = 200_000
STACK_SIGNAL = 23  # SIGURG: ignored by default, so it cannot end a process without the probe.

# Requests to the probe's thread.
COUNT = b"count"  # The collectives, and sample a stack.
POLL_GPU = b"poll"  # As COUNT, and see whether the GPU has work.
NAME = b"name"  # As COUNT, and say which collective it is in.
SNAPSHOT = b"snapshot"
RECORD = b"record"  # Of a snapshot, only one stack and the collectives.
HOLD = b"hold"  # After an uncaught error, wait HOLD_S before the exit.
HOLD_S = 3.5
RESCUE = b"rescue"  # The job is lost, and about to be ended.

# Slots. The job has made progress when one before PROGRESS_END changes.
STEPS, BATCHES, SAMPLES, COLLECTIVES, TRANSFERS, REPLAYS, IMPORTS = range(7)
PROGRESS_END = 7
PHASE, KEY, KEY_LENGTH, LOADING_NS, WAITED_NS, IN_COLLECTIVE = range(7, 13)
STEP_THREAD, BATCH_THREAD = range(13, 15)  # The `get_ident()` of the thread that took the last.

# Values of PHASE. KEY_LENGTH is 0 when the key is the integer in KEY.
IDLE, STARTING, SAMPLE, BATCH, STREAM, COLLATE = range(6)

# One row of slots for each loader. LATEST is the value of BATCHES at its last batch.
LOADERS_START = 16
LOADER_ROWS = 32
PASSES, IN_PASS, TOTAL, STATE, LATEST, LENGTH, EMPTY_PASSES, EXHAUSTED_NS = range(8)
ROW_SLOTS = 8
OPEN, WAITING, EXHAUSTED = range(3)

KEY_START = 8 * (LOADERS_START + LOADER_ROWS * ROW_SLOTS)
KEY_BYTES = 512
MAP_BYTES = 4096

# Slots that say where the time goes. STACK is the number of the last stack that was sampled.
_AFTER_KEY = (KEY_START + KEY_BYTES) // 8
STARTING_NS, GC_NS, STACKS_SAMPLED, STACK, WAS_COLLECTING = range(_AFTER_KEY, _AFTER_KEY + 5)
HAS_GPU, GPU_POLLS, GPU_BUSY = range(_AFTER_KEY + 5, _AFTER_KEY + 8)
STACKS_KEPT = 512


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("unhang-probe")
    # Builds of Python for an old glibc, conda's among them, have no memfd_create.
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
