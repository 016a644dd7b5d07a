"""CSV and TSV files, as people type and save them. Text has no signature, so these are known by their names."""

import re

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.columnar.rows import RowFormat
from indexers.formats.csv.table import TextTable
from indexers.storage.files import File

_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x19]+\Z")
# What a failed download leaves under the name, and the registry explains.
_NO_TABLE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)|version https://git-lfs")


class CsvFormat(RowFormat):
    """Tables of text, which are read whole on every opening. `cells` finds the rows, and `values` their types."""

    name = "csv"
    noun = "CSV"
    suffixes = (".csv", ".tsv")

    def matches(self, head: bytes) -> bool:
        return False

    def matches_by_name(self, head: bytes, path: str) -> bool:
        return self.is_named_like(path) and _TEXT.match(head) is not None and not _NO_TABLE.match(head)

    def scan(self, file: File, salvage: bool) -> Scan:
        """An empty scan, since a column's type depends on all files of a source, and the table reads them whole."""
        return Scan({})

    def table(self, catalog: Catalog, options: Options) -> Table:
        return TextTable(catalog.files, options)


FORMAT = CsvFormat()
