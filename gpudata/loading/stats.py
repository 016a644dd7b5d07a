"""`loader.stats()`: where a loader's time goes, and what each stage could deliver."""

import resource
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpudata.datasets.files import seek_points_of
from gpudata.loading.engine import Engine
from gpudata.runtime.meter import JPEG_PATH, Totals
from indexers.base.tasks import usable_cores

Record = dict[str, Any]


def loader_stats(engine: Engine) -> Record:
    """The figures that `Loader.stats` explains. They begin at the first batch, since the wait for it is start-up."""
    meter = engine.meter
    now = meter.totals()
    spent = now.since(meter.started or now)
    samples = spent.counts["samples"]
    return {
        "samples": now.counts["samples"],
        "samples_per_s": samples / spent.at if samples else None,
        "waiting_share": spent.seconds.get("wait", 0) / spent.at if samples else None,
        "wait_ms": wait_percentiles(meter.waits.copy()),
        **costs(spent, samples, engine.pipeline.workers.count),
        **upkeep(engine),
    }


def costs(spent: Totals, samples: int, threads: int) -> Record:
    """The figures for the stages and the CPU, over a stretch of time in which `samples` were delivered."""
    device = {name: seconds for name, seconds in spent.device_seconds.items() if seconds and samples}
    host = {
        name: seconds for name, seconds in spent.cpu_seconds.items() if samples and (seconds or spent.seconds.get(name))
    }
    stages = [stage(name.removeprefix("gpu_"), seconds / samples, None, threads) for name, seconds in device.items()]
    for name, cpu_seconds in host.items():
        seconds = spent.seconds.get(name, 0) - device.get(name, 0)
        stages.append(stage(name, seconds / samples, cpu_seconds / samples, threads))
    return {
        "stages": sorted(stages, key=_place_in_pipeline),
        "cpu_ms_per_sample": _per(1000 * sum(spent.cpu_seconds.values()), samples),
        "cores_used": _per(sum(spent.cpu_seconds.values()), spent.at),
        "cores": usable_cores(),
        "mb_per_s": _per(spent.counts["nbytes"] / 1e6, spent.at),
    }


def stage(name: str, seconds: float, cpu_seconds: float | None, threads: int) -> Record:
    """One stage's cost for a sample, and its capacity: the samples/s of all threads if they did nothing else."""
    seconds = max(seconds, cpu_seconds or 0)
    bound = seconds if cpu_seconds is None else max(seconds / threads, cpu_seconds / usable_cores())
    return {
        "name": name,
        "on": "device" if cpu_seconds is None else "host",
        "ms_per_sample": 1000 * seconds,
        "cpu_ms_per_sample": 1000 * (cpu_seconds or 0),
        "capacity": _per(1, bound),
    }


def upkeep(engine: Engine) -> Record:
    """The figures since the loader was made: lost samples, fall-backs and peak memory."""
    counts = engine.meter.totals().counts
    if unused := sum(points.tally.ordinary for points in seek_points_of(engine.dataset)):
        counts["seek_points_unused"] = unused  # by any loader of this dataset
    paths = {name.removeprefix(JPEG_PATH): counts.pop(name) for name in sorted(counts) if name.startswith(JPEG_PATH)}
    return {
        "skipped": counts["skipped"],
        "fallbacks": {name: count for name, count in counts.items() if name not in ("nbytes", "samples", "skipped")},
        "jpeg_paths": paths,
        "peak_host_bytes": peak_host_bytes(),
        "peak_device_bytes": engine.pipeline.device.memory()["device"],  # its pools never shrink
    }


def wait_percentiles(waits: Iterable[float]) -> Record:
    milliseconds = 1000 * np.fromiter(waits, float)
    median, p99 = np.percentile(milliseconds, [50, 99]).tolist() if milliseconds.size else (None, None)
    return {"median": median, "p99": p99}


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _per(amount: float, unit: float) -> float | None:
    return amount / unit if unit else None


def _place_in_pipeline(stage: Record) -> tuple[bool, int]:
    return stage["on"] == "device", {"read": 0, "copy": 0, "decode": 1, "augment": 2, "other": 4}.get(stage["name"], 3)
