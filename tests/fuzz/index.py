"""A damaged index must be rebuilt or refused, or else give records that pass their own checksums."""

import bz2
import contextlib
import copy
import functools
import gzip
import io
import random
import tempfile
import zlib
from pathlib import Path

import numpy as np

from gpudata.datasets.dataset import SelectedDataset
from gpudata.datasets.files import Files
from indexers.contract import Options
from indexers.index import cache as store
from indexers.index.cache import IndexCache
from indexers.index.opening import open_table
from indexers.storage.compression import compression_of, expand
from indexers.storage.files import File
from tests.fuzz.driver import Target
from tests.makers.decoding import encode, noise
from tests.makers.tfrecord import example, record, sequence_example, tensor

PAYLOADS = [b"\0" * size for size in (1, 5, 5, 40)]
SHARD = b"".join(map(record, PAYLOADS))
UNFORGED = bytes(range(64))
ARRAYS = ("npy", "npz", "fits", "floats")
NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 4, 5, 8, 64, 2**20, 2**31 - 1, 2**40, 2**61, 2**63 - 1]
STRANGERS = [
    None,
    True,
    False,
    0.5,
    [],
    {},
    [None],
    "",
    "O",
    "<f8",
    ">i2",
    "=f4",
    "=i8",
    "<U3",
    "V0",
    "2i4",
    "Q",
    "D",
    "J",
]
STRANGERS += ["uint16", "object", "deflate", "GZIP_1", "RICE_1", "PLIO_1", "HCOMPRESS_1", "sign", "linear", "tensor"]
CHECKSUM, BODY = 12, 40  # offsets in an index file


def npy_of(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def npz_of(save):
    save(out := io.BytesIO(), x=noise(2, 3), y=np.arange(2.0))
    return out.getvalue()


def fits_of(array, codec="RICE_1"):
    from astropy.io import fits

    fits.HDUList([fits.PrimaryHDU(array), fits.CompImageHDU(array, compression_type=codec)]).writeto(
        out := io.BytesIO(), checksum=True
    )
    return out.getvalue()


CONTENTS = {
    "records": lambda: [SHARD, gzip.compress(SHARD)],
    "examples": lambda: [record(example({"n": [1, 2], "x": [0.5], "s": [b"text"]})) * count for count in (1, 3)],
    "decoded": lambda: [
        record(sequence_example({"p": encode(noise(2, 3), "PNG"), "t": tensor(noise(2))}, {"s": [1, 2]}))
    ],
    "npz": lambda: [npz_of(save) for save in (np.savez, np.savez_compressed)],
    "floats": lambda: [fits_of(noise(2, 5, 6).astype("f4"), codec) for codec in ("RICE_1", "GZIP_2")],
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


@functools.cache
def true_index(name):
    data, cache, _ = dataset(name)
    open_table(data, Options(), index_dir=cache)
    return Path(IndexCache(cache).path_of(str(data))).read_bytes()


def seeds():
    """The index of each dataset, then a byte that says which."""
    return [true_index(name) + bytes([number]) for number, name in enumerate(CONTENTS)]


def repair(index):
    return index[:CHECKSUM] + zlib.crc32(index[BODY:-1]).to_bytes(4, "little") + index[CHECKSUM + 4 :]


def run(index, _folder):
    read_with(list(CONTENTS)[sum(index[-1:]) % len(CONTENTS)], index[:-1])


def run_forgery(choices, _folder):
    """Mutated bytes are seldom JSON. Here they choose values of a true index, and what to put in their places."""
    rng = random.Random(choices)
    name = rng.choice(list(CONTENTS))
    entries = store.decode(np.frombuffer(bytearray(true_index(name)), np.uint8))
    for _ in range(rng.choice([1, 1, 2, 4]) if choices != UNFORGED else 0):
        entry = rng.choice(list(entries.values()))
        if rng.random() < 0.3:
            at = rng.randrange(len(entry.numbers))
            entry.numbers[at] = rng.choice([*NUMBERS, int(entry.numbers[at]) ^ 1 << rng.randrange(12)])
        elif places := list(places_in(entry.kind.layout)):
            holder, key = rng.choice(places)
            holder[key] = copy.deepcopy(rng.choice(rng.choice([NUMBERS, STRANGERS, [at[key] for at, key in places]])))
            if rng.random() < 0.1:
                del holder[key]
    read_with(name, b"".join(store.encode(entries)))


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def read_with(name, index):
    data, cache, _ = dataset(name)
    Path(IndexCache(cache).path_of(str(data))).write_bytes(index)
    for options in [Options(), Options({"hdu": 1}), Options({"rows": True})] if name in ARRAYS else [Options()]:
        indexed = open_table(data, options, index_dir=cache)
        table, samples = indexed.table, SelectedDataset(Files(indexed), None)
        found = [samples[number] for number in range(min(len(table), 20))]
        if name == "records" and "record" in table.features:
            assert [sample["record"] for sample in found] == PAYLOADS * 2
        for number in range(len(table.files)) if name in ARRAYS else ():
            table.check_sums(number)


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
    "forged": Target(lambda: [UNFORGED], run_forgery),
    "streams": Target(lambda: [gzip.compress(SHARD) * 2, zlib.compress(SHARD), bz2.compress(SHARD)], run_stream),
}
