"""Fills the page's template. Every value is escaped, and the page may load and run nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import jinja2

from unhang import __version__
from unhang.diagnose import code, wording
from unhang.diagnose.job import stack
from unhang.diagnose.verdict import Verdict
from unhang.evidence.facts import Evidence, Frame, Process, Stack
from unhang.evidence.text import printable, without_secrets
from unhang.report.page import chart, picture, timeline

_STACKS = 24


@dataclass(frozen=True)
class _Group:
    who: str
    is_culprit: bool
    where: str
    frames: list[tuple[Frame, bool]]  # With whether each is the user's own.


def render(verdict: Verdict, evidence: Evidence) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("unhang.report.page", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(without_secrets(value)) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("template.html").render(
        verdict=verdict,
        picture=picture.draw(verdict, evidence),
        layout=picture,
        chart=chart.draw(evidence.timeline),
        parts=chart.PARTS,
        timeline=timeline.draw(verdict, evidence),
        stacks=_stacks(verdict, evidence.before or evidence),
        environment=sorted(evidence.host.environment.items()),
        ranks=wording.ranks,
        file_name=code.file_name,
        version=__version__,
    )


def _stacks(verdict: Verdict, evidence: Evidence) -> list[_Group]:
    culprits = {(c.rank, c.worker, c.pid) for c in verdict.culprits}
    groups: dict[tuple[bool, str, Stack], list[Process]] = defaultdict(list)
    for process in evidence.processes:
        is_culprit = (process.rank, process.worker, process.pid) in culprits
        frames = stack(process) or next((error.frames for error in process.errors), ())
        if frames and (is_culprit or process.role == "rank"):
            groups[is_culprit, process.role, code.own_part(frames)].append(process)
    ordered = sorted(groups.items(), key=lambda item: (not item[0][0], -len(item[1])))
    return [
        _Group(
            wording.who(processes),
            is_culprit,
            wording.at(frames),
            [(f, f in code.user_frames(frames)) for f in frames],
        )
        for (is_culprit, _, frames), processes in ordered[:_STACKS]
    ]
