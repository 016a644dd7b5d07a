"""TFRecord shards of Examples or of any payloads, also as TensorFlow Datasets lays them out."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.base import CHANNELS, PICTURE_DTYPES, SIZE, Format, conforms, maybe
from indexers.formats.tfrecord.exports import RecordWriter
from indexers.formats.tfrecord.records import RecordTable, has_other_pictures
from indexers.formats.tfrecord.scanning import scan_shard
from indexers.formats.tfrecord.signature import is_tfrecord
from indexers.formats.tfrecord.tfds import files_of_split
from indexers.formats.writers import Writer
from indexers.storage.files import File

_SHARD_NAME = re.compile(r"\.(tfrec|records?\b)|\d-of-\d", re.IGNORECASE)

_PICTURE = ({"picture"}, PICTURE_DTYPES, (maybe(SIZE), maybe(SIZE), CHANNELS))
_TENSOR = ({"tensor"}, {np.dtype(code).name for code in "?bBhHiIqQefdFDO"}, maybe([maybe(range(2**62))]))


def _is_content(content: Any) -> bool:
    return content in (None, ["bytes", "object", []]) or conforms(content, _PICTURE) or conforms(content, _TENSOR)


# A feature is its name, whether it has steps, and a `Seen`. A shard with gaps is damaged, and so is never stored.
_FEATURE = (str, bool, range(4), range(-1, 2**62), bool, range(-1, 2**62), _is_content)
_LAYOUT = {"features": [_FEATURE], "sampled": bool, "gaps": ()}


class TFRecordFormat(Format):
    """A record is a sample. An Example gives its features, and any other payload is the feature "record".

    The index has 8 bytes for each record, and a schema that is learnt from some of them. Every read compares both of a
    record's checksums.
    """

    name = "tfrecord"
    suffixes = (".tfrecord", ".tfrecords", ".tfrec", ".record", ".records")
    options = ("split",)
    pattern = _LAYOUT
    is_sharded = checks_records = has_idx = True
    export_layouts = ("shards",)
    compressions = ("gzip",)

    def matches(self, head: bytes) -> bool:
        return is_tfrecord(head)

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_shard(file, salvage)

    def table(self, catalog: Catalog, options: Options) -> Table:
        return RecordTable(catalog, options)

    def is_named_like(self, path: str) -> bool:
        return _SHARD_NAME.search(os.path.basename(path)) is not None

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        return files_of_split(paths, options.given.get("split"), is_foreign)

    def salvages(self, file: File) -> bool:
        """Whether a file that is named like a shard has sound records after a damaged first length."""
        return self.is_named_like(file.path) and len(self.scan(file, True).numbers) > 1

    def is_outdated(self, layout: dict[str, Any], file_name: str) -> bool:
        """Whether a feature has pictures other than uint8, to which version 1 gave the type of Pillow's display."""
        contents = (feature[-1] for feature in layout["features"])
        return any(content and content[0] == "picture" and content[1] != "uint8" for content in contents)

    def is_outdated_table(self, table: Table) -> bool:
        """Whether some pictures have deep colour or further bands, which version 1 listed as uint8 RGB."""
        return has_other_pictures(table)

    def idx_lines(self, table: Table, file_number: int) -> Iterator[bytes]:
        assert isinstance(table, RecordTable)
        return table.idx_lines(file_number)

    def writer(self, layout: str) -> Writer:
        return RecordWriter()


FORMAT = TFRecordFormat()
