"""The `.idx` files of an export. Exports whose shards have one name must not replace each other's."""

import os
from tempfile import TemporaryDirectory

from gpudata.exporting.output import checksum_of, writing
from gpudata.exporting.target import Target
from indexers.table import Table
from indexers.tfrecord.dali import upload_idx, write_idx


def add_idx(table: Table, target: Target, overwrite: bool) -> None:
    if not overwrite and (taken := target.taken(f"{os.path.basename(path)}.idx" for path in table.files.paths)):
        with TemporaryDirectory(prefix="gpudata-idx-") as scratch:
            write_idx(table, scratch)
            for name in (name for name in taken if target.checksum(name) != checksum_of(f"{scratch}/{name}")):
                raise ValueError(
                    f"{target.path(name)} is the index of other records. The export is done: run it again with "
                    "another --idx folder (idx=), or with --overwrite to replace that file"
                )
    with writing(target.root):
        (write_idx if target.is_local else upload_idx)(table, target.root)
