"""Fields and declarations, through `gd.open` and `select`."""

import pickle

import numpy as np
import PIL.Image
import pytest
from astropy.io import fits

import gpudata as gd
from tests.makers.sources import marks, open_examples, png, read, write_examples, write_fits, write_npy

RGB = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
CORNERS = ["x0", "y0", "x1", "y1"]


def open_array(folder, array, declared=None):
    np.save(folder / "a.npy", array)
    return gd.open(folder, None if declared is None else {"data": declared})


def test_indexing(tmp_path):
    dataset = gd.open(write_npy(tmp_path, {f"{k}.npy": k for k in range(5)}))
    assert repr(dataset) == "<gpudata dataset of 5 samples: 'data': image float32 4x6>"
    assert dataset[-2]["data"][0, 0] == dataset[np.int8(3)]["data"][0, 0] == 3
    for index in (slice(None, None, -2), [4, 2, -5], (4, 2, 0), np.array([4, 2, 0])):
        assert marks(dataset[index]) == [4, 2, 0]
    assert marks(dataset[np.arange(5) > 1][1:]) == [3, 4]
    assert len(dataset[[]]) == 0
    for wrong in (5, -6, [5], [[0]], [True]):
        with pytest.raises(IndexError):
            dataset[wrong]


def test_datasets_pickle(tmp_path):
    frames = gd.open(write_fits(tmp_path, [{"K": k} for k in range(4)]))
    dataset = gd.windows(gd.concat([gd.join({"a": frames, "b": frames}).where("a.K > 0")] * 2), 2)
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(dataset))), list(dataset))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [("b", {"b": 2}), (["b", "a"], {"b": 2, "a": 1}), ({"a": "b", "b": "a", "c": "a"}, {"a": 2, "b": 1, "c": 1})],
)
def test_choosing_and_renaming(tmp_path, fields, expected):
    for dataset in (open_examples(tmp_path, [{"a": 1, "b": 2}], fields), gd.open(tmp_path).select(fields)):
        assert list(dataset[0].items()) == list(expected.items())


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"y": "lable"}, ValueError, "Did you mean 'label'"),
        ({"picture": "x"}, ValueError, "swapped, write {'x': 'picture'}"),
        ([], ValueError, "Choose from: "),
        ({"y": 3}, TypeError, "must be a feature's name"),
        ({"y": gd.Image}, TypeError, "must be a feature's name"),
        ({"y": gd.Image("label")}, ValueError, "cannot be an image"),
        ({"y": gd.Image("picture", axes="CHW")}, ValueError, "layout="),
        ({"y": gd.Value("picture", shape=(2,))}, ValueError, "needs a dtype"),
        ({"y": gd.Value("picture", dtype=str)}, ValueError, "one of numbers"),
        ({"y": gd.Value("label", default=0.5)}, ValueError, "does not fit int64"),
        ({"y": gd.Boxes("picture", normalized=False)}, ValueError, "take numbers"),
        ({"y": gd.Boxes("box", normalized=True)}, ValueError, "need their image"),
        ({"y": gd.Boxes("box", normalized=False, labels="label")}, ValueError, "not there"),
        ({"y": gd.Boxes(["box", "box", "box", "bx"], normalized=False)}, ValueError, "Did you mean 'box'"),
    ],
)
def test_wrong_declarations(tmp_path, fields, error, message):
    with pytest.raises(error, match=message):
        open_examples(tmp_path, [{"picture": png(RGB), "label": 1, "box": [0.0, 0, 1, 1]}], fields)


def test_shards_of_several_splits_mix_in_silence_only_when_listed(tmp_path):
    for name in ("coco_train.record-0", "coco_val.record-0", "latest-0"):
        write_examples(tmp_path / name, [{"label": 1}])
    with pytest.warns(gd.DataWarning, match="has train and val shards"):
        assert len(gd.open(tmp_path)) == 3
    assert len(gd.open([tmp_path / "*train*", tmp_path / "*val*"])) == 2


def test_wrong_options(tmp_path):
    with pytest.raises(ValueError, match='"raise" or "skip"'):
        gd.open(tmp_path, on_error="ignore")


def test_what_is_missing_is_none_or_its_default(tmp_path):
    examples = [{"picture": png(RGB), "n": 5, "pair": [1.0, 2.0], "s": b"a", "b": [0.0, 0, 1, 1]}, {"other": 1}]
    names = {name: name for name in examples[0]}
    assert open_examples(tmp_path, examples, names)[1] == dict.fromkeys(names)
    assert (
        open_examples(tmp_path, examples, {"picture": "picture", "b": gd.Boxes(normalized=True)})[1]["picture"] is None
    )
    defaults = {"n": gd.Value(default=-1), "pair": gd.Value(default=0), "s": gd.Value(default=b"")}
    np.testing.assert_equal(
        read(open_examples(tmp_path, examples, defaults)),
        [{"n": 5, "pair": [1, 2], "s": b"a"}, {"n": -1, "pair": [0, 0], "s": b""}],
    )
    with pytest.raises(gd.DataError, match=r"record 1.*missing"):
        read(open_examples(tmp_path, examples, "picture"))


def test_a_default_for_a_feature_that_nobody_has(tmp_path):
    with pytest.warns(gd.DataWarning, match="every sample goes without") as caught:
        dataset = open_examples(tmp_path, [{"a": 1}] * 2, {"w": gd.Value("weight", dtype="float32", default=1)})
    assert caught[0].filename.endswith("sources.py")
    assert [(sample["w"], sample["w"].dtype) for sample in read(dataset)] == [(1, np.float32)] * 2


def test_a_default_is_not_shared():
    dataset = gd.arrays({"x": [[1, 2], [3], None]}, {"x": gd.Value(default=[0])})
    read(dataset)[2]["x"][:] = 9
    assert dataset[2]["x"].tolist() == [0]


@pytest.mark.parametrize(
    ("stored", "declared", "expected"),
    [
        (np.arange(6), gd.Value(dtype="uint8", shape=(2, -1)), np.arange(6, dtype="uint8").reshape(2, 3)),
        (7, gd.Value(shape=(1,)), np.array([7])),
        (np.arange(4, dtype=">i2").tobytes(), gd.Value(dtype=">i2"), np.arange(4, dtype="i2")),
        (np.float32(1.5).tobytes(), gd.Value(dtype="f4", shape=()), np.float32(1.5)),
        (RGB.tobytes(), gd.Image(dtype="uint8", shape=(6, 8, 3)), RGB),
        (RGB.tobytes(), gd.Image(dtype="uint8", shape=(-1, 8, 3)), RGB),
        (RGB[..., 0], gd.Mask(dtype="uint8", shape=(6, 8)), RGB[..., 0]),
        (png(RGB), gd.Image(), RGB),
        (png(RGB[..., 0]), gd.Image(), RGB[..., :1].repeat(3, 2)),
        (png(RGB[..., 0], palette=True), gd.Mask(), RGB[..., 0]),
        (png(RGB[..., 0].astype("uint16") * 300), gd.Image(), RGB[..., :1].astype("uint16") * 300),
    ],
    ids=range(11),
)
def test_declarations_at_opening_or_later(tmp_path, stored, declared, expected):
    for dataset in (
        open_examples(tmp_path, [{"x": stored}] * 2, {"y": declared}),
        gd.open(tmp_path).select({"y": declared}),
    ):
        field = dataset.fields["y"]
        assert field.dtype == expected.dtype
        assert all(length in (None, true) for length, true in zip(field.shape, expected.shape, strict=True))
        for sample in (dataset[0], *read(dataset)):
            np.testing.assert_array_equal(sample["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("sound", "odd", "declared", "message"),
    [
        (1, 300, gd.Value(dtype="uint8"), "value 300, which uint8 cannot hold"),
        (1.0, 0.5, gd.Value(dtype="int32"), "value 0.5"),
        (1.0, 1e9, gd.Value(dtype="float16"), "float16 cannot hold"),
        ([1, 2], [1, 2, 3], gd.Value(shape=(2,)), "3 values"),
        (b"1234", b"123", gd.Value(dtype="float32"), "3 bytes"),
        (b"1234", b"12345", gd.Image(dtype="uint8", shape=(2, 2)), "5 values"),
        (png(RGB), b"no picture", gd.Image(), ""),
        ([0.0, 0, 1, 1], [0.0, 0, 1], gd.Boxes(normalized=False), "3 coordinates"),
        ([0.0, 0, 1, 1], [5.0, 0, 1, 1], gd.Boxes(normalized=False), "ends before it starts"),
    ],
    ids=range(9),
)
def test_a_record_that_does_not_fit_is_named(tmp_path, sound, odd, declared, message):
    dataset = open_examples(tmp_path, [{"x": sound}, {"x": sound}, {"x": odd}], {"y": declared})
    with pytest.raises(gd.DataError, match=f"a.tfrecord, record 2: .*{message}"):
        read(dataset, [0, 2, 1])


def test_header_text_is_no_number(tmp_path):
    dataset = gd.open(write_fits(tmp_path, [{"X": 2.5}, {"X": "MISSING"}]), {"x": gd.Value("header/X", dtype="f4")})
    assert dataset[0] == {"x": 2.5}
    with pytest.raises(gd.DataError, match=r"001.fits.*'MISSING'"):
        dataset[1]


def test_a_picture_of_another_depth_reads_alone_but_joins_no_batch():
    deep = RGB[..., 0].astype("uint16") * 300
    dataset = gd.arrays({"x": [None, png(RGB), png(deep)]}, {"x": gd.Image()})
    np.testing.assert_array_equal(dataset[2]["x"], deep[..., np.newaxis], strict=True)
    for batch in (dataset[2:], gd.concat([dataset[1:2], dataset[2:]])):
        with pytest.raises(gd.DataError, match=r"sample 2.*uint16"):
            read(batch)


def test_pictures_as_bytes_and_turned_by_exif(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a.png").write_bytes(encoded := png(RGB, exif=exif))
    fields = {"raw": gd.Value("image"), "plain": "image", "turned": gd.Image("image", exif=True)}
    for dataset in (gd.open(tmp_path, fields), gd.open(tmp_path).select(fields).select(list(fields))):
        assert [dataset.fields[name].shape for name in ("plain", "turned")] == [(6, 8, 3), (None, None, 3)]
        np.testing.assert_equal(dataset[0], {"raw": encoded, "plain": RGB, "turned": np.rot90(RGB, -1)})


@pytest.mark.parametrize(
    ("shape", "declared", "described"),
    [
        ((5,), None, ("value", None, None)),
        ((5, 6), None, ("image", "HW", None)),
        ((5, 6, 3), None, ("image", "HWC", None)),
        ((3, 5, 6), None, ("image", "CHW", None)),
        ((5, 6, 7), None, ("image", None, None)),
        ((5, 6, 7), gd.Image(axes="HWC"), ("image", "HWC", None)),
        ((5, 6, 3), gd.Mask(axes="CHW"), ("mask", "CHW", None)),
        ((2, 3, 5, 6), gd.Image(axes="TCHW"), ("image", "CHW", 2)),
        ((2, 5, 6), gd.Image(axes="THW"), ("image", "HW", 2)),
        ((2, 5, 6, 3), gd.Image(axes="THWC"), ("image", "HWC", 2)),
        ((5, 6), gd.Value(), ("value", None, None)),
    ],
)
def test_axes(tmp_path, shape, declared, described):
    array = np.arange(np.prod(shape), dtype=">i4").reshape(shape)
    opened = open_array(tmp_path, array, declared)
    for dataset in (opened, opened.select("data"), gd.open(tmp_path).select({"data": declared or "data"})):
        field = dataset.fields["data"]
        assert (field.kind, field.axes, field.frames, field.shape) == (*described, shape)
        np.testing.assert_array_equal(dataset[0]["data"], array.astype("i4"), strict=True)


@pytest.mark.parametrize("axes", ["HW", "WHC", "HCW"])
def test_axes_that_do_not_fit(tmp_path, axes):
    with pytest.raises(ValueError, match="H right before W"):
        open_array(tmp_path, np.zeros((5, 6, 7)), gd.Image(axes=axes))


@pytest.mark.parametrize(
    ("format", "stored"),
    [("xyxy", [2, 1, 6, 4]), ("yxyx", [1, 2, 4, 6]), ("xywh", [2, 1, 4, 3]), ("cxcywh", [4, 2.5, 4, 3])],
)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("feature", ["all", CORNERS])
def test_boxes_come_as_corners_in_pixels(tmp_path, format, stored, normalized, feature):
    box = np.array(stored, float) / (([6, 8] if format == "yxyx" else [8, 6]) * 2 if normalized else 1)
    examples = [
        {"image": png(RGB), "all": np.tile(box, count), **dict(zip(CORNERS, np.tile(box, (count, 1)).T, strict=True))}
        for count in (2, 0, 1)
    ]
    fields = {"boxes": gd.Boxes(feature, normalized=normalized, format=format), "image": "image"}
    dataset = open_examples(tmp_path, [*examples, {"image": png(RGB)}], fields)
    assert dataset.fields["boxes"].of == "image"
    for sample, count in zip(read(dataset.select("boxes")), (2, 0, 1, 0), strict=True):
        np.testing.assert_allclose(sample["boxes"], np.tile(np.float32([2, 1, 6, 4]), (count, 1)), 1e-6, strict=True)


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
@pytest.mark.parametrize("stored", [{}, {"b": np.empty(0), "l": np.empty(0, int)}, {"b": None, "l": None}])
def test_no_boxes_at_all(tmp_path, stored):
    fields = {"image": "image", "boxes": gd.Boxes("b", normalized=True, labels="labels"), "labels": "l"}
    sample = open_examples(tmp_path, [{"image": png(RGB), **stored}], fields)[0]
    assert sample["boxes"].shape == (0, 4)
    assert sample["labels"] is None or len(sample["labels"]) == 0


def test_boxes_of_frames_and_from_their_own_files(tmp_path):
    clips = gd.arrays({"x": [np.zeros((2, 6, width, 3)) for width in (8, 10)]}, {"x": gd.Image(axes="THWC")})
    for k in range(2):
        np.save(tmp_path / f"{k}.npy", np.float32([[0, 0, 1, 1]] * (k + 1)))
    joined = gd.join({"clip": clips, "b": tmp_path}, on="position").select(
        {"clip": "clip", "b": gd.Boxes(normalized=True)}
    )
    assert [sample["b"].tolist() for sample in read(joined)] == [[[0, 0, 8, 6]], [[0, 0, 10, 6]] * 2]


def test_boxes_that_would_be_misread():
    stored = {"i": np.zeros((1, 9, 9)), "j": np.zeros((1, 5, 5)), "b": [[[0, 0, 8, 8]]], "five": np.zeros((1, 4, 5))}
    with pytest.raises(gd.DataError, match="normalized=False"):
        gd.arrays(stored, {"i": gd.Image(), "b": gd.Boxes(normalized=True)})[0]
    with pytest.raises(gd.DataError, match=r"shape \(4, 5\)"):
        gd.arrays(stored, {"five": gd.Boxes(normalized=False)})[0]
    with pytest.raises(ValueError, match="in the pixels of 'i'"):
        gd.arrays(stored, {"i": gd.Image(), "j": gd.Image(), "b": gd.Boxes(normalized=False)}).select(["j", "b"])


def test_arguments_of_a_nearly_right_type(tmp_path):
    fits.writeto(tmp_path / "a.fits", np.ones((2, 3), np.float32))
    dataset = gd.open(tmp_path, hdu=np.int64(0))
    assert dataset[0]["data"].shape == (2, 3)
    with pytest.raises(TypeError, match=r"ds.select\('data'\)"):
        dataset["data"]
    with pytest.raises(TypeError, match=r"classes=\['cat'\]"):
        gd.open(tmp_path, classes="cat")


@pytest.mark.parametrize(
    ("feature", "advice"),
    [
        ("images", "Choose from: test/images, train/images."),
        ("z", "Did you mean 'train/meta/z'?"),
        ("train/meta", "It is a group, whose members each need a field. Choose from: train/meta/site, train/meta/z."),
        ("train/imagse", "Did you mean 'train/images'?"),
    ],
)
def test_a_wrong_name_among_groups_gets_all_that_it_may_mean(feature, advice):
    dataset = gd.arrays({name: [1, 2] for name in ("test/images", "train/images", "train/meta/site", "train/meta/z")})
    with pytest.raises(ValueError, match="there is no feature") as caught:
        dataset.select({"x": feature})
    assert str(caught.value).endswith(advice)


def test_an_empty_list_of_classes_is_refused():
    with pytest.raises(ValueError, match="empty list"):
        gd.arrays({"label": ["cat", "dog"]}, {"label": gd.Value(classes=[])})


def test_strings_in_memory_are_called_text():
    dataset = gd.arrays({"list": [None, "a"], "array": np.array(["a", "b"]), "raw": [b"a", b"b"]})
    assert [field.dtype_name for field in dataset.fields.values()] == ["text", "text", "bytes"]
