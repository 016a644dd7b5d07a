import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.columns import HeldPixels, field_of, raster_as_array, to_column, to_samples
from indexers.base.arena import Arena
from indexers.base.axes import Axes

IMAGE = gd.Field("image", np.dtype("int16"), (None, None, 2), axes="HWC")
PIXELS = np.arange(3 * 5 * 6 * 2, dtype=np.int16).reshape(3, 5, 6, 2)


def blame(row, cause, advice):
    return gd.DataError(cause, place=f"row {row}")


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("as_given", [np.asarray, list])
def test_held_regions(channels_first, as_given):
    pixels = HeldPixels(as_given(PIXELS.transpose(0, 3, 1, 2) if channels_first else PIXELS), Axes(channels_first))
    (stored,) = pixels.read(np.array([2, 0]), np.array([[1, 2, 3, 4], [4, 5, 1, 1]]), Arena())
    table = stored.decode(Arena()).table.tolist()
    np.testing.assert_array_equal(raster_as_array(table[0], (3, 4, 2), pixels.dtype), PIXELS[2, 1:4, 2:])
    np.testing.assert_array_equal(raster_as_array(table[1], (1, 1, 2), pixels.dtype), PIXELS[0, 4:, 5:])


def test_samples_survive_being_columns():
    samples = [
        {"i": PIXELS[0], "n": 1, "s": b"a", "r": np.arange(2)},
        {"i": PIXELS[1, :2], "n": 2, "s": b"", "r": None},
    ]
    fields = {name: field_of(value) for name, value in samples[0].items()} | {"i": IMAGE}
    columns = {name: to_column([one[name] for one in samples], name, field, blame) for name, field in fields.items()}
    assert isinstance(columns["n"], np.ndarray)
    np.testing.assert_equal(to_samples(columns, fields, 2), samples)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (None, "is missing"),
        (b"", "is a bytes"),
        (PIXELS[0].astype("f4"), "has dtype float32"),
        (PIXELS[0, ..., 0], "has shape"),
        (PIXELS[0, ..., :1], "has shape"),
        (PIXELS[0, :0], "has shape"),
    ],
)
def test_an_image_that_does_not_fit(odd, message):
    with pytest.raises(gd.DataError, match=f"row 1: field 'i' {message}"):
        to_column([PIXELS[0], odd], "i", IMAGE, blame)
