"""A running job on this host: whether its counters move, and the evidence when they do not."""

from __future__ import annotations

import dataclasses
import sys
import time

from unhang.collect import procfs, saves, source
from unhang.collect.background import Background
from unhang.collect.live import forks, messages, placement, roles
from unhang.collect.live.hub import Hub
from unhang.collect.live.peer import Peer
from unhang.collect.live.roles import Part
from unhang.collect.live.snapshot import PendingSnapshot, Readers, Request
from unhang.evidence.facts import Evidence, Host, Key, Process
from unhang.probe import layout

_SET_UP_COLLECTIVES = 12  # Each counts twice: when it is entered, and when it is done.
_DISKS_S = 0.5


class LiveJob:
    def __init__(self) -> None:
        self.hub = Hub()
        self.parts: dict[Peer, Part] = {}
        self._hostname = placement.host_name()
        self._counters: dict[Peer, bytes] = {}
        self._stepped_at: dict[Peer, float] = {}
        self._sampled_at = 0.0
        self._readers, self._disks = Readers(), Background()
        self._memory = forks.MemoryWatch()

    def tick(self) -> tuple[bool, bool]:
        """Whether any counter has moved since the last tick, and whether a step or batch."""
        self._refresh()
        self._forget_outdated()
        if time.monotonic() - self._sampled_at >= 1:
            self._sampled_at = time.monotonic()
            self.hub.host.sample()
            for peer in self.subjects():
                peer.count_descriptors()
        self._memory.sample(self.parts, time.monotonic())
        before, steps = self._counters, slice(0, 8 * layout.SAMPLES)
        self._counters = {peer: peer.map[: 8 * layout.PROGRESS_END] for peer in self.parts}
        moved = [p for p in self.parts if before.get(p) != self._counters[p] and self._counts(p)]
        stepped = [p for p in moved if p in before and before[p][steps] != self._counters[p][steps]]
        for peer in moved:
            peer.progressed_at = time.time()
        self._stepped_at.update(dict.fromkeys(stepped, time.time()))
        leaving = [peer for peer in self.subjects() if peer.is_busy_shutting_down()]
        return bool(moved or leaving), bool(stepped)

    def _refresh(self) -> None:
        self.hub.refresh()
        newcomers = self._of_a_newer_attempt()
        self.parts = roles.assign([peer for peer in self.hub.peers if peer not in newcomers])

    def _forget_outdated(self) -> None:
        silent = [peer for peer in self.hub.peers if not peer.alive and "hello" not in peer.told]
        self.hub.forget(roles.outdated(self.parts) + silent)
        self.parts = {peer: part for peer, part in self.parts.items() if peer in self.hub.peers}
        self._stepped_at = {p: at for p, at in self._stepped_at.items() if p in self.parts}

    def _counts(self, peer: Peer) -> bool:
        """Not the mere start of a helper or worker: a stuck rank may start one after another."""
        role = self.parts[peer].role
        is_short_lived = role == "helper" or (role == "worker" and peer.told["hello"]["forked"])
        return any(peer.slots[: layout.IMPORTS]) or not is_short_lived

    def _of_a_newer_attempt(self) -> list[Peer]:
        ranks = (peer for peer, part in self.parts.items() if part.role == "rank")
        newest = {tuple(peer.ancestors[:1]): roles.restarts_of(peer)[0] for peer in ranks}
        return [
            peer
            for peer in self.hub.peers
            if "hello" in peer.told
            and roles.restarts_of(peer)[0] > newest.get(tuple(peer.ancestors[:1]), sys.maxsize)
        ]

    def has_been_restarted(self) -> bool:
        """By torchrun. Its new ranks stay out of sight until `leave_attempt`."""
        return bool(self._of_a_newer_attempt())

    def agent_would_restart(self) -> bool:
        counts = [roles.restarts_of(peer) for peer, part in self.parts.items() if part.trains]
        return bool(counts) and all(done < most for done, most in counts)

    @property
    def ranks(self) -> tuple[int, ...]:
        ranks = {part.rank for part in self.parts.values() if part.role == "rank"}
        return tuple(sorted(rank for rank in ranks if rank is not None))

    def steps(self) -> dict[int | None, int]:
        """Each rank's steps or, if it has no optimiser, its batches."""
        slots = (
            (part.rank, peer.slots) for peer, part in self.parts.items() if part.role == "rank"
        )
        return {rank: own[layout.STEPS] or own[layout.BATCHES] for rank, own in slots}

    def has_worked(self) -> bool:
        counts = (peer.slots[layout.COLLECTIVES] for peer in self.parts)
        return any(self.steps().values()) or max(counts, default=0) > _SET_UP_COLLECTIVES

    def saved(self) -> tuple[float, int] | None:
        """The time and step of this attempt's last checkpoint."""
        save = self.hub.checkpoints.last
        return (save.at, save.steps) if save else None

    def hold_store(self) -> None:
        """Ask whoever hosts the store to linger if it fails, so that other nodes can learn why."""
        told = [roles.variables(peer) for peer, part in self.parts.items() if part.trains]
        has_agent = any(own.get("TORCHELASTIC_USE_AGENT_STORE") == "True" for own in told)
        for peer, part in self.parts.items():
            is_host = (
                part.role == "launcher" if has_agent else (part.role, part.rank) == ("rank", 0)
            )
            if is_host and "holding" not in peer.told:
                peer.ask(layout.HOLD)

    def leave_attempt(self) -> None:
        newcomers = self._of_a_newer_attempt()
        going_on = [p for p, part in self.parts.items() if part.role == "launcher" and p.alive]
        self.hub.forget(
            [p for p in self.hub.peers if "hello" in p.told and p not in (*newcomers, *going_on)]
        )
        self.hub.checkpoints.next_attempt(staying=set(self.hub.peers))
        self.parts, self._counters = {}, {}

    @property
    def skipped(self) -> tuple[Key, ...]:
        return tuple(map(messages.key_from, self.hub.skipped))

    def subjects(self) -> list[Peer]:
        """The live ranks; before and after them, whatever launches them."""
        for role in ("rank", "launcher"):
            if found := [p for p, part in self.parts.items() if part.role == role and p.alive]:
                return found
        return []

    def has_failures(self) -> bool:
        """A cheap test of whether `evidence` could show a failure."""
        ranks = (peer for peer, part in self.parts.items() if part.trains)
        return any(not peer.alive or peer.told.get("exiting", {}).get("error") for peer in ranks)

    def start_snapshot(self, request: Request) -> PendingSnapshot:
        def evidence(answered: set[Peer]) -> Evidence:
            self._refresh()  # An answer may have told us a rank.
            return self.evidence(answered)

        live = [peer for peer in self.parts if peer.alive]
        return PendingSnapshot(request, live, evidence, self._readers, self.hub.held_pids())

    def evidence(self, answered: set[Peer] | None = None) -> Evidence:
        """What is known without threads: enough to explain a death."""
        told = {peer for peer in self.parts if peer.told.get("exiting", {}).get("error")}
        told |= {peer for peer in self.parts if peer.has_given_record and answered is None}
        ranks = [peer for peer, part in self.parts.items() if part.role == "rank"]
        known = Evidence(
            processes=tuple(
                self._process(peer, part, peer in told or peer in (answered or ()))
                for peer, part in self.parts.items()
                if not (peer.is_replaced or (peer.is_dismissed and not peer.errors))
            ),
            world_size=max(filter(None, map(placement.world_size, ranks)), default=None),
            groups={name: m for peer in ranks for name, m in messages.groups(peer).items()},
            host=self._host(ranks),
            skipped=self.skipped,
            limits=(*self.hub.limits, *messages.gpu_limits(answered or ())),
        )
        return source.added_to(known) if answered is None and self.has_failures() else known

    def host(self) -> Host:
        """The free space of a mount that hangs is not known."""
        return self._disks.result(self.hub.host.facts, _DISKS_S, Host())

    def _host(self, ranks: list[Peer]) -> Host:
        host, told = self.host(), (peer.told.get("versions", {}) for peer in ranks)
        versions = {name: text for own in told for name, text in own.items() if name != "at"}
        return dataclasses.replace(host, environment={**host.environment, **versions})

    def _process(self, peer: Peer, part: Part, has_told_collectives: bool) -> Process:
        told, status = peer.told, procfs.status(peer.pid) if peer.alive else None
        unread = told.get("unread")
        oom, ooms = messages.gpu_oom(peer)
        return Process(
            role=part.role,
            rank=part.rank,
            worker=peer.worker_id,
            pid=peer.pid,
            owner=part.owner.pid if part.owner else None,
            host=self._hostname,
            trains=part.trains,
            backend=told.get("joined", {}).get("backend"),
            steps=peer.slots[layout.STEPS] or None,
            stopped=status is not None and status.state in "Tt",
            alarm_set=told.get("threads", {}).get("alarm", False),
            ignores_queues=told.get("threads", {}).get("ignores_queues", False),
            forked=told["hello"]["forked"],
            child_of=messages.child_of(peer),
            loading=messages.loading(peer.map),
            loaders=messages.loaders(peer),
            communication=messages.communication(peer) if has_told_collectives else None,
            errors=messages.errors(peer),
            began_at=peer.began_at,
            progressed_at=peer.progressed_at,
            stepped_at=self._stepped_at.get(peer),
            seen_at=time.time() if peer.alive else None,
            left_group_at=told.get("left", {}).get("at"),
            exiting_at=told.get("exiting", {}).get("at"),
            exit_call=messages.stack(peer.last_place),
            requested_code=told.get("exiting", {}).get("code"),
            ending=None if peer.is_dismissed else messages.ending(peer),
            descriptors=peer.descriptors[0],
            descriptor_limit=peer.descriptors[1],
            # It has closed our socket, or has become another program.
            program=procfs.program(peer.pid) if status and peer.connection is None else None,
            gpu_is_busy=has_told_collectives and peer.gpu.get("is_busy", False),
            gpu_oom=oom,
            gpu_ooms=ooms,
            joining=messages.joining(peer),
            first_failure=messages.first_failure(peer),
            shared=forks.shared(peer, part.owner),
            memory=self._memory.peak(peer),
            partial_save=saves.partial(tuple(unread["paths"]), unread["at"]) if unread else None,
            cells=dict(peer.cells),
            unused_parameters=tuple(told.get("unused", {}).get("names", ())),
            unforked_memory=told.get("unforked", {}).get("bytes", 0),
        )
