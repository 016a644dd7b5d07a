"""Our reading of CSV cells and of FITS tables, and what we take from a Parquet file's footer."""

import io

import numpy as np

from indexers.base.arena import Arena
from indexers.contract import Catalog, Options
from indexers.formats.registry import FORMATS
from indexers.storage.files import FileSet
from tests.fuzz.driver import Target


def reader_of(name):
    def run(data, folder):
        (path := folder / name).write_bytes(data)
        files = FileSet([str(path)], np.array([len(data)]), np.array([path.stat().st_mtime_ns]))
        with files.open(0) as file:
            scan = FORMATS[name].scan(file, False)
        catalog = Catalog(files, [scan.layout], np.zeros(1, np.int64), scan.numbers, np.array([0, len(scan.numbers)]))
        table = FORMATS[name].table(catalog, Options())
        table.read(np.arange(min(len(table), 20)), list(table.features), Arena())

    return run


def csv_seeds():
    from tests.indexers.formats.csv.test_csv import SAVED

    return [text.encode() for text in SAVED.values() if isinstance(text, str)]


def fits_seeds():
    from tests.indexers.formats.fits.test_rows import ascii_table, binary_table, written

    return [written(io.BytesIO(), table()).getvalue() for table in (ascii_table, binary_table)]


def parquet_seeds():
    from tests.indexers.formats.parquet.test_reading import KINDS, photos, written

    columns = {name: array for name, (array, _) in KINDS.items()}
    files = [written(io.BytesIO(), columns, compression=None, store_schema=False), photos(io.BytesIO())]
    return [file.getvalue() for file in files]


TARGETS = {
    "csv": Target(csv_seeds, reader_of("csv")),
    "fits": Target(fits_seeds, reader_of("fits")),
    "parquet": Target(parquet_seeds, reader_of("parquet")),
}
