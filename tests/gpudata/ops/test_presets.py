import numpy as np
import pytest

import gpudata as gd
from tests.makers.decoding import noise
from tests.makers.pictures import png_of
from tests.makers.tiff import with_bands

RGBA = noise(8, 8, 4) // 3 * 3


def after_preset(dataset):
    dataset, ops = gd.preset("imagenet-eval", dataset)
    with gd.Loader(dataset, ops[2:], batch_size=1, threads=1) as loader:  # without the geometry
        return next(iter(loader))["image"]


def of_picture(picture, **options):
    return gd.arrays({"image": [picture]}, {"image": gd.Image(**options)})


@pytest.mark.parametrize(("kind", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bit_pictures_come_out_as_their_8_bit_versions(kind, channels):
    values = RGBA[..., :channels]
    expected = after_preset(of_picture(png_of(values, kind, 8)))
    found = after_preset(of_picture(png_of(values.astype(np.uint16) * 257, kind, 16)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_so_do_grey_arrays_and_pictures_that_state_their_white():
    grey = RGBA[..., 0]
    expected = after_preset(of_picture(png_of(grey[..., None], 0, 8)))
    pgm = b"P5 8 8 1020\n" + (grey.astype(int) * 4).astype(">u2").tobytes()
    for dataset in (of_picture(pgm), of_picture(grey), of_picture(grey[None].astype(np.uint16) * 257, axes="CHW")):
        np.testing.assert_allclose(after_preset(dataset), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (RGBA[..., :3].astype("f4"), "which value is white"),
        (RGBA[..., :3].astype("i2"), "which value is white"),
        (with_bands(RGBA.astype("u2")), "takes grey or RGB"),
    ],
    ids=["float", "signed", "bands"],
)
def test_other_images_are_refused(picture, cause):
    with pytest.raises(ValueError, match=f"{cause}.*Resize"):
        gd.preset("imagenet-eval", of_picture(picture))
