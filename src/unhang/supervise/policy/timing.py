"""Every duration that a decision of the supervisor rests on, in seconds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    tick_s: float = 0.25
    suspended_s: float = 3  # With no tick for this long we were stopped, and perhaps the job too.

    first_snapshot_s: float = 2
    working_snapshot_s: float = 5  # The longest between two, while the job works.
    stalled_snapshot_s: float = 60
    notice_s: float = 10  # A stall that is not proven is reported after this long.
    activity_factor: float = 5  # Times --kill-after, for a stall that still prints.

    settle_s: float = 1.5  # A wait that times out looks like progress, until the error follows.
    linger_s: float = 5  # A failed job that takes longer to end gets its verdict at once.
    dying_s: float = 30  # A dying rank imports modules, and its failed collective counts as done.
    survived_s: float = 60  # A job that takes steps this long after a signal has not ended of it.

    kill_grace_s: float = 5  # From SIGTERM to SIGKILL.
    sigterm_s: float = 0.5  # From a rank's death until torchrun has ended those that let it.
    rescue_answer_s: float = 1  # For a rank to say that it has begun.
    rescue_s: float = 300
    imports_over_s: float = 3  # A job with no steps is taken to have all its imports after this.
    agent_s: float = 60  # For torchrun to start new ranks.
    start_up_s: float = 600  # A job that has run longer may have worked with no step that we see.
    output_s: float = 10  # At the end, for a slow run folder or stderr.
    slurm_s: float = 30  # For each of its commands.
    save_s: float = 30  # From Slurm's warning until the job has begun to save, if it will.

    # Between nodes. The first two each get a few of the exchange's periods on top.
    silent_s: float = 1
    leaderless_s: float = 4
    outlived_s: float = 3  # If the job went on this long without a node's posts, the node lives.
    troubled_s: float = 2  # After this long a pause, the run folder carries posts too.
    placement_s: float = 5  # After this long a pause, no further rank is expected here.
    answer_s: float = 2.5
    last_words_s: float = 10
    old_store_s: float = 30


TIMING = Timing()
