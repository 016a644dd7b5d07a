"""Tar and zip archives, from their headers to the bytes of every member. Python's own readers are the judges."""

import gzip
import io
import json
import os
import tarfile
import zipfile

import numpy as np

from tests.fuzz.driver import Target
from tests.makers.archives import link, npy, picture, tar_of, zip_of

BLOCK = 512
MEMBERS = {
    "a/0.jpg": picture(0, size=(8, 8)),
    "a/0.cls": b"-12\n",
    f"{'é' * 60}/1.png": picture(1, "PNG", (4, 4)),
    "a": None,
}
ARRAYS = {"a/0.npy": npy(np.arange(6)), "b/1.npy.gz": gzip.compress(npy(np.arange(6)), mtime=0), "c.txt": b"text"}


def tars():
    linked = [*MEMBERS.items(), link("a/2.jpg", "0.jpg"), link("a/2.cls", "a/0.cls", tarfile.LNKTYPE)]
    whole = [tar_of(linked, format) for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    return [data[: -(-len(data.rstrip(b"\0")) // BLOCK) * BLOCK + 2 * BLOCK] for data in (*whole, tar_of(ARRAYS))]


def with_checksums(data):
    data = bytearray(data)
    for at in range(0, len(data) - BLOCK + 1, BLOCK):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + BLOCK])
    return bytes(data)


def zips():
    return [zip_of(ARRAYS, method, zip64) for method, zip64 in [(0, False), (8, True), (zipfile.ZIP_BZIP2, False)]]


def read(data, folder, name):
    """Read all that an archive gives, and return its members."""
    from indexers.base.arena import Arena
    from indexers.contract import Arrays, Catalog, Options
    from indexers.formats.registry import FORMATS
    from indexers.index.unpacking import unpack
    from indexers.storage.files import FileSet

    (path := folder / "0").write_bytes(data)
    format, options = FORMATS[name], Options(skip_bad=len(data) % 3 > 0)
    files = FileSet([str(path)], np.array([len(data)]), np.array([path.stat().st_mtime_ns]))
    with files.open(0) as file:
        scan = format.scan(file, options.skip_bad)
    assert format.is_sound(json.loads(json.dumps(scan.layout)))
    catalog = Catalog(files, [scan.layout], np.zeros(1, np.int64), scan.numbers, np.array([0, len(scan.numbers)]))
    if format.holds_folders(catalog, options):
        format, catalog, _, _ = unpack(catalog, options, None)
    table = format.table(catalog, options)
    for index in range(len(table)):  # one at a time, which needs no kernel
        for column in table.read(np.array([index]), list(table.features), Arena())[0].values():
            if isinstance(column, Arrays):
                column.load()
    return table.files


def run_tar(data, folder):
    files = read(data, folder, "webdataset")
    try:
        with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as archive:
            theirs = {info.offset_data: info.size for info in archive if info.isreg()}
    except (tarfile.TarError, ValueError, OverflowError):
        return
    for number, (size, path) in enumerate(zip(files.sizes, files.paths, strict=True)):
        (offset,) = files.locate(one := np.array([number]))[1]
        assert files.are_compressed(one) or theirs.get(offset, size) == size
        assert os.path.normpath(path).startswith(f"{files.holders.paths[0]}/")


TARGETS = {
    "tar": Target(tars, run_tar, with_checksums),
    "zip": Target(zips, lambda data, folder: read(data, folder, "zip")),
}
