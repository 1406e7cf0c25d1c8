"""IPython's private record of its cells."""

from __future__ import annotations

import sys

_CELLS = 50


def earlier_cells() -> list[tuple[str, int]]:
    """The file name and number of the latest that have been compiled."""
    return list(sys.modules["IPython"].get_ipython().compile._filename_map.items())[-_CELLS:]
