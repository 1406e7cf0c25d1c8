"""What the ranks have reported of numbers that are not finite."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from unhang.collect.live import messages, placement
from unhang.collect.live.peer import Peer
from unhang.collect.live.roles import Part
from unhang.evidence.frames import own_part, owner_of
from unhang.evidence.timing import NonFinite


def reports(parts: Mapping[Peer, Part]) -> Iterator[NonFinite]:
    for peer, part in parts.items():
        rank, host = part.rank or 0, placement.host_name()
        if told := peer.told.get("non-finite"):
            frames = own_part(messages.stack(told["frames"]))
            place = next((it for it in reversed(frames) if owner_of(it.file) == "user"), None)
            keys = tuple(map(messages.key_from, told["keys"]))
            step, what, *counts = (told[n] for n in ("step", "what", "batches", "optimizers"))
            yield NonFinite(rank, step, what, host, peer.pid, place, keys, *counts)
        elif told := peer.told.get("saved non-finite"):
            yield NonFinite(rank, told["step"], "save")
