"""Opening array files without an index, and reading them in every way that a table offers."""

import ctypes
import json
import os

import numpy as np
from hypothesis import strategies as st

from indexers.base.arena import Arena
from indexers.base.axes import Axes
from indexers.contract import Catalog, Options
from indexers.storage.files import File, FileSet


def open_files(module, paths, salvage=False, skip_bad=False, wanted=(), **options):
    layouts, layout_ids, numbers, stats = {}, [], [], []
    for path in paths:
        with open(path, "rb") as stream:
            stats.append(os.fstat(stream.fileno()))
            scan = module.FORMAT.scan(File(str(path), stats[-1].st_size, stream.fileno()), salvage)
        layout_ids.append(layouts.setdefault(json.dumps(scan.layout), len(layouts)))
        numbers.append(scan.numbers)
    sizes, mtimes = np.array([(stat.st_size, stat.st_mtime_ns) for stat in stats]).T
    files = FileSet([str(path) for path in paths], sizes, mtimes)
    starts = np.cumsum([0, *map(len, numbers)])
    catalog = Catalog(files, list(map(json.loads, layouts)), np.array(layout_ids), np.concatenate(numbers), starts)
    return module.FORMAT.table(catalog, Options(options, skip_bad=skip_bad, wanted=wanted))


def column(table, name="data", indices=None):
    indices = np.arange(len(table)) if indices is None else np.array(indices)
    return table.read(indices, [name], Arena())[0][name]


def crops(pixels, rows, regions):
    """Regions as (channels, height, width) by way of `read` and `decode`, and the bytes read."""
    arena, found, nbytes = Arena(), {}, 0
    for stored in pixels.read(np.array(rows), np.array(regions), arena):
        rasters = stored.decode(arena)
        nbytes += stored.nbytes
        for pick, (address, row, col, channel) in zip(stored.picks.tolist(), rasters.table.tolist(), strict=True):
            assert address % pixels.dtype.itemsize == 0
            assert min(row, col, channel) > 0
            first = np.frombuffer((ctypes.c_char * pixels.dtype.itemsize).from_address(address), pixels.dtype)
            strides = np.array([channel, row, col]) * pixels.dtype.itemsize
            found[pick] = np.lib.stride_tricks.as_strided(first, (pixels.channels, *regions[pick][2:]), strides).copy()
    return [found[pick] for pick in range(len(rows))], nbytes


def assert_same(found, expected):
    assert found.dtype == expected.dtype.newbyteorder("=")
    assert found.shape == expected.shape
    np.testing.assert_array_equal(found, expected)


def assert_crop(table, index, expected, region, channels_first=True, name="data"):
    """Both `read` and, where it applies, `read_into` give this region of `expected`."""
    top, left, height, width = region
    window = np.s_[top : top + height, left : left + width]
    if channels_first:
        stored_order = planar = expected[(..., *window)].reshape(-1, height, width)
    else:
        stored_order = expected[window].reshape(height, width, -1)
        planar = stored_order.transpose(2, 0, 1)
    pixels = column(table, name, [index]).pixels(Axes(channels_first))
    assert_same(crops(pixels, [0], [region])[0][0], planar)
    out = np.zeros((1, *stored_order.shape), pixels.dtype)
    if pixels.read_into(np.array([0]), np.array([region]), out, Arena()) is not None:
        assert_same(out[0], stored_order)


def regions_in(height, width):
    """A hypothesis strategy."""
    spans = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in (height, width)]
    return st.tuples(*spans).map(lambda s: (s[0][0], s[1][0], s[0][1] - s[0][0], s[1][1] - s[1][0]))
