import numpy as np
import pytest
from PIL import Image, ImageCms

from indexers.codecs.pictures.headers import decode_alpha, extras_of
from indexers.codecs.pictures.readers import Extras
from tests.makers.decoding import encode, noise

RGBA = Image.fromarray(noise(16, 16, 4))
RGB = RGBA.convert("RGB")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "JPEG2000", "GIF"])
def test_a_plain_or_damaged_picture_has_none(format):
    data = encode(RGB, format)
    assert extras_of(data, False) == extras_of(data[:20], False) == Extras()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG2000", "QOI"])
def test_alpha(format):
    data = encode(RGBA, format, lossless=True)
    assert extras_of(data, False) == Extras(alpha=True)
    assert np.array_equal(decode_alpha(data), RGBA.getchannel("A"))


@pytest.mark.parametrize(("format", "mode"), [("PNG", "P"), ("PNG", "L"), ("GIF", "P")])
def test_a_transparent_value(format, mode):
    picture = RGB.convert(mode)
    values = np.asarray(picture)
    data = encode(picture, format, transparency=int(values[0, 0]))
    assert extras_of(data, True) == Extras(alpha=True, other=("palette",) if mode == "P" else ())
    assert np.array_equal(decode_alpha(data), (values != values[0, 0]) * 255)


@pytest.mark.parametrize("format", ["MPO", "PNG", "TIFF", "WEBP", "GIF"])
def test_further_frames(format):
    assert extras_of(encode(RGB, format, save_all=True, append_images=[RGB.rotate(90)]), False).frames


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_orientation_and_profile(format):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    orientation = 1 if format == "TIFF" else 6
    assert extras_of(encode(RGB, format, exif=exif), False) == Extras(orientation=orientation)
    assert extras_of(encode(RGB, format, icc_profile=profile), False) == Extras(profile=profile)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(format):
    assert extras_of(encode(RGB.convert("CMYK"), format), False) == Extras(other=("CMYK colours",))
