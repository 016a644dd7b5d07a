"""Picture files, with labels from their folders."""

from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.names import is_named_like_picture
from indexers.codecs.pictures.readers import is_picture
from indexers.codecs.pictures.writing import suffix_of
from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.base import CHANNELS, PICTURE_DTYPES, Format
from indexers.formats.images.table import PictureFiles, scan_file
from indexers.formats.writers import Buffers, FileWriter, Shape, Trimmings, Writer
from indexers.storage.files import File

_LAYOUT = {"dtype": PICTURE_DTYPES, "channels": CHANNELS}


class PictureFormat(Format):
    """Each file is a sample with the feature "image", and with "label" if the files lie in class folders.

    The scan has the decoded dtype and channels in its layout, and the height and width as its numbers.
    """

    name = "images"
    noun = "image"
    suffixes = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp")
    options = ("classes",)
    pattern = _LAYOUT
    is_pictures = True
    export_layouts = ("files",)

    def matches(self, head: bytes) -> bool:
        return is_picture(head)

    def is_one_value(self, path: str) -> bool:
        return is_named_like_picture(path)

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_file(file)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return PictureFiles(catalog, options)

    def is_outdated(self, layout: dict[str, Any], file_name: str) -> bool:
        """Whether it is a picture such as a TIFF, to which version 1 gave the dtype of Pillow's display."""
        return not file_name.lower().endswith((".jpg", ".jpeg", ".png"))

    def writer(self, layout: str) -> Writer:
        return _PictureWriter()


class _PictureWriter(FileWriter):
    keeps_pictures = True
    keeps_arrays = False
    limits = "uint8 of 1 or 3 channels, grey uint16, and one class number"

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        return "folder" if kind == "value" and dtype.kind in "iu" and shape == () else None

    def file(self, value: Array | bytes, trimmings: Trimmings) -> tuple[str, Buffers]:
        assert isinstance(value, bytes)
        return suffix_of(value), [value]


FORMAT = PictureFormat()
