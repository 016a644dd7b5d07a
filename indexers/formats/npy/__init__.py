"""NumPy's npy files, and npz archives of them. Nothing is ever unpickled."""

from typing import Any

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.archives.zips import END_SIGNATURE, LOCAL_HEADER, MEMBER_SIGNATURE
from indexers.formats.arrays.series import FORM
from indexers.formats.base import Format, conforms
from indexers.formats.catalogs import stored_dtype
from indexers.formats.npy.header import MAGIC
from indexers.formats.npy.table import scan_file, table_of
from indexers.formats.npy.writing import NpyFiles, NpyStacks
from indexers.formats.writers import Writer
from indexers.storage.files import File


def _is_dtype(description: Any) -> bool:
    dtype = stored_dtype(description)
    return not (dtype.hasobject or dtype.subdtype)


def _is_layout(layout: dict[str, Any]) -> bool:
    array = FORM | {"name": str, "stored": _is_dtype, "encoding": {None, "deflate"}}
    return conforms(layout["arrays"], [array]) and bool(layout["arrays"]) and conforms(layout.get("pickled", []), [str])


class NpyFormat(Format):
    """A sample is a file or, with the option "rows", a slice along the first axis.

    Values are those of `numpy.load`, in native byte order. A npy file has the feature "data", which is an image if it
    has two or more axes of real numbers. An npz file has a value for each member, which is None in files that lack it.
    A feature has the dtype of most files, and reading a file with another is an error. A member's CRC is compared
    whenever it is inflated, and if it is stored, on its first whole read.
    """

    name = "npy"
    suffixes = (".npy", ".npz")
    options = ("rows",)
    pattern = staticmethod(_is_layout)
    export_layouts = ("files", "stacks")

    def matches(self, head: bytes) -> bool:
        if head.startswith(MEMBER_SIGNATURE):
            first_member = head[LOCAL_HEADER.size :][: int.from_bytes(head[26:28], "little")]
            return first_member.endswith(b".npy")
        return head.startswith((MAGIC, END_SIGNATURE))

    def is_one_value(self, path: str) -> bool:
        return self.is_named_like(path) and ".npz" not in path

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_file(file)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return table_of(catalog, options)

    def writer(self, layout: str) -> Writer:
        return NpyStacks() if layout == "stacks" else NpyFiles()


FORMAT = NpyFormat()
