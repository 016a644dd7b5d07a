"""The text index that DALI and the `tfrecord` package read: a line of offset and size for each record."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from indexers.contract import Table
from indexers.formats.tfrecord.records import RecordTable
from indexers.storage.cache import draft
from indexers.storage.paths import absolute

_LINES_AT_ONCE = 2**16


def write_idx(table: Table, folder: str | os.PathLike[str]) -> list[Path]:
    """Write `<shard name>.idx` for each shard. Nothing is written unless all of them can have one."""
    contents = _contents(table, os.fspath(folder))
    for target, lines in contents.items():
        with draft(Path(target)) as (out, partial):
            out.writelines(lines)
            out.flush()
            partial.replace(target)
    return list(map(Path, contents))


def upload_idx(table: Table, url: str) -> list[str]:
    """The same for a folder in a store."""
    from indexers.storage.remote import objects
    from indexers.storage.remote.requests import in_threads

    contents = _contents(table, absolute(url))
    in_threads(lambda target: objects.write(target, b"".join(contents[target])), list(contents))
    return list(contents)


def _contents(table: Table, folder: str) -> dict[str, Iterator[bytes]]:
    if not isinstance(table, RecordTable):
        raise ValueError("only TFRecord shards have .idx files; leave out --idx")
    shards: dict[str, str] = {}
    for path, location in zip(table.files.paths, table.files.locations, strict=True):
        if location != path:
            raise ValueError(f"{path} is compressed, and an .idx file cannot point into it; decompress it first")
        target = os.path.join(folder, f"{os.path.basename(path)}.idx")
        if target in shards:
            raise ValueError(f"{shards[target]} and {path} would share {target}; give each its own --idx folder")
        shards[target] = path
    return {target: _lines(table, number) for number, target in enumerate(shards)}


def _lines(table: RecordTable, number: int) -> Iterator[bytes]:
    first, end = table.first_samples[number : number + 2].tolist()
    for start in range(first, end, _LINES_AT_ONCE):
        _, offsets, sizes = table.extents(np.arange(start, min(end, start + _LINES_AT_ONCE)))
        yield b"%d %d\n" * len(sizes) % tuple(np.column_stack([offsets, sizes]).ravel().tolist())
