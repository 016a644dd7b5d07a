"""WebDataset shards as a table: a sample for each key, and a feature for each suffix."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, warn
from indexers.base.names import mixed_folders
from indexers.base.splits import members_of_split, of_split
from indexers.contract import Column, Feature, Options, Subject, Table
from indexers.formats.archives.contents import Contents
from indexers.formats.archives.records import DAMAGED, INTEGER, NO_SAMPLE
from indexers.formats.base import HEAD_BYTES, Format
from indexers.formats.webdataset.fields import Documents, Files, Reader, Strings, Texts, Values, spread_out
from indexers.storage.files import Tree
from indexers.storage.members import Members

_INTEGERS = Feature("value", np.dtype(np.int64), ())
_MOST_ABSENT = 2**26  # members that samples may lack, in all: each costs memory
_LINES_AT_ONCE = 2**12


class _Field(NamedTuple):
    """How one feature is read.

    rows: each sample's row in the reader, or -1 if it lacks the member. It is None if every sample has one.
    """

    reader: Reader
    rows: Array | None


class Shards(Table):
    """The samples of WebDataset shards. Each counts as a file of its own, which is named by its key.

    Each suffix is a feature: a file of another format, an int64 for "cls", text for "txt" and "json", and else bytes.
    More features come on request:

    - "SUFFIX/bytes" has the members as they are stored.
    - "json/KEY" and "json/KEY/INNER" have a value of each JSON member.
    - "jpg;png" has the first of these suffixes that each sample has.
    - "fits/header/EXPTIME" and the like are what the members' own format gives on request.
    """

    files: Members

    def __init__(self, contents: Contents, options: Options) -> None:
        self._contents, self._options, self._damage = contents, options, list[DataError]()
        self._numbers, self._samples, self._suffix_ids, self._suffixes = _keyed_members(contents)
        self._leave_out(self._unwanted())
        self._leave_out(self._damaged())
        if not len(self._numbers):
            if self._damage:
                raise self._damage[0]
            advice = "Check the path, and that the shards hold members named like 0001.jpg."
            raise DataError("there is no sample", path=contents.archives.paths[0], advice=advice)
        self.damage, self.first_samples = self._damage, np.arange(self._samples.max() + 2)
        self.files = contents.files(self._largest(), keyed=True)
        held = np.flatnonzero(np.bincount(self._suffix_ids)).tolist()
        if len(held) * len(self) - len(self._numbers) > _MOST_ABSENT:
            cause = f"the members have {len(held):,} different suffixes, and few in common"
            raise DataError(cause, path=contents.archives.paths[0], advice="Take the dots out of the samples' keys.")
        self._fields = {self._suffixes[number]: self._field_of([number]) for number in held}
        self.features = {name: field.reader.feature for name, field in self._fields.items()}
        self._tables = [one.reader.table for one in self._fields.values() if isinstance(one.reader, Files)]

    def feature(self, name: str) -> Feature | None:
        if name not in self._fields and (field := self._further(name)):
            self._fields[name] = field
        return self._fields[name].reader.feature if name in self._fields else None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns, total = {}, 0
        for name in names:
            if self.feature(name) is None:
                raise KeyError(name)
            reader, rows = self._fields[name]
            rows = indices if rows is None else rows[indices]
            if rows is indices or (present := rows >= 0).all():
                columns[name], nbytes = reader.read(rows, arena)
            else:
                column, nbytes = reader.read(rows[present], arena)
                columns[name] = spread_out(column, present, partial(self._lack, name, indices))
            total += nbytes
        return columns, total

    def _lack(self, name: str, indices: Array, row: int, cause: str, advice: str) -> DataError:
        """The error for a sample that lacks the member which a feature is read from."""
        pictures = ";".join(other for other, feature in self.features.items() if feature.kind == "picture")
        if ";" in pictures and name in pictures.split(";"):
            advice = f'If its picture has another suffix, take the field "{pictures}". {advice}'
        return self.blame(int(indices[row]), f"{cause}: it has no member with the suffix {name!r}", advice)

    def further_features(self) -> dict[str, bool]:
        readers = ((suffix, self._fields[suffix].reader) for suffix in self.features)
        tables = ((suffix, reader.table) for suffix, reader in readers if isinstance(reader, Files))
        return {f"{suffix}/{name}": ok for suffix, table in tables for name, ok in table.further_features().items()}

    def seek_subjects(self) -> list[Subject]:
        return [subject for table in self._tables for subject in table.seek_subjects()]

    def has_sums(self) -> bool:
        return any(table.has_sums() for table in self._tables)

    def check_sums(self, file_number: int) -> None:
        for reader, rows in map(self._fields.__getitem__, self.features):
            if isinstance(reader, Files) and (row := file_number if rows is None else int(rows[file_number])) >= 0:
                reader.table.check_sums(row)

    def idx_lines(self, shard: int) -> Iterator[bytes]:
        """A shard's index as DALI's wds2idx writes it: a line for each sample, with four words for each member."""
        contents = self._contents
        own = np.arange(*self._numbers.searchsorted(contents.firsts[shard : shard + 2]))
        own = own[self._samples[own].argsort(kind="stable")]
        numbers, is_last = self._numbers[own], np.diff(self._samples[own], append=-1) != 0
        yield b"v1.2 %d\n" % np.count_nonzero(is_last)
        for first in range(0, len(own), _LINES_AT_ONCE):
            some, words = numbers[first : first + _LINES_AT_ONCE], []
            offsets, sizes = (contents.members[column][some].tolist() for column in ("offset", "stored"))
            ends = is_last[first : first + _LINES_AT_ONCE].tolist()
            for name, offset, size, end in zip(contents.raw_names(some), offsets, sizes, ends, strict=True):
                if len(name.split()) != 1:
                    raise ValueError(f"an .idx file cannot hold the name {os.fsdecode(name)!r}, which has a space")
                suffix = name[name.find(b".", name.rfind(b"/") + 1) + 1 :]
                words.append(b"%b %d %d %b%b" % (suffix, offset, size, name, b"\n" if end else b" "))
            yield b"".join(words)

    def _leave_out(self, samples: Array) -> None:
        """Drop the members of some samples, and number the others anew."""
        if len(samples):
            kept = ~np.isin(self._samples, samples)
            self._numbers, self._suffix_ids = self._numbers[kept], self._suffix_ids[kept]
            self._samples = np.unique(self._samples[kept], return_inverse=True)[1]

    def _unwanted(self) -> Array:
        """The samples that lie outside the folders which the source names, or outside the split that was asked for."""
        contents, split = self._contents, self._options.given.get("split")
        wanted = contents.within(self._numbers, self._options.origins)
        if all(layout["flat"] for layout in contents.layouts):
            if split is not None:
                of_split(contents.archives.paths, split, required=True)
            return np.asarray(self._samples[~wanted])
        paths = contents.paths(self._numbers[wanted])[:]
        if split is not None:
            wanted[wanted] = members_of_split(contents.archives.paths, paths, split)
        elif len(self._options.origins) == 1 and (folders := mixed_folders(paths)):
            names = " and ".join(map(os.path.basename, folders))
            warn(f"{os.path.dirname(folders[0])} has the splits {names}, which make one dataset here. Pass split=.")
        return np.asarray(self._samples[~wanted])

    def _damaged(self) -> Array:
        """The samples with a member that cannot be read. Unless they may be left out, the first error is raised."""
        contents, wanted, bad = self._contents, self._options.wanted, []
        chosen = suffixes_in(name for name in wanted if not name.endswith("/bytes"))
        for suffix_id in np.flatnonzero(np.bincount(self._suffix_ids)).tolist():
            own = np.flatnonzero(self._suffix_ids == suffix_id)
            suffix, numbers = self._suffixes[suffix_id], self._numbers[own]
            is_chosen = not wanted or suffix in chosen
            unfit = self._unfit(suffix, numbers)[1] if is_chosen else np.zeros(len(own), bool)
            for at in np.flatnonzero(unfit | contents.is_refused(numbers)).tolist():
                bad.append((int(self._samples[own[at]]), int(numbers[at]), suffix))
        pairs = self._samples * len(self._suffixes) + self._suffix_ids
        ordered = np.sort(pairs)
        twice = np.isin(pairs, ordered[1:][ordered[1:] == ordered[:-1]])
        bad += [(int(self._samples[at]), int(self._numbers[at]), "") for at in np.flatnonzero(twice).tolist()]
        errors: dict[int, DataError] = {}
        for sample, number, suffix in sorted(bad):
            errors[sample] = errors.get(sample) or self._fault(number, suffix)
            if not self._options.skip_bad:
                raise errors[sample]
        self._damage += errors.values()
        return np.array([*errors, *self._torn()], np.int64)

    def _torn(self) -> list[int]:
        """The samples of damaged shards that lack a member which most samples have."""
        is_salvaged = np.array([layout["damaged"] for layout in self._contents.layouts])
        if not (is_salvaged.any() and len(self._samples)):
            return []
        usual = 2 * np.bincount(self._suffix_ids) >= self._samples.max() + 1
        held = np.bincount(self._samples, usual[self._suffix_ids])
        suspects = np.unique(self._samples[is_salvaged[self._contents.owners[self._numbers]]])
        return list(suspects[held[suspects] < np.count_nonzero(usual)].tolist())

    def _unfit(self, suffix: str, numbers: Array) -> tuple[Format | None, Array]:
        """The format that reads the members with a suffix, if one does, and a mask of those that are something else."""
        contents, kinds = self._contents, self._contents.kinds[numbers]
        if _ending(suffix) == "cls":
            return None, kinds != INTEGER
        if not (format := contents.format_of_files(suffix)):
            return None, np.zeros(len(numbers), bool)
        return format, ~np.isin(kinds, [kind for kind, other in enumerate(contents.formats) if other is format])

    def _fault(self, number: int, suffix: str) -> DataError:
        """The error for a member that cannot be read. Without a suffix, its fault is that its name comes twice."""
        contents, path = self._contents, self._contents.paths(np.array([number]))[0]
        if not suffix:
            return DataError("this name comes twice in a row", path=path, advice="Give each sample a key of its own.")
        error = contents.refusal(number) if contents.kinds[number] == DAMAGED else None
        if error is None:
            due = "integer" if _ending(suffix) == "cls" else f"{_ending(suffix)} file"
            error = DataError(f"this is no {due}: it starts with {contents.head(number, HEAD_BYTES)[:16]!r}", path=path)
            error.advice = f'The field "{suffix}/bytes" gives such members as they are.'
        error.advice = f'{error.advice} To go on without its sample, open with on_error="skip".'
        return error

    def _largest(self) -> Array:
        """Each sample's largest member, which stands for it."""
        sizes, most = self._contents.members["stored"][self._numbers], np.zeros(len(self), np.int64)
        np.maximum.at(most, self._samples, sizes)
        largest, is_largest = np.empty(len(self), np.int64), sizes == most[self._samples]
        largest[self._samples[is_largest]] = self._numbers[is_largest]
        return largest

    def _members_of(self, suffix_ids: Sequence[int]) -> tuple[Array, Array | None]:
        """Each sample's member with the first of these suffixes that it has, and the `rows` of a field of them."""
        members = np.full(len(self), -1)
        for suffix_id in reversed(suffix_ids):
            own = self._suffix_ids == suffix_id
            members[self._samples[own]] = self._numbers[own]
        present = members >= 0
        return members[present], None if present.all() else np.where(present, present.cumsum() - 1, -1)

    def _field_of(self, suffix_ids: Sequence[int]) -> _Field:
        contents, suffix = self._contents, self._suffixes[suffix_ids[0]]
        numbers, rows = self._members_of(suffix_ids)
        format, unfit = self._unfit(suffix, numbers)
        if format and not unfit.any():
            given = {name: value for name, value in self._options.given.items() if name == "hdu"}
            table = format.table(contents.catalog(numbers, Tree()), replace(self._options, given=given, skip_bad=False))
            if (np.diff(table.first_samples) == 1).all():  # else the files are tables, and stay bytes
                return _Field(Files(table, *next(iter(table.features.items()))), rows)
        if _ending(suffix) == "cls" and not unfit.any():
            return _Field(Values(contents.first_details(numbers), _INTEGERS), rows)
        files = contents.files(numbers, as_stored=True)
        if _ending(suffix) == "json":
            return _Field(Documents(files, self._options.skip_bad), rows)
        return _Field(Texts(files) if _ending(suffix) == "txt" else Strings(files), rows)

    def _further(self, name: str) -> _Field | None:
        """The field of a feature that comes only on request, or None if there is no such feature."""
        head, _, rest = name.partition("/")
        if head == "header":  # as of a folder of FITS files
            names = (f"{suffix}/{name}" for suffix in self.features if isinstance(self._fields[suffix].reader, Files))
            return next((self._fields[one] for one in names if self.feature(one)), None)
        suffix_ids = [self._suffixes.index(suffix) for suffix in head.split(";") if suffix in self.features]
        if not suffix_ids:
            return None
        if rest == "bytes":
            numbers, rows = self._members_of(suffix_ids)
            return _Field(Strings(self._contents.files(numbers, as_stored=True)), rows)
        field = self._fields.get(head) or self._field_of(suffix_ids)
        reader = field.reader.part(rest) if rest else field.reader
        return _Field(reader, field.rows) if reader else None


def suffixes_in(names: Iterable[str]) -> set[str]:
    """The suffixes that features such as "jpg;png" and "json/score" are read from."""
    return {suffix for name in names for suffix in name.partition("/")[0].split(";")}


def _ending(suffix: str) -> str:
    """The last part of a suffix such as "left.png", which tells its type."""
    return suffix.rpartition(".")[2]


def _keyed_members(contents: Contents) -> tuple[Array, Array, Array, list[str]]:
    """The members that belong to samples, the sample of each, the place of its suffix, and the suffixes."""
    numbers = np.flatnonzero(contents.members["sample"] != NO_SAMPLE)
    samples, suffix_ids = (contents.members[name][numbers].astype(np.int64) for name in ("sample", "suffix"))
    bounds, places = numbers.searchsorted(contents.firsts).tolist(), dict[str, int]()
    for shard, layout in enumerate(contents.layouts):
        own = slice(*bounds[shard : shard + 2])
        if ((samples[own] < 0) | (samples[own] >= np.diff(contents.firsts[shard : shard + 2]))).any():
            raise IndexError("a member belongs to no sample")
        ids = np.array([places.setdefault(suffix, len(places)) for suffix in layout["suffixes"]], np.int64)
        suffix_ids[own] = ids[suffix_ids[own]]
        samples[own] += contents.firsts[shard]
    return numbers, ((np.bincount(samples) > 0).cumsum() - 1)[samples], suffix_ids, list(places)
