"""The supervisor's state machine.

STARTING ─> RUNNING <─> STALLED ──┐  kill   ┌─> STOPPING ─> STARTING   (torchrun restarts)
               ^           │      ├───or────┼─> STARTING               (--restarts)
               └──> FAILED <┘ ────┘  exit   └─> OVER
"""

from __future__ import annotations

from dataclasses import replace

from unhang.evidence.facts import Evidence
from unhang.supervise.policy import endings, failures, losses, stalls
from unhang.supervise.policy.state import ADVANCING, Action, Observation, Phase, Requeue, State
from unhang.supervise.policy.transition import Transition


def step(state: State, observation: Observation, now: float) -> tuple[State, tuple[Action, ...]]:
    t = Transition(state, observation, now)
    _note_signal(t)
    if observation.was_not_launched:
        endings.finish(t)
    elif state.phase is Phase.STOPPING:
        endings.wait_for_agent(t)
    elif state.kill_reason and state.phase is not Phase.OVER:
        endings.kill(t, state.kill_reason)
    elif state.phase is not Phase.OVER:
        _keep_time(t)
        if observation.exit or observation.agent_has_restarted:
            endings.conclude(t)
        elif reason := _watch(t):
            endings.kill(t, reason)
    return t.state, tuple(t.actions)


def _note_signal(t: Transition) -> None:
    state, signal = t.state, t.seen.signal
    if signal != state.signal:
        t.update(signal=signal)
        if state.interruption is None:
            t.update(interruption=signal, interrupted_at=t.now)
    elif t.seen.stepped and t.now > state.interrupted_at + state.timing.survived_s:
        t.update(interruption=None)


def _keep_time(t: Transition) -> None:
    seen = t.seen
    if t.state.phase is Phase.STARTING:
        t.update(began_at=seen.time)
        t.enter(Phase.RUNNING)
    if seen.was_suspended:
        t.update(pace=t.state.pace.resumed(t.now), votes=0)
    if seen.moved:
        stalls.note_end(t)
        t.update(pace=t.state.pace.moved(t.now, seen.stepped), progress=ADVANCING)
    if seen.stepped and t.state.first_step_at is None:
        t.update(first_step_at=seen.time)
    t.update(pace=t.state.pace.waited(t.now, seen.has_failures))


def _watch(t: Transition) -> str | None:
    """Why the job is to be ended, if it is."""
    seen = t.seen
    for limit in seen.limits:
        t.note_limit(limit)
    if seen.leader and seen.leader.is_present:
        _follow(t)
    else:
        failures.check(t)
        stalls.take_back(t)
        if stalls.check(t):
            return "as --kill-after asks"
        if t.state.phase is Phase.RUNNING:
            _publish_health(t)
        if _has_saved_for_slurm(t):
            t.do(Requeue())
    if _is_over_elsewhere(t):
        endings.adopt(t)
        return "as it has ended on another node"
    return "which had lost a rank" if losses.check(t) else None


def _follow(t: Transition) -> None:
    t.update(asked_at=None, votes=0)
    if not endings.adopt(t):
        t.update(announced=None)
        if t.state.adopted is None:  # The leader has yet to post a verdict.
            _publish_health(t)
    elif t.seen.leader and t.seen.leader.is_shown:
        t.announce()


def _publish_health(t: Transition) -> None:
    """A short pause is not worth a write."""
    state = t.state
    is_long = state.pace.paused_s(t.now) >= state.timing.notice_s / 2
    progress = state.progress if is_long or state.progress.state == "unobservable" else ADVANCING
    if progress.state == "stalled":
        progress = replace(progress, rank=None, doing="")
    evidence = Evidence(
        host=t.seen.host, progress=progress, limits=state.limits, skipped=t.seen.skipped
    )
    t.publish(evidence)


def _has_saved_for_slurm(t: Transition) -> bool:
    """A file that may be no checkpoint counts only once the job has had time, and trains again."""
    seen = t.seen
    if not (seen.warned_at and seen.work.saved and seen.work.saved[0] > seen.warned_at):
        return False
    has_gone_on = seen.stepped and seen.time > seen.warned_at + t.state.timing.save_s
    return seen.is_save_certain or has_gone_on


def _is_over_elsewhere(t: Transition) -> bool:
    """No word from another node ends a job whose own supervisor was asked to end nothing."""
    options, leader = t.state.options, t.seen.leader
    if leader and leader.is_present:
        return leader.is_ending and bool(options.restarts or options.kill_after)
    has_failed = t.seen.has_failed_elsewhere and t.state.phase is Phase.FAILED
    return bool(options.restarts) and (has_failed or leader is not None)
