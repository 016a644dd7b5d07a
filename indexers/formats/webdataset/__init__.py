"""Tar archives: WebDataset shards, whose members make samples by their keys, or archives of folders."""

from collections.abc import Iterator

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.archives.base import LISTING, ArchiveFormat, is_numbered
from indexers.formats.archives.contents import Contents
from indexers.formats.webdataset.exports import SampleWriter, shards_of
from indexers.formats.webdataset.table import Shards, suffixes_in
from indexers.formats.writers import Writer
from indexers.storage.files import File

_BLOCK, _CHECKSUM = 512, slice(148, 156)
_FIELDS_OF_FOLDERS = {"image", "label", "data"}


class WebDatasetFormat(ArchiveFormat):
    """Tar archives: ustar, GNU and pax. Links within an archive are followed, and sparse members are refused.

    The layout has the members' `suffixes` and four hints: whether the archive is `flat` (has no folders), whether most
    keys are `shared` by several members, whether most have a `regular` suffix that does not start with a number, as
    that of `cat.17.jpg` does, and whether the archive is `damaged`.
    """

    name = "webdataset"
    noun = "tar"
    suffixes = (".tar", ".tgz", ".tbz2")
    options = ("split", "hdu")
    pattern = LISTING | {"suffixes": [str], "flat": bool, "shared": bool, "regular": bool, "damaged": bool}
    is_sharded = has_idx = has_headers = True
    export_layouts = ("shards",)
    compressions = ("gzip",)

    def matches(self, head: bytes) -> bool:
        """Whether this is a tar header. The oldest archives have no signature, so its checksum tells too."""
        stated = head[_CHECKSUM].strip(b" \0")
        if len(head) < _BLOCK or not stated or stated.strip(b"01234567"):
            return head[257:262] == b"ustar"
        return int(stated, 8) == sum(head[:_BLOCK]) - sum(head[_CHECKSUM]) + 8 * ord(" ") or head[257:262] == b"ustar"

    def matches_by_name(self, head: bytes, path: str) -> bool:
        """Whether a file that is named like an archive starts like one.

        It starts with a member's name, which may look like any signature. An empty archive is only zeros.
        """
        return (head[257:262] == b"ustar" or head == bytes(_BLOCK)) and self.is_named_like(path)

    def scan(self, file: File, salvage: bool) -> Scan:
        from indexers.formats.webdataset.samples import scan_tar

        return scan_tar(file, salvage, list(self.peers.values()))

    def holds_folders(self, catalog: Catalog, options: Options) -> bool:
        """Whether these archives are folders of files, and not shards.

        An archive is a shard if most keys have several members, or if it is numbered and has no folders. `fields=` can
        settle it: a suffix such as "jpg" means shards, and "image", "label" or "data" means folders.
        """
        suffixes = {suffix for layout in catalog.layouts for suffix in layout["suffixes"]}
        named = suffixes_in(options.wanted)
        counts = catalog.numbers[catalog.number_starts[:-1]]
        described = zip(catalog.files.paths, catalog.layout_ids, counts, strict=True)
        archives = [(path, catalog.layouts[layout_id]) for path, layout_id, count in described if count]
        if named & suffixes or all(layout["regular"] and layout["shared"] and layout["flat"] for _, layout in archives):
            return False
        if named & _FIELDS_OF_FOLDERS or any(options.given[name] for name in options.given.keys() - {*self.options}):
            return True
        shards = [
            layout["regular"] and (layout["shared"] or (layout["flat"] and is_numbered(path)))
            for path, layout in archives
        ]
        return 2 * sum(shards) < len(shards)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return Shards(Contents(catalog, self.peers), options)

    def idx_lines(self, table: Table, file_number: int) -> Iterator[bytes]:
        return shards_of(table).idx_lines(file_number)

    def writer(self, layout: str) -> Writer:
        return SampleWriter(self.peers)


FORMAT = WebDatasetFormat()
