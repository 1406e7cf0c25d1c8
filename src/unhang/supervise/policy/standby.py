"""What to start ahead for the next attempt, going by what this one has started and imported."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Report = Mapping[str, Any]  # As the probe has sent it.


@dataclass(frozen=True)
class Interpreter:
    """A launcher or a rank."""

    launch: Report
    imports: tuple[Report, ...] = ()
    children: tuple[Interpreter, ...] = ()

    def with_descendants(self) -> Iterator[Interpreter]:
        yield self
        for child in self.children:
            yield from child.with_descendants()


def is_the_command(root: Interpreter, words: Sequence[str], path: str) -> bool:
    """False if a shell or the like went before it. `path` is where the command was found."""
    arguments = list(root.launch["arguments"])
    return arguments == list(words) or arguments[1:][-len(words) :] == [path, *words[1:]]


def plan(root: Interpreter, refused: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """What the root is given, and by module why the imports stop there.

    `refused` holds the modules that an earlier standby could not import ahead.
    """
    programs = {each["program"] for it in root.with_descendants() for each in it.imports}
    obstacles: dict[str, str] = {}

    def can_go_ahead(report: Report) -> bool:
        name = report["name"]
        is_the_program = name.partition(".")[0] in programs
        reason = report["obstacle"] or refused.get(name) or is_the_program * "it is the job's own"
        if reason:
            obstacles[name] = reason
        return not reason

    def plan_of(it: Interpreter) -> dict[str, Any]:
        imports = [dict(each) for each in itertools.takewhile(can_go_ahead, it.imports)]
        return {**it.launch, "imports": imports, "children": list(map(plan_of, it.children))}

    return plan_of(root), obstacles


def memory_needed(root: Interpreter) -> int:
    return sum(each["bytes"] for it in root.with_descendants() for each in it.imports)
