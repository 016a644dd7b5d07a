"""`gd.export`."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import fields
from typing import Any

from gpudata.datasets import files
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.streams import Stream
from gpudata.exporting.settings import Settings
from gpudata.exporting.summary import Summary
from gpudata.hints import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, checked_ops
from indexers.base.tasks import core_count, tidy_on_sigterm
from indexers.formats.registry import FORMATS
from indexers.storage.paths import writable_folder_at

_HELD_OF_A_STREAM = 2**24  # bytes of a stream's samples that threads work on at once, or else one sample


def export(
    dataset: Dataset | Stream | files.Source,
    out: files.PathLike,
    ops: Sequence[Op] = (),
    *,
    to: str,
    name: str = "data",
    shard_size: int | str | None = None,
    stack: bool = False,
    compress: str | None = None,
    quantize: float | None = None,
    decoded: bool = False,
    quality: int | None = None,
    max_side: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    epochs: int = 1,
    batch_size: int | None = None,
    on_error: str = "raise",
    idx: files.PathLike | None = None,
    notes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    device: str = "cpu",
    decode: str = "auto",
    threads: int | None = None,
    executor: Executor | None = None,
    index_dir: files.PathLike | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Summary:
    """Write a dataset or a stream, after some ops, to a folder that `gd.open` reads back with the same fields.

    It returns a summary of what the folder holds. The export keeps all that its source holds, such as FITS headers,
    further HDUs, alpha and the times of samples, or else the summary's `lossy` says what was given up. A field that the
    format cannot hold is an error, which names a format that can.

    If an export is stopped, the same call finishes it, with the bytes of an unbroken run. Until then `gd.open` refuses
    the folder. On a finished export, the same call writes again any file that is missing, and a file that has changed
    is an error. If the source's files or your code have changed since, the parts that were written are made again in
    the temporary folder, and the export goes on only if they are equal. An export of a `gd.source`, or through a `Map`
    that reads files, reads all samples on every run, since nothing else shows whether they have changed.

    What is written:

    dataset: a dataset, a stream, or anything that `gd.open` takes. A stream is first run into a temporary file beside
        the export, so there must be room for its samples twice.
    out: a local folder, or an s3:// or gs:// URL. It may not hold the input, or lie in the input or in another export.
        Local files get the umask's permissions, less those of anyone who may not read the source or the export that is
        replaced.
    ops: a list of ops, as for `gd.Loader`. A picture that no op changes is copied byte for byte where the format holds
        pictures, and so are records from TFRecord to TFRecord if there are no ops and no fields were chosen.
    to: "tfrecord", "webdataset", "parquet", "npy", "zarr", "fits" or "images".
    name: the start of each shard's name, as in NAME-00000-of-00004.tfrecord.
    shard_size: a count of samples, or a size such as "256MB" or "1GiB", which is estimated from some samples. The
        default is "128MB".
    stack: for npy, write shards of many samples in place of a file for each. This is the fastest layout to load.
    compress: "gzip" for tfrecord and webdataset, "zstd" for parquet, or "rice" for fits. With "rice", floats that are
        not quantised get lossless GZIP_2, and 64-bit integers and arrays of one axis or more than three stay
        uncompressed.
    decoded: store pictures as arrays of pixels in tfrecord, webdataset or parquet. npy, zarr and fits always do.
    notes: anything to keep in the manifest beside the ops and options, such as how the samples were chosen. URLs lose
        their passwords and signatures there.
    idx: a folder or URL for the `.idx` files that DALI and the tfrecord package want beside uncompressed shards.

    Options that lose information:

    max_side: after the ops, shrink each image whose longer side exceeds this.
    quality: store uint8 images, but never masks, as JPEG (4:2:0) of this quality, from 1 to 100. Without it, a picture
        that has changed is stored as PNG.
    quantize: with "rice", round float images to this many levels for each standard deviation of their noise.
    on_error: "raise", or "skip" to leave out the files and samples that cannot be read, and name them in the summary. A
        FITS image that fails its DATASUM counts as one, even if only a crop of it is read.

    The order and the random draws, which are those of a `gd.Loader`'s first epochs:

    shuffle: whether each epoch is written in a random order.
    seed: the seed of the order and of the ops' draws.
    epochs: how many times to write the samples, each time with new draws. A stream must be `repeatable` for this.
    batch_size: how many samples the ops see at once. It matters only to `MixUp`, `CutMix`, `MapBatch` and the order of
        patches. The default is as many as fit in about 4 MB, or fewer.

    How it is run:

    overwrite: replace an earlier export in `out`, and allow other files there. The old export is removed only when the
        new one is whole, so there must be room for both. Other files are never touched, and neither are files that were
        edited since that export wrote them.
    verify: compare every file with its checksum, and every sample with the source's. Fields that were stored with loss
        are compared in their shape and in where they are finite.
    dry_run: write nothing, and estimate the size.
    device, decode: as for `gd.Loader`. Without ops or `max_side`, the CPU does the work.
    threads: how many threads work. The default is the number of cores that this process may use.
    executor: a `concurrent.futures.Executor` to run the tasks on, in place of threads, such as a Dask client's
        `get_executor()`. Its workers need the same gpudata and the same paths, and the dataset and the ops must be
        picklable. A task may run twice, so your code must give the same result each time. A stream is always exported
        by this process.
    index_dir: where the indexes of the source and of the result are kept, as for `gd.open`.
    progress: a function that is called with the stage, the samples done and their total. The stage is "writing" or
        "verifying", or "checking" while bad samples are looked for before an export to zarr.
    """
    given = locals()
    settings = Settings(**{member.name: given[member.name] for member in fields(Settings)})
    check_flags(stack=stack, decoded=decoded, shuffle=shuffle, overwrite=overwrite, verify=verify, dry_run=dry_run)
    if progress and not callable(progress):
        raise ValueError(f"progress must be a function of the stage, the samples done and the total, not {progress!r}")
    if idx is not None and (compress or not (to in FORMATS and FORMATS[to].has_idx)):
        raise ValueError("idx files point into tfrecord or webdataset shards that are not compressed")
    threads = core_count() if threads is None else arg.whole("threads", threads)
    if not isinstance(executor, Executor | None):
        raise TypeError("executor takes a concurrent.futures.Executor. For a Dask client, give client.get_executor()")

    # These bring in numba, which `import gpudata` should not wait for.
    from gpudata.exporting.driver import Exporter
    from gpudata.exporting.feed import ExportFeed
    from gpudata.exporting.spool import Spool
    from gpudata.exporting.workers import Runner

    target, idx_target = writable_folder_at(out), None if idx is None else writable_folder_at(idx)
    if isinstance(dataset, str | os.PathLike | list | tuple):
        dataset = files.open(dataset, on_error=on_error, index_dir=index_dir, executor=executor)
    if not isinstance(dataset, Dataset | Stream):
        raise TypeError(
            f"export takes a source, a dataset or a stream, not a {type(dataset).__name__}. "
            "Wrap your own samples in gd.arrays, gd.source or gd.stream"
        )
    ops = checked_ops(ops)
    if isinstance(dataset, Dataset) and (extra := list(filter(dataset.field, dataset.omissions().on_request))):
        dataset = dataset.select([*dataset.fields, *extra])

    def exporter_of(samples: Dataset, executor: Executor | None, threads: int, held: ExitStack) -> Exporter:
        if not len(samples):
            raise ValueError("the dataset has no samples to export")
        feed = held.enter_context(closing(ExportFeed(samples, ops, settings, device, decode, threads)))
        return Exporter(feed, target, notes or {}, held.enter_context(Runner(executor, threads, progress)))

    with tidy_on_sigterm(), ExitStack() as held:
        if isinstance(dataset, Stream):
            if epochs > 1 and not dataset.repeatable:
                raise ValueError("epochs= writes the same samples again, so it needs a stream with repeatable=True")
            with ExitStack() as trial:  # what can be refused is refused before the stream is spent
                firsts = trial.enter_context(closing(Spool(dataset, dataset.first_items, target)))
                exporter_of(firsts, None, 1, trial).check(overwrite)
            dataset = held.enter_context(closing(Spool(dataset, dataset.items(), target)))
            executor, threads = None, min(threads, 1 + _HELD_OF_A_STREAM // (dataset.largest + 1))
        exporter = exporter_of(dataset, executor, threads, held)
        return exporter.estimate(overwrite) if dry_run else exporter.run(overwrite, verify, idx_target, index_dir)
