"""The machine's limits, against the size of the job."""

from __future__ import annotations

import errno
import math
import os
import resource
import shutil
import socket
import tempfile
from concurrent.futures import Future, wait
from dataclasses import dataclass
from threading import Thread

import psutil

from unhang.collect import cpu, host
from unhang.diagnose.wording import size
from unhang.doctor.check import Check, judged, unfinished

_MB, _GB = 1 << 20, 1 << 30
_RANK_BYTES, _WORKER_BYTES = 400 * _MB, 100 * _MB  # With torch imported, and before any data.
_THREADS_A_RANK, _THREADS_A_WORKER = 32, 4
_RESOLVING_S = 2


@dataclass(frozen=True)
class Plan:
    ranks: int
    workers: int  # For each rank.
    port: str | None  # None under a launcher, which has taken it.

    @property
    def processes(self) -> int:
        return self.ranks * (1 + self.workers)

    def __str__(self) -> str:
        return f"{self.ranks} x {self.workers} workers"


def checks(plan: Plan) -> list[Check]:
    facts = host.HostWatch().facts()
    return [
        _shm(plan),
        _descriptors(),
        _tasks(plan, facts.task_limit),
        _locked_memory(),
        _memory(plan, facts.memory_limit),
        _cpus(plan),
        _disk(),
        _host_name(),
        _port(plan.port),
    ]


def _soft_limit(kind: int) -> float:
    limit = resource.getrlimit(kind)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _shm(plan: Plan) -> Check:
    try:
        usage = shutil.disk_usage("/dev/shm")
        with tempfile.TemporaryFile(dir="/dev/shm"):
            free, detail = usage.free, f"{size(usage.free)} free of {size(usage.total)}"
    except OSError as error:
        free, detail = 0, f"it cannot be used: {error.strerror}"
    fix = "Give it 8 GB (`--shm-size=8g`, or a Memory emptyDir), or use `unhang run --heal`."
    is_tight = free < max(_GB, plan.ranks * plan.workers * 128 * _MB)
    return judged(
        "/dev/shm", "host.shm-exhausted", detail, fix, fail=free <= 64 * _MB, warn=is_tight
    )


def _descriptors() -> Check:
    limit = _soft_limit(resource.RLIMIT_NOFILE)
    fix = "Raise it with `ulimit -n 65536`: each tensor from a worker holds one."
    return judged(
        "descriptors",
        "host.fd-exhausted",
        f"the limit is {limit}",
        fix,
        fail=limit < 1024,
        warn=limit < 4096,
    )


def _tasks(plan: Plan, cgroup_limit: int | None) -> Check:
    limit = min(_soft_limit(resource.RLIMIT_NPROC), cgroup_limit or math.inf)
    needed = plan.ranks * (_THREADS_A_RANK + plan.workers * _THREADS_A_WORKER)
    detail = (
        "no limit" if limit == math.inf else f"the limit is {limit}; {plan} take about {needed}"
    )
    fix = "Raise `ulimit -u` or the container's `--pids-limit`, or use fewer workers."
    return judged(
        "processes", "host.thread-limit", detail, fix, fail=limit < needed, warn=limit < 4 * needed
    )


def _locked_memory() -> Check:
    limit, has_rdma = _soft_limit(resource.RLIMIT_MEMLOCK), os.path.isdir("/dev/infiniband")
    detail = "no limit" if limit == math.inf else f"the limit is {size(int(limit))}"
    detail += "" if has_rdma or limit == math.inf else ", which matters only with InfiniBand"
    fix = "Lift it with `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`."
    return judged("locked memory", "network.transport", detail, fix, fail=has_rdma and limit < _GB)


def _memory(plan: Plan, cgroup_limit: int | None) -> Check:
    room = min(psutil.virtual_memory().available, cgroup_limit or 1 << 62)
    needed = plan.ranks * (_RANK_BYTES + plan.workers * _WORKER_BYTES)
    whose = "the cgroup's limit" if room == cgroup_limit else "available"
    detail = f"{size(room)} ({whose}); {plan} take about {size(needed)} before any data"
    fix = "Ask for more memory, or use fewer workers."
    return judged(
        "memory", "host.out-of-memory", detail, fix, fail=room < needed, warn=room < 3 * needed
    )


def _cpus(plan: Plan) -> Check:
    cpus: float = len(os.sched_getaffinity(0))
    cpus = min([cpus, *map(cpu.quota, cpu.folders_of(os.getpid()))])
    detail = f"{cpus:g} for {plan.processes} processes ({plan})"
    fitting = max(int(cpus / plan.ranks), 1)
    fix = f"Ask for more (`--cpus-per-task`), or set num_workers={fitting}."
    return judged(
        "CPUs", "loader.worker-hang", detail, fix, warn=cpus < plan.ranks * max(plan.workers, 1)
    )


def _disk() -> Check:
    free = {}
    for folder in (".", os.environ.get("TMPDIR", "/tmp")):
        try:
            free[os.path.abspath(folder)] = shutil.disk_usage(folder).free
        except OSError:
            free[folder] = 0
    fullest = min(free, key=free.__getitem__)
    fix = "Make room there, or point TMPDIR and the checkpoints elsewhere."
    least, detail = free[fullest], f"{size(free[fullest])} free in {fullest}"
    return judged(
        "disk", "host.disk-full", detail, fix, fail=least < 100 * _MB, warn=least < 5 * _GB
    )


def _host_name() -> Check:
    own, master = socket.gethostname(), os.environ.get("MASTER_ADDR")
    lookups = {name: _resolved(name) for name in filter(None, (own, master))}
    wait(lookups.values(), _RESOLVING_S)
    if late := [name for name, lookup in lookups.items() if not lookup.done()]:
        detail = f"looking up {' and '.join(late)} did not finish in {_RESOLVING_S} s"
        return unfinished("host name", detail, "Try `getent hosts` on it, or put it in /etc/hosts.")
    return _addresses({name: lookup.result() for name, lookup in lookups.items()}, own, master)


def _addresses(addresses: dict[str, str], own: str, master: str | None) -> Check:
    detail = "; ".join(
        f"{n} is {a}" if a else f"{n} does not resolve" for n, a in addresses.items()
    )
    is_remote = master and not addresses[master].startswith(("127.", "::1"))
    is_loopback = addresses[own].startswith("127.") and "GLOO_SOCKET_IFNAME" not in os.environ
    fix = "Give the name its real address in /etc/hosts, or set GLOO_SOCKET_IFNAME and MASTER_ADDR."
    fail, warn = master and not addresses[master], not addresses[own] or (is_remote and is_loopback)
    return judged("host name", "network.rendezvous", detail, fix, fail=fail, warn=warn)


def _resolved(name: str) -> Future[str]:
    """In a thread that nobody waits for: a dead name server takes half a minute."""
    address: Future[str] = Future()

    def resolve() -> None:
        try:
            found = sorted(socket.getaddrinfo(name, None), key=lambda entry: entry[0])
            address.set_result(str(found[0][4][0]))
        except (OSError, ValueError):
            address.set_result("")

    Thread(target=resolve, daemon=True).start()
    return address


def _port(port: str | None) -> Check:
    if port is None:
        return Check("port", "network.port-in-use", "skip", "the launcher has it")
    if not (port.isdecimal() and int(port) < 1 << 16):
        return Check(
            "port", "network.rendezvous", "fail", f"MASTER_PORT is {port!r}", "Set it to a number."
        )
    try:
        with socket.create_server(("", int(port))):
            problem = ""
    except OSError as error:
        problem = "in use" if error.errno == errno.EADDRINUSE else f"refused: {error.strerror}"
    fix = "Pick another with `--master-port`, or see who has it with `ss -ltnp`."
    return judged(
        "port", "network.port-in-use", f"{port} is {problem or 'free'}", fix, fail=problem
    )
