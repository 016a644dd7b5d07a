import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from tests.makers.batches import noise, one_batch

COUNT = 5


def binary_table():
    columns = [
        fits.Column("name", "6A", array=["a", "", "007", "b c", "sixsix"]),
        fits.Column("flag", "L", array=[True, False, True, True, False]),
        fits.Column("bits", "11X", array=noise((COUNT, 11)) % 2 == 1),
        fits.Column("signed", "B", bzero=-128, array=np.int8([-128, -1, 0, 1, 127])),
        fits.Column("wide", "K", bzero=2**63, array=np.uint64([0, 1, 2**63, 2**64 - 1, 5])),
        fits.Column("scaled", "E", bscale=0.5, bzero=3, array=np.arange(COUNT) + 0.5),
        fits.Column("stamp", "6I", dim="(3,2)", array=noise((COUNT, 2, 3), np.int16)),
        fits.Column("words", "6A", dim="(3,2)", array=[["ab", "cde"]] * COUNT),
        fits.Column("wave", "C", array=np.arange(COUNT) * (1 + 2j)),
        fits.Column("spectrum", "PD()", array=[np.arange(count) / 2 for count in range(COUNT)]),
        fits.Column("counts", "QJ()", array=[np.arange(count) for count in (2, 0, 1, 9, 3)]),
    ]
    return fits.BinTableHDU.from_columns(columns, name="STARS")


def ascii_table():
    columns = [
        fits.Column("name", "A4", array=["a", "007", "b c"], ascii=True),
        fits.Column("count", "I6", array=[-1, 0, 123456], ascii=True),
        fits.Column("flux", "D15.7", array=[1.5e-20, -2.25, 0], ascii=True),
    ]
    return fits.TableHDU.from_columns(columns)


def written(path, *hdus, **cards):
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(cards)), *hdus]).writeto(path)
    return path


@pytest.mark.parametrize("table", [binary_table, ascii_table])
def test_rows_have_the_values_that_astropy_gives(tmp_path, table):
    dataset = gd.open(path := written(tmp_path / "a.fits", table()))
    expected, order = fits.getdata(path), [2, 0, 1, 2]
    assert (list(dataset.fields), len(dataset)) == (expected.names, len(expected))
    batch = one_batch(dataset[order], ragged=True)
    for name in expected.names:
        for found, row in zip(batch[name], order, strict=True):
            np.testing.assert_array_equal(found, np.asarray(expected[name][row]).tolist())
    if table is binary_table:
        assert [dataset.fields[name].dtype for name in ("signed", "wide", "stamp")] == ["int8", "uint64", "int16"]


def test_a_table_is_chosen_with_hdu_where_there_is_an_image(tmp_path):
    path = written(tmp_path / "a.fits", ascii_table(), fits.ImageHDU(noise((4, 4))), binary_table())
    assert list(gd.open(path).fields) == ["data"]
    assert [len(gd.open(path, hdu=hdu)) for hdu in (1, "stars", -1)] == [3, COUNT, COUNT]


def test_nulls_are_missing_and_keywords_go_with_each_row(tmp_path):
    for name in "ab":
        columns = [fits.Column("n", "J", null=-9, array=[1, -9]), fits.Column("x", "E", array=[np.nan, 2])]
        written(tmp_path / f"{name}.fits", fits.BinTableHDU.from_columns(columns), OBJECT=name)
    dataset = gd.open(tmp_path)
    assert [sample["n"] for sample in dataset] == [1, None, 1, None]
    filled = dataset.where("OBJECT == 'b'").select({"x": gd.Value(default=0)})
    assert one_batch(filled)["x"].tolist() == [0, 2]


def test_a_cell_outside_the_heap_is_an_error_with_its_row(tmp_path):
    table = fits.BinTableHDU.from_columns([fits.Column("x", "PJ()", array=[[1], [2, 3]])])
    data = bytearray(written(tmp_path / "a.fits", table).read_bytes())
    data[2 * 2880 + 8] = 0x7F
    (tmp_path / "a.fits").write_bytes(data)
    with pytest.raises(gd.DataError, match=r"a\.fits, row 1: a cell lies outside"):
        gd.open(tmp_path / "a.fits")[1]


@pytest.mark.parametrize("form", ["{}", "2{}", "P{}()"])
def test_an_integer_is_not_rounded_because_another_file_has_floats(tmp_path, form):
    for name, code, values in [("a", "K", [2**60, 2**60 + 1]), ("b", "D", [0.5])]:
        cells = values if form == "{}" else [[0, value] for value in values]
        written(
            tmp_path / f"{name}.fits", fits.BinTableHDU.from_columns([fits.Column("x", form.format(code), array=cells)])
        )
    dataset = gd.open(tmp_path)
    assert [np.max(dataset[index]["x"]) for index in (0, 2)] == [2**60, 0.5]
    with pytest.raises(gd.DataError, match=r"a\.fits, row 1: an integer would be rounded"):
        one_batch(dataset, ragged=True)
