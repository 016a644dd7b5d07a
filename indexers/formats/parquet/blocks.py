"""Rows of one column, from blocks that are decoded whole and kept for a while.

pyarrow can start only at the top of a row group. A block is a group's column, or where that is large a run of its
rows, which is reached by going through those before it. So memory does not grow with groups or files.
"""

import io
import os
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.limits import ROW_CACHE_BYTES
from indexers.formats.catalogs import groups
from indexers.formats.parquet.arrow import arrow, bare, explained
from indexers.formats.parquet.scanning import STREAM_BYTES, read_footer
from indexers.storage.files import FileSet

BLOCK_BYTES = 2**24  # in all columns together, so that a pass in order needs no more however wide the table is

_ENTRY_BYTES = 2**10  # that the objects around a block take
_FOOTER_GROWTH = 8  # as it is parsed
_LONG_RUN = 1 / 8  # rows make one if they are this share of their block
_OPEN_GROUPS = 4  # of a table, that can be read on from where they were left
_KEPT_BEHIND = 2  # blocks, of those that are gone through: other threads may be about to ask for them


class _Recent:
    """The values that were used last, up to ROW_CACHE_BYTES for all tables of the process."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._turns: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._lock, self._nbytes = threading.Lock(), 0

    def turn(self, key: Hashable) -> Any:
        """A lock, so that threads that want the same value make it once."""
        with self._lock:
            return self._turns.setdefault(key, threading.Lock())

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        most = ROW_CACHE_BYTES.value
        with self._lock:
            self._nbytes -= self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, nbytes + _ENTRY_BYTES
            self._nbytes += nbytes + _ENTRY_BYTES
            while self._nbytes > most and len(self._entries) > 1:
                self._nbytes -= self._entries.popitem(last=False)[1][1]


_recent = _Recent()
os.register_at_fork(after_in_child=_recent.clear)


class _Source(io.RawIOBase):
    """A file for pyarrow, which is open only while it is read, and counts its bytes."""

    def __init__(self, files: FileSet, number: int) -> None:
        self._files, self._number, self._size = files, number, int(files.sizes[number])
        self._at = self.nbytes = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, nbytes: int = -1) -> Any:
        buffer = arrow().allocate_buffer(max(0, min(nbytes, self._size - self._at)))  # its pool spares page faults
        number, offset, size, start = np.array([[self._number], [self._at], [buffer.size], [0]])
        if buffer.size:
            self._files.read_ranges(number, offset, size, np.frombuffer(buffer, np.uint8), start)
        self._at, self.nbytes = self._at + buffer.size, self.nbytes + buffer.size
        return buffer


class Chunk(NamedTuple):
    """One column of one row group, with its count of `rows`, which take about `row_bytes` each in all columns."""

    file: int
    group: int
    leaf: int
    rows: int
    row_bytes: int

    @property
    def block_rows(self) -> int:
        return max(BLOCK_BYTES // self.row_bytes, 1)


class _Cursor(NamedTuple):
    """A reader of a chunk that has stopped before a `block`. `last` is the block before, which may yet be wanted."""

    source: _Source
    batches: Iterator[Any]
    block: int
    last: Any = None


class Blocks:
    """The reader of a source's chunks. Threads may call it at once."""

    def __init__(self, files: FileSet) -> None:
        self._files, self._token = files, secrets.token_hex(8)
        self._cursors: dict[tuple[int, int], dict[int, _Cursor]] = {}  # by file and group, and then by column

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursors": {}}

    def take(self, chunk: Chunk, rows: Array) -> tuple[list[Any], int]:
        """Some ascending rows of a chunk, as Arrow arrays that follow one another, and the bytes read for them."""
        pieces, nbytes = [], 0
        with _recent.turn((self._token, chunk)), explained(self._files.paths[chunk.file], f"row group {chunk.group}"):
            for block, places in groups(rows // chunk.block_rows):
                if (values := _recent.get((self._token, chunk, block))) is None:
                    values, read = self._decode(chunk, block)
                    nbytes += read
                pieces.append(_taken(values, rows[places] % chunk.block_rows))
        return pieces, nbytes

    def _decode(self, chunk: Chunk, wanted: int) -> tuple[Any, int]:
        """A block, from where the chunk was left if that lies before it, and the bytes read."""
        cursors = self._cursors.get(chunk[:2], {})
        if chunk.leaf in cursors and cursors[chunk.leaf].block == wanted + 1:
            return cursors[chunk.leaf].last, 0
        cursor = cursors.pop(chunk.leaf, None)
        source, batches, first, _ = cursor if cursor and cursor.block <= wanted else self._start(chunk)
        before = source.nbytes
        for block in range(first, wanted + 1):
            batch = next(batches, None)
            if batch is None or len(batch) != min(chunk.block_rows, chunk.rows - block * chunk.block_rows):
                raise ValueError(f"it lacks some of the {chunk.rows:,} rows that the footer gives")
            if block == wanted or (cursor and block >= wanted - _KEPT_BEHIND):
                batch.validate(full=True)
                values = bare(batch.column(0))
                _recent.put((self._token, chunk, block), values, values.get_total_buffer_size())
        if (wanted + 1) * chunk.block_rows < chunk.rows:
            self._cursors.setdefault(chunk[:2], {})[chunk.leaf] = _Cursor(source, batches, wanted + 1, values)
            for older in list(self._cursors)[:-_OPEN_GROUPS]:
                self._cursors.pop(older, None)
        return values, source.nbytes - before

    def _start(self, chunk: Chunk) -> _Cursor:
        with _recent.turn(key := (self._token, chunk.file)):
            if (metadata := _recent.get(key)) is None:
                with self._files.open(chunk.file) as file:
                    metadata = read_footer(file)
                _recent.put(key, metadata, _FOOTER_GROWTH * metadata.serialized_size)
        source = _Source(self._files, chunk.file)
        reader = arrow(".parquet").ParquetFile(
            source,
            metadata=metadata,
            buffer_size=STREAM_BYTES if chunk.rows > chunk.block_rows else 0,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        batches = reader.reader.iter_batches(chunk.block_rows, [chunk.group], [chunk.leaf], use_threads=False)
        return _Cursor(source, batches, 0)


def _taken(block: Any, rows: Array) -> Any:
    """Some ascending rows. A long run is not copied; a few rows are, since they would keep their whole block alive."""
    if len(rows) >= _LONG_RUN * len(block) and (np.diff(rows) == 1).all():
        return block.slice(int(rows[0]), len(rows))
    pa = arrow()
    return block.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))
