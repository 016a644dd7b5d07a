"""Pillow pictures and masked arrays from the user's code, which follow the same rules as files."""

import io
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpudata.fields import Declaration, Declarations, Field, Image, Mask
from indexers.base.arena import Array
from indexers.base.errors import BadPicture, DataError
from indexers.codecs.pictures.readers import decoding
from indexers.codecs.pictures.samples import as_rgb, dense, through_palette

_DEEP_DTYPES = {"I;16": "u2", "I;16L": "u2", "I;16B": "u2", "I;16N": "u2", "I": "i4", "F": "f4"}
_KEPT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", *_DEEP_DTYPES)
_PLAIN_MODES = {"La": "LA", "RGBa": "RGBA"}  # any other mode becomes RGB
_ORIENTING_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp")
_KEPT_KEYS = (*_ORIENTING_KEYS, "icc_profile", "transparency")
_WITH_NAN = "fcmM"  # kinds of dtype
_NUMBERS = frozenset({bool, int, float})
# Pillow decodes a file on first use, which two threads must not do to one picture at once.
_LOADING = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, eq=False)
class GivenPicture:
    """A Pillow picture's values, as (H, W, bands). It becomes an image or a mask when a field is declared."""

    values: Array
    palette: Array | None
    info: Mapping[str, Any]

    @classmethod
    def of(cls, image: Any) -> Self:
        try:
            with _LOADING[id(image) % len(_LOADING)], decoding(image.format):
                image.load()
        except BadPicture as error:
            raise DataError(str(error), path=getattr(image, "filename", "") or None, advice=error.advice) from error
        info = {key: image.info[key] for key in _KEPT_KEYS if key in image.info}
        if image.mode not in _KEPT_MODES:
            image = image.convert(_PLAIN_MODES.get(image.mode, "RGB"))
        values = np.atleast_3d(np.asarray(image)).astype(_DEEP_DTYPES.get(image.mode, "u1"), copy=False)
        if image.mode == "1":
            return cls(values, np.array([[0] * 3, [255] * 3], np.uint8), info)
        palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3) if "P" in image.mode else None
        return cls(values, palette, info)

    def __sizeof__(self) -> int:
        return self.values.nbytes + sum(map(sys.getsizeof, self.info.values()))

    def pixels(self, mask: bool, exif: bool = False) -> Array:
        """Its pixels as (H, W, channels), as its file would give them."""
        from indexers.codecs.pictures.headers import turn

        values = turn(self.values, self.orientation()) if exif else self.values
        if mask or values.dtype != np.uint8:
            return dense(values[..., : 3 if values.shape[2] >= 3 else 1])
        return dense(as_rgb(values)) if self.palette is None else through_palette(values[..., 0], self.palette)

    def array(self, mask: bool) -> Array:
        """Its pixels in memory that may be written to, with no axis for a mask's one channel."""
        pixels = np.require(self.pixels(mask), requirements="W")
        return pixels[..., 0] if mask and pixels.shape[2] == 1 else pixels

    def orientation(self) -> int:
        from indexers.codecs.pictures.pillow import orientation_in

        return orientation_in(self.info) if self.info.keys() & _ORIENTING_KEYS else 1

    def encoded(self) -> bytes:
        """A file that gives the same pixels: a PNG, or a TIFF for what that cannot hold."""
        from PIL import Image as Pillow

        image = Pillow.fromarray(self.values[..., 0] if self.values.shape[2] == 1 else self.values)
        if self.palette is not None:
            image.putpalette(self.palette.tobytes().ljust(3 * (int(self.values[..., 0].max()) + 1), b"\0"))
        options = {key: self.info[key] for key in ("icc_profile", "transparency") if key in self.info}
        stream = io.BytesIO()
        if image.mode in ("I", "F", "PA"):
            image.save(stream, "TIFF")
            return stream.getvalue()
        if (orientation := self.orientation()) != 1:
            options["exif"] = Pillow.Exif()
            options["exif"][0x0112] = orientation
        if image.mode in ("LA", "RGBA"):
            options.pop("transparency", None)
        image.save(stream, "PNG", compress_level=1, **options)
        return stream.getvalue()


def is_pillow_picture(value: Any) -> bool:
    return (pillow := sys.modules.get("PIL.Image")) is not None and isinstance(value, pillow.Image)


def picture_field(picture: GivenPicture) -> Field:
    """The field that a Pillow picture is when nothing is declared."""
    dtype = picture.values.dtype
    return Field("image", dtype, (None, None, 3 if dtype == np.uint8 else 1), axes="HWC", encoded=True)


def declarations_of(features: list[str], fields: Declarations | None) -> dict[str, Declaration]:
    """The declaration of each of these features, for those that `fields` uses exactly once and declares."""
    if not isinstance(fields, Mapping):
        return {}
    found: dict[str, list[Declaration | str]] = {}
    for name, declared in fields.items():
        feature = declared if isinstance(declared, str) else declared.feature
        if feature is None:
            feature = features[0] if len(features) == 1 else name
        if isinstance(feature, str):
            found.setdefault(feature, []).append(declared)
    return {feature: ways[0] for feature, ways in found.items() if len(ways) == 1 and not isinstance(ways[0], str)}


def from_user(value: Any, declared: Declaration | None = None) -> Any:
    """A value of the user's, with a Pillow picture as a GivenPicture, and with NaN for what is masked.

    A picture becomes an array at once if it is declared in a way that only an array can be, or is one of a list.
    """
    if isinstance(value, list | tuple) and value and is_pillow_picture(value[0]):
        return [_as_array(one, declared) if is_pillow_picture(one) else one for one in value]
    if not is_pillow_picture(value):
        return unmasked(value)
    is_picture = isinstance(declared, Image) and declared.dtype is None and not _is_flat(declared)
    return GivenPicture.of(value) if declared is None or is_picture else _as_array(value, declared)


def _as_array(image: Any, declared: Declaration | None) -> Array:
    if not isinstance(declared, Image):
        return np.array(image)
    picture = GivenPicture.of(image)
    return picture.array(mask=isinstance(declared, Mask) or (_is_flat(declared) and picture.palette is None))


def _is_flat(declared: Image) -> bool:
    """Whether an image is declared with a shape or axes that leave no room to make RGB of a grey picture."""
    return declared.shape is not None or (declared.axes or "C").upper().endswith("HW")


def has_mask(value: Any) -> bool:
    """Whether it is a masked array of NumPy's or astropy's, or holds one as astropy's NDData does."""
    return isinstance(value, np.ma.MaskedArray) or any(
        hasattr(type(value), "mask") and hasattr(type(value), name) for name in ("unmasked", "uncertainty")
    )


def unmasked(value: Any) -> Any:
    """A masked array, or a list that has some, with NaN for what is masked. Anything else stays as it is."""
    if type(value) in (list, tuple) and not set(map(type, value)) <= _NUMBERS:
        return type(value)(map(unmasked, value))
    if not has_mask(value):
        return value
    data, mask = np.asarray(getattr(value, "unmasked", value)), np.asarray(value.mask)
    if data.dtype.kind in _WITH_NAN:
        return np.where(mask, np.array("NaT" if data.dtype.kind in "mM" else np.nan, data.dtype), data)
    check_fillable(value)
    return data


def check_fillable(value: Any) -> None:
    """Refuse a masked array whose gaps its dtype cannot mark."""
    dtype = np.asarray(value).dtype
    if dtype.kind not in _WITH_NAN and np.count_nonzero(value.mask):
        raise TypeError(
            f"a masked array of {dtype} has no NaN for what is masked, so its mask would be lost. "
            'Give its .astype("float32"), or its .filled(value)'
        )
