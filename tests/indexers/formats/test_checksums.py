"""Checksums that a read of some rows does not cover are compared by exports and by `index --verify`."""

import io
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.io import fits
from PIL import Image

import gpudata as gd
from gpudata.datasets.files import opened_sources
from indexers.storage.files import FileSet
from tests.makers.archives import saved

SOUND, DAMAGED = b"@AB@", b"@ZB@"
VALUES = np.frombuffer(b"@CC@" + b"@DD@" + SOUND + b"@EE@", "<i4")


def hdf5_file(out):
    with h5py.File(out, "w") as file:
        file["x"] = VALUES


def parquet_file(out):
    pq.write_table(pa.table({"x": VALUES}), out, compression="none", write_statistics=False)


def fits_table(out, checksum=False):
    fits.BinTableHDU.from_columns([fits.Column("x", "J", array=VALUES.byteswap())]).writeto(out, checksum=checksum)


def large_picture(out):
    pixels = np.zeros((1100, 1000), np.uint8)
    pixels[-1, :4] = list(SOUND)
    Image.fromarray(pixels).save(out, "TIFF")


def zipped(path, write):
    """A sound zip archive with one file, and a copy in which one byte of its values differs."""
    write(member := io.BytesIO())
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(path.name, member.getvalue())
    assert out.getvalue().count(SOUND) == 1
    damaged = saved(path.with_name("damaged.zip"), out.getvalue().replace(SOUND, DAMAGED))
    return saved(path.with_name("sound.zip"), out.getvalue()), damaged


@pytest.mark.parametrize(("name", "write"), [("a.h5", hdf5_file), ("a.parquet", parquet_file), ("a.fits", fits_table)])
def test_an_export_refuses_a_member_that_fails_its_crc(tmp_path, name, write):
    sound, damaged = (gd.open(path, rows=name == "a.h5") for path in zipped(tmp_path / "in" / name, write))
    assert gd.export(sound, tmp_path / "sound", to="tfrecord").samples == len(VALUES)
    with pytest.raises(gd.DataError, match=f"damaged.zip/{name}: it is damaged: its CRC"):
        gd.export(damaged, tmp_path / "damaged", to="tfrecord")


def test_the_crc_of_a_picture_that_is_read_in_parts_is_compared(tmp_path):
    sound, damaged = (opened_sources(gd.open(path))[0].table for path in zipped(tmp_path / "a.tif", large_picture))
    sound.check_sums(0)
    assert damaged.has_sums()
    with pytest.raises(gd.DataError, match="its CRC"):
        damaged.check_sums(0)


def test_a_csv_file_that_fails_its_crc_is_not_opened(tmp_path):
    sound, damaged = zipped(tmp_path / "a.csv", lambda out: out.write(b"name,n\nx,1\n" + SOUND + b",2\n"))
    assert gd.open(sound)[1] == {"name": SOUND.decode(), "n": 2}
    with pytest.raises(gd.DataError, match=r"a\.csv: it is damaged: its CRC"):
        gd.open(damaged)


def test_an_export_refuses_a_table_that_fails_its_datasum(tmp_path):
    fits_table(out := io.BytesIO(), checksum=True)
    assert gd.export(saved(tmp_path / "a.fits", out.getvalue()), tmp_path / "a", to="tfrecord").samples == len(VALUES)
    damaged = saved(tmp_path / "b.fits", out.getvalue().replace(SOUND, DAMAGED))
    with pytest.raises(gd.DataError, match=r"b\.fits, HDU 1: the table is damaged: .* DATASUM"):
        gd.export(damaged, tmp_path / "b", to="tfrecord")


@pytest.mark.parametrize("name", ["a.fits", "a.npz"])
def test_a_sum_that_fails_is_not_read_again_for_each_row(tmp_path, monkeypatch, name):
    out = io.BytesIO()
    if name == "a.fits":
        fits_table(out, checksum=True)
    else:
        np.savez(out, x=VALUES)
    table = opened_sources(gd.open(saved(tmp_path / name, out.getvalue().replace(SOUND, DAMAGED)), rows=True))[0].table
    opened, open_file = [], FileSet.open
    monkeypatch.setattr(FileSet, "open", lambda *args: opened.append(args[1]) or open_file(*args))
    for _ in range(3):
        with pytest.raises(gd.DataError, match=f"{name}, .*damaged"):
            table.check_sums(0)
    assert opened == [0]
