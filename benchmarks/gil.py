"""Time holding the GIL: py-spy looks at random moments, from outside and without pausing anything."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor

from benchmarks import workloads as w
from benchmarks.ours import pictures
from benchmarks.timing import run_tool, window
from benchmarks.workloads import Batches, Figures, Folders, Trial

_SECONDS, _LOOKS_A_SECOND = 3, 2000
_PR_SET_PTRACER = 0x59616D61


def on_pictures(folders: Folders, first: bool = False, batch_size: int = w.PICTURE_BATCH) -> Trial:
    """With one worker thread, which leaves py-spy a core of its own."""
    batches = pictures(folders, train=True, first=first, threads=w.THREADS - 1, batch_size=batch_size)
    window(batches, 1)
    return lambda: held(batches)


def held(batches: Batches) -> Figures:
    """The share of looks that find the GIL held, over the samples a second."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()))  # lets our own child read our memory
    options = f"--gil --nonblocking --idle --rate {_LOOKS_A_SECOND} --duration {_SECONDS} --pid {os.getpid()}"
    samples = seconds = 0.0
    with ThreadPoolExecutor(1) as pool:
        spy = pool.submit(run_tool, "py-spy", "record", "--format", "raw", "--output", os.devnull, *options.split())
        while not spy.done():
            figures = window(batches, 0.25)
            samples, seconds = samples + figures["samples"], seconds + figures["seconds"]
    counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.result())
    if counts is None:
        raise RuntimeError(f"py-spy gave no counts: {spy.result()}")
    # A look fails when the stack changes under it, which takes the GIL.
    share = (int(counts[1]) + int(counts[2])) / (_SECONDS * _LOOKS_A_SECOND)
    return {"held_share": share, "rate": samples / seconds, "microseconds": 1e6 * share * seconds / samples}
