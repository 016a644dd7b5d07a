"""The text index that DALI and the `tfrecord` package read: a line of offset and size for each record."""

import os
import uuid
from pathlib import Path

import numpy as np

from indexers.table import Table
from indexers.tfrecord.records import RecordTable

_LINES_AT_ONCE = 2**16


def write_idx(table: Table, folder: str | os.PathLike[str]) -> list[Path]:
    """Write `<shard name>.idx` for each shard. Nothing is written unless all of them can have one."""
    if not isinstance(table, RecordTable):
        raise ValueError("only TFRecord shards have .idx files; leave out --idx")
    shards: dict[Path, str] = {}
    for path, location in zip(table.files.paths, table.files.locations, strict=True):
        if location != path:
            raise ValueError(f"{path} is compressed, and an .idx file cannot point into it; decompress it first")
        target = Path(folder, f"{os.path.basename(path)}.idx")
        if target in shards:
            raise ValueError(f"{shards[target]} and {path} would share {target}; give each its own --idx folder")
        shards[target] = path
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, target in enumerate(shards):
        _write_lines(table, int(table.first_samples[number]), int(table.first_samples[number + 1]), target)
    return list(shards)


def _write_lines(table: RecordTable, first: int, end: int, target: Path) -> None:
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            for start in range(first, end, _LINES_AT_ONCE):
                _, offsets, sizes = table.extents(np.arange(start, min(end, start + _LINES_AT_ONCE)))
                file.write(b"%d %d\n" * len(sizes) % tuple(np.column_stack([offsets, sizes]).ravel().tolist()))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
