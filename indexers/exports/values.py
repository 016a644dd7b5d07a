"""From stored columns back to the values that were exported."""

from typing import Any

import numpy as np

from indexers.columns import Arrays, Blobs, Column
from indexers.exports.manifest import StoredField


def restored(column: Column, stored: StoredField) -> Any:
    dtype = stored.declared["dtype"]
    if stored.encoding == "picture" and isinstance(column, Blobs) and not stored.declared["encoded"]:
        from indexers.images.pictures import Pictures

        shape = stored.declared["shape"]
        channels = 1 if len(shape) == 2 else shape[2 if stored.declared["axes"] == "HWC" else 0]
        return Pictures(column, mask=True, expected=(dtype, channels))  # as a mask is read, so that grey stays grey
    if stored.encoding == "scalar" and isinstance(column, Arrays):
        return np.reshape(column.load(), len(column))
    if stored.encoding == "text" or (stored.encoding == "bytes" and (isinstance(column, Arrays) or dtype.kind == "S")):
        strings: Any = column.tolist() if isinstance(column, Blobs) else column
        if isinstance(column, Arrays):
            strings = [array.tobytes() for array in column.load()]
        if stored.encoding == "text":
            strings = [None if string is None else string.decode(errors="surrogatepass") for string in strings]
        return strings if dtype.hasobject or None in strings else np.array(strings, dtype)
    return column
