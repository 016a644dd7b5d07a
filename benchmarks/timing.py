"""How a contestant times itself."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.environments import last_line
from benchmarks.workloads import THREADS, Batches, Figures, Folders, Trial

_LEAD_IN_SECONDS = 0.15


def window(batches: Batches, seconds: float, lead_in: bool = True) -> Figures:
    """The rate over about `seconds`, after a lead-in that uses up what was made ahead."""
    if lead_in:
        _consume(batches, min(seconds, _LEAD_IN_SECONDS))
    return _consume(batches, seconds)


def _consume(batches: Batches, seconds: float) -> Figures:
    # Threads that each make a batch deliver in bursts, so start and stop at the same point of a burst.
    start, samples = time.perf_counter(), 0
    while True:
        samples += sum(len(next(batches)[0]) for _ in range(THREADS))
        if (elapsed := time.perf_counter() - start) >= seconds:
            return {"seconds": elapsed, "samples": samples, "rate": samples / elapsed}


def stopwatch(batches: Iterable[Any], seconds: float = 0, step: Callable[[Any], object] = id) -> float:
    """The samples a second of a plain loop over whole epochs: one, or as many as fill `seconds`."""
    start, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - start < seconds:
        for batch in batches:
            step(batch)
            samples += len(batch["label"])
    return samples / (time.perf_counter() - start)


def job(folders: Folders, work: Callable[[Path], object], *, flush: bool = False) -> Trial:
    """Time `work`, which gets an empty folder. With `flush`, the time runs until its files are on the disk."""

    def trial() -> Figures:
        out = folders.scratch / "out"
        out.mkdir()
        start = time.perf_counter()
        work(out)
        for path in [*out.rglob("*"), out] if flush else []:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        elapsed = time.perf_counter() - start
        nbytes = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        shutil.rmtree(out)
        os.sync()  # so that the next contestant does not pay for the removal
        return {"seconds": elapsed, "rate": 1 / elapsed, "written_bytes": nbytes}

    return trial


def run_tool(name: str, *arguments: str | Path) -> str:
    """Run a command of this interpreter's environment, and give its output."""
    result = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, text=True)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        raise RuntimeError(f"{name} ended with status {result.returncode}: {last_line(result.stderr)}")
    return result.stdout
