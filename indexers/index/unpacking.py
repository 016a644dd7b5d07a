"""Opening an archive of folders as if it were unpacked: its members follow the rules for files in folders."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.names import asks_for_tables, split_of, splits_with
from indexers.base.splits import members_of_split
from indexers.contract import Catalog, Options
from indexers.formats import registry
from indexers.formats.archives.base import is_numbered, stem_of
from indexers.formats.archives.contents import Contents
from indexers.formats.archives.listing import is_data, is_hidden
from indexers.formats.archives.records import FOLDER
from indexers.formats.base import HEAD_BYTES, Format
from indexers.index.cache import Entry, Kind
from indexers.index.scanning import JOIN_THEM, Scans, format_of
from indexers.storage.files import Stamp, Tree
from indexers.storage.listing import WHAT_COUNTS
from indexers.storage.members import plain_name
from indexers.storage.paths import entries_in

CatalogOf = Callable[[str], tuple[Format, Catalog]]  # it indexes a file that is not of the source

_NO_NUMBERS = np.empty(0, np.int64)


class Unpacked(NamedTuple):
    """The catalog of the sound data files in some archives, and the `paths` and `scans` of all, damaged ones too."""

    format: Format
    catalog: Catalog
    paths: list[str]
    scans: Scans


def unpack(catalog: Catalog, options: Options, catalog_of: CatalogOf) -> Unpacked:
    """The members of archives that the source and the options choose, in the order of their names."""
    contents = Contents(catalog, registry.FORMATS)
    names = list(map(plain_name, contents.names))
    _refuse_claimed_folders(contents, names)
    numbers = _data_members(contents, names, tables=any(map(asks_for_tables, options.origins)))
    if not len(numbers):  # as in train.csv.zip
        numbers = _data_members(contents, names, tables=True)
    numbers = numbers[contents.within(numbers, options.origins)]
    archive = catalog.files.paths[0]
    if not len(numbers):
        raise DataError("there are no data files here", path=(*options.origins, archive)[0], advice=WHAT_COUNTS)
    numbers, paths = _chosen(contents, numbers, options)
    scans = _scans(contents, numbers, paths)
    try:
        format = format_of(paths, scans)
    except DataError as error:
        if error.path is None:  # which formats are mixed
            choose = f"Choose one with a folder or glob in the archive, such as '{archive}/**/*.SUFFIX'."
            error.advice = f"{choose} {JOIN_THEM}"
        raise
    numbers = numbers[contents.kinds[numbers] >= 0]
    tree = _Tree(contents, names, numbers, options.origins, catalog_of)
    return Unpacked(format, contents.catalog(numbers, tree), paths, scans)


def _chosen(contents: Contents, numbers: Array, options: Options) -> tuple[Array, list[str]]:
    """The members of the wanted split and their paths, without archives that lie beside other data."""
    paths = kept = contents.paths(numbers)[:]
    for format in registry.FORMATS.values():
        if format.is_archive:
            kept = format.choose(kept, options, partial(registry.is_named_like_data, other_than=format))
    if (split := options.given.get("split")) is not None:
        kept = list(compress(kept, members_of_split(contents.archives.paths, kept, split)))
    wanted = set(kept)
    return numbers[[path in wanted for path in paths]], kept


def _refuse_claimed_folders(contents: Contents, names: Sequence[str]) -> None:
    """Refuse an archive with a folder that is one piece of data, such as a Zarr store."""
    for number, name in enumerate(names if registry.KEYSTONES else ()):
        if format := registry.KEYSTONES.get(name.rpartition("/")[2]):
            cause = f"this archive holds a {format.noun} store, which is read only from a folder"
            raise DataError(cause, path=contents.archives.paths[contents.owners[number]], advice="Unpack it first.")


def _data_members(contents: Contents, names: Sequence[str], tables: bool) -> Array:
    """The members that a listing would give. Of two with one name, the later replaces the earlier."""
    numbers = []
    for first, end in zip(contents.firsts[:-1].tolist(), contents.firsts[1:].tolist(), strict=True):
        files = np.flatnonzero(contents.kinds[first:end] != FOLDER) + first
        latest = {names[number]: number for number in files.tolist() if is_data(names[number], tables)}
        numbers += [latest[name] for name in sorted(latest)]
    return np.array(numbers, np.int64)


def _scans(contents: Contents, numbers: Array, paths: list[str]) -> Scans:
    """Stand-ins for the scans of some members, with only their formats and their damage."""
    entries = [Entry(Stamp(0, 0, 0), Kind(format.name, False, {}), _NO_NUMBERS) for format in contents.formats]
    scans, heads = Scans(), dict[str, bytes]()
    for path, number, kind in zip(paths, numbers.tolist(), contents.kinds[numbers].tolist(), strict=True):
        if kind >= 0:
            scans.entries[path] = entries[kind]
        elif error := contents.refusal(number):
            scans.damage[path] = (error,)
        else:  # an archive may hold a million strangers, of which one for each suffix is looked at
            if (suffix := os.path.splitext(path)[1]) not in heads or registry.is_named_like_data(path):
                heads[suffix] = contents.head(number, HEAD_BYTES)
            scans.damage[path] = (registry.unknown_content(heads[suffix], path),)
    return scans


class _Tree(Tree):
    """The folders that archives would unpack to, under a root of their own.

    Archives unpack into the folder that they lie in. One whose name says what its members' folders do not, as `cat.zip`
    of pictures or `train.zip` of classes, gets a folder of that name.
    """

    def __init__(
        self, contents: Contents, names: Sequence[str], numbers: Array, origins: Sequence[str], catalog_of: CatalogOf
    ) -> None:
        self._contents, self._names, self._numbers, self._origins = contents, names, numbers, origins
        self._catalog_of = catalog_of

    @cached_property
    def _homes(self) -> list[str]:
        archives, firsts = self._contents.archives.paths, self._contents.firsts.tolist()
        shared = os.path.commonprefix(list(archives)).rfind(os.sep)  # noqa: RUF071, as commonpath mangles URLs
        return [
            _home(archive[shared:], self._names[firsts[number] : firsts[number + 1]])
            for number, archive in enumerate(archives)
        ]

    def paths(self) -> list[str]:
        owners = self._contents.owners[self._numbers].tolist()
        return [
            f"{self._homes[owner]}/{self._names[number]}"
            for owner, number in zip(owners, self._numbers.tolist(), strict=True)
        ]

    def origins(self) -> list[str]:
        inner = self._contents.inner_patterns(self._origins)
        return [f"{home}/{rest}" for home, rests in zip(self._homes, inner, strict=True) for rest in rests or ["**"]]

    def entries_in(self, folder: str) -> Iterator[tuple[str, bool]]:
        return iter(self._entries.get(folder.rstrip("/"), {}).items())

    @cached_property
    def _entries(self) -> dict[str, dict[str, bool]]:
        owners, are_folders = self._contents.owners.tolist(), (self._contents.kinds == FOLDER).tolist()
        members = zip(owners, self._names, are_folders, strict=True)
        own = ((f"{self._homes[owner]}/{name}", is_folder) for owner, name, is_folder in members if name)
        return folders_of(chain(own, self._of_training_split()))

    def _of_training_split(self) -> Iterator[tuple[str, bool]]:
        """The members of `train.zip`, where the source is the `val.zip` beside it. Its classes number those of both."""
        archives = self._contents.archives.paths
        folder, _, name = archives[0].rpartition(os.sep)
        if (own := split_of(name)) is None or own.role == "train":
            return
        suffix = name.removeprefix(stem_of(name))
        beside = [other for other, is_folder in entries_in(folder) if not is_folder and other.endswith(suffix)]
        for other, role in splits_with(name, beside).items():
            if role == "train" and f"{folder}/{other}" not in archives:
                names, are_folders = self._listed(f"{folder}/{other}")
                home = _home(f"/{other}", names)
                members = zip(names, are_folders, strict=True)
                yield from ((f"{home}/{one}", is_folder) for one, is_folder in members if one)

    def _listed(self, archive: str) -> tuple[list[str], list[bool]]:
        """The names of another archive's members, and whether each is a folder's."""
        try:
            format, catalog = self._catalog_of(archive)
        except DataError as error:
            error.advice = "Its classes number those of the split that is opened: mend it, or pass classes=."
            raise
        if not format.is_archive:
            return [], []
        contents = Contents(catalog, registry.FORMATS)
        return list(map(plain_name, contents.names)), (contents.kinds == FOLDER).tolist()


def folders_of(members: Iterable[tuple[str, bool]]) -> dict[str, dict[str, bool]]:
    """For each folder, the names in it and whether each is a folder's.

    `members` has absolute paths, and whether each is a folder's. The folders above them need not be listed.
    """
    folders: dict[str, dict[str, bool]] = {}
    for path, is_folder in members:
        while path:
            path, _, name = path.rpartition("/")
            if name in folders.setdefault(path, {}):
                break
            folders[path][name], is_folder = is_folder, True
    return folders


def _home(archive: str, names: Sequence[str]) -> str:
    """The folder that an archive with these members unpacks into."""
    folder, stem = archive.rpartition(os.sep)[0], stem_of(archive)
    tops = {name.partition("/")[0] for name in names if "/" in name and not is_hidden(name)}
    if split_of(stem):
        return folder if any(map(split_of, tops)) and len(tops) == 1 else f"{folder}/{stem.rstrip('0123456789-_.')}"
    return folder if tops or is_numbered(archive) else f"{folder}/{stem}"
