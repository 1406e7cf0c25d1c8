"""The job's source: its lines, and the branches that lead to them."""

from unhang.collect.source.facts import added_to
from unhang.collect.source.files import line, lines, remember_cell

__all__ = ["added_to", "line", "lines", "remember_cell"]
