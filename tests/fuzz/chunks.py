"""Fuzz targets for Zarr's documents, shards and chunks, and for HDF5's chunks and what an index says of them."""

import functools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numcodecs
import numpy as np
import zarr

from indexers.base.arena import Arena
from indexers.contract import Arrays, Catalog, Options
from indexers.formats import hdf5 as hdf5_format
from indexers.formats import zarr as zarr_format
from indexers.storage.files import FileSet, open_local, stamp_of
from tests.fuzz.driver import Target
from tests.makers.chunked import hdf5, store

LIMITS = {"GPUDATA_MAX_PIXELS": "1e5", "GPUDATA_MAX_RECORD_BYTES": "1e6", "GPUDATA_MAX_CHUNKS": "200"}
VALUES = np.arange(1, 61, dtype="u2").reshape(3, 20) // 3
STORES = [
    (3, VALUES, {"chunks": (2, 8), "shards": (4, 24)}),
    (3, VALUES, {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]}),
    (3, np.array(["a", "", "é"], "T"), {"compressors": None}),
    (2, VALUES, {"compressors": numcodecs.Blosc(), "order": "F"}),
    (2, VALUES, {"compressors": numcodecs.LZ4(), "filters": [numcodecs.Shuffle(2)]}),
    (2, VALUES, {"compressors": numcodecs.Zlib(), "filters": [numcodecs.Delta("u2")]}),
]


def read_everything(module, path, numbers=None):
    stamp = stamp_of(str(path))
    with open_local(str(path), str(path), stamp.size, stamp.mtime_ns) as file:
        scan = module.FORMAT.scan(file, False)
    named = path.parent if module.FORMAT.keystones else path
    files = FileSet([str(named)], np.array([stamp.size]), np.array([stamp.mtime_ns]), [str(path)])
    numbers = scan.numbers if numbers is None else numbers
    catalog = Catalog(files, [scan.layout], np.zeros(1, np.int64), numbers, np.array([0, len(numbers)]))
    with mock.patch.dict(os.environ, LIMITS):
        table = module.FORMAT.table(catalog, Options())
        for column in table.read(np.zeros(1, np.int64), list(table.features), Arena())[0].values():
            if isinstance(column, Arrays):
                column.load()
    return scan.numbers


@functools.cache
def stores():
    """The name and the bytes of each store's document, and of its one chunk or shard."""
    found = []
    for version, values, options in STORES:
        with tempfile.TemporaryDirectory() as folder:
            array = store(Path(folder), {"x": values}, version, **options) / "x"
            files = {str(path.relative_to(array)): path.read_bytes() for path in array.rglob("*") if path.is_file()}
            files.pop(".zattrs", None)
            found.append(sorted(files.items(), key=lambda file: "zarr" not in file[0]))
    return found


def zarr_target(which):
    """An input is the number of a store, and its document (0) or its chunk (1)."""

    def run(data, folder):
        files = stores()[sum(data[:1]) % len(STORES)]
        shutil.rmtree(folder / "mutant", ignore_errors=True)
        for place, (name, content) in enumerate(files):
            (folder / "mutant" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "mutant" / name).write_bytes(data[1:] if place == which else content)
        read_everything(zarr_format, folder / "mutant" / files[0][0])

    return Target(lambda: [bytes([number]) + files[which][1] for number, files in enumerate(stores())], run)


def filtered(folder):
    path, options = folder / "a.h5", {"chunks": (2, 20), "compression": "lzf", "shuffle": True, "fletcher32": True}
    return path if path.exists() else hdf5(path, {"x": VALUES}, **options)


def index_seeds():
    with tempfile.TemporaryDirectory() as folder:
        return [read_everything(hdf5_format, filtered(Path(folder))).tobytes()]


def run_index(data, folder):
    read_everything(hdf5_format, filtered(folder), np.frombuffer(data, np.int64, len(data) // 8).copy())


TARGETS = {"document": zarr_target(0), "chunk": zarr_target(1), "index": Target(index_seeds, run_index)}
