import gzip
import pickle
import sys

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.exports import pets

CLEAN = """id,breed,mass,seen,count,tame
007,"cat, wild",1.5,2024-01-13,3,true
012,dog,-1234.25,2024-02-01,1200,false
100,Bär,0.001,2023-12-31,-5,true
"""
ROWS = [
    {"id": "007", "breed": "cat, wild", "mass": 1.5, "seen": "2024-01-13", "count": 3, "tame": True},
    {"id": "012", "breed": "dog", "mass": -1234.25, "seen": "2024-02-01", "count": 1200, "tame": False},
    {"id": "100", "breed": "Bär", "mass": 0.001, "seen": "2023-12-31", "count": -5, "tame": True},
]
GERMAN = """id;breed;mass;seen;count;tame
007;cat, wild;1,5;13.01.2024;3;TRUE
012;dog;-1.234,25;01.02.2024;1.200;FALSE
100;Bär;1E-03;31.12.2023;-5;TRUE
"""


def dated(*dates):
    text = CLEAN
    for row, date in zip(ROWS, dates, strict=True):
        text = text.replace(row["seen"], date)
    return text


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "Excel's hint": "sep=;\n" + GERMAN,
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": GERMAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "a title": "Pets, second batch\n\n" + CLEAN,
    "a title in a sheet": "Pets;;;;;\nSaved:;1.2.2024;;;;\n;;;;;\n" + GERMAN,
    "comments": "# made, by, hand, on, a, Monday\n# units: kg\n" + CLEAN,
    "a header as NumPy saves it": "# " + CLEAN,
    "spaces": CLEAN.replace(",", ", ").replace("cat,  ", "cat, ").replace("\n", " \n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "a delimiter after each row": CLEAN.replace("e\n", "e,\n").replace("tame,", "tame"),
    "thousands": CLEAN.replace("-1234.25", '"\u22121,234.25"').replace("1200", '"1,200"'),
    "month first": dated("1/13/24", "2/1/24", "12/31/23"),
    "day first": dated("13/01/2024", "01/02/2024", "31/12/2023"),
    "named months": dated("13-Jan-24", '"February 1, 2024"', "31 Dec 2023"),
    "midnight": dated("2024/01/13 12:00 AM", "2024-02-01T01:00:00+01:00", "2023-12-31 00:00:00.000Z"),
}


def opened(folder, content, name="pets.csv", *arguments, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return gd.open(folder / name, *arguments, **options)


def column(dataset, name):
    return [sample[name] for sample in dataset]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_is_saved(tmp_path, way):
    dataset = opened(tmp_path, SAVED[way], "pets.csv.gz" if way == "gzip" else "pets.csv")
    assert list(dataset) == ROWS
    assert [field.dtype.kind for field in dataset.fields.values()] == list("OOfOib")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "a,b\n1,01/02/2024\n2,03/04/2024\n",
            r"row 0: '01/02/2024' in the column 'b' may be 01 February or 02 January",
        ),
        ("a;b\nx;1,234\ny;5\n", r"'1,234' in the column 'b' may be 1234 or 1\.234"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", r"row 1: the header has 3 cells, but this row has 2: '4,5'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", r"row 1: the header has 2 cells, but this row has 3"),
        ("a,b\n" + "1,2\n" * 200 + "3,4,5,6,7\n", r"line 202: this row has more cells than the header"),
        ('a,b\n1,2\n3,"x\n4,y\n', r"line 3: a quote is not closed"),
        ("a,b\n1,Bär\n".encode("cp1252"), r"line 2: this is not UTF-8 text"),
        ("<!DOCTYPE html><p>a,b", "an HTML page"),
        ("\n \n", "no header and no rows"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(gd.DataError, match=message):
        opened(tmp_path, content)


def test_the_advice_for_unclear_columns_and_ragged_rows_works(tmp_path):
    assert column(opened(tmp_path, "a,b\n1,01/02/2024\n", "a.csv", ["a"]), "a") == [1]
    with pytest.warns(gd.DataWarning, match="row 1"):
        assert column(opened(tmp_path, "a,b\n1,2\n3\n4,5\n", on_error="skip"), "a") == [1, 4]


def test_text_stays_text(tmp_path):
    cells = {"country": ["NA", "", "null"], "id": ["1" * 25, "2", "3"], "version": ["1.2.10", "1.2.3", "2.0.1"]}
    cells |= {"colour": ["#fff", "=1+1", "a\nb"], "BMI": ['5" disk', "x;y;z;w", "x|y"]}
    rows = [cells, *zip(*cells.values(), strict=True)]
    text = "".join(",".join(f'"{cell}"' if "\n" in cell else cell for cell in row) + "\n" for row in rows)
    dataset = opened(tmp_path, text)
    assert {name: column(dataset, name) for name in dataset.fields} == cells


def test_blank_cells_are_missing_and_take_a_default(tmp_path):
    dataset = opened(tmp_path, ",mass,count,count\n0,nan,,1\n1,,9007199254740993,2\n2,2.5,N/A,3\n")
    assert list(dataset.fields) == ["column0", "mass", "count", "count_1"]
    assert column(dataset, "count") == [None, 2**53 + 1, None]
    filled = dataset.select({"mass": gd.Value(dtype="float32", default=-1), "count": gd.Value(default=0)})
    np.testing.assert_array_equal(one_batch(filled)["mass"], np.float32([np.nan, -1, 2.5]), strict=True)
    np.testing.assert_array_equal(one_batch(dataset.select("mass"))["mass"], [np.nan, np.nan, 2.5])
    assert len(dataset.where("count > 0")) == 1


@pytest.mark.parametrize("content", ["a.jpg,3\nb.jpg,4\n", "a.jpg,cat\nb.jpg,dog\n"])
def test_a_first_row_of_data_is_not_lost_as_a_header(tmp_path, content):
    with pytest.warns(gd.DataWarning, match="reads like data"):
        assert column(opened(tmp_path, content), "column0") == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("header", ["0,1,2", "2021,2022,2023", "id,400.5,401.5"])
def test_numbers_may_name_columns(tmp_path, header):
    assert list(opened(tmp_path, f"{header}\n5,6,7\n").fields) == header.split(",")


def test_a_title_as_wide_as_the_table_is_no_header_and_ids_with_a_hash_are_no_comments(tmp_path):
    assert column(opened(tmp_path, "Pets, batch two\n\nid,mass\na,1\nb,2\n"), "mass") == [1, 2]
    assert column(opened(tmp_path, "#,mass\n#1,5\n#2,6\n"), "#") == ["#1", "#2"]


def test_a_word_among_numbers_is_pointed_out(tmp_path):
    with pytest.warns(gd.DataWarning, match="row 0: '3 kg' is no number, so the column 'mass' is text"):
        assert column(opened(tmp_path, "id,mass\nsum,3 kg\na,1\nb,2\n"), "mass") == ["3 kg", "1", "2"]


@pytest.mark.parametrize("content", [CLEAN.replace("tame\n", "tame\n,,kg,(UTC),-,\n"), CLEAN + "Total,,,,1198,\n"])
def test_units_and_totals_are_no_samples(tmp_path, content):
    with pytest.warns(gd.DataWarning, match="is left out"):
        assert list(opened(tmp_path, content)) == ROWS


def test_rows_that_only_resemble_units_or_totals_stay(tmp_path):
    assert column(opened(tmp_path, "word,count\n,NA\na,1\nb,2\ntotal,7\n"), "count") == [None, 1, 2, 7]


def test_several_files_decide_a_type_together(tmp_path):
    opened(tmp_path, "id,x\n12,1\n", "a.csv")
    opened(tmp_path, "x\tid\n2.5\t007\n", "b.tsv")
    dataset = pickle.loads(pickle.dumps(gd.open([tmp_path / "*.csv", tmp_path / "*.tsv"])))
    assert list(dataset) == [{"id": "12", "x": 1.0}, {"id": "007", "x": 2.5}]
    opened(tmp_path, "id,y\n12,1\n", "c.csv")
    with pytest.raises(gd.DataError, match=r"c\.csv: only one of this file and .*a\.csv has the column 'x'"):
        gd.open(tmp_path / "*.csv")
    with pytest.raises(gd.DataError, match=r"no data files.*a glob that ends in \.csv"):
        gd.open(tmp_path)


def test_tables_beside_pictures_are_not_samples(tmp_path):
    pets(tmp_path)
    opened(tmp_path, CLEAN)
    assert len(gd.open(tmp_path)) == 6
    opened(tmp_path, SAVED["gzip"], "pets.csv.gz")
    with pytest.warns(gd.DataWarning, match="a table among other data"):
        assert len(gd.open(tmp_path)) == 6


def test_limits_and_the_missing_extra_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match=r"gpudata\[tables\]: .* pip install 'duckdb"):
        opened(tmp_path, CLEAN)
    monkeypatch.setenv("GPUDATA_MAX_TABLE_BYTES", "100")
    with pytest.raises(gd.DataError, match="GPUDATA_MAX_TABLE_BYTES"):
        opened(tmp_path, CLEAN)
