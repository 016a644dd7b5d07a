"""FITS files for tests: by astropy where it can write them, and card by card where it will not."""

import io
import warnings

import numpy as np
from astropy.io import fits

import indexers.formats.fits
from tests.makers.arrays import assert_crop, assert_same, column, open_files


def noise(shape, dtype, spread=100, seed=0):
    """Values around a ramp, so that no two places of an image look alike."""
    values = np.arange(np.prod(shape)).reshape(shape) % 97 + spread * np.random.default_rng(seed).normal(size=shape)
    return values.astype(dtype) if np.dtype(dtype).kind == "f" else values.astype(np.int64).astype(dtype)


def hdu_bytes(cards, data=b""):
    lines = [card if isinstance(card, str) else fits.Card(*card).image for card in cards]
    header = "".join(line.ljust(80) for line in [*lines, "END"]).encode("latin-1")
    return header + b" " * (-len(header) % 2880) + data + bytes(-len(data) % 2880)


def plain(stored, *cards, name=None):
    """An HDU that holds exactly these stored values: the primary, or an extension if it has a name."""
    bitpix = 8 * stored.itemsize * (-1 if stored.dtype.kind == "f" else 1)
    axes = [(f"NAXIS{axis}", length) for axis, length in enumerate(stored.shape[::-1], 1)]
    first, last = (("XTENSION", "IMAGE"), [("PCOUNT", 0), ("GCOUNT", 1), ("EXTNAME", name)])
    first, last = (first, last) if name else (("SIMPLE", True), [])
    data = stored.astype(stored.dtype.newbyteorder(">")).tobytes()
    return hdu_bytes([first, ("BITPIX", bitpix), ("NAXIS", stored.ndim), *axes, *last, *cards], data)


def compressed(values, *cards, codec="RICE_1", primary=(), checksum=False, **options):
    hdu = fits.CompImageHDU(values, compression_type=codec, **options)
    stream = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary)), hdu]).writeto(stream, checksum=checksum)
    return with_cards(stream.getvalue(), *cards) if cards else stream.getvalue()


def with_cards(data, *cards):
    """Set cards in the header of HDU 1, without the checks and conversions that astropy would make."""
    with fits.open(io.BytesIO(data), disable_image_compression=True) as hdus:
        header, place = hdus[1].header.copy(), hdus.fileinfo(1)
    header.update(cards)
    return data[: place["hdrLoc"]] + header.tostring().encode() + data[place["datLoc"] :]


def tile_spans(data):
    """Where the tiles of HDU 1 lie in the file, as (offset, nbytes), and where its table does."""
    with fits.open(io.BytesIO(data), disable_image_compression=True) as hdus:
        header, table = hdus[1].header, hdus.fileinfo(1)["datLoc"]
    row, count = header["NAXIS1"], header["NAXIS2"]
    cells = [np.frombuffer(data, ">i4", 2, table + tile * row).tolist() for tile in range(count)]
    return [(table + row * count + start, nbytes) for nbytes, start in cells], table


def opened(folder, *contents, **options):
    paths = [folder / f"{number}.fits" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return open_files(indexers.formats.fits, paths, **options)


def by_astropy(data, hdu=-1):
    with warnings.catch_warnings(action="ignore"), fits.open(io.BytesIO(data)) as hdus:
        return hdus[hdu].data.copy()


def assert_like_astropy(folder, data, region=None):
    """The whole image, a region of it, and its last row as a sample."""
    expected, table = by_astropy(data), opened(folder, data)
    assert_same(column(table).load()[0], expected)
    rows = opened(folder, data, rows=True)
    assert_same(column(rows, indices=[len(expected) - 1]).load(), expected[-1:])
    if expected.ndim >= 2:
        height, width = expected.shape[-2:]
        region = region or (height // 3, width // 4, (height + 1) // 2, (width + 1) // 2)
        assert_crop(opened(folder, data), 0, expected, region)
        if expected.ndim >= 3:
            assert_crop(opened(folder, data, rows=True), len(expected) - 1, expected[-1], region)
