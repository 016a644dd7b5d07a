"""Reading an export back, and comparing it with what its source gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import decoded_images
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.encoded import as_bytes
from gpudata.exporting.extras import Records
from gpudata.exporting.feed import Chunk
from gpudata.exporting.job import Job, Watch
from gpudata.exporting.schema import quality_of
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError
from indexers.contract import Pixels
from indexers.formats.arrays.series import bytes_of
from indexers.index.exports.manifest import EXPORT_AGAIN, Part, understood


@dataclass(frozen=True)
class Verifier:
    job: Job
    exported: Dataset

    def check(self, number: int, part: Part, index: int, watch: Watch) -> None:
        """Raise a DataError if a part differs from its source. `index` is that of its first sample in the export."""
        target, end = self.job.claim.target, index + part.samples
        for file in part.files:
            with understood(path := target.path(file.path)):
                crc = target.checksum(file.path)
            if crc != file.crc32c:
                raise DataError(
                    "it has changed since it was written: its checksum differs", path=path, advice=EXPORT_AGAIN
                )
        for chunk, _ in self.job.map_chunks(number, len):
            if chunk.error is None and (index := index + len(chunk)) <= end:
                self._compare(chunk, np.arange(index - len(chunk), index))
            watch(len(chunk))
        if index != end:
            raise DataError(f"part {number} lacks or adds samples", path=target.root, advice=EXPORT_AGAIN)

    def _compare(self, chunk: Chunk, indices: Array) -> None:
        if chunk.frames is not None:
            records = Records.behind(self.exported, self.job.encoder.feed.settings)
            if records is None or not np.array_equal(records.frames(indices, Arena()), chunk.frames):
                raise self._difference(indices[0], None, f"one of the {len(chunk):,} records from here on")
            return
        encoder, settings = self.job.encoder, self.job.encoder.feed.settings
        columns = self.exported.read(indices, list(encoder.schema), Reading())
        for name, stored in encoder.schema.items():
            expected, found, field = chunk.samples.columns[name], columns[name], self.exported.fields[name]
            rough = quality_of(stored, settings) or (
                settings.quantize and field.kind == "image" and field.dtype.kind == "f"
            )
            if isinstance(found, Pixels):
                pictures = as_bytes(found, name) if any(isinstance(value, bytes) for value in expected) else None
                images = enumerate(zip(expected, decoded_images(found, field), strict=True))
                found = [pictures[row] if pictures and isinstance(old, bytes) else new for row, (old, new) in images]
            if not (isinstance(expected, np.ndarray) and _same(expected, found, bool(rough))):
                for row, pair in enumerate(zip(expected, found, strict=True)):
                    if not _same(*pair, bool(rough)):
                        raise self._difference(indices[row], name, f"the field {name!r}")

    def _difference(self, index: int, name: str | None, what: str) -> DataError:
        advice = "If the source and the ops give the same samples every time, export it again with --overwrite."
        return self.exported.origin(int(index), name, Reading()).error(f"{what} differs from the source's", advice)


def _same(expected: Any, found: Any, rough: bool) -> bool:
    """Whether values are equal: bit for bit, or if they were stored `rough`, in shape and in what is finite."""
    if expected is None or found is None or isinstance(expected, bytes | str):
        return bool(isinstance(found, bytes | str | None) and expected == found)
    if isinstance(expected, list) or np.asarray(expected).dtype.hasobject:
        return len(expected) == len(found) and all(_same(*pair, rough) for pair in zip(expected, found, strict=True))
    if isinstance(found, list):
        return False
    expected, found = np.asarray(expected), np.asarray(found)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return False
    if rough:
        return np.array_equal(np.isfinite(expected), np.isfinite(found))
    return np.array_equal(bytes_of(expected), bytes_of(found))
