"""What a picture file holds beyond its decoded pixels, and where that goes in an export."""

import math

import numpy as np

from gpudata.exporting.collecting import Picture
from gpudata.exporting.keeping import Kept
from indexers.arena import Array
from indexers.exports.manifest import StoredField
from indexers.images.extras import decode_alpha, extras_of
from indexers.images.orientation import turn
from indexers.images.writing import Tags, resized

_OPAQUE = 255


def keep_extras(
    kept: Kept, row: int, name: str, picture: Picture, pixels: Array, stored: StoredField, lossy: bool, has_ops: bool
) -> Tags:
    """Gives what goes into the new picture file, if there is one. The rest is kept apart, or listed as lost.

    lossy: whether that file is a JPEG.
    """
    declared = stored.declared
    extras, is_file = extras_of(picture.data, declared["kind"] == "mask"), stored.encoding == "picture"
    for what in (*extras.other, *(["further frames"] if extras.frames else [])):
        kept.lose(f"{name}: {what}")
    orientation, profile = 1 if picture.turned else extras.orientation, extras.profile
    alpha = decode_alpha(picture.data) if extras.alpha else None
    if alpha is not None and (alpha == _OPAQUE).all():
        alpha = None
    elif alpha is not None and (has_ops or not picture.is_traced):
        alpha = None
        kept.lose(f"{name}: alpha, which cannot follow the ops")
    elif alpha is not None:
        size = pixels.shape[-2:] if declared["axes"] == "CHW" else pixels.shape[:2]
        alpha = resized(turn(alpha, extras.orientation if picture.turned else 1), *size)
    if not picture.is_traced:
        if orientation != 1:
            kept.lose(f"{name}: the EXIF orientation, which gd.Image(exif=True) would apply")
        if profile is not None:
            kept.lose(f"{name}: the colour profile")
        return Tags()

    is_colour = math.prod(pixels.shape[2:]) == 3 and pixels.dtype == np.uint8
    tags = Tags(
        alpha if is_file and is_colour and not lossy else None,
        orientation if is_file else 1,
        profile if is_file and profile and (profile[16:20] == b"RGB ") == is_colour else None,
    )
    if alpha is not None and tags.alpha is None:
        kept.add(row, f"{name}/alpha", alpha)
        kept.lose(f"{name}: alpha is not among its channels, and is kept apart as {name}/alpha")
    if orientation != tags.orientation:
        kept.add(row, f"{name}/orientation", np.int64(orientation))
        kept.lose(f"{name}: the EXIF orientation is not applied, and is kept apart as {name}/orientation")
    if profile is not None and tags.profile is None:
        kept.add(row, f"{name}/profile", profile)
    return tags
