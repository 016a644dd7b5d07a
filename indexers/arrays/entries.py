"""How the arrays of a file are kept in its Scan: what many files share in the layout, the rest in the numbers."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.errors import DataError
from indexers.table import Catalog, Scan

NO_CHECKSUM = -1

ENTRY = np.dtype(
    [
        ("offset", "<i8"),  # of the data as stored, compressed or not
        ("nbytes", "<i8"),
        ("header_offset", "<i8"),
        ("header_nbytes", "<i8"),
        ("checksum", "<i8"),
        ("scale", "<f8"),
        ("zero", "<f8"),
        ("blank", "<i8"),
    ]
)
ENTRY_WORDS = ENTRY.itemsize // 8
_ENTRY_PACKER = struct.Struct("<5q2dq")

Form = dict[str, Any]


@dataclass
class Entry:
    """One array of a file.

    form: JSON, with what is likely to be the same in other files. Every format gives "place" (for messages),
        "stored" (the dtype on disk, as a npy header spells it), "fortran" and "encoding" (None for plain values).
    details: more numbers of the format's own.
    """

    form: Form
    shape: Sequence[int]
    offset: int
    nbytes: int
    header_offset: int
    header_nbytes: int
    checksum: int = NO_CHECKSUM
    scale: float = 1.0
    zero: float = 0.0
    blank: int = 0
    details: Sequence[int] = field(default_factory=tuple)


def scan_of(entries: Iterable[Entry], damage: Sequence[DataError] = (), **layout: Any) -> Scan:
    forms, packed = [], bytearray()
    for entry in entries:
        forms.append(entry.form | {"at": len(packed) // 8, "ndim": len(entry.shape)})
        packed += _ENTRY_PACKER.pack(*(getattr(entry, name) for name in ENTRY.names or ()))
        packed += struct.pack(f"<{len(entry.shape) + len(entry.details)}q", *entry.shape, *entry.details)
    return Scan({"arrays": forms, **layout}, np.frombuffer(packed, np.int64), tuple(damage))


def words_at(catalog: Catalog, numbers: Array, at: int, count: int) -> Array:
    """`count` of each file's numbers, from the `at`-th on."""
    starts = catalog.number_starts[numbers] + at
    if (starts + count > catalog.number_starts[numbers + 1]).any():
        raise unsound_index(catalog, numbers[0])
    return np.asarray(catalog.numbers[starts[:, None] + np.arange(count)])


def unsound_index(catalog: Catalog, number: int) -> DataError:
    advice = "Delete the index, so that it is made again."
    return DataError("the index does not fit the file", path=catalog.files.paths[number], advice=advice)


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, with the places where it occurs."""
    order = keys.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(places):
            yield int(keys[places[0]]), places
