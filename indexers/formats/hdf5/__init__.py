"""HDF5 files, which NetCDF-4 files and MATLAB's of version 7.3 are too. h5py finds their arrays and chunks."""

from collections.abc import Callable

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.base import Format
from indexers.formats.chunked.series import is_layout
from indexers.formats.chunked.table import ChunkedTable
from indexers.formats.hdf5.scanning import scan_file
from indexers.formats.hdf5.series import Hdf5Series
from indexers.formats.neighbours import own_and_foreign, without
from indexers.storage.files import File

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Hdf5Format(Format):
    """The index keeps where each chunk lies, so that reading needs neither h5py nor its lock for the usual filters.

    Text of any length is `str`, or `bytes` if it is marked as ASCII, and lists of uint8 are `bytes`. netCDF's arrays of
    characters give a string for each run along the last axis. Soft links to arrays work. External links and storage,
    virtual datasets and references are left out, so that opening one file never reads another.
    """

    name = "hdf5"
    noun = "HDF5"
    suffixes = (".h5", ".hdf5", ".he5", ".nc", ".nc4")
    options = ("rows",)
    pattern = staticmethod(is_layout)
    needs_decoding = True

    def matches(self, head: bytes) -> bool:
        return head.startswith((_SIGNATURE, b"MATLAB 7.3 MAT-file"))

    def matches_further_in(self, file: File) -> bool:
        """Whether the signature follows a user block, whose size is a power of two."""
        return any(file.read(2**power, len(_SIGNATURE)) == _SIGNATURE for power in range(9, 25))

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        """The paths without the HDF5 files, if most are of another format. Those few are often a model's weights."""
        own, others = own_and_foreign(paths, self.suffixes, is_foreign)
        if len(others) <= len(own):
            return paths
        return without(paths, own, "since most files here are of another format. Choose with a glob.")

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_file(file)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return ChunkedTable(catalog, options, Hdf5Series)


FORMAT = Hdf5Format()
