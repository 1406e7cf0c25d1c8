"""Writes docs/causes.md from the causes themselves: `make docs`."""

from __future__ import annotations

import re

from unhang.diagnose.causes import warning
from unhang.diagnose.causes.catalogue import CAUSES
from unhang.diagnose.causes.cause import Cause, Fix
from unhang.diagnose.specific.diagnosis import Diagnosis
from unhang.diagnose.specific.table import DIAGNOSES

_INTRODUCTION = """\
# Causes

Every verdict and warning names one of these. Where the evidence says more, it gives the fix of a
narrower case, with the job's own values for the words in capitals.
`make docs` writes this page from the code.
"""


def causes_page() -> str:
    causes = sorted([*CAUSES.values(), *warning.CAUSES], key=lambda cause: cause.id)
    return "\n".join([_INTRODUCTION, *map(_section, causes)])


def _section(cause: Cause) -> str:
    fixes = [f"- {_words(fix)}" for fix in cause.fixes]
    fixes += [f"- {setting.title()}: {_words(fix)}" for setting, fix in cause.fixes_in.items()]
    parts = [f"## {cause.id}", f"**Symptom.** {cause.symptom}", f"**Reason.** {cause.reason}"]
    parts += ["**Fix.**", "\n".join(fixes)] if fixes else []
    if rows := [_row(diagnosis) for diagnosis in DIAGNOSES if diagnosis.causes[0] is cause]:
        parts.append("\n".join(["| Case | What it is | Fix |", "|---|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def _row(diagnosis: Diagnosis) -> str:
    cells = diagnosis.name, _words(diagnosis.reason), " ".join(map(_words, diagnosis.fixes))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _words(fix: str | Fix) -> str:
    text = fix if isinstance(fix, str) else fix.text
    text = text.replace("{where}", "the line in the verdict").replace("{sample}", "the sample")
    return re.sub(r"\{(\w+)\}", lambda name: name[1].upper(), text)


if __name__ == "__main__":
    print(causes_page(), end="")
