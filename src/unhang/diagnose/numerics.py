"""Finds where a NaN or an infinity began, among the ranks that it has reached."""

from __future__ import annotations

from collections.abc import Sequence

from unhang.diagnose import code, wording
from unhang.diagnose.causes.warning import NON_FINITE
from unhang.diagnose.verdict import Culprit, Verdict
from unhang.evidence.timing import NonFinite

_KEYS_SHOWN = 32
_FIXES = tuple(map(str, NON_FINITE.fixes))


def earliest(reports: Sequence[NonFinite]) -> list[NonFinite]:
    """Within a step, a loss comes before the weights, and they before a save."""

    def order(report: NonFinite) -> tuple[int, int]:
        return report.step, ("loss", "weight", "save").index(report.what)

    first = min(map(order, reports), default=None)
    return sorted((it for it in reports if order(it) == first), key=lambda it: it.rank)


def warning(reports: Sequence[NonFinite], has_peers: bool) -> Verdict:
    tied = earliest(reports)
    first, who = tied[0], wording.ranks(it.rank for it in tied)
    if first.what == "save":
        fixes = "Run with `--check-finite`, which names the step, rank and batch.", _FIXES[-1]
        summary = f"The weights that were saved at step {first.step} are not finite."
        return Verdict(NON_FINITE.id, "confirmed", summary, fixes=fixes)
    where = f", at {code.place(first.place)}" if first.place else ""
    what = "loss was first" if first.what == "loss" else "weights were first"
    summary = f"The {what} not finite in step {first.step}, on {who}{where}."
    evidence = [_batch(it) for it in tied[:2] if it.keys]
    is_spread = first.what == "weight" and has_peers
    if first.what == "weight":
        evidence.append(
            "No bad loss was seen before it, so a gradient or the update went bad first."
        )
    if first.optimizers > 1:
        evidence.append(f"The steps of all {first.optimizers} optimizers are counted together.")
    if is_spread:
        evidence.append("If the ranks share their gradients, it may have begun on any of them.")
    return Verdict(
        NON_FINITE.id,
        "confirmed",
        summary,
        () if is_spread else tuple(map(_culprit, tied)),
        evidence=tuple(evidence),
        fixes=_FIXES if first.keys else (_FIXES[1].replace("If they are sound, r", "R"), _FIXES[2]),
        batch=() if is_spread else first.keys,
    )


def _culprit(report: NonFinite) -> Culprit:
    place, sample = report.place, report.keys[0] if len(report.keys) == 1 else None
    file, line = (place.file, place.line) if place else (None, None)
    return Culprit(report.rank, report.host, report.pid, sample=sample, file=file, line=line)


def _batch(report: NonFinite) -> str:
    keys, rest = report.keys[:_KEYS_SHOWN], len(report.keys) - _KEYS_SHOWN
    shown = wording.shortened(", ".join(map(wording.key, keys)), 400)
    more = f" and {rest} more" if rest > 0 else ""
    if report.batches > 1:
        return f"Rank {report.rank}'s last {report.batches} batches held the samples {shown}{more}."
    return f"Rank {report.rank}'s batch held the samples {shown}{more}."
