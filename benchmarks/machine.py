"""The machine and its load, from Linux's /proc and /sys."""

import os
import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import THREADS


class Clocks(NamedTuple):
    """Seconds: on the wall, of CPU for one process group, and of CPU for anything at all on our cores."""

    wall: float
    group: float
    everyone: float


def keep_to_cores() -> None:
    """Confine this process and its children to THREADS cores, which are not twins of one core if that can be."""
    allowed = sorted(os.sched_getaffinity(0))
    siblings = {_siblings(cpu): cpu for cpu in reversed(allowed)}
    os.sched_setaffinity(0, sorted(siblings.values() if len(siblings) >= THREADS else allowed)[:THREADS])


def _siblings(cpu: int) -> str:
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)


def hardware() -> dict[str, Any]:
    cpus = os.sched_getaffinity(0)
    return {
        "cpu": _entries("/proc/cpuinfo").get("model name", platform.machine()),
        "cpus_used": len(cpus),
        "physical_cores_used": len(set(map(_siblings, cpus))),
        "cpus": os.cpu_count(),
        "memory_gb": round(_megabytes(_entries("/proc/meminfo")["MemTotal"]) / 1000),
        "system": f"{platform.system()} {platform.release().partition('-')[0]}",
    }


def clocks(group: int) -> Clocks:
    group_ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[2]) == group:
                group_ticks += sum(map(int, fields[11:15]))  # its own, and its finished children's
    ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    busy_columns = 1, 2, 3, 6, 7, 8  # all but idle and iowait; 8 is what the host of a virtual machine took
    all_ticks = sum(int(row[column]) for row in rows if row[0] in ours for column in busy_columns)
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    return Clocks(time.perf_counter(), group_ticks / ticks_per_second, all_ticks / ticks_per_second)


def resident_mb(process: int | str = "self", *, peak: bool = False) -> float:
    return _megabytes(_entries(f"/proc/{process}/status")["VmHWM" if peak else "VmRSS"])


def _entries(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _megabytes(kibibytes: str) -> float:
    return int(kibibytes.split()[0]) * 1024 / 1e6
