"""Regions of uncompressed images in objects, fetched so that the readers of local files can take them from there."""

import numpy as np

from indexers.access.files import FileSet
from indexers.arena import Array, Bytes

_WIDEST_GAP = 2**17  # of a line: beyond it, a request for each line costs less than the bytes beside the region


def fetch_regions(files: FileSet, numbers: Array, images: Array, regions: Array) -> tuple[Bytes, Array, Array]:
    """The lines under the regions, and the images and regions that they make in those bytes."""
    images, regions = images.copy(), regions.copy()
    rows, nbytes = [], 0
    for number, image, region in zip(numbers.tolist(), images, regions, strict=True):
        ranges = _narrow(image, region)
        image["offset"] = nbytes
        rows.append(np.column_stack((np.full(len(ranges), number), ranges)))
        nbytes += int(ranges[:, 1].sum())
    owners, offsets, sizes = np.ascontiguousarray(np.concatenate(rows).T)
    data = np.empty(nbytes, np.uint8)
    files.read_ranges(owners, offsets, sizes, data, sizes.cumsum() - sizes)
    return data, images, regions


def _narrow(image: np.void, region: Array) -> Array:
    """Cut an image down to what is to be fetched for a region, and give the offsets and sizes of that."""
    sides, (down, along) = ("height", "width"), (1, 0) if image["transposed"] else (0, 1)
    whole = np.array([image["height"], image["width"]])
    if (region[:2] < 0).any() or (region[2:] < 1).any() or (region[2:] > whole - region[:2]).any():
        raise ValueError("a region is empty or outside its image")
    planes, pixel = (1, image["channels"]) if image["interleaved"] else (image["channels"], 1)
    pixel_bytes = int(pixel * image["itemsize"])
    line_bytes, lines = int(whole[along]) * pixel_bytes, int(region[2 + down])
    offsets = image["offset"] + (np.arange(planes) * whole[down] + region[down]) * line_bytes
    size = lines * line_bytes
    region[down], image[sides[down]] = 0, lines
    if line_bytes - region[2 + along] * pixel_bytes > _WIDEST_GAP:
        offsets = (offsets[:, None] + np.arange(lines) * line_bytes + region[along] * pixel_bytes).ravel()
        size = int(region[2 + along]) * pixel_bytes
        region[along], image[sides[along]] = 0, region[2 + along]
    return np.column_stack((offsets, np.full(len(offsets), size)))
