"""How an attempt ends, and what follows it."""

from __future__ import annotations

from dataclasses import replace

from unhang.diagnose.causes import process
from unhang.diagnose.causes.catalogue import CAUSES
from unhang.diagnose.engine import diagnose
from unhang.diagnose.privacy import without_sample_contents
from unhang.diagnose.progress import UNREACHED
from unhang.evidence.facts import Evidence, Exit, Stall
from unhang.supervise.policy import failures, losses, restart
from unhang.supervise.policy.state import (
    EndOrphans,
    Kill,
    KillRanks,
    Leave,
    Note,
    Phase,
    Publish,
    Requeue,
    Restart,
    State,
)
from unhang.supervise.policy.transition import Transition

ENDED_BY_US = 124


def conclude(t: Transition) -> None:
    """The command has exited, or torchrun has replaced its ranks."""
    seen, options = t.seen, t.state.options
    _give_last_verdict(t, seen.exit or Exit(seen.time, code=1))
    _record(t)
    if seen.exit is None:
        if options.restarts and _no_restart_reason(t):
            _kill_all(t, "which torchrun had begun again")
        else:
            _next_attempt(t, by_agent=True)
        return
    t.do(Leave(ends_the_job=bool(seen.exit_code and options.restarts)))
    if seen.exit_code and _may_end_processes(t):
        t.do(EndOrphans())
    _after_launch(t, seen.exit_code)


def kill(t: Transition, reason: str) -> None:
    """The attempt is recorded after the rescue, which is its newest checkpoint."""
    t.update(kill_reason=reason)
    if losses.awaits_rescue(t):
        return
    _record(t)
    if not t.seen.agent_would_restart or _no_restart_reason(t):
        _kill_all(t, reason)
        return
    t.do(KillRanks(frozenset(culprit.rank for culprit in t.state.verdict.culprits)))
    t.show()
    t.do(Note("ended the ranks, as --kill-after asks, for torchrun to restart them."))
    t.enter(Phase.STOPPING)


def wait_for_agent(t: Transition) -> None:
    if t.seen.exit or t.now - t.state.since > t.state.timing.agent_s:
        _kill_all(t, "as --kill-after asks")
    elif t.seen.agent_has_restarted:
        _next_attempt(t, by_agent=True)


def adopt(t: Transition) -> bool:
    """Take the leader's verdict, beside this node's own evidence. True if it names a fault."""
    verdict, own = t.seen.leader.verdict if t.seen.leader else None, t.seen.own_evidence
    if verdict is None:
        return False
    last_verdict, last_own = t.state.adopted or (None, None)
    if verdict is not last_verdict or own is not last_own:
        t.update(verdict=verdict, adopted=(verdict, own))
        stall = None if t.seen.has_failures else Stall(None)
        kept = own and without_sample_contents(replace(own, stall=stall))
        t.do(Publish(verdict, kept, is_adopted=True))
    return verdict.cause != "none"


def _give_last_verdict(t: Transition, ending: Exit) -> None:
    state, seen = t.state, t.seen
    if (ending.code != 0 or _is_being_restarted(t)) and adopt(t):
        t.announce()
        return
    evidence = seen.failures or Evidence()
    evidence = replace(evidence, ending=ending, cut_short=_cut_short(state, evidence))
    if not seen.is_reached:
        evidence = replace(evidence, limits=(*evidence.limits, UNREACHED))
    evidence, alone = failures.with_history(state, evidence)
    verdict = diagnose(evidence) if evidence.before else alone
    # The node that failed may have restarted, and have posted over its evidence.
    is_known = seen.own_ranks is not None and state.phase is Phase.FAILED and ending.code != 0
    if not (is_known and CAUSES[verdict.cause].is_symptom):
        t.publish(evidence, verdict)
    if t.state.verdict.cause != "none":
        t.show()
    elif state.announced is not None and state.phase is Phase.FAILED:
        t.do(Note("the job finished in spite of that failure."))
    elif state.announced is not None:
        t.do(Note("the wait ended by itself, and the job finished."))
    elif state.options.runs_python and not seen.is_reached and seen.exit:
        t.note_limit(UNREACHED)


def _cut_short(state: State, evidence: Evidence) -> str | None:
    if state.interruption is None:
        return None
    endings = (p.ending for p in evidence.processes if p.role == "rank" and p.ending)
    kills = (ending for ending in endings if ending.signal == "SIGKILL" and not ending.oom_killed)
    if not any(ending.at > state.interruption.at for ending in kills):
        return None
    return state.progress.doing if state.progress.state == "working" else ""


def _record(t: Transition) -> None:
    t.update(attempts=(*t.state.attempts, t.attempt()))


def _may_end_processes(t: Transition) -> bool:
    return bool(t.state.options.kill_after or t.state.options.restarts)


def _is_being_restarted(t: Transition) -> bool:
    """Our part may have ended well, but that of another node has not."""
    leader = t.seen.leader
    return leader is not None and leader.is_present and leader.is_ending


def _no_restart_reason(t: Transition) -> str | None:
    """Of the attempt that has just ended. The supervisors of one job go by their leader."""
    state, seen = t.state, t.seen
    if state.interruption is not None:
        return restart.INTERRUPTED
    if seen.leader and state.adopted:
        return seen.leader.no_restart_reason
    is_ours = any(culprit.rank in (seen.own_ranks or ()) for culprit in state.verdict.culprits)
    if is_ours and seen.has_outlived_the_leader:
        return "the job had ended on its first node"
    return restart.no_restart_reason(state.attempts, state.timing)


def _kill_all(t: Transition, reason: str) -> None:
    t.do(Leave(ends_the_job=True), Kill())
    t.show()  # After the launcher's last words, so that it stays in sight.
    t.do(Note(f"ended the job, {reason}."))
    _after_launch(t, ENDED_BY_US)


def _after_launch(t: Transition, exit_code: int) -> None:
    t.update(exit_code=exit_code)
    done, most = t.state.restarts, t.state.options.restarts
    if most and (exit_code or _is_being_restarted(t)):
        reason = _no_restart_reason(t) or (
            f"--restarts {most} is used up" if done == most else None
        )
        if reason is None:
            t.do(Note(f"restarting ({done + 1} of {most})."))
            t.update(restarts=done + 1)
            _next_attempt(t, by_agent=False)
            return
        t.do(Note(f"not restarting: {reason}."))
    finish(t)


def _next_attempt(t: Transition, by_agent: bool) -> None:
    old = t.state
    if by_agent and _may_end_processes(t):
        t.do(EndOrphans())
    t.do(Restart(old.verdict, by_agent))
    t.state = replace(
        State.initial(old.options, t.now),
        signal=old.signal,
        interruption=old.interruption,
        interrupted_at=old.interrupted_at,
        attempts=old.attempts,
        restarts=old.restarts,
        exit_code=old.exit_code,
    )


def finish(t: Transition) -> None:
    state, seen = t.state, t.seen
    if len(state.attempts) > 1 and 0 in (seen.own_ranks or (0,)):
        t.do(Note(restart.account(state.attempts)))
    was_told = state.interruption is not None and state.interruption.signal == "SIGTERM"
    if (seen.warned_at or was_told) and not (seen.leader and seen.leader.is_present):
        t.do(Requeue(None if seen.warned_at else _no_requeue_reason(state)))
    t.enter(Phase.OVER)


def _no_requeue_reason(state: State) -> str | None:
    """Under `srun -K` one task's failure sends SIGTERM to the rest, and would do so each time."""
    is_sound = state.verdict.cause in (process.NONE.id, process.TERMINATED.id)
    if not is_sound and state.phase is not Phase.STALLED:
        return "the job had failed before the SIGTERM"
    if not any(attempt.has_worked or attempt.first_step_at for attempt in state.attempts):
        return "the SIGTERM came before any work, so another task may have failed to start"
    return None
