"""What can only be measured in a new process. Run as a module, this is that process."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import gpudata as gd
from benchmarks import workloads as w
from benchmarks.machine import resident_mb
from benchmarks.ours import picture_loader
from benchmarks.timing import job, run_tool
from benchmarks.workloads import Figures, Folders, Trial
from indexers.base.background import compile_in_foreground


def help_text(folders: Folders) -> Trial:
    return job(folders, lambda _: run_tool("gpudata", "--help"))


def first_batch(folders: Folders, cold: bool) -> Trial:
    """From before Python starts. With `cold`, there is neither an index nor a compiled kernel."""
    source = folders.data / w.PICTURES

    def trial() -> Figures:
        start = time.monotonic()
        empty = str(folders.scratch / str(start))
        caches = {"NUMBA_CACHE_DIR": empty, "GPUDATA_INDEX_DIR": empty} if cold else {}
        return {"seconds": _in_new_process(_first_batch, source, **caches)["at"] - start}

    if not cold:
        _in_new_process(_warm_up, source)
    return trial


def memory(folders: Folders) -> Trial:
    _in_new_process(_warm_up, folders.data / w.PICTURES)
    return lambda: _in_new_process(_memory, folders.data / w.PICTURES)


def opening(folders: Folders, source: str) -> Trial:
    _in_new_process(_opening, folders.data / source)
    return lambda: _in_new_process(_opening, folders.data / source)


def _in_new_process(probe: Callable[[Path], Figures], source: Path, **variables: str) -> Figures:
    command = [sys.executable, "-m", __name__, probe.__name__, str(source)]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, process_group=0) as process:
        output = process.communicate()[0]
    with suppress(ProcessLookupError):  # a compiler that it has left running would slow the next round
        os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    figures: Figures = json.loads(output)
    return figures


def _warm_up(source: Path) -> Figures:
    """Index the source, and compile the kernels that serve it."""
    compile_in_foreground()
    return _first_batch(source)


def _first_batch(source: Path) -> Figures:
    with picture_loader(source) as loader:
        next(iter(loader))
        return {"at": time.monotonic()}  # one clock for all processes


def _memory(source: Path) -> Figures:
    resident = []
    with picture_loader(source) as loader:
        # A loop holds two batches for a moment, and a slow step lets the queue fill. Sooner or later both coincide.
        held = list(islice(loader, 2))
        time.sleep(1)
        held.clear()
        for _ in range(w.SETTLING_EPOCHS + w.LATER_EPOCHS):
            for _ in loader:
                pass
            resident.append(resident_mb())
    return {"peak_mb": resident_mb(peak=True), "growth_mb": resident[-1] - resident[w.SETTLING_EPOCHS - 1]}


def _opening(source: Path) -> Figures:
    """Up to the last record in hand, so that nothing can be put off. The imports that this needs are counted."""
    start, before = time.perf_counter(), resident_mb()
    dataset = gd.open(source)
    dataset[len(dataset) - 1]
    seconds, grown = time.perf_counter() - start, resident_mb(peak=True) - before
    stored = sum(path.stat().st_size for path in Path(os.environ["GPUDATA_INDEX_DIR"]).rglob("*") if path.is_file())
    return {"seconds": seconds, "memory_bytes": 1e6 * grown / len(dataset), "disk_bytes": stored / len(dataset)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
