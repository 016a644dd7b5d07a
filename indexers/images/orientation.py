"""EXIF orientations: a stored picture is flipped, and from 5 on its height and width are then swapped."""

from indexers.arena import Array
from indexers.images import jpeg

FIRST_SWAPPED = 5
_FLIPS_ROWS, _FLIPS_COLUMNS = (3, 4, 6, 7), (2, 3, 7, 8)


def read_jpeg_orientation(data: bytes | memoryview) -> int:
    orientation = jpeg.read_orientation(data)
    return orientation if orientation in range(1, 9) else 1


def turn(pixels: Array, orientation: int) -> Array:
    pixels = pixels[:: -1 if orientation in _FLIPS_ROWS else 1, :: -1 if orientation in _FLIPS_COLUMNS else 1]
    return pixels.swapaxes(0, 1) if orientation >= FIRST_SWAPPED else pixels


def as_stored(region: list[int], orientation: int, height: int, width: int) -> list[int]:
    """Where a region of the turned picture lies in the stored one, which has this size."""
    return _flip(_swap(region, orientation), orientation, height, width)


def _swap(region: list[int], orientation: int) -> list[int]:
    return [region[k] for k in (1, 0, 3, 2)] if orientation >= FIRST_SWAPPED else region


def _flip(region: list[int], orientation: int, height: int, width: int) -> list[int]:
    top = height - region[0] - region[2] if orientation in _FLIPS_ROWS else region[0]
    return [top, width - region[1] - region[3] if orientation in _FLIPS_COLUMNS else region[1], *region[2:]]
