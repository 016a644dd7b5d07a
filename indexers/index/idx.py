"""The `.idx` files that other loaders, such as DALI, want beside shards."""

import os
from collections.abc import Iterator
from pathlib import Path

from indexers.formats.registry import FORMATS
from indexers.index.indexing import Indexed
from indexers.storage.cache import draft
from indexers.storage.paths import absolute


def write_idx(source: Indexed, folder: str | os.PathLike[str]) -> list[Path]:
    """Write `<shard name>.idx` for each shard. Nothing is written unless all of them can have one."""
    contents = _contents(source, os.fspath(folder))
    for target, lines in contents.items():
        with draft(Path(target)) as (out, partial):
            out.writelines(lines)
            out.flush()
            partial.replace(target)
    return list(map(Path, contents))


def upload_idx(source: Indexed, url: str) -> list[str]:
    """The same for a folder in a store."""
    from indexers.storage.remote import objects
    from indexers.storage.remote.requests import in_threads

    contents = _contents(source, absolute(url))
    in_threads(lambda target: objects.write(target, b"".join(contents[target])), list(contents))
    return list(contents)


def _contents(source: Indexed, folder: str) -> dict[str, Iterator[bytes]]:
    table, format = source.table, source.format
    if not format.has_idx:
        able = " and ".join(name for name, other in FORMATS.items() if other.has_idx)
        raise ValueError(f"only {able} shards have .idx files; leave out --idx")
    shards: dict[str, str] = {}
    for path, location in zip(table.files.paths, table.files.locations, strict=True):
        if location != path:
            raise ValueError(f"{path} is compressed, and an .idx file cannot point into it; decompress it first")
        target = os.path.join(folder, f"{os.path.basename(path)}.idx")
        if target in shards:
            raise ValueError(f"{shards[target]} and {path} would share {target}; give each its own --idx folder")
        shards[target] = path
    return {target: format.idx_lines(table, number) for number, target in enumerate(shards)}
