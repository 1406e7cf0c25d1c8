"""A job that cannot go on: its last step is rescued, and nobody waits for torchrun's grace."""

from __future__ import annotations

from unhang.supervise.policy import restart
from unhang.supervise.policy.state import KillRanks, Phase, Rescue
from unhang.supervise.policy.transition import Transition


def awaits_rescue(t: Transition) -> bool:
    """The first call asks for it."""
    rescue, asked_at, timing = t.seen.rescue, t.state.rescue_asked_at, t.state.timing
    if rescue is None:
        return False
    if asked_at is None:
        t.update(rescue_asked_at=(asked_at := t.now))
    if t.now - asked_at >= (timing.rescue_s if rescue == "saving" else timing.rescue_answer_s):
        return False
    t.do(Rescue())  # At each tick, since a rank that owes another answer is not asked.
    return True


def check(t: Transition) -> bool:
    """After a rank has died under torchrun. True when the whole job is to be ended."""
    state, loss, options = t.state, t.seen.loss, t.state.options
    if loss is None or state.interruption or not (options.restarts or options.kill_after):
        return False
    if state.lost_at is None:
        t.update(lost_at=t.now)
    if loss.are_others_done and _can_skip_the_launchers_exit(t):
        return True
    lost_s = t.now - (t.state.lost_at or t.now)
    stalled_s = min(state.pace.stalled_s(t.now), lost_s)
    is_stuck = state.progress.state == "stalled" and stalled_s > state.timing.kill_grace_s
    is_in_vain = loss.are_others_done and lost_s > state.timing.sigterm_s
    if loss.has_survivors and (is_stuck or is_in_vain) and not awaits_rescue(t):
        t.do(KillRanks(frozenset()))
    return False


def _can_skip_the_launchers_exit(t: Transition) -> bool:
    state, seen = t.state, t.seen
    is_alone = seen.own_ranks is None and seen.loss is not None and seen.loss.is_agent_the_command
    if not (state.options.standby and is_alone and state.phase is Phase.FAILED):
        return False
    reason = restart.no_restart_reason([*state.attempts, t.attempt()], state.timing)
    return not (seen.agent_would_restart or reason or state.restarts == state.options.restarts)
