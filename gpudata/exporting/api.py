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
from gpudata.loading.options import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, checked_ops
from indexers.base.tasks import core_count, tidy_on_sigterm
from indexers.formats.registry import FORMATS
from indexers.storage.paths import writable_folder_at

_HELD_OF_A_STREAM = 2**24  # bytes of its samples that threads work on at once, if one sample is no larger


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

    Nothing is lost unless an option asks for it. The same call again finishes an export that was stopped, and
    writes again what it has lost. A stream is run once, into a temporary file, and is exported by this process.

    out: a local folder, or an s3:// or gs:// URL.
    to: "tfrecord", "webdataset", "parquet", "npy", "zarr", "fits" or "images".
    name: what the names of shards begin with.
    shard_size: a count of samples, or about so many bytes, such as "256MB".
    stack: npy shards with many samples each, in place of a file for each sample.
    compress: "gzip" for tfrecord and webdataset, "zstd" for parquet, or "rice" for fits.
    quantize: with "rice", round float images to this many levels for each standard deviation of their noise.
    decoded: store pictures in tfrecord as pixels. In npy and fits they always are.
    quality: store 8-bit images as JPEG of this quality. Without it, a picture that has changed becomes PNG.
    max_side: after the ops, shrink images whose longer side exceeds this.
    epochs: how many passes to write, each with its own order and random draws, as a loader's epochs have.
    batch_size: how many samples the ops see at once, which matters to those that mix them.
    on_error: "skip" leaves out files and samples that cannot be read, and names them in the summary.
    idx: a folder or URL for the `.idx` files that DALI and the tfrecord package want beside shards.
    notes: kept in the manifest beside the ops and options, such as how the samples were chosen.
    overwrite: replace an earlier export in `out` once this one is whole, and allow other files there. Those, and
        files that were edited since that export, are never touched.
    verify: read the result back, and compare it with the source.
    dry_run: write nothing, and estimate the size.
    executor: where the tasks run, in place of `threads` local threads. Its workers must see the same paths.
    progress: called with "writing" or "verifying", the samples done and their total.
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

    def exporter_of(samples: Dataset, executor: Executor | None, threads: int, stack: ExitStack) -> Exporter:
        if not len(samples):
            raise ValueError("the dataset has no samples to export")
        feed = stack.enter_context(closing(ExportFeed(samples, ops, settings, device, decode, threads)))
        return Exporter(feed, target, notes or {}, stack.enter_context(Runner(executor, threads, progress)))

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
