import datetime
import decimal
import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudata as gd
from gpudata.datasets.base import Reading
from indexers.formats.parquet import blocks
from tests.makers.batches import noise, one_batch
from tests.makers.exports import pets, picture
from tests.makers.web import fresh_process, site  # noqa: F401

PIXELS = noise((6, 9, 7, 3))
HUGGING_FACE = {
    "image": {"_type": "Image"},
    "label": {"names": ["dog", "cat"], "_type": "ClassLabel"},
    "objects": {"feature": {"kind": {"names": ["ear", "eye"], "_type": "ClassLabel"}}, "_type": "Sequence"},
}


def written(path, columns, features=None, **options):
    note = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=note), path, **options)
    return path


def photos(path, features=HUGGING_FACE):
    columns = {
        "image": [{"bytes": picture(one, "PNG"), "path": f"{at}.png"} for at, one in enumerate(PIXELS)],
        "label": [0, 1, 1, 0, 1, 0],
        "objects": [{"bbox": [[1.0, 2, 3, 4]] * (at % 3), "kind": [1] * (at % 3)} for at in range(6)],
    }
    return written(path, columns, features, row_group_size=4)


def test_hugging_faces_pictures_classes_and_boxes(tmp_path):
    dataset = gd.open(photos(tmp_path / "train-00000-of-00001.parquet"))
    assert list(dataset.fields) == ["image", "label", "objects/bbox", "objects/kind"]
    assert [dataset.fields[name].classes for name in ("label", "objects/kind")] == [("dog", "cat"), ("ear", "eye")]
    assert dataset.select("image/path")[4] == {"image/path": "4.png"}
    boxes = gd.Boxes("objects/bbox", normalized=False, format="xywh", labels="kind", max_count=2)
    chosen = dataset.select({"image": "image", "boxes": boxes, "kind": "objects/kind"})
    batch = one_batch(pickle.loads(pickle.dumps(chosen))[[5, 0, 4, 5]])
    np.testing.assert_array_equal(batch["image"], PIXELS[[5, 0, 4, 5]])
    assert batch["boxes_count"].tolist() == [2, 0, 1, 2]
    assert batch["boxes"][2, 0].tolist() == [1, 2, 4, 6]


MOMENT = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.timezone(datetime.timedelta(hours=1)))
TENSORS = noise((3, 2, 4), np.int16)
KINDS = {
    "uint64": (pa.array([2**64 - 1, None, 0], pa.uint64()), [2**64 - 1, None, 0]),
    "bool": (pa.array([True, None, False]), [True, None, False]),
    "float16": (pa.array(np.float16([1, 2, 3])), [1, 2, 3]),
    "text": (pa.array(["007", None, "é"]), ["007", None, "é"]),
    "categories": (pa.array(["b", "a", "b"]).dictionary_encode(), ["b", "a", "b"]),
    "bytes": (pa.array([b"\0", None, b""]), [b"\0", None, b""]),
    "nothing": (pa.nulls(3), [None] * 3),
    "decimal": (pa.array([decimal.Decimal("0.30"), decimal.Decimal("-1.10"), decimal.Decimal(2)]), [0.3, -1.1, 2]),
    "time": (
        pa.array([MOMENT, None, MOMENT]),
        [datetime.datetime(2024, 1, 2, 2), None, datetime.datetime(2024, 1, 2, 2)],
    ),
    "date": (pa.array([MOMENT.date()] * 3), [MOMENT.date()] * 3),
    "lists": (pa.array([[1, 2], None, []]), [[1, 2], None, []]),
    "polygons": (pa.array([[[1.0], [2, 3]], [[4, 5]], []]), [[[1], [2, 3]], [[4, 5]], []]),
    "captions": (pa.array([["a", "b"], [], ["c"]]), [["a", "b"], [], ["c"]]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), TENSORS.tolist()),
    "fixed": (pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2)), [[1, 2]] * 3),
    "map/value": (pa.array([[("a", 1)], [], [("b", 2), ("c", 3)]], pa.map_(pa.string(), pa.int8())), [[1], [], [2, 3]]),
    "people/age": (pa.array([[{"name": "a", "age": 3}], [], None]), [[3], [], None]),
}


def plain(value):
    return list(map(plain, value)) if isinstance(value, list) else value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("rows_a_group", [1, 3])
def test_each_kind_of_column(tmp_path, rows_a_group):
    columns = {name.partition("/")[0]: array for name, (array, _) in KINDS.items()}
    dataset = gd.open(written(tmp_path / "a.parquet", columns, row_group_size=rows_a_group))
    for order in ([2, 0, 1, 2], [0], [1], [2]):
        found = dataset.read(np.array(order), list(KINDS), Reading())
        for name, (_, expected) in KINDS.items():
            assert plain(found[name]) == [expected[row] for row in order], name
    assert (dataset.fields["tensor"].shape, dataset.fields["float16"].dtype) == ((2, 4), "float16")


def test_a_large_group_is_read_a_block_at_a_time_and_once_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(blocks, "STREAM_BYTES", 2**12)
    monkeypatch.setenv("GPUDATA_MAX_ROW_CACHE_BYTES", "300KB")
    rows = noise((2000, 1000))
    options = {"use_dictionary": False, "data_page_size": 2**14, "write_batch_size": 8}
    dataset = gd.open(path := written(tmp_path / "a.parquet", {"x": list(map(bytes, rows))}, **options))
    reading = Reading()
    for first in range(0, 2000, 50):
        assert dataset.read(np.arange(first, first + 50), ["x"], reading)["x"] == list(map(bytes, rows[first:][:50]))
        assert blocks._recent._nbytes <= 300_000
        assert first or reading.nbytes < 200_000
    assert reading.nbytes < 1.1 * path.stat().st_size
    with gd.Loader(dataset, batch_size=500, shuffle=True, threads=3) as loader:
        assert sorted(value for batch in loader for value in batch["x"]) == sorted(map(bytes, rows))


def test_a_wide_table_is_read_once_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**16)
    monkeypatch.setenv("GPUDATA_MAX_ROW_CACHE_BYTES", "300KB")
    dataset = gd.open(path := written(tmp_path / "a.parquet", {str(n): noise(3000, np.int64, n) for n in range(40)}))
    reading = Reading()
    for rows in np.split(np.arange(3000), 10):
        dataset.read(rows, list(dataset.fields), reading)
    assert reading.nbytes < 1.1 * path.stat().st_size


def test_files_may_differ_in_width_and_lack_columns_but_not_disagree(tmp_path):
    written(tmp_path / "a.parquet", {"n": np.int8([1]), "s": ["a"]})
    written(tmp_path / "b.parquet", {"n": np.int64([]), "s": pa.array([], pa.string())})
    written(tmp_path / "c.parquet", {"n": [2**40]})
    written(tmp_path / "d.parquet", {"n": [None], "s": ["d"]})
    found = one_batch(gd.open(tmp_path), ragged=True)
    assert found == {"n": [1, 2**40, None], "s": ["a", None, "d"]}
    written(tmp_path / "e.parquet", {"n": ["one"]})
    with pytest.raises(gd.DataError, match=r"e\.parquet: the column 'n' is text or bytes here, unlike in .*a\.parquet"):
        gd.open(tmp_path)


def test_shards_with_other_class_names_are_refused(tmp_path):
    photos(tmp_path / "a.parquet")
    photos(tmp_path / "b.parquet", HUGGING_FACE | {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}})
    with pytest.raises(gd.DataError, match="'label' has other classes"):
        gd.open(tmp_path)


def test_folders_named_for_a_value_give_a_column(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2020, 2021, 2020], "site": ["a/b", "007", None]})
    pq.write_to_dataset(table, tmp_path / "run=1", partition_cols=["year", "site"])
    assert sorted(gd.open(tmp_path / "run=1"), key=lambda row: row["x"]) == table.to_pylist()


def test_damage_is_named_with_file_and_place(tmp_path):
    path = written(tmp_path / "a.parquet", {"x": np.arange(200.0)}, row_group_size=100, write_page_checksum=True)
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0)
    data[chunk.dictionary_page_offset + 100] ^= 1
    path.write_bytes(data)
    assert gd.open(path)[5] == {"x": 5}
    with pytest.raises(gd.DataError, match=r"a\.parquet, row group 1: the Parquet data cannot be read: .*CRC"):
        gd.open(path)[150]
    path.write_bytes(data[:-20])
    with pytest.raises(gd.DataError, match="the Parquet file is cut short"):
        gd.open(path)


def test_a_table_beside_pictures_is_passed_over(tmp_path):
    pets(tmp_path)
    written(tmp_path / "metadata.parquet", {"x": [1]})
    with pytest.warns(gd.DataWarning, match=r"metadata\.parquet: passed over"):
        assert len(gd.open(tmp_path)) == 6


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = written(tmp_path / "a.parquet", {"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"gpudata\[parquet\]: .* pip install 'pyarrow"):
        gd.open(path)


def test_tables_are_read_and_joined_from_urls(tmp_path, site):  # noqa: F811
    photos(tmp_path / "site" / "a.parquet")
    (tmp_path / "site" / "a.csv").write_text("id,mark\n" + "".join(f"{at},{-at}\n" for at in range(6)))
    parts = {"rows": f"{site}/a.parquet", "table": f"{site}/*.csv"}
    joined = gd.join(parts, on={"rows": "image/path", "table": "id"})
    batch = one_batch(joined.select(["rows/image", "table/mark"])[[5, 1]])
    np.testing.assert_equal(batch, {"rows/image": PIXELS[[5, 1]], "table/mark": [-5, -1]})


@pytest.mark.parametrize("is_list", [False, True])
def test_an_integer_is_not_rounded_because_another_file_has_floats(tmp_path, is_list):
    for name, values in [("a", [2**60, 2**60 + 1]), ("b", [0.5])]:
        cells = [[0, value] for value in values] if is_list else values
        pq.write_table(pa.table({"x": cells}), tmp_path / f"{name}.parquet")
    dataset = gd.open(tmp_path)
    assert [np.max(dataset[index]["x"]) for index in (0, 2)] == [2**60, 0.5]
    with pytest.raises(gd.DataError, match=r"a\.parquet, row 1: an integer would be rounded"):
        one_batch(dataset, ragged=True)
