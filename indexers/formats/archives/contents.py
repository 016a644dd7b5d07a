"""The members of all archives of a source, from which catalogs of the files inside are made."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.axes import places_within
from indexers.base.errors import DataError, Unavailable, despite_damage
from indexers.contract import Catalog
from indexers.formats.archives.base import into_archive
from indexers.formats.archives.listing import scan_member
from indexers.formats.archives.records import DAMAGED, FOLDER, MEMBER, MEMBER_WORDS
from indexers.formats.base import Format
from indexers.storage.compression import compression_of, expanded_head
from indexers.storage.files import Tree
from indexers.storage.listing import tail_expression
from indexers.storage.members import COMPRESSIONS, Members, Paths, plain_name


class Contents:
    """The members of some archives, numbered through one archive after another.

    An IndexError is raised for a stored index that no scan would give, so that it is made again.

    members: a MEMBER record for each.
    owners: by member, the number of its archive.
    firsts: by archive, its first member, and then the count of members.
    kinds: by member, its place in `formats`, or one of the negative kinds in `records`.
    """

    def __init__(self, catalog: Catalog, formats: Mapping[str, Format]) -> None:
        self.archives, self._formats = catalog.files, list(formats.values())
        self.layouts = [catalog.layouts[layout_id] for layout_id in catalog.layout_ids.tolist()]
        members, details, texts = zip(*map(_parts, np.split(catalog.numbers, catalog.number_starts[1:-1])), strict=True)
        counts = np.array(list(map(len, members)))
        self.firsts, self.owners = np.append(0, counts.cumsum()), np.arange(len(counts)).repeat(counts)
        self.members: Array = np.concatenate([one.view(np.int64) for one in members]).view(MEMBER)
        self._details, self._text = np.concatenate(details), b"".join(texts)
        self._ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == 0)
        self._starts = np.append(0, self._ends[:-1] + 1)

        numbers: dict[str, int] = {}
        self.kinds = self.members["kind"].astype(np.int64)
        first_detail = 0
        for number, layout in enumerate(self.layouts):
            own = slice(*self.firsts[number : number + 2])
            ids = [numbers.setdefault(json.dumps(kind), len(numbers)) for kind in layout["kinds"]]
            self.kinds[own] = np.array([*ids, *range(FOLDER, 0)])[self.kinds[own]]
            self.members["details_at"][own] += first_detail
            first_detail += len(details[number])
        described = list(map(json.loads, numbers))
        self.formats = [formats[name] for name, _ in described]
        self._kind_layouts: list[dict[str, Any]] = [layout for _, layout in described]
        if not self._is_sound():
            raise IndexError("the members do not fit their archives")

    def _is_sound(self) -> bool:
        members = self.members
        offsets, stored, ats, counts = (members[name] for name in ("offset", "stored", "details_at", "details"))
        wrong = (offsets | stored | ats | counts | members["nbytes"] | members["size"]) < 0
        wrong |= (stored > self.archives.sizes[self.owners] - offsets) | (counts > len(self._details) - ats)
        packing = np.maximum(members["method"], members["compression"])
        wrong |= (packing >= len(COMPRESSIONS)) | ((packing == 0) & (members["size"] != stored))
        return len(self._ends) == len(members) and not wrong.any()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "names"}

    @cached_property
    def names(self) -> list[str]:
        """The name of each member, as its archive spells it."""
        return os.fsdecode(self._text).split("\0")[:-1]

    def raw_names(self, numbers: Array) -> list[bytes]:
        spans = zip(self._starts[numbers].tolist(), self._ends[numbers].tolist(), strict=True)
        return [self._text[start:end] for start, end in spans]

    def inner_patterns(self, origins: Sequence[str]) -> list[list[str]]:
        """For each archive, the folders and globs in it that the source names: none if it is taken whole."""
        cuts = [into_archive(origin, self._formats) for origin in origins]
        if not any(rest for _, rest in cuts):
            return [[] for _ in self.layouts]
        paths = self.archives.paths
        found = [[rest for outer, rest in cuts if path == outer or fnmatchcase(path, outer)] for path in paths]
        return [rests if all(rests) else [] for rests in found]

    def within(self, numbers: Array, origins: Sequence[str]) -> Array:
        """Whether the source takes each of some members, as `photos.zip/train` takes those of one folder."""
        wanted = np.ones(len(numbers), bool)
        for owner, rests in enumerate(self.inner_patterns(origins)):
            if rests:
                ways = (f"{re.escape(rest)}/.*|{tail_expression(tuple(rest.split('/')))}" for rest in rests)
                pattern, own = re.compile("|".join(ways), re.DOTALL), self.owners[numbers] == owner
                names = (plain_name(self.names[at]) for at in numbers[own].tolist())
                wanted[own] = [bool(pattern.fullmatch(f"{name}/")) for name in names]
        return wanted

    def format_of_files(self, suffix: str) -> Format | None:
        """The format whose files are named with a suffix, if such a file is one value."""
        return next((format for format in self._formats if format.is_one_value(f"key.{suffix}")), None)

    def is_refused(self, numbers: Array) -> Array:
        """Whether the archive does not give the bytes of each."""
        return np.isin(numbers, list(self._refused))

    def paths(self, numbers: Array, keyed: bool = False) -> Paths:
        starts, ends = self._starts[numbers], self._ends[numbers]
        return Paths(self.archives.paths, self.owners[numbers], self._text, starts, ends, keyed)

    def files(self, numbers: Array, *, keyed: bool = False, as_stored: bool = False) -> Members:
        """Some members as files. With `as_stored`, a member's own compression is not undone."""
        places = self.members.take(numbers)
        if as_stored:
            places["compression"], places["size"] = 0, places["nbytes"]
        return Members(self.archives, self.paths(numbers, keyed), places)

    def first_details(self, numbers: Array) -> Array:
        """The first number in the scan of each of some members, which for an INTEGER is its value."""
        return np.asarray(self._details[self.members["details_at"][numbers]])

    def catalog(self, numbers: Array, tree: Tree) -> Catalog:
        """The scans of some members, which are all of one format. `tree` is where they would lie once unpacked."""
        files, counts = self.files(numbers), self.members["details"][numbers].astype(np.int64)
        files.tree, starts = tree, np.append(0, counts.cumsum())
        details = self._details[self.members["details_at"][numbers].repeat(counts) + places_within(counts)]
        kinds = self.kinds[numbers]
        used = np.bincount(kinds) > 0
        layouts = [self._kind_layouts[kind] for kind in np.flatnonzero(used).tolist()]
        return Catalog(files, layouts, (used.cumsum() - 1)[kinds], details, starts)

    def refusal(self, number: int) -> DataError | None:
        """The error for a member that is marked DAMAGED, or None for any other.

        The index keeps the cause only where the archive itself is to blame, so any other member is scanned again.
        """
        if self.kinds[number] != DAMAGED:
            return None
        owner, path = int(self.owners[number]), self.paths(np.array([number]))[0]
        if cause := self._refused.get(number):
            return DataError(cause, path=path, advice="Unpack the archive with another tool, and open its folder.")
        with self.archives.open(owner) as archive:
            try:
                scan_member(archive, path, self.members[number].copy(), self._formats)
            except Unavailable:
                raise
            except DataError as error:
                return error.with_traceback(None)
        raise IndexError(f"{path} is no longer damaged, as after a limit was raised")

    @cached_property
    def _refused(self) -> dict[int, str]:
        pairs = zip(self.firsts.tolist(), self.layouts, strict=False)
        return {first + at: why for first, layout in pairs for at, why in layout["refused"]}

    def head(self, number: int, nbytes: int) -> bytes:
        """A member's first bytes, expanded if it is compressed."""
        with self.files(np.array([number])).open(0) as file:
            head = file.read(0, nbytes)
            with despite_damage():
                return expanded_head(file, compression, nbytes) if (compression := compression_of(head)) else head
        return head


def _parts(numbers: Array) -> tuple[Array, Array, bytes]:
    """The members, details and names in one archive's numbers."""
    count, details = int(numbers[0]), int(numbers[1])
    end = 2 + count * MEMBER_WORDS
    if count < 0 or details < 0 or end + details > len(numbers):
        raise IndexError("the numbers are fewer than they say")
    text = numbers[end + details :].tobytes().rstrip(b"\0")
    return numbers[2:end].view(MEMBER), numbers[end : end + details], text + b"\0" if count else b""
