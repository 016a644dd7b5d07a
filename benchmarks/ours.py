"""gpudata as a user would call it, with no setting changed but the threads."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gpudata as gd
from benchmarks import workloads as w
from benchmarks.timing import job, run_tool
from benchmarks.workloads import Batches, Folders, Trial
from indexers.base.background import compile_in_foreground

_LEARNING_EPOCHS = 4  # since each drops its last samples
_RICE_LEARNING_EPOCHS = 300  # since each crops an eighth of an image's rows
_MOST_LINKS, _MOST_LINKED_BYTES = 800, 10**10


def picture_loader(
    source: str | Path, train: bool = True, threads: int | None = w.THREADS, batch_size: int = w.PICTURE_BATCH
) -> gd.Loader:
    dataset, ops = gd.preset("imagenet-train" if train else "imagenet-eval", gd.open(source))
    return _shuffled(dataset, ops, batch_size, threads)


def pictures(folders: Folders, train: bool, first: bool = False, source: str = w.PICTURES, **settings: int) -> Batches:
    return _epochs(folders, source, partial(picture_loader, train=train, **settings), "image", first, _LEARNING_EPOCHS)


def decoded_pictures(folders: Folders, train: bool) -> Batches:
    out = folders.scratch / "decoded"
    run_tool("gpudata", "export", folders.data / w.PICTURES, "--to", "npy", "--stack", "--out", out)
    return endless(picture_loader(out, train), "image")


def policy_ops() -> list[gd.Op]:
    crop, policy = gd.RandomResizedCrop(w.SIDE, w.AREAS, w.ASPECTS), gd.TrivialAugmentWide(interpolation="bilinear")
    return [crop, gd.RandomHorizontalFlip(), policy, gd.Normalize(w.MEAN, w.STD), gd.RandomErasing(w.ERASING)]


def augmented(folders: Folders, first: bool = False) -> Batches:
    def loader_of(source: Path) -> gd.Loader:
        return _shuffled(gd.open(source, {"image": w.PICTURE, "label": w.LABEL}), policy_ops(), w.PICTURE_BATCH)

    return _epochs(folders, w.PICTURES, loader_of, "image", first, _LEARNING_EPOCHS)


def view_ops() -> list[gd.Op]:
    tail = [
        gd.RandomHorizontalFlip(),
        gd.RandomApply([gd.ColorJitter(*w.JITTER)], p=0.8),
        gd.RandomGrayscale(0.2),
        gd.RandomApply([gd.GaussianBlur(*w.BLUR)], p=0.5),
    ]
    views = {
        name: (count, [gd.RandomResizedCrop(side, areas), *tail]) for name, (count, side, areas) in w.VIEWS.items()
    }
    return [gd.Views(views), gd.Normalize(w.MEAN, w.STD)]


def views(folders: Folders, first: bool = False) -> Batches:
    def loader_of(source: Path) -> gd.Loader:
        return _shuffled(gd.open(source, {"image": w.PICTURE}), view_ops(), w.VIEWS_BATCH)

    return _epochs(folders, w.PICTURES, loader_of, "big", first, 1)


def triples(folders: Folders) -> Batches:
    dataset = gd.join({part: folders.data / "npy" / part for part in w.PARTS})
    return endless(_shuffled(dataset, [gd.RandomHorizontalFlip(), gd.RandomVerticalFlip()], w.PART_BATCH), w.PARTS[0])


def fits_images(folders: Folders, name: str, cropped: bool) -> Batches:
    return endless(_fits_loader(folders.data / name, w.FITS_SETS[name], cropped), "data")


def rice_crops(folders: Folders, first: bool = False, seek_points: bool = False) -> Batches:
    source, loader_of = "fits_rice/*", partial(_fits_loader, images=w.FITS_SETS["fits_rice"], cropped=True)
    if seek_points:
        run_tool("gpudata", "index", folders.data / source, "--seek-points")
    return _epochs(folders, source, loader_of, "data", first, _RICE_LEARNING_EPOCHS)


def stamps(folders: Folders, learnt: bool) -> Batches:
    paths, y, x = map(list, zip(*folders.catalogue(), strict=True))
    rows = {"x": x, "y": y, "file": [Path(path).name for path in paths]}

    def loader() -> gd.Loader:
        mosaics = gd.open(sorted(set(paths)), seek_points=None if learnt else False)
        return _shuffled(gd.cutouts(mosaics, rows, w.STAMP, at=("x", "y"), pixels=True, on="file"), [], w.STAMP_BATCH)

    return _later_epochs(loader, "data", 1) if learnt else endless(loader(), "data")


def stitched(folders: Folders) -> Batches:
    def model(batch: Any) -> Any:
        """It changes the tiles' edges, so that every overlap needs blending."""
        batch[:, 0] += 1
        batch[:, :, 0] += 1
        return batch

    tiles = gd.tiles(gd.open(folders.data / "fits_rice"), w.TILE, overlap=w.TILE_OVERLAP)
    loader = gd.Loader(tiles, [gd.Cast("float32")], batch_size=w.TILE_BATCH, threads=w.THREADS, output="data")
    while True:
        yield from ([image["data"][None]] for image in tiles.stitch(map(model, loader)))


def unstitched(folders: Folders) -> Batches:
    return endless(_shuffled(gd.open(folders.data / "fits_rice"), [gd.Cast("float32")], 1), "data")


def volume_loader(source: Path, batch_size: int = w.VOLUME_BATCH, **options: Any) -> gd.Loader:
    kinds = {"image": gd.Image(axes="CDHW"), "mask": gd.Mask(axes="CDHW")}
    dataset = gd.join({part: gd.open(source / part, {"data": kind}) for part, kind in kinds.items()})
    flips = [gd.RandomDepthFlip(), gd.RandomVerticalFlip(), gd.RandomHorizontalFlip()]
    ops = [gd.RandomCrop((w.VOLUME_CROP,) * 3), *flips]
    return gd.Loader(dataset, ops, batch_size=batch_size, shuffle=True, last_batch="drop", **options)


def volumes(folders: Folders) -> Batches:
    return endless(volume_loader(folders.data / "volumes", threads=w.THREADS), "image")


def chunked_crops(folders: Folders, kind: str) -> Batches:
    dataset, (batch_size, *size) = gd.open(folders.data / w.CHUNKED[kind], rows=True), w.CHUNKED_BATCH
    return endless(_shuffled(dataset, [gd.RandomCrop(size)], batch_size), "x")


def pictures_from_parquet(folders: Folders, in_blocks: bool) -> Batches:
    """In the order that `bench` advises, or fully shuffled. Seek points are learnt in the former."""
    advised = 4 * w.ROWS_A_GROUP
    blocks = iter([advised, advised if in_blocks else None])

    def loader() -> gd.Loader:
        dataset, ops = gd.preset("imagenet-train", gd.open(folders.data / w.PARQUET))
        order: dict[str, Any] = {"shuffle": True, "shuffle_block": next(blocks), "last_batch": "drop"}
        return gd.Loader(dataset, ops, batch_size=w.PICTURE_BATCH, threads=w.THREADS, **order)

    return _later_epochs(loader, "image", 2)


def joining(folders: Folders, names: int | None = None) -> Trial:
    """From open pictures, through reading the table, to the last pair. So many `names` may stand for the files."""
    if names is None:
        images, key, tables = gd.open(folders.data / w.LABELLED / "pictures"), "name", w.LABELLED
    else:
        images, key, tables = gd.arrays({"file": [f"{number:08}.jpg" for number in range(names)]}), "file", w.TABLES
    parts: dict[str, Any] = {"image": images, "table": folders.data / tables / f"{len(images)}.csv"}
    return job(folders, lambda _: gd.join(parts, on={"image": key, "table": "id"})[-1])


def records(folders: Folders) -> Batches:
    return endless(_in_order(gd.open(folders.data / w.SMALL_RECORDS)), w.LABEL)


def index(folders: Folders, source: str) -> Trial:
    return _warmed(job(folders, lambda out: run_tool("gpudata", "index", folders.data / source, "--index-dir", out)))


def index_in_process(folders: Folders, source: str) -> Trial:
    """As a training script indexes, which has loaded Python and the kernels in any case."""
    return _warmed(job(folders, lambda out: gd.open(folders.data / source, index_dir=out)))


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


def _shuffled(dataset: gd.Dataset, ops: Sequence[gd.Op], batch_size: int, threads: int | None = w.THREADS) -> gd.Loader:
    return gd.Loader(dataset, ops, batch_size=batch_size, shuffle=True, last_batch="drop", threads=threads)


def _fits_loader(source: Path, images: w.FitsSet, cropped: bool) -> gd.Loader:
    return _shuffled(gd.open(source), [gd.RandomCrop(images.crop)] if cropped else [], images.batch_size)


def _in_order(dataset: gd.Dataset) -> gd.Loader:
    return gd.Loader(dataset, batch_size=w.RECORD_BATCH, threads=w.THREADS)


def endless(loader: gd.Loader, field: str) -> Batches:
    """One epoch after another."""
    compile_in_foreground()
    while True:
        yield from _epoch(loader, field)


def _epochs(
    folders: Folders, pattern: str, loader_of: Callable[[Path], gd.Loader], field: str, first: bool, learning: int
) -> Batches:
    """First epochs, or those that follow so many epochs of `learning`."""
    if first:
        return _first_epochs(folders, pattern, loader_of, field)
    return _later_epochs(partial(loader_of, folders.data / pattern), field, learning)


def _first_epochs(folders: Folders, pattern: str, loader_of: Callable[[Path], gd.Loader], field: str) -> Batches:
    """Every sample is one that has no seek points yet, and its points are noted and saved as in any first epoch.

    The files are linked under many names, which makes a long epoch. After it the points are deleted.
    """
    compile_in_foreground()
    paths = sorted(folders.data.glob(pattern))
    copies = min(_MOST_LINKS // len(paths), _MOST_LINKED_BYTES // sum(map(os.path.getsize, paths)))
    links = w.link_copies(paths, copies, folders.scratch / "links")
    while True:
        with loader_of(links) as loader:
            yield from _epoch(loader, field)
        shutil.rmtree(_learnt_folder())


def _later_epochs(make_loader: Callable[[], gd.Loader], field: str, learning_epochs: int) -> Batches:
    """By a new loader, so that the points come from the cache folder as they do in a long run."""
    compile_in_foreground()
    with make_loader() as loader:
        for _ in range(learning_epochs):
            deque(loader, maxlen=0)
    if not any(_learnt_folder().rglob("*.points")):
        raise RuntimeError("no seek points were learnt")
    yield from endless(make_loader(), field)


def _learnt_folder() -> Path:
    return Path(os.environ["GPUDATA_INDEX_DIR"], "seek")


def _epoch(loader: gd.Loader, field: str) -> Batches:
    batch: dict[str, Any]
    for batch in loader:
        yield batch[field], batch
