"""The files that describe an export. Raise VERSION with any change that an old reader would misread.

The stored format, version 1

    gpudata-export.json      The manifest: `version`, and the members of `Manifest`.
    gpudata-parts.jsonl      A line for each part, in the order of the samples: the members of `Part`. Those from
                             `left_out` on are absent if they are empty.
    gpudata-unfinished.json  Written first and removed last: `version` and `fingerprint`. While an export replaces
                             another it also has `replacement`, and the new one lies whole in `replacement_folder`.

Paths are relative, so the folder can be moved. A field in the manifest is a `StoredField` with these keys:

    field     Its `gd.Field`'s kind, dtype, shape, axes, frames, encoded, classes, of, labels and max_count, and per
              and flip_pairs if they are set. The dtype is spelt as in a npy header, and null in a shape is a length
              that varies.
    encoding  How a value is stored. `indexers.formats.writers.StoredField` lists the encodings.
    folder    The folder of its files, or "".
    feature   In shards and grids, what finds it there. The writer of each format gives the keys.
    headers   Whether it has FITS headers.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable
from indexers.formats.registry import FORMATS
from indexers.formats.writers import Shape, StoredField
from indexers.storage.files import unreadable
from indexers.storage.listing import NEXT
from indexers.storage.paths import open_whole

VERSION = 1
MANIFEST, PARTS = "gpudata-export.json", "gpudata-parts.jsonl"
FURTHER = "gpudata-further"
EXPORT_AGAIN = "Copy the folder again, or delete what is damaged and export it again with --overwrite."

_OPTIONAL = ("left_out", "lossy", "further", "owners", "runs", "times", "extents")  # keys of a part

TIME = np.dtype("datetime64[us]")
NO_SERIES = -1  # of samples that have no neighbours


class Written(NamedTuple):
    """A file of an export. It is stored as the list [path, bytes, crc32c, role, field].

    role: "data", "shapes", "headers", "further" or "description".
    field: the field that it holds, or None for a file of all fields.
    """

    path: str
    nbytes: int
    crc32c: int
    role: str
    field: str | None


@dataclass
class Part:
    """What one task wrote: a run of samples.

    samples: how many it holds.
    files: in the order of the samples.
    shapes: by field, what the samples' shapes have in common.
    labels: each sample's class number, for the encoding "folder".
    skipped: the places, within the part as it was planned, of samples that could not be read.
    warnings: the first five that writing it gave.
    left_out: for each skipped sample, where it lies and why it was left out.
    lossy: what these samples have lost, in words.
    further: the names of what is kept beyond the fields.
    owners: the places of the samples that have a record in the file of the role "further".
    runs: three numbers for each run of samples that were neighbours in the source: their series, the first one's
        position, and their count. The series is -1 for samples without neighbours: those of a random join, or of a
        shuffle of more than 262,144 without times.
    times: each sample's microseconds since 1970 UTC, or None. It is empty if none has a time.
    extents: in grids, by field, the count and then the shape of each run of samples that have one shape.
    """

    samples: int = 0
    files: list[Written] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)
    labels: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    lossy: list[str] = field(default_factory=list)
    further: list[str] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    times: list[int | None] = field(default_factory=list)
    extents: dict[str, list[list[int]]] = field(default_factory=dict)

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        stored = json.loads(line)
        files = [Written(*entry) for entry in stored["files"]]
        for file in files:
            if "\0" in file.path or not {"", ".", ".."}.isdisjoint(file.path.split("/")):
                raise ValueError(f"the path {file.path!r} does not lie inside the folder")
        shapes = {name: None if shape is None else tuple(shape) for name, shape in stored["shapes"].items()}
        optional = {name: stored[name] for name in _OPTIONAL if name in stored}
        required = {name: stored[name] for name in ("samples", "labels", "skipped", "warnings")}
        part = cls(files=files, shapes=shapes, **required, **optional)
        if (part.runs and sum(part.runs[2::3]) != part.samples) or len(part.times) not in (0, part.samples):
            raise ValueError("the places or times of a part are not those of its samples")
        return part

    def to_line(self) -> bytes:
        stored = {name: value for name, value in vars(self).items() if value or name not in _OPTIONAL}
        return json.dumps(stored, separators=(",", ":")).encode() + b"\n"

    def paths(self, role: str, name: str | None) -> list[str]:
        return [file.path for file in self.files if (file.role, file.field) == (role, name)]


@dataclass(frozen=True)
class Manifest:
    """The description of a finished export.

    format, layout: a format's name, and "shards", "stacks", "grids" or "files". See `indexers.formats.writers`.
    samples, skipped: how many were written, and how many were left out.
    files, bytes: counts that leave out the manifest and the list of parts.
    fields: by name, in order.
    parts: the `count` of lines in the list of parts, and that file's `crc32c`.
    lossy: what was given up, in words. It has at most 100 entries.
    recipe: the first 100 `sources`, the `ops`, the `options`, the `gpudata` version and the `notes`.
    fingerprint: 64 digits that tell exports apart. The last 32 leave out the source's files and the user's code.
    left_out, further: as in the summary. Version 0.1 wrote neither.
    shows_stored_types: whether a picture field's dtype and channels are those in its files. Version 0.1 wrote those of
        Pillow's display, and not this key, so there they are looked up.
    """

    format: str
    layout: str
    samples: int
    skipped: int
    files: int
    bytes: int
    fields: dict[str, StoredField]
    parts: dict[str, int]
    lossy: list[str]
    recipe: dict[str, Any]
    fingerprint: str
    left_out: list[str] = field(default_factory=list)
    further: list[str] = field(default_factory=list)
    shows_stored_types: bool = True

    @classmethod
    def read(cls, folder: str) -> Self:
        path = os.path.join(folder, MANIFEST)
        with understood(path), open_whole(path) as file:
            stored = json.load(file)
            if stored["version"] != VERSION:
                cause = f"the export is of version {stored['version']!r:.20}, and this gpudata reads version {VERSION}"
                raise DataError(cause, path=path, advice="Upgrade gpudata.")
            if stored["layout"] not in FORMATS[stored["format"]].export_layouts or not stored["fields"]:
                raise ValueError("it has an unknown layout or no fields")
            stored["fields"] = {name: StoredField.from_json(one) for name, one in stored["fields"].items()}
            stored = {"left_out": [], "further": [], "shows_stored_types": False} | stored
            return cls(**{name: stored[name] for name in cls.__annotations__})

    def to_text(self) -> str:
        fields = {name: stored.to_json() for name, stored in self.fields.items()}
        return json.dumps({"version": VERSION, **vars(self), "fields": fields}, indent=1) + "\n"


def read_parts(path: str, crc: int | None = None) -> Iterator[Part]:
    """The parts in a list, one at a time. After the last, the list's checksum is compared with `crc`."""
    from crc32c import crc32c

    with understood(path), open_whole(path) as file:
        found = 0
        for line in file:
            found = crc32c(line, found)
            yield Part.from_line(line)
        if crc not in (None, found):
            raise ValueError("it fails its checksum")


@contextmanager
def understood(path: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading one of an export's own files into a DataError."""
    try:
        yield
    except OSError as error:
        failure = unreadable(path, error)
        if not isinstance(failure, Unavailable):  # which a shortage of descriptors or memory is
            failure.advice = EXPORT_AGAIN
        raise failure from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise DataError(f"the export's description is damaged: {reason}", path=path, advice=EXPORT_AGAIN) from error


def replacement_in(marker: bytes | None) -> str | None:
    """The fingerprint of the whole export that is being moved into a folder, if the folder's marker tells of one."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(marker or b"")
        if stored["replacement"] and re.fullmatch("[0-9a-f]+", stored["fingerprint"]):
            return str(stored["fingerprint"])
    return None


def replacement_folder(fingerprint: str) -> str:
    """Where, inside its folder, an export is written that is to replace another."""
    return f"{NEXT}/{fingerprint[:16]}"


def extents_of(parts: Iterable[Part], name: str) -> Array:
    """The runs of one field's shapes in all parts, as a table."""
    return np.array([run for part in parts for run in part.extents.get(name, ())], np.int64)


def runs_of(series: Array, positions: Array) -> Array:
    """A row for each run of neighbours: its series, its first position and its length."""
    firsts = np.flatnonzero(np.append(True, (np.diff(series) != 0) | (np.diff(positions) != 1)))[: len(series)]
    return np.column_stack((series[firsts], positions[firsts], np.diff(firsts, append=len(series))))


class Runs:
    """The series and position of each sample, from the rows that `runs_of` gives."""

    def __init__(self, runs: Array) -> None:
        self._series, self._positions, lengths = runs.T
        self._firsts = lengths.cumsum() - lengths

    def at(self, indices: Array) -> tuple[Array, Array]:
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return self._series[numbers], self._positions[numbers] + indices - self._firsts[numbers]


class Timeline:
    """The series, position and time that each sample of an export had in its source.

    With them, windows over an export neither break at the end of a shard nor pass over a gap in the source.

    kept: the places of the samples that are left, if some were lost to damage.
    """

    def __init__(self, parts: Sequence[Part], kept: Array | None) -> None:
        runs = [np.array(part.runs, np.int64) for part in parts]
        self._runs, self._kept, self._times = Runs(np.concatenate(runs).reshape(-1, 3)), kept, None
        if any(part.times for part in parts):
            self._times = np.array([time for part in parts for time in part.times or [None] * part.samples], TIME)

    def __call__(self, indices: Array) -> tuple[Array, Array, Array]:
        indices = indices if self._kept is None else self._kept[indices]
        times = np.full(len(indices), "NaT", TIME) if self._times is None else self._times[indices]
        series, positions = self._runs.at(indices)
        return np.where(series == NO_SERIES, indices, series), positions, times
