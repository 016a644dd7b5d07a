"""What each format's scan puts in a layout. A stored index that holds anything else is made again.

A pattern is a type, a `range` or set of values, `[pattern]` for a list of any length, a tuple for a list of that
length, a dict for an object with at least those keys, or a function that says whether a value fits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def is_outdated(format_name: str, layout: dict[str, Any], file_name: str) -> bool:
    """Whether a file's entry in an index of version 1 may differ from its scan.

    That version took a missing ZDITHER0 for 0, and gave a picture such as a TIFF the dtype of Pillow's display.
    """
    if format_name == "fits":
        return any(form.get("tiling", {}).get("quantisation", 0) >= 2 for form in layout["arrays"])  # dithered
    if format_name == "tfrecord":
        contents = (feature[-1] for feature in layout["features"])
        return any(content and content[0] == "picture" and content[1] != "uint8" for content in contents)
    return format_name == "images" and not file_name.lower().endswith((".jpg", ".jpeg", ".png"))


def is_sound(format: str, layout: Any) -> bool:
    try:
        return _fits(layout, _LAYOUTS[format])
    except (LookupError, TypeError, ValueError, SyntaxError, RecursionError):  # as NumPy says of a wrong dtype
        return False


def _fits(value: Any, pattern: Any) -> bool:
    match pattern:
        case type():
            return type(value) is pattern
        case range():
            return type(value) is int and value in pattern
        case set():
            return any(type(value) is type(one) and value == one for one in pattern)
        case list():
            return type(value) is list and all(_fits(item, pattern[0]) for item in value)
        case tuple():
            return type(value) is list and len(value) == len(pattern) and all(map(_fits, value, pattern))
        case dict():
            return type(value) is dict and all(_fits(value[key], part) for key, part in pattern.items())
    return bool(pattern(value))


def _maybe(pattern: Any) -> Callable[[Any], bool]:
    return lambda value: value is None or _fits(value, pattern)


_COUNT, _SIZE = range(2**62), range(2**31)
_PICTURE_DTYPES, _CHANNELS = {np.dtype(code).name for code in "bBhHiIqQefd"}, _SIZE[1:]
_TENSOR_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFDO"}
_ARRAY = {"at": _SIZE, "ndim": range(64), "fortran": bool, "place": _maybe(str)}


def _is_content(content: Any) -> bool:
    side = _maybe(_SIZE)
    picture, tensor = ({"picture"}, _PICTURE_DTYPES, (side, side, _CHANNELS)), ({"tensor"}, _TENSOR_DTYPES, _is_shape)
    return content in (None, ["bytes", "object", []]) or _fits(content, picture) or _fits(content, tensor)


def _is_shape(shape: Any) -> bool:
    return shape is None or _fits(shape, [_maybe(_COUNT)])


def _is_npy_dtype(description: Any) -> bool:
    from indexers.formats.arrays.series import stored_dtype

    dtype = stored_dtype(description)
    return not (dtype.hasobject or dtype.subdtype)


def _is_npy(layout: dict[str, Any]) -> bool:
    array = _ARRAY | {"name": str, "stored": _is_npy_dtype, "encoding": {None, "deflate"}}
    return _fits(layout["arrays"], [array]) and bool(layout["arrays"]) and _fits(layout.get("pickled", []), [str])


def _is_fits(layout: dict[str, Any]) -> bool:
    image = _ARRAY | {"hdu": range(len(layout["hdus"])), "has_blank": bool, "scaling": {"none", "sign", "linear"}}
    image |= {"ndim": range(1, 33), "fortran": {False}, "encoding": _maybe(str)}
    pattern = {"hdus": [{"name": str, "kind": str, "version": lambda _: True}], "arrays": [image]}
    return _fits(layout, pattern) and bool(layout["arrays"]) and all(map(_is_fits_image, layout["arrays"]))


def _is_fits_image(form: dict[str, Any]) -> bool:
    from indexers.codecs.records import DITHER_2
    from indexers.formats.fits.tiling import CODECS, DATA_COLUMNS, NUMBER_TYPES

    codes, codec = {np.dtype(code).str[1:] for code in NUMBER_TYPES.values()}, form["encoding"]
    if not _fits(form["stored"], {(">" if codec is None else "=") + code for code in codes}):
        return False
    if codec is None or "unsupported" in form:
        return True
    tiling: dict[str, Any] = {"row_nbytes": _SIZE, "columns": dict}
    tiling |= {"quantisation": range(DITHER_2 + 1 if "f" in form["stored"] else 1)}
    tiling |= {"bytepix": {1, 2, 4}, "block": _SIZE[1:]} if codec == "RICE_1" else {}
    tiling |= {"smooth": bool} if codec == "HCOMPRESS_1" else {}
    if codec not in CODECS or not _fits(form["tiling"], tiling):
        return False
    for name, (offset, pointer, code) in form["tiling"]["columns"].items():
        width = {"P": 8, "Q": 16}[pointer] if name in DATA_COLUMNS else np.dtype(NUMBER_TYPES[code]).itemsize
        if code not in NUMBER_TYPES or not _fits(offset, range(form["tiling"]["row_nbytes"] - width + 1)):
            return False
    return True


_LAYOUTS: dict[str, Any] = {
    # A feature is its name, whether it has steps, and a `Seen`. A shard with gaps is damaged, and so is never stored.
    "tfrecord": {
        "features": [(str, bool, range(4), range(-1, 2**62), bool, range(-1, 2**62), _is_content)],
        "sampled": bool,
        "gaps": (),
    },
    "npy": _is_npy,
    "fits": _is_fits,
    "images": {"dtype": _PICTURE_DTYPES, "channels": _CHANNELS},
}
