"""Finds what slows the job or spoils it, and gives each warning once for all its nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from unhang.collect.live import non_finite
from unhang.collect.live.job import LiveJob
from unhang.diagnose import numerics, slow
from unhang.diagnose.causes.warning import CPU, NON_FINITE, RANK, STEP
from unhang.diagnose.verdict import Verdict
from unhang.evidence.timing import Account, NonFinite
from unhang.supervise.cluster.member import Member
from unhang.supervise.output.run_folder import RunFolder

_SPREADS_S = 2  # From the first rank's report of a NaN until all have sent theirs.
_TWO_STEPS_S = 60  # At most, since the job may have stopped at it.
_MOST_KEYS_POSTED = 64


class Warnings:
    def __init__(
        self, job: LiveJob, folder: RunFolder, give: Callable[[Verdict, bool], Verdict]
    ) -> None:
        """Calls give(warning, whether another node prints it), and keeps what that returns."""
        self._job, self._folder, self._give = job, folder, give
        self._given: dict[str, Verdict] = {}
        self._posted: dict[str, Verdict] = {}
        self._reports: dict[int, NonFinite] = {}
        self._reported_at = math.inf

    @property
    def all(self) -> tuple[Verdict, ...]:
        """The weightiest first."""

        def weight(warning: Verdict) -> tuple[bool, bool, float]:
            is_slow = warning.cause.startswith("slow.")
            return warning.cause == NON_FINITE.id, not is_slow, warning.gain or 0

        return tuple(sorted(self._given.values(), key=weight, reverse=True))

    def add(self, warning: Verdict, is_adopted: bool = False) -> None:
        if warning.cause not in self._given:
            self._given[warning.cause] = self._give(warning, is_adopted)
            self._folder.save_warnings(self.all)

    def judge(self, accounts: list[Account], member: Member | None) -> None:
        waits = None if member is None else self._waits_of_all(accounts, member)
        if member is not None and waits is None:
            return
        for warning in slow.warnings(accounts, waits):
            if CPU.id in self._given and warning.cause in (RANK.id, STEP.id):
                continue
            if member is not None and member.is_led:
                self._posted.setdefault(warning.cause, warning)
            else:
                self.add(warning)

    def tick(self, now: float, member: Member | None, is_last: bool) -> None:
        for report in non_finite.reports(self._job.parts) if self._awaits_a_nan else ():
            self._reports.setdefault(report.rank, report)
        reports = list(self._reports.values())
        if member is not None:
            reports += self._exchange(member, reports)
        if reports and self._awaits_a_nan:
            # A GPU's answer is read a step or two later.
            steps = max(self._job.steps().values(), default=0)
            is_past = steps >= min(report.step for report in reports) + 2
            self._reported_at = min(self._reported_at, now + (0 if is_past else _TWO_STEPS_S))
            is_led = member is not None and member.is_led
            has_peers = member is not None or len(self._job.ranks) > 1
            wait_s = _SPREADS_S + (4 * member.exchange.period_s if member else 0)
            if is_last or (not is_led and now - self._reported_at > wait_s):
                self.add(numerics.warning(reports, has_peers), is_adopted=is_led)

    @property
    def _awaits_a_nan(self) -> bool:
        return NON_FINITE.id not in self._given

    def _waits_of_all(self, accounts: list[Account], member: Member) -> slow.Waits | None:
        """Only the leader hears every node."""
        known = (it for it in accounts if len(it.blocks) >= slow.FEWEST_BLOCKS)
        recent = ((it.rank, it.blocks[-slow.HORIZONS[0] :]) for it in known)
        own = {str(rank): round(slow.share(blocks, "peers"), 2) for rank, blocks in recent}
        member.post(waits=own)
        if not member.is_led:
            shares = [*own.values(), *(s for it in member.others for s in it.header.waits.values())]
            waits = slow.Waits.of(shares)
            is_whole = len(shares) >= member.placement.world_size
            member.announce(waits=(waits.least, waits.usual) if is_whole else None)
        return slow.Waits(*member.lead.waits) if member.lead.waits else None

    def _exchange(self, member: Member, reports: list[NonFinite]) -> Iterable[NonFinite]:
        """A node posts what the leader has yet to announce. Returns the other nodes' reports."""
        if member.is_led:
            for warning in member.lead.warnings:
                self.add(warning, is_adopted=True)
            new = (it for cause, it in self._posted.items() if cause not in self._given)
            first = numerics.earliest(reports)[:2] if self._awaits_a_nan else []
            cut = (replace(it, keys=it.keys[:_MOST_KEYS_POSTED]) for it in first)
            member.post(warnings=tuple(new), non_finite=tuple(cut))
            return ()
        headers = [other.header for other in member.others]
        for warning in (warning for header in headers for warning in header.warnings):
            self.add(warning)
        member.announce(warnings=tuple(it for it in self.all if not it.cause.startswith("host.")))
        return (report for header in headers for report in header.non_finite)
