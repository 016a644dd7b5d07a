"""The Feature of an encoded picture."""

import numpy as np

from indexers.columns import Feature
from indexers.images.errors import BadPicture
from indexers.images.headers import read_header


def describe_picture(data: bytes) -> Feature | None:
    """None for anything that is not surely a picture. One picture says nothing of the size of others."""
    try:
        header = read_header(data)
    except BadPicture:
        return None
    return Feature("picture", np.dtype(header.dtype), (None, None, header.channels))
