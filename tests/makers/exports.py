"""Small sources, and comparisons that leave no room."""

import io

import numpy as np
from astropy.io import fits
from PIL import Image

import gpudata as gd
from tests.makers.batches import coordinates, noise


def picture(pixels, kind="JPEG", **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def pets(folder):
    """Two class folders with the same three file names, of unequal size; one picture is a PNG."""
    for label, name in enumerate(["cat", "dog"]):
        (folder / name).mkdir(parents=True)
        for number in range(3):
            kind = "PNG" if label and number == 2 else "JPEG"
            pixels = coordinates(20 + 6 * number, 24 + 8 * label)
            (folder / name / f"{number}.{(kind[0] == 'P' and 'png') or 'jpg'}").write_bytes(picture(pixels, kind))
    return gd.open(folder)


def frames(folder, count=3, shape=(12, 16), dtype=np.float32, **cards):
    """FITS files of noise, each with its number as EXPTIME."""
    folder.mkdir(parents=True)
    for number in range(count):
        header = fits.Header({"EXPTIME": number, **cards})
        fits.writeto(folder / f"sun-{number}.fits", noise(shape, dtype, number), header, checksum=True)
    return gd.open(folder)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exact(value):
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return [exact(one) for one in value]
    if isinstance(value, bytes | str | None):
        return value
    return np.asarray(value).dtype, np.shape(value), np.asarray(value).tobytes()


def assert_same(found, expected):
    """The same fields, but for whether pictures are stored encoded, and the same samples bit for bit."""
    described = [
        [(name, vars(field) | {"encoded": None}) for name, field in one.fields.items()] for one in (found, expected)
    ]
    assert described[0] == described[1], described
    samples = [[{name: exact(value) for name, value in sample.items()} for sample in one] for one in (found, expected)]
    assert samples[0] == samples[1], samples
