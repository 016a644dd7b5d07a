"""Rice's seek points, and the packs. Entries are also forged, with right checksums, which must stay in bounds."""

import contextlib
import random
import struct
import zlib

import numpy as np

from indexers.base.errors import DataError
from tests.fuzz.driver import Target


def sealed(data, entry):
    from indexers.base.crc import masked_crc

    sums = (masked_crc(np.frombuffer(part, np.uint8).copy(), 0, len(part)) for part in (data, entry[8:]))
    return struct.pack(">II", *sums) + entry[8:]


def forged(entry, rng):
    entry = bytearray(entry)
    for _ in range(rng.choice([1, 1, 3, 30])):
        entry[rng.randrange(len(entry))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(256)])
    return bytes(entry)


def tiles():
    """The bytes of a value, and the code of 500 pixels."""
    from tests.makers import fits

    for dtype, spread in (("u1", 3), ("i2", 0), ("i2", 1e4), ("i4", 100), ("i4", 1e6)):
        data = fits.compressed(fits.noise((1, 500), dtype, spread))
        ((start, nbytes),), _ = fits.tile_spans(data)
        yield bytes([np.dtype(dtype).itemsize]) + data[start : start + nbytes]


def run_rice(data, _folder):
    from indexers.base.arena import Arena
    from indexers.codecs.records import KEEP, PADDING, RICE_REGION, TILE
    from indexers.codecs.rice import RicePixels, scratch_for
    from indexers.codecs.rice_kernels import walk
    from indexers.contract import Entries, Tally

    if len(data) < 2 or data[0] not in (1, 2, 4):
        return
    rng, code = random.Random(data), np.frombuffer(data[1:] + bytes(PADDING), np.uint8).copy()
    left, regions, tile = rng.randrange(500), np.zeros(1, RICE_REGION), np.zeros(1, TILE)
    width, record = rng.randint(1, 500 - left), np.zeros((1, 8 * rng.randint(2, 16)), np.uint8)
    regions[["height", "width", "channels", "bytepix", "block", "itemsize", "conversion"]] = (
        1,
        width,
        1,
        data[0],
        32,
        4,
        KEEP,
    )
    tile[["end", "depth", "height", "width", "left"]] = len(data) - 1, 1, 1, 500, -left
    walk(code, regions, tile, *scratch_for(500, Arena()), record)

    def decode(record):
        points = Entries(np.frombuffer(record, np.uint8).copy(), np.array([0]), np.array([len(record)]), Tally())
        stored = RicePixels(
            np.array([0]), code, regions, tile, np.dtype("i4"), 0, lambda *why: DataError(why[2]), points
        )
        out = np.zeros(4 * width, np.uint8)
        stored.narrowed(most=rng.choice([1, 3, 99])).decode_into(out, np.array([0]), Arena())
        return out

    forgery = sealed(data[1:], forged(record.tobytes(), rng))
    with contextlib.suppress(DataError):
        decode((int.from_bytes(forgery[:8]) ^ (500 << 32 | 32 << 3 | data[0])).to_bytes(8) + forgery[8:])
    assert np.array_equal(decode(b""), decode(record.tobytes()))


def run_lanes(data, _folder):
    """Streams that are decoded side by side give the values and the verdicts that they give alone."""
    from indexers.base.arena import Arena
    from indexers.codecs.records import PADDING
    from indexers.codecs.rice import expand_tile, scratch_for
    from indexers.codecs.rice_streams import LANES, LIMIT, POSITION, expand

    if len(data) < 5 or (bytepix := data[0]) not in (1, 2, 4):
        return
    rng, (state, out) = random.Random(data), scratch_for(500, Arena())
    codes = [rng.choice([data[1:], forged(data[1:], rng)]) for _ in range(rng.randint(4, LANES))]
    for lane, code in enumerate(codes):
        start, first = 8 * lane * len(code), int.from_bytes(code[:bytepix])
        state[lane::LANES] = start + 8 * bytepix, start + 8 * len(code), first
    joined = np.frombuffer(b"".join(codes) + bytes(PADDING), np.uint8).copy()
    expand(joined, state, len(codes), bytepix, 32, out, 512, 500)
    for lane, code in enumerate(codes):
        sound = 0 <= state[LIMIT + lane] - state[POSITION + lane] < 8
        try:
            alone = expand_tile(np.frombuffer(code, np.uint8), 500, bytepix, 32)
        except ValueError:
            assert not sound
        else:
            assert sound
            assert np.array_equal(out[512 * lane :][:500], alone)


def pack_of(rows, entries):
    footer = struct.pack("<8sIIII", b"gpuseek\0", 1, len(rows) // 20, zlib.crc32(rows), zlib.crc32(entries))
    return entries + rows + footer


def run_pack(data, folder):
    from indexers.index import packs

    (folder / "pack").write_bytes(data)
    for thorough in (False, True):
        if pack := packs.load(str(folder / "pack"), thorough):
            assert pack.rows["nbytes"].sum() + pack.rows.nbytes < len(data)


TARGETS = {
    "rice": Target(lambda: list(tiles()), run_rice),
    "lanes": Target(lambda: list(tiles()), run_lanes),
    "pack": Target(
        lambda: [pack_of(struct.pack("<QIII", 1, 2, 3, 8) * 2, bytes(16))],
        run_pack,
        lambda data: pack_of(data[16:-24], data[:16]),
    ),
}
