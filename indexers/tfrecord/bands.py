"""Pictures of which TFDS delivers every band: those with alpha, and floats, whose four bytes are an RGBA pixel."""

import io
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.images.errors import BadPicture
from indexers.images.headers import read_header
from indexers.limits import PIXELS


def decode_bands(data: bytes, dtype: np.dtype[Any], channels: int) -> Array:
    """(height, width, channels) of uint8 or float32. Raises BadPicture, or a DataError for too many pixels."""
    from PIL import Image

    header = read_header(data)
    PIXELS.check(header.height * header.width)
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "GIF")) as picture:
            if header.dtype != "uint8" or (dtype.kind == "f" and picture.mode != "RGBA"):
                raise BadPicture(f"a {picture.mode} picture of {header.dtype} does not hold the declared {dtype}")
            bands = np.array(picture.convert("LA" if channels == 2 else "RGBA"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadPicture(f"the picture cannot be decoded ({error})") from None
    return bands.view("<f4") if dtype.kind == "f" else bands
