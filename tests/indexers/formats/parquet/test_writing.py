import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudata as gd
from tests.indexers.formats.parquet.test_reading import KINDS, photos, written
from tests.makers.batches import noise
from tests.makers.exports import assert_same, contents, frames, pets
from tests.makers.tfrecord import example, write_shard


def exported(dataset, out, **options):
    assert gd.export(dataset, out, to="parquet", verify=True, **options).verified
    return gd.open(out)


def test_pyarrow_reads_the_pictures_as_they_were_and_their_classes_stay(tmp_path):
    source = pets(tmp_path / "pets")
    assert_same(exported(source, tmp_path / "out", shard_size=4), source)
    shards = sorted((tmp_path / "out").glob("*.parquet"))
    rows = pq.read_table(shards).to_pylist()
    assert [row["image"]["bytes"] for row in rows] == [path.read_bytes() for path in sorted(tmp_path.glob("pets/*/*"))]
    assert [row["label"] for row in rows] == [0, 0, 0, 1, 1, 1]
    assert gd.open(shards).fields["label"].classes == ("cat", "dog")


def test_the_paths_of_pictures_are_kept_if_chosen_and_else_said_to_be_lost(tmp_path):
    source = gd.open(photos(tmp_path / "a.parquet"))
    assert "image/path" in gd.export(source, tmp_path / "plain", to="parquet").lossy[0]
    assert gd.export(gd.open(tmp_path / "plain"), tmp_path / "again", to="parquet").lossy == ()
    assert exported(source.select(["image", "image/path"]), tmp_path / "chosen")[2]["image/path"] == "2.png"


def test_a_table_comes_out_as_it_went_in(tmp_path):
    names = ["uint64", "bool", "float16", "text", "bytes", "date", "lists", "captions", "polygons"]
    columns = {name: KINDS[name][0] for name in names} | {"x": pa.array([None, 1.5, None]), "y": [np.nan, None, 1]}
    exported(gd.open(written(tmp_path / "a.parquet", columns)), tmp_path / "out")
    found = pq.read_table(next((tmp_path / "out").glob("*.parquet")))
    assert repr(found.to_pydict()) == repr(pa.table(columns).to_pydict())
    assert found.schema.types == pa.table(columns).schema.types


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_times_captions_and_text_that_few_rows_have_come_back(tmp_path, to):
    columns = {name: KINDS[name][0].take([1] * 500 + [0, 2]) for name in ("time", "captions", "text")}
    source = gd.open(written(tmp_path / "a.parquet", columns))
    assert gd.export(source, tmp_path / "out", to=to, verify=True).verified
    assert_same(gd.open(tmp_path / "out")[-3:], source[-3:])


@pytest.mark.parametrize("code", ["?", "u1", "i2", "u8", "f2", "f8", "M8[s]", "M8[D]", "m8[ns]", "M8[h]"])
def test_arrays_of_any_size_come_back(tmp_path, code):
    arrays = [noise(shape).astype(code) for shape in [(2, 3), (0, 3), (1, 3)]]
    source = gd.arrays({"a/b": arrays, "one": noise(3).astype(code), "all": noise((3, 2, 1, 2)).astype(code)})
    assert_same(exported(source, tmp_path / "out", compress="zstd"), source)


def test_images_keep_their_headers(tmp_path):
    source = frames(tmp_path / "sun")
    copy = exported(source, tmp_path / "out")
    assert_same(copy, source)
    assert len(copy.where("EXPTIME > 0")) == 2


def test_features_that_records_lack_are_nulls(tmp_path):
    write_shard(tmp_path / "a.tfrecord", [example({"n": [1], "x": [0.5], "s": [b"a"]}), example({"n": [2]})])
    exported(gd.open(tmp_path / "a.tfrecord"), tmp_path / "out")
    assert pq.read_table(next((tmp_path / "out").glob("*.parquet"))).to_pydict() == {
        "n": [1, 2],
        "s": [b"a", None],
        "x": [0.5, None],
    }


def test_groups_are_small_and_the_bytes_depend_on_no_threads(tmp_path):
    source = gd.arrays({"x": list(map(bytes, noise((60, 100_000))))})
    for threads in (1, 3):
        gd.export(source, tmp_path / str(threads), to="parquet", shard_size="3.1MB", threads=threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    footers = [pq.read_metadata(path) for path in (tmp_path / "1").glob("*.parquet")]
    assert [footer.num_rows for footer in footers] == [30, 30]
    assert all(footer.row_group(0).num_rows < 20 for footer in footers)


def test_what_parquet_cannot_hold_is_refused_with_a_target_that_can(tmp_path):
    with pytest.raises(ValueError, match=r"parquet cannot hold the field 'z'.*Export to .*npy"):
        gd.export(gd.arrays({"z": np.ones(2, complex)}), tmp_path / "out", to="parquet")
