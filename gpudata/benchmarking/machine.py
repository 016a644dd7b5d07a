"""What the machine is, and what this process takes from it. Outside Linux, some of it is unknown."""

import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpudata.loading.stats import Record
from gpudata.version import VERSION
from indexers.base.tasks import usable_cores

_PACKAGES = ("numpy", "numba", "simplejpeg", "pillow")
_FRAMEWORKS = ("cupy", "torch", "jax", "tensorflow")


def hardware(device: str | None) -> Record:
    return {
        "system": platform.platform(),
        "cpu": _entry("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": usable_cores(),
        "memory_bytes": memory_bytes(),
        "gpu": _gpu_name(int(device.removeprefix("cuda:"))) if device and device != "cpu" else None,
    }


def versions() -> dict[str, str]:
    import importlib.metadata

    found = {"python": platform.python_version(), "gpudata": VERSION}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found | {
        name: str(getattr(sys.modules[name], "__version__", "")) for name in _FRAMEWORKS if name in sys.modules
    }


def memory_bytes() -> int:
    """The machine's, or its container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def storage_bytes() -> int | None:
    """How much this process has read that the page cache did not hold."""
    text = _entry("/proc/self/io", "read_bytes")
    return int(text) if text else None


def family_cpu_seconds() -> float:
    """The CPU time of this process and its children, such as a DataLoader's workers, whether they live or not."""
    ended, ticks = os.times(), 0
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                ticks += sum(map(int, Path("/proc", child, "stat").read_text().rpartition(")")[2].split()[11:15]))
    return time.process_time() + ended.children_user + ended.children_system + ticks / os.sysconf("SC_CLK_TCK")


def queued_seconds() -> float:
    """How long this process's threads have been ready to run and had no core."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def compile_seconds() -> float:
    """How long this process has spent compiling."""
    compiled = sys.modules.get("indexers.base.jit")
    return float(compiled.COMPILATIONS.seconds) if compiled else 0.0


def _gpu_name(number: int) -> str | None:
    with suppress(KeyError, AttributeError):
        return str(sys.modules["cupy"].cuda.runtime.getDeviceProperties(number)["name"].decode())
    return None


def _entry(path: str, key: str) -> str | None:
    with suppress(OSError), open(path) as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), None)
    return None
