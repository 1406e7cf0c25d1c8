"""The part of a snapshot that may block: it reads /proc and the job's source, and runs py-spy."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from dataclasses import dataclass, field

import psutil

from unhang.collect import procfs, usage
from unhang.collect.live import forks, messages, stacks, starts
from unhang.collect.live.edges import Edges, Member
from unhang.collect.live.peer import Body, Peer
from unhang.evidence import graph
from unhang.evidence.facts import Evidence, Process, Thread
from unhang.evidence.usage import Usage
from unhang.probe import layout

_MOST_PROGRAMS = 256
_NO_STACK = (
    "The stack of {} could not be read: it does not answer, and py-spy was denied or failed."
)


@dataclass(frozen=True)
class Snapshot:
    evidence: Evidence
    usage: dict[int, Usage] = field(default_factory=dict)  # By pid, of those that are waited for.
    at: float = 0.0


class Reading:
    def __init__(
        self, known: Evidence, peers: list[Peer], answers: dict[Peer, Body], held: set[int]
    ) -> None:
        """`held` are the pids of the standby."""
        self._known, self._held = known, held
        self._peers = {peer.pid: peer for peer in peers}
        self._members = {
            peer.pid: Member(
                process,
                tuple(peer.ancestors),
                answers.get(peer),
                is_child="child" in peer.told,
                is_pooled=peer.told.get("child", {}).get("is_pooled", False),
                polled=messages.polled_children(peer),
            )
            for process in known.processes
            if not process.ending and (peer := self._peers.get(process.pid or 0))
        }
        self._edges = Edges(self._members)
        self._processes: dict[int, Process] = {}
        self._awaited: list[int] = []

    def read(self) -> Snapshot:
        self._members.update(self._programs())
        for pid, member in self._members.items():
            peer = self._peers.get(pid)
            self._set_threads(pid, stacks.answered(pid, member.answer, peer))
        self._awaited = self._find_awaited()
        return Snapshot(self._evidence(), self._usage(self._awaited), time.monotonic())

    def silent(self) -> list[Peer]:
        """Those that matter and have not answered, the ranks first."""
        order = {"rank": 0, "worker": 1, "helper": 2, "launcher": 3}
        found = [
            (order[member.process.role], pid)
            for pid, member in self._members.items()
            if member.answer is None and pid in self._peers
            if member.process.role != "helper" or pid in self._awaited
        ]
        return [self._peers[pid] for _, pid in sorted(found)]

    def from_outside(self, will_kill: bool) -> Evidence:
        read = stacks.unanswered(self.silent(), will_kill)
        for pid, threads in read.items():
            self._set_threads(pid, threads)
        unread = [
            f"pid {pid}" for pid, threads in read.items() if threads and not threads[0].frames
        ]
        return self._evidence(*([_NO_STACK.format(", ".join(unread[:4]))] if unread else []))

    def _evidence(self, *limits: str) -> Evidence:
        known = self._known
        probed = [p if p.ending else self._processes.get(p.pid or 0, p) for p in known.processes]
        programs = [self._processes[pid] for pid in self._awaited if pid not in self._peers]
        answers = {pid: member.answer for pid, member in self._members.items() if member.answer}
        processes = starts.added_to((*probed, *programs), answers)
        return dataclasses.replace(known, processes=processes, limits=(*known.limits, *limits))

    def _programs(self) -> dict[int, Member]:
        """The job's processes that have no probe."""
        found = {}
        apart = {*self._peers, *self._held, *(p for h in self._held for p in procfs.descendants(h))}
        pids = (it.pid for it in procfs.job_processes() if it.pid not in apart)
        others = [pid for pid in pids if (known := procfs.status(pid)) and not known.dying]
        for pid in others[:_MOST_PROGRAMS]:
            status, ancestors = procfs.status(pid), tuple(procfs.ancestors(pid))
            above = (self._members[each].process for each in ancestors if each in self._members)
            parent = next(above, Process(host=next((p.host for p in self._known.processes), None)))
            with contextlib.suppress(psutil.Error):
                process = Process(
                    "helper",
                    parent.rank,
                    pid=pid,
                    owner=parent.owner or parent.pid,
                    host=parent.host,
                    stopped=status is not None and status.state in "Tt",
                    began_at=psutil.Process(pid).create_time(),
                    seen_at=time.time(),
                    program=procfs.program(pid),
                )
                found[pid] = Member(process, ancestors)
        return found

    def _set_threads(self, pid: int, threads: tuple[Thread, ...]) -> None:
        peer = self._peers.get(pid)
        self._processes[pid] = dataclasses.replace(
            self._members[pid].process,
            threads=self._edges.added_to(pid, threads),
            lost_threads=stacks.lost_at_fork(peer, threads) if peer else (),
        )
        if peer and "worker" in peer.told and threads:
            process = self._processes[pid]
            shared = forks.awaited(peer, self._awaited_tcp(pid), graph.main_thread(process).frames)
            self._processes[pid] = dataclasses.replace(process, shared=shared or process.shared)

    def _awaited_tcp(self, pid: int) -> list[str]:
        blocked = self._edges.blocked.get((pid, pid))
        links = [self._edges.links(pid).get(n, "") for n in blocked.descriptors] if blocked else []
        inodes = {link: inode for link in links if (inode := procfs.socket_inode(link))}
        return [link for link, inode in inodes.items() if inode in self._edges.connections()]

    def _find_awaited(self) -> list[int]:
        processes = list(self._processes.values())
        if not graph.subjects(processes):
            return list(self._processes)
        nodes = graph.ThreadGraph(processes).awaited()
        return list(dict.fromkeys(node.process.pid for node in nodes if node.process.pid))

    def _usage(self, pids: list[int]) -> dict[int, Usage]:
        links = self._edges.links
        outputs = {links(pid).get(n, "") for pid in pids for n in (1, 2) if pid in self._peers}
        return {pid: self._usage_of(pid, outputs | {links(pid).get(2, "")}) for pid in pids}

    def _usage_of(self, pid: int, outputs: set[str]) -> Usage:
        links, answer = self._edges.links(pid), self._members[pid].answer or {}
        found = usage.read(pid, links, outputs, self._edges.connections())
        blocked = {tid: on for (owner, tid), on in self._edges.blocked.items() if owner == pid}

        def sockets_in(descriptors: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(filter(None, (procfs.socket_inode(links.get(n, "")) for n in descriptors)))

        return dataclasses.replace(
            found,
            threads=messages.with_counts(found.threads, answer),
            awaited_sockets={tid: sockets_in(on.descriptors) for tid, on in blocked.items()},
            syncing=tuple(tid for tid, on in blocked.items() if on.is_syncing),
            modules=self._peers[pid].slots[layout.IMPORTS] if pid in self._peers else 0,
            bars=tuple(answer.get("bars", ())),
            has_answered=bool(answer),
        )
