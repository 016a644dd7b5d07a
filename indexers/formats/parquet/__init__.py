"""Parquet files through pyarrow, with the pictures and class names of Hugging Face's `datasets`."""

from typing import Any

import numpy as np

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.base import SIZE, maybe
from indexers.formats.columnar.rows import RowFormat
from indexers.formats.parquet.scanning import MAGIC, scan_file
from indexers.formats.parquet.table import ParquetTable
from indexers.formats.parquet.writing import ParquetWriter
from indexers.formats.writers import Writer
from indexers.storage.files import File


def _is_dtype(name: Any) -> bool:
    return type(name) is str and np.dtype(name).kind in "biufmMO"


_COLUMN = {"name": str, "leaf": SIZE, "content": {"picture", "text", "bytes", "numbers", "nothing"}, "dtype": _is_dtype}
_COLUMN |= {"shape": [maybe(SIZE)], "classes": maybe([str]), "listed": bool, "unread": bool}
_LAYOUT = {"columns": [_COLUMN]}


class ParquetFormat(RowFormat):
    """A row is a sample, and each leaf of the schema a feature.

    Bytes that are pictures are a picture, whose path in Hugging Face's struct comes on request. Decimals are float64,
    or int64 if they are whole, and times are in UTC. Lists of numbers are arrays as far as their lengths agree. Folders
    such as `year=2020/` below the source give further columns.
    """

    name = "parquet"
    noun = "Parquet"
    suffixes = (".parquet", ".parq", ".pq")
    pattern = _LAYOUT
    is_sharded = True
    export_layouts = ("shards",)
    compressions = ("zstd",)

    def matches(self, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_file(file)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return ParquetTable(catalog, options.origins)

    def writer(self, layout: str) -> Writer:
        return ParquetWriter()


FORMAT = ParquetFormat()
