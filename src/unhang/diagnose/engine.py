"""From evidence to verdict."""

from __future__ import annotations

import dataclasses
import re

from unhang.diagnose import cells, code, excerpts, overview, retry, stalls, waits, wording
from unhang.diagnose.causes import collective, parted, process
from unhang.diagnose.causes.catalogue import recognise
from unhang.diagnose.causes.cause import Blame, Finding
from unhang.diagnose.failures import first, tolerated
from unhang.diagnose.job import Job, uncaught
from unhang.diagnose.specific import table as specific
from unhang.diagnose.verdict import Culprit, Verdict
from unhang.evidence.facts import Evidence, Quote
from unhang.evidence.text import printable, without_secrets

_FIXES_SHOWN = 3
_SETTING = re.compile(r"\b([A-Z]+(?:_[A-Z\d]+)+)=([\w:]+)")
_IF_IT_HUNG = "A hang prints nothing. If the job hung, run it again under `unhang run`."


def diagnose(evidence: Evidence) -> Verdict:
    job, nodes = (evidence.host.environment.get(f"SLURM_JOB_{name}") for name in ("ID", "NODELIST"))
    verdict = _judge(evidence)
    verdict = dataclasses.replace(
        verdict,
        source=verdict.source or excerpts.named_in(verdict, evidence.sources),
        skipped_samples=evidence.skipped,
        slurm_job=job,
        slurm_nodes=nodes,
        progress=evidence.progress.state if evidence.progress else None,
    )
    return cells.named(verdict, {f: n for p in evidence.processes for f, n in p.cells.items()})


def _judge(evidence: Evidence) -> Verdict:
    job = tolerated.without_outlived(Job(evidence))
    finding = first.explain(job)
    if finding and evidence.before and _follows_a_stall(job, finding):
        stall = diagnose(evidence.before)
        aftermath = wording.sentence(f"Then {finding.summary}")
        if stall.cause != "none":  # That snapshot may have come just as the last process ended.
            return dataclasses.replace(stall, evidence=(*stall.evidence, aftermath))
    graph = waits.follow(job)
    if finding is None and evidence.stall:
        finding = stalls.explain(job, graph)
    if finding is None and evidence.is_partial:
        return Verdict(
            "none",
            "likely",
            "The log shows no failure.",
            fixes=(_IF_IT_HUNG,),
            limits=evidence.limits,
        )
    if finding is None:
        return _without_fault(evidence)
    return _verdict(job, graph, specific.refine(job, parted.explained(job, graph, finding)))


def _without_fault(evidence: Evidence) -> Verdict:
    summary, limits, progress = "No fault has been seen.", evidence.limits, evidence.progress
    if evidence.ending:
        summary = "The job ended well."
    elif progress and progress.state == "unobservable":
        limits = (*limits, progress.doing)
    elif progress and progress.doing:
        summary = wording.progress(progress)
    return Verdict("none", "unknown" if limits else "confirmed", summary, limits=limits)


def _follows_a_stall(job: Job, finding: Finding) -> bool:
    # NCCL's watchdog aborts a rank that has timed out, and a launcher kills one that will not end.
    waited = waits.follow(Job(job.evidence.before)).waits if job.evidence.before else ()
    endings = [(blame.process.rank, blame.process.ending) for blame in finding.blamed]
    watchdog = all(end and end.in_native_thread and rank in waited for rank, end in endings)
    return finding.cause.ends_a_stall or (finding.cause is process.NATIVE_CRASH and watchdog)


def _verdict(job: Job, graph: waits.Graph, finding: Finding) -> Verdict:
    culprits = tuple(map(_culprit, finding.blamed))
    victims = {
        rank
        for rank, failed in job.by_rank.items()
        if (error := uncaught(failed)) and (known := recognise(error))
        if known[0] in (collective.TIMEOUT, collective.PEER_LOST)
    }
    waiting = (graph.waiting_ranks | victims) - {culprit.rank for culprit in culprits}
    quotes = finding.quotes or tuple(b.process.quote for b in finding.blamed if b.process.quote)
    return Verdict(
        cause=finding.cause.id,
        confidence=finding.confidence,
        summary=wording.sentence(finding.summary),
        culprits=culprits,
        waiting_ranks=tuple(sorted(waiting)),
        evidence=(*_whereabouts(job, finding), *finding.evidence),
        fixes=_fixes(job, finding),
        activities=overview.activities(job, graph, finding),
        limits=job.evidence.limits,
        quotes=tuple(map(_shown, quotes[:3])),
        retry=retry.of(finding),
    )


def _whereabouts(job: Job, finding: Finding) -> list[str]:
    """In a job on several hosts, that of the first culprit."""
    first = finding.blamed[0].process if finding.blamed else None
    if first is None or first.host is None or job.evidence.is_partial or job.evidence.absent:
        return []
    if all(rank.host == first.host for rank in job.ranks):
        return []
    return [wording.sentence(f"{wording.ranks([first.rank])} runs on {first.host}")]


def _shown(quote: Quote) -> Quote:
    return dataclasses.replace(
        quote, text=wording.shortened(printable(without_secrets(quote.text)), 240)
    )


def _culprit(blame: Blame) -> Culprit:
    process, frame = blame.process, code.user_frame(blame.frames)
    return Culprit(
        rank=process.rank,
        host=process.host,
        pid=process.pid,
        worker=process.worker,
        sample=blame.loading.key if blame.loading else None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
    )


def _fixes(job: Job, finding: Finding) -> tuple[str, ...]:
    frames = (code.user_frame(blame.frames) for blame in finding.blamed)
    where = code.place(next(filter(None, frames), None)) or "the failing line"
    local = finding.cause.fixes_in.get(job.host.setting or "")
    general = () if finding.is_specific else (*([local] if local else []), *finding.cause.fixes)
    texts = (
        fix if isinstance(fix, str) else fix.text
        for fix in (*finding.fixes, *general)
        if isinstance(fix, str) or fix.applies(job.evidence)
    )
    fixes = [text for text in texts if not _is_set_already(text, job.host.environment)]
    sample = (
        "that sample"
        if any(_culprit(b).sample is not None for b in finding.blamed[:1])
        else "the data"
    )
    return tuple(
        fix.replace("{where}", where).replace("{sample}", sample) for fix in fixes[:_FIXES_SHOWN]
    )


def _is_set_already(fix: str, environment: dict[str, str]) -> bool:
    """The advice is to set variables, and the job ran with them."""
    settings = _SETTING.findall(fix)
    return bool(settings) and all(
        value.lower() in environment.get(name, "").lower().split(",") for name, value in settings
    )
