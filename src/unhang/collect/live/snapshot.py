"""Takes a snapshot of a running job without making its caller wait.

First the probes are asked. The rest is read in a thread: /proc, py-spy and the job's source.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from unhang.collect import source
from unhang.collect.background import Background
from unhang.collect.live.peer import Body, Peer
from unhang.collect.live.reading import Reading, Snapshot
from unhang.evidence.facts import Evidence, Progress
from unhang.probe import layout

_ANSWER_S, _LONGEST_ANSWER_S, _READING_S = 0.75, 2, 10
LONGEST_S = _LONGEST_ANSWER_S + 2 * _READING_S
_LATE = "What /proc says of the job could not be read in time."
_STACKS_LATE = "The stacks of the processes that do not answer could not be read in time."

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Request:
    from_outside: bool = False  # Read the stacks of those that do not answer, too.
    will_kill: bool = False  # The job is about to be ended, so a signal can do it no harm.


class Readers:
    """py-spy has a thread of its own, so that it cannot keep the next snapshot from /proc."""

    def __init__(self) -> None:
        self.of_proc, self.of_stacks = Background(most_waiting=1), Background(most_waiting=1)


class PendingSnapshot:
    def __init__(
        self,
        request: Request,
        peers: list[Peer],
        evidence: Callable[[set[Peer]], Evidence],
        readers: Readers,
        held: set[int],
    ) -> None:
        """`evidence` gives what is known without threads, given the peers that have answered."""
        self._earlier = {peer: peer.told.get("threads") for peer in peers}
        self._unasked, self._held = set(peers), held
        self._steps = self._take(request, evidence, readers)

    def poll(self) -> Snapshot | None:
        return next(self._steps)

    def _take(
        self, request: Request, evidence: Callable[[set[Peer]], Evidence], readers: Readers
    ) -> Iterator[Snapshot | None]:
        began_at = time.monotonic()
        while not self._have_answered(time.monotonic() - began_at):
            yield None
        answers = self._answers()
        known = evidence(set(answers))
        reading = Reading(known, list(self._earlier), answers, self._held)
        taken = yield from _outcome(readers.of_proc.submit(reading.read))
        if not isinstance(taken, Snapshot):  # A failure of ours must not pass for a stall.
            reason = f"A snapshot of the job failed ({taken!r})." if taken else _LATE
            unseen = dataclasses.replace(known, progress=Progress("unobservable", doing=reason))
            taken = Snapshot(unseen, at=time.monotonic())
        elif request.from_outside and reading.silent():
            taken = yield from _with_stacks(taken, reading, request, readers.of_stacks)
        records = (process.communication for process in known.processes)
        if request.from_outside or any(record and record.pending for record in records):
            taken = yield from _with_source(taken, readers.of_proc)
        yield taken

    def _answers(self) -> dict[Peer, Body]:
        latest = ((peer, peer.told.get("threads")) for peer in self._earlier)
        return {peer: body for peer, body in latest if body and body is not self._earlier[peer]}

    def _have_answered(self, waited: float) -> bool:
        """One that still owes an answer is asked once it has given that."""
        for peer in [peer for peer in self._unasked if not peer.unanswered]:
            peer.ask(layout.SNAPSHOT)
            self._unasked.remove(peer)
        answers = self._answers()
        able = (peer for peer in self._earlier if peer.connection and "answering" in peer.told)
        awaited = [peer for peer in able if peer not in answers]
        is_coming = waited < _ANSWER_S or any(peer.is_about_to_answer() for peer in awaited)
        owes_more = any(body.get("has_gpu") and not peer.gpu for peer, body in answers.items())
        return not (((awaited and is_coming) or owes_more) and waited < _LONGEST_ANSWER_S)


def _outcome(future: Future[_Result]) -> Generator[None, None, _Result | BaseException | None]:
    """Its result or its error, or None if it is late."""
    deadline = time.monotonic() + _READING_S
    while not future.done() and time.monotonic() < deadline:
        yield None
    return (
        None if future.cancelled() or not future.done() else future.exception() or future.result()
    )


def _with_stacks(
    taken: Snapshot, reading: Reading, request: Request, reader: Background
) -> Generator[None, None, Snapshot]:
    evidence = yield from _outcome(reader.submit(lambda: reading.from_outside(request.will_kill)))
    if not isinstance(evidence, Evidence):
        limits = (*taken.evidence.limits, _STACKS_LATE)
        evidence = dataclasses.replace(taken.evidence, limits=limits)
    return dataclasses.replace(taken, evidence=evidence)


def _with_source(taken: Snapshot, reader: Background) -> Generator[None, None, Snapshot]:
    evidence = yield from _outcome(reader.submit(lambda: source.added_to(taken.evidence)))
    return (
        dataclasses.replace(taken, evidence=evidence) if isinstance(evidence, Evidence) else taken
    )
