"""What a format says of itself. Each folder beside this module has one `Format`, and the registry lists them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from indexers.codecs.cards import Cards
from indexers.contract import Catalog, Options, Pixels, Scan, Table
from indexers.formats.writers import Writer
from indexers.storage.files import File

HEAD_BYTES = 512
COPY_AGAIN = "Copy or download the file again."

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zz", ".zlib")

# Patterns that several formats share.
SIZE = range(2**31)
CHANNELS = SIZE[1:]
PICTURE_DTYPES = {np.dtype(code).name for code in "bBhHiIqQefd"}


class Format(ABC):
    """One file format: how its files are known, indexed, read and written.

    A subclass needs a `name`, `matches`, `scan` and `table`. Every command imports all formats, so a heavy library
    is imported in the method that uses it.
    """

    name: str  # as indexes and manifests store it, and as `to=` takes it
    # In lower case. Content decides a file's format; its suffix only tells a damaged file from an unrelated one.
    suffixes: tuple[str, ...] = ()
    # A keystone is a JSON file that makes its whole folder count as one file of this format, and these are its names.
    # `scan` is given the first that a folder has, on every opening, since the folder may change without it. The table's
    # `paths` are the folders.
    keystones: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # those of `gd.open` that it finds in `Options.given`
    pattern: Any = dict  # of a scan's layout: see `conforms`

    is_sharded = False  # whether files are shards, with any number of samples, whose features may differ
    checks_records = False  # whether each record has a checksum, so that the sound ones of a broken file can be told
    is_archive = False  # whether its files hold files of other formats
    is_pictures = False  # whether each file is one encoded picture
    has_headers = False  # whether images have FITS headers: the feature "header", and `headers`
    has_seek_subjects = False  # whether its tables have `seek_subjects`
    has_idx = False  # whether it has `idx_lines`
    needs_decoding = False  # whether its arrays cost more to read than plain ones do

    peers: ClassVar[Mapping[str, "Format"]]  # all formats, as the registry sets them: an archive holds files of any

    export_layouts: tuple[str, ...] = ()  # those that it has a `writer` for, with the default first
    compressions: tuple[str, ...] = ()  # those that its writers offer

    @property
    def noun(self) -> str:
        """The word before "file" in a message."""
        return self.name

    @abstractmethod
    def matches(self, head: bytes) -> bool:
        """Whether a file's first bytes, up to 512 of them, are this format's."""

    @abstractmethod
    def scan(self, file: File, salvage: bool) -> Scan:
        """What the index keeps of one file, or a DataError.

        With `salvage`, a file that is partly damaged gives its sound samples, and the rest is listed in `Scan.damage`.
        """

    @abstractmethod
    def table(self, catalog: Catalog, options: Options) -> Table:
        """The samples of the scanned files."""

    def is_named_like(self, path: str) -> bool:
        """Whether a path has one of its suffixes, perhaps followed by that of a compression."""
        stem, suffix = os.path.splitext(path.lower())
        return (os.path.splitext(stem)[1] if suffix in _COMPRESSED_SUFFIXES else suffix) in self.suffixes

    def matches_by_name(self, head: bytes, path: str) -> bool:
        """Whether a file is this format's by its name, though its first bytes may pass for another's or for none."""
        return False

    def is_one_value(self, path: str) -> bool:
        """Whether a file of this name holds a single value, so that it can be one field of a sample in a tar shard."""
        return "files" in self.export_layouts and self.is_named_like(path)

    def holds_folders(self, catalog: Catalog, options: Options) -> bool:
        """Whether these are archives whose members are read as the unpacked files would be, in place of `table`."""
        return False

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        """The files that its options leave of a source. Every format is asked, before any file is scanned.

        is_foreign: whether a path is named like a file of another format.
        """
        return paths

    def matches_further_in(self, file: File) -> bool:
        """Whether a file that is named like this format's, but starts like no format, is one after all."""
        return False

    def folder_bytes(self, table: Table) -> int:
        """The size of the data in the folders that a table's keystones stand for."""
        return 0

    def folder_versions(self, folders: Sequence[str]) -> Iterator[str]:
        """A text for each of these keystones' folders that changes with any write to it."""
        return iter(())

    def salvages(self, file: File) -> bool:
        """Whether a file that starts like no format has sound samples of this one."""
        return False

    def is_sound(self, layout: Any) -> bool:
        """Whether a scan could have given a stored layout. An index that holds any other is made again."""
        try:
            return conforms(layout, self.pattern)
        except (LookupError, TypeError, ValueError, SyntaxError, RecursionError):  # as NumPy says of a wrong dtype
            return False

    def is_outdated(self, layout: dict[str, Any], file_name: str) -> bool:
        """Whether an index of version 1 may hold another entry for a file than a scan gives, so that one is needed."""
        return False

    def is_outdated_table(self, table: Table) -> bool:
        """Whether a few samples contradict a table from an index of version 1, where its layouts cannot tell."""
        return False

    def headers(self, pixels: Pixels) -> list[Cards] | None:
        """The header of each image, or None if these are not read from this format."""
        return None

    def other_hdus(self, pixels: Pixels) -> list[bytes] | None:
        """What else each image's file holds, as it is stored. None unless these are whole images of this format."""
        return None

    def idx_lines(self, table: Table, file_number: int) -> Iterator[bytes]:
        """The text of the .idx file that other loaders, such as DALI, want beside a shard."""
        raise NotImplementedError(f"{self.name} has no .idx files")

    def writer(self, layout: str) -> Writer:
        """The writer of one of its `export_layouts`."""
        raise NotImplementedError(f"{self.name} cannot be written")


def sniff(formats: Sequence[Format], head: bytes, path: str) -> Format | None:
    """The format that a file's first HEAD_BYTES belong to. Its name settles only what they leave open."""
    for format in formats:
        if format.matches_by_name(head, path):
            return format
    return next((format for format in formats if format.matches(head)), None)


def conforms(value: Any, pattern: Any) -> bool:
    """Whether a JSON value has a pattern.

    A pattern is a type, a `range` or set of values, `[pattern]` for a list of any length, a tuple for a list of that
    length, a dict for an object with at least those keys, or a function that says whether a value conforms.
    """
    match pattern:
        case type():
            return type(value) is pattern
        case range():
            return type(value) is int and value in pattern
        case set():
            return any(type(value) is type(one) and value == one for one in pattern)
        case list():
            return type(value) is list and all(conforms(item, pattern[0]) for item in value)
        case tuple():
            return type(value) is list and len(value) == len(pattern) and all(map(conforms, value, pattern))
        case dict():
            return type(value) is dict and all(conforms(value[key], part) for key, part in pattern.items())
    return bool(pattern(value))


def maybe(pattern: Any) -> Callable[[Any], bool]:
    """A pattern that also allows None."""
    return lambda value: value is None or conforms(value, pattern)
