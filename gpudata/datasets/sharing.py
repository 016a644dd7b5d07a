"""Columns of images that start from the same stored ones: views, repeated samples, and two fields of one picture.

A back end reads and decodes what they share once.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from gpudata.datasets.columns import Columns, Instances, MixedPixels, Silhouettes, depths_of, rows_of
from gpudata.fields import Field
from indexers.base.arena import Arena, Array
from indexers.contract import Pixels, Stored

LARGEST_SHARED = 2**26  # the most bytes of a picture that are decoded needlessly, to avoid decoding it twice


class Stock:
    """The stored images that several columns start from.

    pixels: the images as they are stored. They may later be replaced by the same images decoded.
    are_pictures: whether they are picture files, of which a small region may cost as much as the whole.
    users: the columns that still start from them.
    """

    def __init__(self, pixels: Pixels, are_pictures: bool) -> None:
        self.pixels, self.are_pictures = pixels, are_pictures
        self.users: WeakSet[SharedPixels] = WeakSet()


class SharedPixels(MixedPixels):
    """A column whose row r is row `places[r]` of a stock."""

    def __init__(self, stock: Stock, places: Array, depths: Array | None) -> None:
        super().__init__([stock.pixels], places, depths)
        self.stock = stock
        stock.users.add(self)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        return self.stock.pixels.read(self.places[rows], regions, arena)

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        is_repeated = len(self.places) > len(self.stock.pixels.sizes)
        return None if is_repeated else super().read_into(rows, regions, out, arena, flips)


def stock_of(pixels: Pixels) -> tuple[Stock, Array] | None:
    """The stock that a column starts from, and the row there of each of its own. None if it shares nothing."""
    if isinstance(pixels, SharedPixels):
        return pixels.stock, pixels.places
    if isinstance(pixels, MixedPixels) and len(pixels.columns) == 1 and (found := stock_of(pixels.columns[0])):
        return found[0], found[1][pixels.places]
    return None


def shared(pixels: Pixels, field: Field) -> SharedPixels:
    """The same column, on a stock that others can start from."""
    if isinstance(pixels, SharedPixels):
        return SharedPixels(pixels.stock, pixels.places, pixels.depths)
    return SharedPixels(Stock(pixels, field.encoded), np.arange(len(pixels.sizes)), pixels.depths)


def taken(column: Any, field: Field, samples: Array) -> Any:
    """The column of some samples, which may come several times. Images are shared, and values are copied."""
    if isinstance(column, np.ndarray):
        return column[samples]
    if isinstance(column, Instances):
        return column.take(samples)
    if isinstance(column, Silhouettes):
        return Silhouettes(column.instances.take(samples))
    if not isinstance(column, Pixels):
        values = (column[sample] for sample in samples.tolist())
        return [value.copy() if isinstance(value, np.ndarray | list) else value for value in values]
    whole, depths = shared(column, field), depths_of(column)
    volumes = np.arange(len(depths)).reshape(-1, field.frames or 1)[samples].ravel()
    rows = rows_of(volumes, depths)
    return SharedPixels(whole.stock, whole.places[rows], None if column.depths is None else depths[volumes])


def combined(columns: Sequence[Pixels], combine: Callable[[Sequence[Pixels]], Pixels]) -> Pixels:
    """One column that is made of several, row by row. Rows that all of them repeat alike stay shared."""
    stocks = [found for found in map(stock_of, columns) if found]
    if len(stocks) < len(columns) or not all(np.array_equal(rows, stocks[0][1]) for _, rows in stocks):
        return combine(columns)
    whole = Stock(combine([stock.pixels for stock, _ in stocks]), all(stock.are_pictures for stock, _ in stocks))
    return SharedPixels(whole, stocks[0][1], columns[0].depths)


def reduced_together(columns: Sequence[Pixels], mosts: Sequence[Array]) -> list[tuple[Pixels, Array]]:
    """`Pixels.reduced` for one column, or for several with one stock. An image takes the least of its rows' limits."""
    if not (stocks := [found for found in map(stock_of, columns) if found]):
        return [columns[0].reduced(mosts[0])]
    stock, rows = stocks[0][0], [own for _, own in stocks]
    most = np.full(len(stock.pixels.sizes), np.inf)
    np.minimum.at(most, np.concatenate(rows), np.concatenate(mosts))
    pixels, factors = stock.pixels.reduced(most)
    smaller = Stock(pixels, stock.are_pictures)
    return [(SharedPixels(smaller, own, None), factors[own]) for own in rows]


def with_twins_shared(columns: Columns, fields: Mapping[str, Field]) -> Columns:
    """The columns, with one stock for the fields that show the same images."""
    names = [name for name, column in columns.items() if isinstance(column, Pixels) and not fields[name].reduce]
    if len(names) < 2:
        return columns
    columns, firsts = dict(columns), dict[Hashable, str]()
    for name, identity in [(name, identity_of(columns[name])) for name in names]:
        if (first := firsts.setdefault(identity, name)) != name:
            columns[first] = shared(columns[first], fields[first])
            columns[name] = shared(columns[first], fields[first])
    return columns


def identity_of(pixels: Pixels) -> Hashable:
    """A value that is equal for those columns of one read that show the same images."""
    if isinstance(pixels, MixedPixels):
        return *map(identity_of, pixels.columns), pixels.places.tobytes()
    return id(pixels)
