"""Scan and read shards with no stored index in between."""

import os

import numpy as np

from indexers.base.arena import Arena
from indexers.contract import Blobs, Catalog, Options
from indexers.formats import tfrecord
from indexers.storage.files import FileSet


def catalog_of(*paths, salvage=False):
    """The catalog, and the damage that the scans listed."""
    stats = [os.stat(path) for path in paths]
    sizes, times = np.array([(stat.st_size, stat.st_mtime_ns) for stat in stats]).T.copy()
    files, scans = FileSet([str(path) for path in paths], sizes, times), []
    for number in range(len(files)):
        with files.open(number) as file:
            scans.append(tfrecord.FORMAT.scan(file, salvage))
    numbers = np.concatenate([scan.numbers for scan in scans])
    starts = np.cumsum([0, *(len(scan.numbers) for scan in scans)])
    catalog = Catalog(files, [scan.layout for scan in scans], np.arange(len(scans)), numbers, starts)
    return catalog, [error for scan in scans for error in scan.damage]


def table_of(*paths, salvage=False):
    return tfrecord.FORMAT.table(catalog_of(*paths, salvage=salvage)[0], Options())


def column(table, name, indices=None):
    indices = np.arange(len(table)) if indices is None else np.array(indices, np.int64)
    return table.read(indices, [name], Arena())[0][name]


def plain(value):
    """Arrays, blobs and lists of them as nested lists."""
    if isinstance(value, np.ndarray | np.generic | Blobs):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


def values(table, name, indices=None):
    return plain(column(table, name, indices))


def tensor_node(dtype, *dimensions, encoding="none"):
    shape = {"dimensions": [str(length) for length in dimensions]} if dimensions else {}
    return {"tensor": {"shape": shape, "dtype": dtype, "encoding": encoding}}


def sequence_node(node):
    return {"sequence": {"feature": node, "length": "-1"}}


def dict_node(**members):
    """These three describe features as a TFDS features.json does."""
    return {"featuresDict": {"features": members}}
