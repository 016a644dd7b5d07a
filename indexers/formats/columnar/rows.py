"""The table of files that hold rows, and the format whose files may also just lie beside other data."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.contract import Column, Feature, Options, Table
from indexers.formats.base import Format
from indexers.formats.neighbours import own_and_foreign, without, without_figures

ONE_SCHEMA = "Open the files apart, or write them again with one schema."
WOULD_ROUND = "an integer would be rounded, since its column holds floats in another file"

_BYTES = Feature("value", np.dtype(object), ())
_SHARD_NAME = re.compile(r"\d-of-\d[^/]*$")


class RowFormat(Format):
    """A format of tables, which people also keep beside their pictures and arrays, for labels."""

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        """The paths without the tables, if most are other data, or without a few pictures that lie beside shards."""
        own, others = own_and_foreign(paths, self.suffixes, is_foreign)
        if all(map(_SHARD_NAME.search, own)) and (shards := without_figures(paths, others)):
            return shards
        if len(others) <= len(own):
            return paths
        return without(paths, own, "being a table among other data. gd.join pairs its rows with that.")


class RowTable(Table):
    """A sample for each row, with the columns as its features."""

    def place(self, index: int) -> str:
        return f"row {self.locate(np.array([index]))[1][0]}"


def joined(pieces: Sequence[Any], places: Array) -> Column:
    """One column from several, whose row r is row `places[r]` of the pieces laid end to end."""
    if pieces and all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return np.concatenate(pieces)[places]
    values = [value for piece in pieces for value in piece]
    return [values[place] for place in places.tolist()]


def first_rounded(integers: Array) -> int | None:
    """The flat place of the first integer that float64 cannot hold, or None.

    A column that is integers in one file and floats in another is delivered as floats, which have only 53 bits.
    """
    with np.errstate(invalid="ignore"):
        changed = integers.astype(np.float64).astype(integers.dtype) != integers
    return int(changed.argmax()) if changed.any() else None


def distinct_names(names: Iterable[str]) -> list[str]:
    """The names of some columns, with `column3` for a blank one and `x_1` for a second `x`."""
    given = [name or f"column{number}" for number, name in enumerate(names)]
    taken, found = set(given), dict[str, None]()
    for name in given:
        new, count = name, 0
        while new in found or (count and new in taken):
            count += 1
            new = f"{name}_{count}"
        found[new] = None
    return list(found)


def common_features(files: Iterable[tuple[str, Mapping[str, Feature]]]) -> dict[str, Feature]:
    """The columns of some files, given with their paths, as features that hold the values of all."""
    features: dict[str, Feature] = {}
    first_paths: dict[str, str] = {}
    for path, own in files:
        for name, feature in own.items():
            known, first = features.setdefault(name, feature), first_paths.setdefault(name, path)
            if (common := _common(known, feature)) is None:
                differs = "has other classes" if known.classes != feature.classes else f"is {_spelled(feature)}"
                cause = f"the column {name!r} {differs} here, unlike in {first} ({_spelled(known)})"
                raise DataError(cause, path=path, advice=ONE_SCHEMA)
            features[name] = common
    return features


def _common(first: Feature, second: Feature) -> Feature | None:
    """The feature that holds the values of a column in two files, or None if there is none."""
    shapes, kinds = (first.shape or (), second.shape or ()), {first.dtype.kind, second.dtype.kind}
    if first.kind != second.kind and kinds != {"O"} and "picture" in (first.kind, second.kind):
        picture, other = (first, second) if first.kind == "picture" else (second, first)
        return picture if other == _BYTES else None  # a damaged picture is still a picture
    if first.kind == "picture" or first == second:
        return first
    if len(shapes[0]) != len(shapes[1]) or first.classes != second.classes:
        return None
    if len(kinds) > 1 and not kinds <= set("iuf"):
        return None
    if kinds == set("iu") and np.result_type(first.dtype, second.dtype).kind == "f":  # which would round large ids
        return None
    shape = tuple(one if one == other else None for one, other in zip(*shapes, strict=True))
    dtype = first.dtype if first.dtype == second.dtype else np.result_type(first.dtype, second.dtype)
    return replace(first, dtype=dtype, shape=shape)


def _spelled(feature: Feature) -> str:
    kind = "text or bytes" if feature.dtype.hasobject else str(feature.dtype)
    return f"{kind} of shape {feature.shape}" if feature.shape else kind
