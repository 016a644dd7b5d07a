"""Reading an export back, and comparing it with what its source gives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import decoded_images
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.encoded import as_bytes
from gpudata.exporting.extras import Records
from gpudata.exporting.feed import Chunk
from gpudata.exporting.job import ExportJob, advance
from gpudata.exporting.schema import quality_of
from indexers.base.arena import Arena, Array
from indexers.base.buffers import bytes_of
from indexers.base.errors import DataError
from indexers.base.gaps import gaps_in
from indexers.contract import Pixels
from indexers.index.exports.manifest import (
    EXPORT_AGAIN,
    Part,
    understood,
)


def verify_part(job: ExportJob, number: int, exported: Callable[[], Dataset], listed: Part, first: int) -> None:
    """Raise a DataError if a part differs from its source. `first` is the index of its first sample in the export."""
    target, index, end = job.claim.target, first, first + listed.samples
    for file in listed.files:
        with understood(path := target.path(file.path)):
            crc = target.checksum(file.path)
        if crc != file.crc32c:
            raise DataError("it has changed since it was written: its checksum differs", path=path, advice=EXPORT_AGAIN)
    for chunk, _ in job.map_chunks(number, len):
        if chunk.error is None and (index := index + len(chunk)) <= end:
            _compare(job, chunk, exported(), np.arange(index - len(chunk), index))
        advance(len(chunk))
    if index != end:
        raise DataError("it has more or fewer samples than its source gives", path=target.root, advice=EXPORT_AGAIN)


def _compare(job: ExportJob, chunk: Chunk, exported: Dataset, indices: Array) -> None:
    settings, schema = job.feed.settings, job.plan.trial.schema
    if chunk.frames is not None:
        records = Records.behind(exported, settings)
        if records is None or not np.array_equal(records.frames(indices, Arena()), chunk.frames):
            raise _difference(exported, indices[0], None, f"one of the {len(chunk):,} records from here on")
        return
    columns = exported.read(indices, list(schema), Reading())
    for name, stored in schema.items():
        expected, found, field = chunk.samples.columns[name], columns[name], exported.fields[name]
        is_quantised = settings.quantize and field.kind == "image" and field.dtype.kind == "f"
        lossy = bool(is_quantised or quality_of(stored, settings))
        if isinstance(found, Pixels):
            pictures = as_bytes(found, name) if any(isinstance(value, bytes) for value in expected) else None
            images = enumerate(zip(expected, decoded_images(found, field), strict=True))
            found = [pictures[row] if pictures and isinstance(old, bytes) else new for row, (old, new) in images]
        if not (isinstance(expected, np.ndarray) and _same(expected, found, lossy)):
            for row, pair in enumerate(zip(expected, found, strict=True)):
                if not _same(*pair, lossy):
                    raise _difference(exported, indices[row], name, f"the field {name!r}")


def _difference(exported: Dataset, index: int, name: str | None, what: str) -> DataError:
    advice = "If the source and the ops give the same samples every time, export it again with --overwrite."
    return exported.origin(int(index), name, Reading()).error(f"{what} differs from the source's", advice)


def _same(expected: Any, found: Any, lossy: bool) -> bool:
    """Whether two values are equal bit for bit. If they were stored `lossy`, equal shapes and finite places will do."""
    if expected is None and isinstance(found, np.generic):
        return bool(gaps_in(np.asarray(found)))
    if expected is None or found is None or isinstance(expected, bytes | str):
        return bool(isinstance(found, bytes | str | None) and expected == found)
    if isinstance(expected, list) or np.asarray(expected).dtype.hasobject:
        return len(expected) == len(found) and all(_same(*pair, lossy) for pair in zip(expected, found, strict=True))
    if isinstance(found, list):
        return False
    expected, found = np.asarray(expected), np.asarray(found)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return False
    if lossy:
        return np.array_equal(np.isfinite(expected), np.isfinite(found))
    return np.array_equal(bytes_of(expected), bytes_of(found))
