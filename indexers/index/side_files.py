"""Small files that describe data, such as annotations, which may lie inside an archive."""

from collections.abc import Iterator, Sequence

import numpy as np

from indexers.base.errors import DataError
from indexers.base.limits import Limit
from indexers.formats.archives.base import into_archive
from indexers.formats.archives.contents import Contents
from indexers.formats.archives.records import FOLDER
from indexers.formats.registry import FORMATS, is_named_like_archive
from indexers.index.indexing import Means, catalog_of
from indexers.index.unpacking import folders_of
from indexers.storage import paths as storage
from indexers.storage.files import Stamp
from indexers.storage.folder import Folder
from indexers.storage.paths import SideFiles


def side_files_at(path: str, home: Folder) -> SideFiles:
    """The `SideFiles` that list and read the files around a path, which may be an archive or lead into one."""
    archive, _ = into_archive(path, FORMATS.values())
    if not is_named_like_archive(archive) or any(storage.entries_in(archive)):
        return storage
    means = Means(home, lambda _done, _total: None, None, 0)
    format, catalog = catalog_of(archive, means)
    if not format.is_archive:
        raise DataError(f"this is a {format.noun} file, and no archive", path=archive, advice="Check the path.")
    return _InArchive(Contents(catalog, FORMATS), storage.stamps_of([archive], means.listed)[0][archive])


class _InArchive:
    """The members of one archive as `SideFiles`. Each has the archive's stamp."""

    def __init__(self, contents: Contents, stamp: Stamp) -> None:
        self._contents, self._stamp, self._archive = contents, stamp, contents.archives.paths[0]
        paths, are_folders = contents.paths(np.arange(len(contents.kinds))), (contents.kinds == FOLDER).tolist()
        members = list(zip(paths, are_folders, strict=True))
        self._numbers = {path: number for number, (path, is_folder) in enumerate(members) if not is_folder}
        self._folders = folders_of((path[len(self._archive) :].rstrip("/"), is_folder) for path, is_folder in members)

    def entries_in(self, folder: str) -> Iterator[tuple[str, bool]]:
        return iter(self._folders.get(folder[len(self._archive) :], {}).items())

    def stamps_of(self, paths: Sequence[str], known: dict[str, Stamp]) -> tuple[dict[str, Stamp], dict[str, DataError]]:
        errors = {path: DataError("there is no such member", path=path) for path in paths if path not in self._numbers}
        return {path: self._stamp for path in paths if path not in errors}, errors

    def read_small(self, paths: Sequence[str], limit: Limit | None = None) -> list[bytes | None]:
        numbers = np.array([self._numbers[path] for path in paths if path in self._numbers], np.int64)
        for number in numbers[self._contents.is_refused(numbers)].tolist():
            if error := self._contents.refusal(number):
                raise error
        files = self._contents.files(numbers, as_stored=True)
        if limit and len(files):
            limit.check(int(files.sizes.max()), path=files.paths[int(files.sizes.argmax())])
        data, starts = np.empty(files.sizes.sum(), np.uint8), files.sizes.cumsum() - files.sizes
        files.read_ranges(np.arange(len(files)), np.zeros_like(starts), files.sizes, data, starts)
        found = iter(np.split(data, starts[1:]))
        return [next(found).tobytes() if path in self._numbers else None for path in paths]
