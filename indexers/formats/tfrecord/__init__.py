"""TFRecord shards. Importing this package does not import numba; scanning and reading do."""

from indexers.contract import Catalog, Options, Scan, Table
from indexers.storage.files import File


def scan(file: File, salvage: bool) -> Scan:
    from indexers.formats.tfrecord.scanning import scan_shard

    return scan_shard(file, salvage)


def table(catalog: Catalog, options: Options) -> Table:
    from indexers.formats.tfrecord.records import RecordTable

    return RecordTable(catalog, options)
