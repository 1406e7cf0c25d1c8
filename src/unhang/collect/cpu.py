"""Whether a process's threads get the CPUs that they ask for."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

from unhang.collect import host, procfs
from unhang.evidence.timing import Cpu

_BUSY = 0.1  # Of its time, a thread that counts runs or is ready to.
_PERIODS = re.compile(r"^nr_periods (\d+)\nnr_throttled (\d+)$", re.M)


def folders_of(pid: int) -> list[Path]:
    cgroups, mounts = procfs.read(f"/proc/{pid}/cgroup"), procfs.read("/proc/self/mountinfo")
    return list(host.cgroup_folders("cpu", cgroups, mounts))


def quota(folder: Path) -> float:
    """In CPUs."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    words = " ".join(procfs.read(f"{folder}/{name}") for name in names).split()
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdecimal() else math.inf


class CpuWatch:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._quota, self._folder = min(
            ((quota(folder), str(folder)) for folder in folders_of(pid)), default=(math.inf, "")
        )
        self._names: dict[int, str] = {}
        self._times, self._periods = self._read_times(), self._read_periods()

    def since_last(self, seconds: float) -> Cpu:
        before, self._times = self._times, self._read_times()
        earlier, self._periods = self._periods, self._read_periods()
        spent = [
            (now[0] - before[tid][0], now[1] - before[tid][1])
            for tid, now in self._times.items()
            if tid in before
        ]
        busy = [times for times in spent if sum(times) > _BUSY * seconds]
        periods, throttled = (now - then for now, then in zip(self._periods, earlier, strict=True))
        cpus = self._quota
        with contextlib.suppress(OSError):
            cpus = min(cpus, len(os.sched_getaffinity(self._pid)))
        running_s, waiting_s = (sum(times[n] for times in busy) for n in (0, 1))
        return Cpu(len(busy), cpus, running_s, waiting_s, throttled / max(periods, 1))

    def _read_times(self) -> dict[int, tuple[float, float]]:
        """OpenMP's threads bear the main thread's name. Those of Gloo and NCCL have their own."""
        task, found = f"/proc/{self._pid}/task", {}
        self._names = {
            tid: self._names.get(tid) or procfs.read(f"{task}/{tid}/comm")
            for tid in procfs.tids(self._pid)
        }
        for tid, name in self._names.items():
            is_alike = name == self._names.get(self._pid)
            if is_alike and (words := procfs.read(f"{task}/{tid}/schedstat").split()):
                found[tid] = int(words[0]) / 1e9, int(words[1]) / 1e9
        return found

    def _read_periods(self) -> tuple[int, int]:
        is_limited = self._quota < math.inf
        match = is_limited and _PERIODS.search(procfs.read(f"{self._folder}/cpu.stat"))
        return (int(match[1]), int(match[2])) if match else (0, 0)
