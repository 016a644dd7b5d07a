"""A damaged index must be rebuilt or refused, or else give records that pass their own checksums."""

import bz2
import contextlib
import functools
import gzip
import io
import tempfile
import zlib
from pathlib import Path

import numpy as np

from indexers.arena import Arena
from indexers.columns import Arrays
from indexers.files import File
from indexers.indexing import open_table
from indexers.store import Store
from indexers.streams import compression_of, expand
from indexers.table import Options
from tests.fuzz.driver import Target
from tests.indexers.images.decoding import encode, noise
from tests.makers.tfrecord import example, record

PAYLOADS = [b"\0" * size for size in (1, 5, 5, 40)]
SHARD = b"".join(map(record, PAYLOADS))
TRUE_LAYOUTS = set()
CHECKSUM, BODY = 12, 40  # offsets in an index file


def npy_of(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def fits_of(array):
    from astropy.io import fits

    fits.HDUList([fits.PrimaryHDU(array), fits.CompImageHDU(array)]).writeto(out := io.BytesIO())
    return out.getvalue()


CONTENTS = {
    "records": lambda: [SHARD, gzip.compress(SHARD)],
    "examples": lambda: [record(example({"n": [1, 2], "x": [0.5], "s": [b"text"]})) * count for count in (1, 3)],
    "npy": lambda: [npy_of(noise(2, 3)), npy_of(noise(4, 3))],
    "fits": lambda: [fits_of(noise(2, 3)), fits_of(noise(4, 3))],
    "images": lambda: [encode(noise(2, 3), "PNG"), encode(noise(4, 3), "JPEG")],
}


@functools.cache
def dataset(name):
    """A folder of data that lasts as long as the process, and its cache folder."""
    home = tempfile.TemporaryDirectory()
    (data := Path(home.name, "data")).mkdir()
    for number, content in enumerate(CONTENTS[name]()):
        (data / str(number)).write_bytes(content)
    return data, Path(home.name, "cache"), home


def seeds():
    """The index of each dataset, then a byte that says which."""
    for number, name in enumerate(CONTENTS):
        data, cache, _ = dataset(name)
        open_table(data, Options(), index_dir=cache)
        TRUE_LAYOUTS.update(layouts_in(Store(cache), data))
        yield Store(cache).path_of(str(data)).read_bytes() + bytes([number])


def repair(index):
    return index[:CHECKSUM] + zlib.crc32(index[BODY:-1]).to_bytes(4, "little") + index[CHECKSUM + 4 :]


def run(index, _folder):
    name = list(CONTENTS)[sum(index[-1:]) % len(CONTENTS)]
    data, cache, _ = dataset(name)
    store = Store(cache)
    store.path_of(str(data)).write_bytes(index[:-1])
    forged = layouts_in(store, data) - TRUE_LAYOUTS
    # A format trusts a layout that passed the checksum, so Python may trip over it. Compiled code may not.
    with contextlib.suppress(*(KeyError, TypeError, ValueError) if forged else ()):
        read_all(name, open_table(data, Options(), index_dir=cache).table)


def layouts_in(store, data):
    return {entry.kind.to_json() for entry in store.load(str(data)).values()}


def read_all(name, table):
    columns, _ = table.read(np.arange(min(len(table), 20)), list(table.features), Arena())
    for column in columns.values():
        if isinstance(column, Arrays):
            column.load()
    if name == "records" and "record" in columns:
        assert columns["record"].tolist() == PAYLOADS * 2


def run_stream(content, folder):
    """A GZIP file that both we and the standard library read has one content."""
    (folder / "stream").write_bytes(content)
    expected = None
    with contextlib.suppress(OSError, EOFError, zlib.error):
        expected = gzip.decompress(content)
    if compression := compression_of(content):
        with open(folder / "stream", "rb") as file:
            found = b"".join(expand(File("stream", len(content), file.fileno()), compression))
        assert expected in (None, found)


TARGETS = {
    "stored": Target(seeds, run, repair),
    "streams": Target(lambda: [gzip.compress(SHARD) * 2, zlib.compress(SHARD), bz2.compress(SHARD)], run_stream),
}
