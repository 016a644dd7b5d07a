"""The `.idx` files that other loaders, such as DALI, want beside shards."""

import os

from crc32c import crc32c

from indexers.formats.registry import FORMATS
from indexers.index.indexing import Indexed
from indexers.storage.folder import Folder
from indexers.storage.paths import folder_at
from indexers.storage.urls import name_of


def write_idx(source: Indexed, place: Folder | str | os.PathLike[str]) -> list[str]:
    """Write `<shard name>.idx` for each shard, and give their paths. Nothing is written unless all can have one."""
    folder = folder_at(place)
    shards = _shards_by_idx(source, folder)
    folder.map(lambda name: folder.write(name, source.format.idx_lines(source.table, shards[name])), shards)
    return [os.path.join(name_of(str(place)), name) for name in shards]


def foreign_idx(source: Indexed, folder: Folder) -> str | None:
    """The path of a file with other contents that `write_idx` would replace, or None."""
    shards = _shards_by_idx(source, folder)
    for name in folder.taken(shards):
        crc = 0
        for lines in source.format.idx_lines(source.table, shards[name]):
            crc = crc32c(lines, crc)
        if folder.checksum(name) != crc:
            return folder.path(name)
    return None


def _shards_by_idx(source: Indexed, folder: Folder) -> dict[str, int]:
    """The number of each shard, by the name of its file in `folder`."""
    files = source.table.files.holders
    if files is not source.table.files and not source.format.is_archive:
        raise ValueError(
            f"{files.paths[0]} is read as an archive of folders, which has no .idx file. "
            "If it is a WebDataset shard, name one of its suffixes as a field, as in --field jpg"
        )
    if not source.format.has_idx:
        able = " and ".join(name for name, other in FORMATS.items() if other.has_idx)
        raise ValueError(f"only {able} shards have .idx files; leave out --idx")
    shards: dict[str, int] = {}
    for number, (path, location) in enumerate(zip(files.paths, files.locations, strict=True)):
        if location != path:
            raise ValueError(f"{path} is compressed, and an .idx file cannot point into it; decompress it first")
        if (name := f"{os.path.basename(path)}.idx") in shards:
            other = files.paths[shards[name]]
            raise ValueError(f"{other} and {path} would share {folder.path(name)}; give each its own --idx folder")
        shards[name] = number
    return shards
