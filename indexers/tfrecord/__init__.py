"""TFRecord shards. Importing this package does not import numba; scanning and reading do."""

from indexers.access.files import File
from indexers.table import Catalog, Options, Scan, Table


def scan(file: File, salvage: bool) -> Scan:
    from indexers.tfrecord.scanning import scan_shard

    return scan_shard(file, salvage)


def table(catalog: Catalog, options: Options) -> Table:
    from indexers.tfrecord.records import RecordTable

    return RecordTable(catalog, options)
