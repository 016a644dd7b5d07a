"""Our reading of pictures' headers, and the choice of a decoder."""

import io
import os
import warnings

import numpy as np

from tests.fuzz.driver import Target
from tests.makers.decoding import blobs_of, by_pillow, encode, noise, regions_of


def seeds():
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6
    options = [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_blocks": 2}, {"progressive": True}]
    jpegs = [encode(noise(40, 40, 3) // 8, "JPEG", **chosen) for chosen in [*options, {"exif": exif}]]
    grey = [encode(noise(9, 9), name) for name in ("JPEG", "TIFF", "PPM")]
    colour = [encode(noise(9, 9, 3), name) for name in ("PNG", "BMP")]
    return [*jpegs, *grey, *colour, encode(noise(9, 9, 3), "TIFF", compression="tiff_lzw")]


def is_inverted_by_pillow(data):
    """Pillow takes 0 for white in a TIFF that does not say. libtiff takes it for black, as we do."""
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    return image.format == "TIFF" and 262 not in image.tag_v2


def run(data, _folder):
    from indexers.codecs.pictures.column import Pictures
    from indexers.codecs.pictures.frames import read_frames
    from indexers.codecs.pictures.headers import FACTOR, header_in, read_header

    os.environ["GPUDATA_MAX_PIXELS"] = "1e6"
    warnings.simplefilter("ignore", UserWarning)  # Pillow's, about odd tags
    compiled = np.zeros((1, FACTOR + 1), np.int64)
    if read_frames((blobs := blobs_of(data)).data, blobs.starts, blobs.sizes, len(data) % 2 == 1, compiled):
        assert header_in(compiled[0]) == read_header(data, len(data) % 2 == 1)
    Pictures(blobs_of(data), exif=True)
    pictures = Pictures(blobs_of(data))
    height, width = pictures.sizes[0].tolist()
    top, left = height // 3, width // 3
    (found,) = regions_of(pictures, [0], [(top, left, top + 1, left + 1)])
    try:
        whole = by_pillow(data)
    except Exception:  # the damage may lie where the region does not need it
        return
    if found.dtype == np.uint8 and not is_inverted_by_pillow(data):
        assert np.array_equal(found, whole[top : 2 * top + 1, left : 2 * left + 1])


TARGETS = {"region": Target(seeds, run)}
