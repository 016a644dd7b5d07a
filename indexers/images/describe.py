"""The Feature of an encoded picture."""

from contextlib import suppress
from typing import Any

import numpy as np

from indexers.arena import Arena
from indexers.columns import Blobs, Feature
from indexers.errors import despite_damage
from indexers.images.errors import BadPicture
from indexers.images.headers import header_of, read_header
from indexers.table import Table


def describe_picture(data: bytes) -> Feature | None:
    """None for anything that is not surely a picture. One picture says nothing of the size of others."""
    try:
        header = read_header(data)
    except BadPicture:
        return None
    return Feature("picture", np.dtype(header.dtype), (None, None, header.channels))


def as_decoded_now(table: Table, name: str, declared: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an export's field, with the dtype and channels that its first picture gives.

    Version 0.1 copied a picture such as a TIFF as it was, but noted the dtype and channels of Pillow's display.
    """
    if not declared["encoded"] or not len(table):
        return declared
    with despite_damage(), suppress(BadPicture):  # it is raised again when that sample is read
        blobs = table.read(np.zeros(1, np.int64), [name], Arena())[0][name]
        if isinstance(blobs, Blobs):
            file, mask = blobs.unread.get(0), declared["kind"] == "mask"
            header = header_of(file.open(), mask) if file else read_header(blobs.tolist()[0] or b"", mask)
            is_flat = declared["axes"] == "HW" and header.channels == 1
            shape = declared["shape"][:2] if is_flat else (*declared["shape"][:2], header.channels)
            return declared | {"dtype": np.dtype(header.dtype), "shape": shape, "axes": "HW" if is_flat else "HWC"}
    return declared
