"""Do epochs, early breaks and reopened loaders leak? python -m benchmarks.soak [--minutes 20]

Exits with 1 unless memory, threads, descriptors and child processes stay flat. Memory takes several rounds to
settle, so a run of a minute or two may report growth that a full one does not.
"""

import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa

import gpudata as gd
from benchmarks import workloads as w
from benchmarks.data import make
from benchmarks.machine import resident_mb
from benchmarks.ours import picture_loader, policy_ops, view_ops, volume_loader
from indexers.base.background import compile_in_foreground

DATA = ("imagenet", "webdataset", w.PARQUET, "npy", "volumes", "chunked", "fits_i16", "fits_rice", w.MILLION)
_MOST_GROWTH = {"MB": 20, "objects": 1000, "threads": 0, "descriptors": 0, "children": 0}
_LONGEST_EPOCH = 40  # steps
_FEWEST_ROUNDS = 8  # two for each quarter


def _brighten(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample | {"data": sample["data"] + rng.random(dtype=np.float32)}


def _numbers() -> Iterator[dict[str, Any]]:
    return ({"x": np.full(1000, number)} for number in range(200))


def pipelines(data: Path, cache: Path) -> list[Callable[[], gd.Loader]]:
    """Each opens its dataset anew. Those that use the empty folder `cache` index it and learn seek points anew, too."""
    small: dict[str, Any] = {"batch_size": 8, "shuffle": True}
    crop, flip = gd.RandomCrop(256), gd.RandomHorizontalFlip()
    return [
        lambda: picture_loader(data / w.PICTURES),
        lambda: gd.Loader(*gd.preset("imagenet-train", gd.open(data / w.PICTURES, index_dir=cache)), **small),
        lambda: gd.Loader(gd.open(data / w.PICTURES, {"image": w.PICTURE}), policy_ops(), **small),
        lambda: gd.Loader(gd.open(data / w.PICTURES, {"image": w.PICTURE}), view_ops(), batch_size=2, shuffle=True),
        lambda: gd.Loader(*gd.preset("imagenet-train", gd.open(data / w.TAR_PICTURES, index_dir=cache)), **small),
        lambda: gd.Loader(
            *gd.preset("imagenet-eval", gd.open(data / w.PARQUET)), shuffle_block=w.ROWS_A_GROUP, **small
        ),
        lambda: gd.Loader(gd.open(data / w.CHUNKED["hdf5"], rows=True), [crop, flip], **small),
        lambda: volume_loader(data / "volumes"),
        lambda: gd.Loader(gd.open(data / "fits_rice", index_dir=cache), [crop], **small),
        lambda: gd.Loader(gd.join({part: data / "npy" / part for part in w.PARTS}), [crop, flip], **small),
        lambda: gd.Loader(gd.open(data / "fits_rice", seek_points=True), [gd.RandomCrop(256, patches=2)], **small),
        lambda: gd.Loader(gd.open(data / "fits_i16").cache("50MB"), [crop, gd.RandomRotation(20)], **small),
        lambda: gd.Loader(gd.open(data / "fits_i16"), [crop, gd.Map(_brighten)], processes=2, **small),
        lambda: gd.Loader(gd.open(data / w.MILLION), batch_size=w.RECORD_BATCH, shuffle=True, on_error="skip"),
        lambda: gd.Loader(gd.stream(_numbers, repeatable=True), **small),
    ]


def exercise(loader: gd.Loader) -> int:
    """An epoch, one that is left early, and the rest of that from its state. Gives the count of batches."""
    batches = sum(1 for _ in islice(loader, _LONGEST_EPOCH)) + sum(1 for _ in islice(loader, 1))
    loader.load_state_dict(loader.state_dict())
    return batches + sum(1 for _ in islice(loader, _LONGEST_EPOCH))


def one_round(data: Path, closing: bool) -> tuple[int, int]:
    """Exercise a new loader of each pipeline, then close it or merely drop it. Returns how many loaders and batches."""
    batches = 0
    with tempfile.TemporaryDirectory() as cache:
        makers = pipelines(data, Path(cache))
        for maker in makers:
            batches += exercise(loader := maker())
            if closing:
                loader.close()
            del loader
        gc.collect()  # a dropped loader stores its last seek points as it goes
        if not any(Path(cache).rglob("*.points")):
            raise RuntimeError("no seek points were learnt")
    return len(makers), batches


def in_use() -> dict[str, float]:
    gc.collect()
    pa.default_memory_pool().release_unused()  # Arrow keeps some 200 MB that is free, and the amount swings
    time.sleep(0.1)  # a thread that was joined takes a moment to leave the kernel's list
    threads = list(Path("/proc/self/task").iterdir())
    return {
        "MB": resident_mb(),
        "objects": len(gc.get_objects()),
        "threads": len(threads),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "children": sum(len((thread / "children").read_text().split()) for thread in threads),
    }


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0), default=20)
@click.option("--data", type=click.Path(file_okay=False, path_type=Path), default="build/compare/data")
@click.option("--photos", type=click.Path(file_okay=False, path_type=Path), envvar="GPUDATA_PHOTOS")
def main(minutes: float, data: Path, photos: Path | None) -> None:
    """One loader runs throughout. The others are opened in every round, and are closed and dropped by turns."""
    try:
        make(DATA, data, photos)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    compile_in_foreground()  # or libjpeg would stand in for our decoder meanwhile
    readings: list[dict[str, float]] = []
    loaders, batches, end = 0, 0, time.monotonic() + 60 * minutes
    with picture_loader(data / w.PICTURES) as lasting:
        while time.monotonic() < end or len(readings) < _FEWEST_ROUNDS:
            opened, taken = one_round(data, closing=len(readings) % 2 == 1)
            loaders, batches = loaders + opened, batches + taken + exercise(lasting)
            readings.append(in_use())
    print(f"{len(readings):,} rounds, {loaders:,} loaders, {batches:,} batches")
    sys.exit(not _report(readings))


def _report(readings: list[dict[str, float]]) -> bool:
    """Medians of each quarter of the rounds. The first has the imports and compiling, so growth starts after it."""
    quarters, flat = np.array_split(np.arange(len(readings)), 4), True
    for name, most in _MOST_GROWTH.items():
        medians = [statistics.median(readings[turn][name] for turn in quarter) for quarter in quarters]
        grows = medians[-1] - medians[1] > most
        print(f"{name:12}", *(f"{median:10,.0f}" for median in medians), "  GROWS" if grows else "  flat")
        flat &= not grows
    return flat


if __name__ == "__main__":
    main()
