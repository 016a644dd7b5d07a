import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from indexers.base.errors import DataError, DataWarning
from indexers.contract import Options
from indexers.formats.registry import chosen_files
from indexers.index.opening import open_table
from tests.makers.shards import column, dict_node, sequence_node, table_of, tensor_node, values
from tests.makers.tfrecord import example, write_shard


def shards_of_split(paths, split):
    return chosen_files(paths, Options({"split": split}))


def prepare(folder, splits, **members):
    """`splits` maps a name to its records. Gives the shards."""
    info = {"splits": [{"name": name, "shardLengths": [str(len(records))]} for name, records in splits.items()]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(dict_node(**members)))
    return [
        str(write_shard(folder / f"my_data-{name}.tfrecord-00000-of-00001", map(example, records)))
        for name, records in splits.items()
    ]


def test_a_split_is_chosen_by_name(tmp_path):
    paths = prepare(tmp_path, {"train": [{"x": 1}], "extra-train": [{"x": 2}]})
    assert values(open_table(tmp_path, Options({"split": "extra-train"})).table, "x") == [2]
    assert shards_of_split(paths, "train") == shards_of_split(paths[:1], None) == paths[:1]
    with pytest.raises(ValueError, match=r"several splits.*'extra-train', 'train'"):
        shards_of_split(paths, None)
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        shards_of_split(paths, "trian")


def test_a_template_changes_the_names(tmp_path):
    splits = [{"name": name, "filepathTemplate": "part[{SHARD_INDEX}].{SPLIT}"} for name in "ab"]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    paths = [str(tmp_path / f"part[00000].{name}") for name in "ab"]
    assert shards_of_split(paths, "b") == paths[1:]


def test_other_files_have_no_splits(tmp_path):
    (tmp_path / "dataset_info.json").write_text('{"splits": {"train": {}}}')
    paths = [str(tmp_path / "x-train.tfrecord-00000-of-00001")]
    assert shards_of_split(paths, None) == paths
    assert shards_of_split(paths, "train") == paths


def test_shapes_dtypes_and_classes_are_as_declared(tmp_path):
    grid = np.arange(4, dtype=np.float64).reshape(2, 2) / 3
    stored = {
        "flag": 1,
        "big": -1,
        "meta/label": 1,
        "steps/xy": [1, 2],
        "steps/say": "go",
        "steps/packed": [zlib.compress(grid.tobytes())] * 3,
        "raw": grid.tobytes(),
    }
    steps = dict_node(
        xy=tensor_node("uint8", 2), say={"text": {}}, packed=tensor_node("float64", 2, 2, encoding="zlib")
    )
    paths = prepare(
        tmp_path,
        {"train": [stored]},
        flag=tensor_node("bool"),
        big=tensor_node("uint64"),
        meta=dict_node(label={"classLabel": {"numClasses": "2"}}),
        steps=sequence_node(steps),
        raw=tensor_node("float64", -1, 2, encoding="bytes"),
    )
    (tmp_path / "meta-label.labels.txt").write_bytes("cat\r\ncafé au lait\r\n".encode())
    table = table_of(*paths)
    assert {
        name: (found.dtype.name, found.shape, values(table, name)[0]) for name, found in table.features.items()
    } == {
        "flag": ("bool", (), True),
        "big": ("uint64", (), 2**64 - 1),
        "meta/label": ("int64", (), 1),
        "steps/xy": ("uint8", (None, 2), [[1, 2]]),
        "steps/say": ("object", (None,), [b"go"]),
        "steps/packed": ("float64", (None, 2, 2), [grid.tolist()] * 3),
        "raw": ("float64", (None, 2), grid.tolist()),
    }
    assert column(table, "steps/xy").dtype == np.uint8
    assert table.features["meta/label"].classes == ("cat", "café au lait")


def png(array):
    Image.fromarray(array).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def image_node(dtype, *dimensions):
    return {"image": tensor_node(dtype, *dimensions)["tensor"]}


def test_images_of_floats_and_with_alpha_keep_their_values(tmp_path):
    depths = [np.random.default_rng(width).normal(size=(8, width, 1)).astype("<f4") for width in (9, 12)]
    stored = [{"depth": png(depth.view(np.uint8)), "rgba": png(depth.view(np.uint8))} for depth in depths]
    prepare(tmp_path, {"train": stored}, depth=image_node("float32", -1, -1, 1), rgba=image_node("uint8", 8, -1, 4))
    dataset = gd.open(tmp_path)
    np.testing.assert_array_equal(dataset[1]["rgba"], depths[1].view(np.uint8), strict=True)
    with gd.Loader(dataset.select("depth"), [gd.CenterCrop((8, 9))], batch_size=1) as loader:
        np.testing.assert_array_equal(next(iter(loader))["depth"].squeeze(), depths[0].squeeze(), strict=True)


def test_boxes_audio_videos_and_translations_have_their_axes(tmp_path):
    nodes = {
        "objects": sequence_node(dict_node(bbox={"boundingBox": {"bboxFormat": "REL_YXYX"}})),
        "stereo": {"audio": tensor_node("int16", -1, 2, encoding="NONE")["tensor"]},
        "lazy": {"audio": tensor_node("int16", -1, encoding="BYTES")["tensor"] | {"lazyDecode": True}},
        "clip": {"video": {}},
        "said": {"translation": {"variableLanguagesPerExample": True}},
    }
    stored = {"objects/bbox": [0.0, 0.0, 0.5, 1.0], "stereo": [1, -2, 3, 4], "lazy": b"RIFF", "said/language": "en"}
    table = table_of(*prepare(tmp_path, {"train": [stored | {"clip": png(np.zeros((2, 2), "u1"))}]}, **nodes))
    assert {name: (found.dtype.name, found.shape) for name, found in table.features.items()} == {
        "objects/bbox": ("float32", (None, 4)),
        "stereo": ("int16", (None, 2)),
        "lazy": ("object", ()),
        "clip": ("object", (None,)),
        "said/language": ("object", (None,)),
    }
    assert values(table, "stereo") == [[[1, -2], [3, 4]]]


PLAIN_TENSOR = {"shape": [None, 2], "dtype": "uint16", "encoding": "bytes"}
OLD_TENSOR = {"type": "tfds.Tensor", "content": PLAIN_TENSOR}
MESSAGE = {"features": {"features": tensor_node("uint16", -1, 2, encoding="bytes")}}


@pytest.mark.parametrize(
    "description",
    [
        {"type": "tfds.FeaturesDict", "content": {"features": OLD_TENSOR}},
        {"type": "my.Features", "proto_cls": "tensorflow_datasets.FeaturesDict", "content": json.dumps(MESSAGE)},
        dict_node(features={"pythonClassName": "tfds.Tensor", "jsonFeature": {"json": json.dumps(PLAIN_TENSOR)}}),
        dict_node(
            features={
                "pythonClassName": "tfds.Sequence",
                "jsonFeature": {
                    "json": json.dumps(
                        {"feature": OLD_TENSOR | {"content": PLAIN_TENSOR | {"shape": [2]}}, "length": None}
                    )
                },
            },
            unknown={"pythonClassName": "my.Feature", "jsonFeature": {"json": "[]"}},
        ),
    ],
)
def test_older_descriptions(tmp_path, description):
    paths = prepare(tmp_path, {"train": [{"features": np.uint16([1, 60000]).tobytes()}]})
    (tmp_path / "features.json").write_text(json.dumps(description))
    assert values(table_of(*paths), "features") == [[[1, 60000]]]


@pytest.mark.parametrize(("described", "stem"), [(True, "a-b.c"), (False, "a.b.c"), (False, "a-b-c")])
def test_a_slash_in_a_key_is_a_dot_in_the_name_of_its_labels(tmp_path, described, stem):
    nodes = {"a": dict_node(**{"b/c": {"classLabel": {}}})} if described else {}
    paths = prepare(tmp_path, {"train": [{"a/b/c": 1}]}, **nodes)
    (tmp_path / f"{stem}.labels.txt").write_text("cat\ndog\n")
    assert table_of(*paths).features["a/b/c"].classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("node", "value", "cause"),
    [
        (tensor_node("int64", 2), [1, 2, 3], r"holds 3 values, but features.json gives it shape \(2,\)"),
        (image_node("float32", 2, 2, 1), png(np.zeros((2, 2, 3), "u1")), "cannot be read: .*declared float32"),
        (image_node("float32", 2, 2, 1), png(np.zeros((2, 3, 4), "u1")), r"has shape \(2, 3, 1\), but"),
        (image_node("uint8", 2, 2, 4), png(np.ones((2, 2, 4), "u1"))[:45], "cannot be read"),
        (tensor_node("uint8"), 256, "holds 256, which is no uint8"),
        (tensor_node("int16", 2, encoding="bytes"), b"12345", "holds 5 bytes"),
        (tensor_node("uint8", 2, encoding="zlib"), b"junk", "cannot be decompressed"),
        (tensor_node("uint8", 2, encoding="zlib"), zlib.compress(b"12")[:-1], "cannot be decompressed: .*cut short"),
        (tensor_node("uint8", -1, encoding="zlib"), zlib.compress(bytes(2000)), "expands past the limit"),
    ],
)
def test_a_record_that_breaks_the_declaration_is_named(tmp_path, monkeypatch, node, value, cause):
    monkeypatch.setenv("GPUDATA_MAX_RECORD_BYTES", "1000")
    with pytest.raises(DataError, match=f"record 1: feature 'x' {cause}"):
        column(table_of(*prepare(tmp_path, {"train": [{}, {"x": value}]}, x=node)), "x")


@pytest.mark.parametrize("text", ["{", '{"sequence": {"length": 1}}'])
def test_a_broken_description_is_named(tmp_path, text):
    paths = prepare(tmp_path, {"train": [{"x": 1}]})
    (tmp_path / "features.json").write_text(text)
    with pytest.raises(DataError, match=r"features\.json: is not"):
        table_of(*paths)


def test_a_shard_cut_between_records_is_damage(tmp_path):
    [path] = prepare(tmp_path, {"train": [{"x": 1}] * 3})
    write_shard(path, [example({"x": 1})] * 2)
    with pytest.raises(DataError, match=r'holds 2 records, but dataset_info\.json says 3.*on_error="skip"'):
        gd.open(tmp_path)
    with pytest.warns(DataWarning, match="holds 2 records"):
        assert len(gd.open(tmp_path, on_error="skip")) == 2


def test_a_missing_shard_is_a_warning_where_names_do_not_show_it(tmp_path):
    split = {"name": "train", "shardLengths": ["1", "1"], "filepathTemplate": "{SPLIT}.{SHARD_INDEX}"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": [split]}))
    with pytest.warns(DataWarning, match="should have 2 shards, but the source has 1"):
        shards_of_split([str(tmp_path / "train.00001")], "train")
