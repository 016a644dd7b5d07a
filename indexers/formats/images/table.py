"""Picture files as a table: a sample for each file, labelled by its folder."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from indexers.base import limits
from indexers.base.arena import Arena, Array
from indexers.base.errors import BadPicture, DataError
from indexers.codecs.pictures.headers import PictureHeader, header_of, read_header
from indexers.codecs.pictures.readers import InFile, LargeFiles, is_large, picture_format
from indexers.contract import Blobs, Catalog, Column, Feature, Options, Scan, Table
from indexers.formats.catalogs import common_shape
from indexers.formats.images.classes import label_files
from indexers.storage.files import File

_HEAD_BYTES = 2**12


def scan_file(file: File) -> Scan:
    """A picture's decoded dtype and channels as the layout, and its height and width as the numbers."""
    try:
        header = _read_header(file)
    except BadPicture as error:
        raise DataError(str(error), path=file.path, advice=error.advice) from error
    layout = {"dtype": header.dtype, "channels": header.channels}
    return Scan(layout, np.array([header.height, header.width], np.int64))


def _read_header(file: File) -> PictureHeader:
    nbytes = _HEAD_BYTES
    head = file.read(0, nbytes)
    if picture_format(head) != "JPEG":
        reader = InFile(file).open()
        if not (reader.block_rows and is_large(file.path, file.size)):
            limits.RECORD_BYTES.check(file.size, path=file.path)
        return header_of(reader)
    limits.RECORD_BYTES.check(file.size, path=file.path)
    while nbytes < file.size:
        with suppress(BadPicture):
            return read_header(head)
        nbytes *= 32  # EXIF and colour profiles come before a JPEG's frame
        head = file.read(0, nbytes)
    return read_header(head)


class PictureFiles(Table):
    """A sample for each picture file. Large files are not read here, but in parts when their pixels are asked for."""

    def __init__(self, catalog: Catalog, options: Options) -> None:
        self.files, self._large = catalog.files, LargeFiles(catalog.files)
        self.first_samples = np.arange(len(self.files) + 1, dtype=np.int64)
        features = {"image": _image_feature(catalog)}
        classes, self._labels = label_files(self.files, options.given.get("classes"), options.origins)
        if classes:
            features["label"] = Feature("value", np.dtype(np.int64), (), classes=classes)
        self.features = features

    def has_sums(self) -> bool:
        """Whether a file with a checksum is read in parts. Reading any other compares its sum."""
        return self.files.has_sums and any(map(is_large, self.files.paths, self.files.sizes.tolist()))

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns: dict[str, Column] = {}
        nbytes = 0
        if "label" in names:
            columns["label"] = self._labels[indices]
        if "image" in names:
            sizes, unread = self.files.sizes[indices], self._large.among(indices)
            if unread:
                sizes[list(unread)] = 0
            starts, nbytes = sizes.cumsum() - sizes, int(sizes.sum())
            data = arena.take(nbytes)
            self.files.read_ranges(indices, np.zeros_like(sizes), sizes, data, starts)
            columns["image"] = Blobs(data, starts, sizes, self.blame_among(indices), unread=unread)
        return columns, nbytes


def _image_feature(catalog: Catalog) -> Feature:
    """The commonest kind of pixels, and the sizes that all pictures share."""
    layout = catalog.layouts[int(np.bincount(catalog.layout_ids).argmax())]
    sizes = catalog.numbers[catalog.number_starts[:-1, None] + np.arange(2)]
    height, width = common_shape(sizes) or ()
    return Feature("picture", np.dtype(layout["dtype"]), (height, width, layout["channels"]))
