"""Zarr stores of versions 2 and 3. A store is a folder, whose chunks are found by name when they are read."""

import secrets
from collections.abc import Iterator, Sequence

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.base import Format
from indexers.formats.chunked.table import ChunkedTable
from indexers.formats.writers import Writer
from indexers.formats.zarr.scanning import KEYSTONES, scan_store
from indexers.formats.zarr.series import ZarrSeries
from indexers.formats.zarr.writing import ZarrWriter
from indexers.storage.files import File, FileSet
from indexers.storage.loose import stamps_under
from indexers.storage.paths import file_set


class ZarrTable(ChunkedTable):
    """The arrays of Zarr stores. In its `files`, the paths are the stores and the locations their keystones."""

    def __init__(self, catalog: Catalog, options: Options) -> None:
        super().__init__(catalog, options, ZarrSeries)

    def file_sets(self) -> list[FileSet]:
        return [file_set(self.files.locations, self.files.sizes, self.files.mtimes_ns)]


class ZarrFormat(Format):
    """A store, or a group or an array inside one, counts as one file. A lone array is the feature "data".

    No index is kept: the documents are read on every opening, and chunks are never listed. A chunk that is absent has
    the fill value, since Zarr cannot tell a lost one from one that was never written. Python objects, and paths that
    lead out of the store, are left out.
    """

    name = "zarr"
    noun = "Zarr"
    suffixes = (".zarr",)
    keystones = KEYSTONES
    options = ("rows",)
    needs_decoding = True
    export_layouts = ("grids",)

    def matches(self, head: bytes) -> bool:
        return False

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_store(file)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return ZarrTable(catalog, options)

    def writer(self, layout: str) -> Writer:
        return ZarrWriter()

    def folder_bytes(self, table: Table) -> int:
        """The size of the arrays once they are decoded, since to add up the chunks would be to list them."""
        assert isinstance(table, ZarrTable)
        sizes = (one.shapes[one.present].prod(1, float).sum() * one.dtype.itemsize for one in table.series.values())
        return int(sum(sizes))

    def folder_versions(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in folders:
            stamps = stamps_under(folder)
            yield secrets.token_hex() if stamps is None else repr(stamps)  # what cannot be seen may have changed


FORMAT = ZarrFormat()
