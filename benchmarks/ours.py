"""gpudata as a user would call it, with no setting changed but the threads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpudata as gd
from benchmarks import workloads as w
from benchmarks.timing import job, run_tool
from benchmarks.workloads import Batches, Folders, Trial


def picture_loader(
    source: Path, train: bool = True, threads: int = w.THREADS, batch_size: int = w.PICTURE_BATCH
) -> gd.Loader:
    dataset, ops = gd.preset("imagenet-train" if train else "imagenet-eval", gd.open(source))
    return _shuffled(dataset, ops, batch_size, threads)


def pictures(folders: Folders, train: bool, seek_points: bool = False, **settings: int) -> Batches:
    source = folders.data / w.PICTURES
    if seek_points:
        run_tool("gpudata", "index", source, "--seek-points")
    return _endless(picture_loader(source, train, **settings), "image")


def decoded_pictures(folders: Folders) -> Batches:
    out = folders.scratch / "decoded"
    run_tool("gpudata", "export", folders.data / w.PICTURES, "--to", "npy", "--stack", "--out", out)
    return _endless(picture_loader(out), "image")


def triples(folders: Folders) -> Batches:
    dataset = gd.join({part: folders.data / "npy" / part for part in w.PARTS})
    return _endless(_shuffled(dataset, [gd.RandomHorizontalFlip(), gd.RandomVerticalFlip()], w.PART_BATCH), w.PARTS[0])


def fits_images(folders: Folders, name: str, cropped: bool, seek_points: bool = False) -> Batches:
    images = w.FITS_SETS[name]
    if seek_points:
        run_tool("gpudata", "index", folders.data / name, "--seek-points")
    ops = [gd.RandomCrop(images.crop)] if cropped else []
    return _endless(_shuffled(gd.open(folders.data / name), ops, images.batch_size), "data")


def records(folders: Folders) -> Batches:
    return _endless(_in_order(gd.open(folders.data / w.SMALL_RECORDS)), w.LABEL)


def index(folders: Folders, source: str) -> Trial:
    return _warmed(job(folders, lambda out: run_tool("gpudata", "index", folders.data / source, "--index-dir", out)))


def export(folders: Folders, source: str, to: str) -> Trial:
    """From a cold index, since the peers need none."""

    def work(out: Path) -> None:
        gd.export(gd.open(folders.data / source, index_dir=out / "index"), out / "export", to=to, threads=w.THREADS)

    return _warmed(job(folders, work, flush=True))


def index_and_read(folders: Folders, source: str) -> Trial:
    def work(out: Path) -> None:
        with _in_order(gd.open(folders.data / source, index_dir=out)) as loader:
            for _ in loader:
                pass

    return _warmed(job(folders, work))


def _warmed(trial: Trial) -> Trial:
    """Compiling is timed by a case of its own."""
    trial()
    return trial


def _shuffled(dataset: gd.Dataset, ops: Sequence[gd.Op], batch_size: int, threads: int = w.THREADS) -> gd.Loader:
    return gd.Loader(dataset, ops, batch_size=batch_size, shuffle=True, last_batch="drop", threads=threads)


def _in_order(dataset: gd.Dataset) -> gd.Loader:
    return gd.Loader(dataset, batch_size=w.RECORD_BATCH, threads=w.THREADS)


def _endless(loader: gd.Loader, field: str) -> Batches:
    batch: dict[str, Any]
    while True:
        for batch in loader:
            yield batch[field], batch
