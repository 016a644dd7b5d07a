import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import coordinates, dataset_of, magnetogram, noise, one_batch

PICTURES = [coordinates(50 + k, 60) for k in range(6)]
TWO_SIZES = gd.Views({"big": (2, [gd.RandomCrop(16)]), "small": (3, [gd.RandomCrop(8)])})


def labelled(**more):
    fields = {"image": gd.Image(axes="HWC"), "label": "label"} | {name: kind for name, (kind, _) in more.items()}
    columns = {"image": PICTURES, "label": np.arange(6)} | {name: column for name, (_, column) in more.items()}
    return gd.arrays(columns, fields)


def corners(views):
    """Where each view begins, after checking that it is a plain crop."""
    side, found = views.shape[2], views[:, :, 0, 0, :2].astype(int)
    for view, (top, left) in zip(views.reshape(-1, *views.shape[2:]), found.reshape(-1, 2), strict=True):
        np.testing.assert_array_equal(view, PICTURES[-1][top : top + side, left : left + side])
    return found


def test_views_take_the_image_s_place_and_each_has_its_own_draws():
    batch = one_batch(labelled(), [TWO_SIZES])
    assert [(name, array.shape) for name, array in batch.items()] == [
        ("big", (6, 2, 16, 16, 3)),
        ("small", (6, 3, 8, 8, 3)),
        ("label", (6,)),
    ]
    assert len(np.unique(np.hstack([corners(batch["big"]), corners(batch["small"])]).reshape(-1, 2), axis=0)) == 30
    planar = one_batch(labelled(), [TWO_SIZES], layout="NCHW")
    np.testing.assert_array_equal(planar["small"], batch["small"].transpose(0, 1, 4, 2, 3))


def test_ops_before_and_after_apply_to_every_view():
    before, after = [gd.RandomCrop(40), gd.RandomRot90(), gd.RandomErasing(1)], [gd.Normalize(10, 2), gd.OneHot(6)]
    same = gd.Views({"a": (2, [gd.Resize(20)]), "b": (1, [gd.Resize(20)])})
    found, plain = (one_batch(labelled(), [*before, middle, *after]) for middle in (same, gd.Resize(20)))
    for view in (found["a"][:, 0], found["a"][:, 1], found["b"][:, 0]):
        np.testing.assert_array_equal(view, plain["image"])
    np.testing.assert_array_equal(found["label"], np.eye(6))


def test_a_later_random_op_draws_for_each_view_and_fields_narrows_it():
    ops = [gd.Views({"a": (4, []), "b": (2, [])}), gd.RandomCrop(8), gd.Cast("float16", fields=["b", "label"])]
    batch = one_batch(labelled(), ops)
    assert all(len(np.unique(sample, axis=0)) == 4 for sample in corners(batch["a"]))
    assert [array.dtype for array in batch.values()] == [np.uint8, np.float16, np.float16]


def test_a_wrong_name_after_the_views_is_answered_with_theirs():
    with pytest.raises(ValueError, match="Did you mean 'small'"):
        one_batch(labelled(), [TWO_SIZES, gd.Normalize(0, 255, fields="smal")])


def test_each_view_has_its_own_mask_of_valid_values():
    ops = [gd.Views({"v": (4, [gd.RandomCrop(12)])}), gd.FillNaN(1e6, mask=True), gd.RandomRot90()]
    batch = one_batch(dataset_of([magnetogram(16)]), ops)
    np.testing.assert_array_equal(batch["v_valid"], batch["v"] != 1e6)
    assert not batch["v_valid"].all()


def test_views_of_one_name_may_have_different_ops():
    crop = gd.CenterCrop(8)
    views = gd.Views(
        {"v": [(1, [crop]), (2, [crop, gd.RandomInvert(1)]), (1, [gd.CenterCrop(8), gd.RandomVerticalFlip(1)])]}
    )
    plain = one_batch(labelled(), [crop])["image"]
    expected = np.stack([plain, 255 - plain, 255 - plain, plain[:, ::-1]], axis=1)
    np.testing.assert_array_equal(one_batch(labelled(), [views])["v"], expected)


def test_a_later_choice_is_made_for_each_view_and_narrowed_op_by_op():
    views, choice = gd.Views({"a": (9, []), "b": (9, [])}), gd.RandomApply([gd.RandomInvert(1, fields="a")])
    batch = one_batch(dataset_of(np.zeros((1, 2, 2), np.uint8)), [views, choice])
    assert (set(batch["a"].ravel()), set(batch["b"].ravel())) == ({0, 255}, {0})


def test_views_do_not_depend_on_threads_ranks_or_resuming():
    def loader(**options):
        return gd.Loader(labelled(), [TWO_SIZES, gd.RandomHorizontalFlip()], shuffle=True, **options)

    def epoch(loader):
        return np.array([batch["small"] for batch in loader])

    whole = epoch(loader(batch_size=2, threads=1))
    np.testing.assert_array_equal(epoch(loader(batch_size=2, threads=3)), whole)
    np.testing.assert_array_equal(np.hstack([epoch(loader(batch_size=1, shard=(k, 2))) for k in range(2)]), whole)
    first, second = loader(batch_size=2), loader(batch_size=2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(epoch(second), whole[1:])


def test_masks_and_boxes_follow_into_each_view():
    dataset = labelled(
        mask=(gd.Mask(), [picture[..., 2] for picture in PICTURES]),
        boxes=(
            gd.Boxes(normalized=False, labels="classes", max_count=2),
            [np.array([[0, 0, 1, 1], [20, 20, 40, 35]])] * 6,
        ),
        classes=("classes", [np.array([7, 9])] * 6),
    )
    batch = one_batch(dataset, [gd.CenterCrop(50), gd.Views({"v": (3, [gd.RandomCrop(40)])})])
    assert set(batch) == {"v", "v/mask", "v/boxes", "v/classes", "v/boxes_count", "label"}
    np.testing.assert_array_equal(batch["v/mask"], batch["v"][..., 2])
    starts = corners(batch["v"])[..., ::-1]
    assert (batch["v/boxes_count"] == 1).all()
    assert (batch["v/classes"] == [9, -1]).all()
    np.testing.assert_array_equal(batch["v/boxes"][:, :, 0], [20, 20, 40, 35] - np.tile(starts, 2))
    with pytest.raises(ValueError, match="cannot mix the objects in 'v/boxes'"):
        one_batch(dataset, [gd.Views({"v": (3, [gd.RandomCrop(40)])}), gd.CutMix(labels=())])


def test_other_images_stay_unless_fields_takes_them_along():
    dataset = labelled(depth=(gd.Image(), [picture[..., 2] for picture in PICTURES]))
    views = {"v": (2, [gd.RandomCrop(8)])}
    apart = one_batch(dataset, [gd.Views(views, of="depth"), gd.CenterCrop(4)])
    assert (apart["image"].shape, apart["v"].shape) == ((6, 4, 4, 3), (6, 2, 4, 4))
    together = one_batch(dataset, [gd.Views(views, fields=["image", "depth"])])
    np.testing.assert_array_equal(together["v/depth"], together["v"][..., 2])


def test_functions_see_one_view_inside_and_all_of_them_afterwards():
    def inside(sample, rng):
        return sample | {"image": sample["image"][:4] + np.uint8(sample["label"]), "drawn": rng.random()}

    def afterwards(sample, rng):
        return sample | {"v": sample["v"][::-1]}

    plain = one_batch(labelled(), [gd.Views({"v": (3, [gd.RandomCrop(8)])})])
    batch = one_batch(labelled(), [gd.Views({"v": (3, [gd.RandomCrop(8), gd.Map(inside)])}), gd.Map(afterwards)])
    assert list(batch) == ["v", "v/drawn", "label"]
    assert len(set(batch["v/drawn"].ravel())) == 18
    np.testing.assert_array_equal(
        batch["v"], plain["v"][:, ::-1, :4] + np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1, 1)
    )


def test_a_mix_takes_the_same_view_of_another_sample():
    plain, mixed = (one_batch(labelled(), [TWO_SIZES, *more]) for more in ([], [gd.MixUp(num_classes=6)]))
    share = mixed["label"][0, 0]
    for name in ("big", "small"):
        expected = share * plain[name] + (1 - share) * np.roll(plain[name], 1, axis=0)
        np.testing.assert_allclose(mixed[name], expected, atol=1e-4)


def assert_as_without(op, dataset, views, later, **options):
    """An op that changes nothing stands between the views and the later ops."""
    found, expected = (one_batch(dataset, [views, middle, *later], **options) for middle in (op, gd.RandomInvert(0)))
    assert list(found) == list(expected)
    np.testing.assert_equal(found, expected)


SAME = gd.Map(lambda sample, rng: sample)
LATER = [gd.RandomCrop(6), gd.RandomHorizontalFlip(), gd.RandomInvert()]


@pytest.mark.parametrize("layout", [None, "NCHW"])
@pytest.mark.parametrize(
    "op", [SAME, gd.MapBatch(dict), gd.RandomApply([SAME]), gd.CutMix(labels=())], ids=lambda op: op.name
)
def test_views_keep_their_own_draws_after_an_op_that_takes_whole_samples(op, layout):
    views = gd.Views({"a": (5, [gd.CenterCrop(9)]), "b": (2, [gd.CenterCrop(8)])})
    assert_as_without(
        op, labelled(mask=(gd.Mask(), [one[..., 2] for one in PICTURES]))[[0, 0]], views, LATER, layout=layout
    )


@pytest.mark.parametrize("op", [SAME, gd.CutMix(labels=())], ids=lambda op: op.name)
@pytest.mark.parametrize("axes", ["THWC", "DHWC"])
def test_so_do_views_of_frames_and_of_volumes(op, axes):
    dataset = gd.arrays({"x": noise((1, 5, 9, 9, 2))}, {"x": gd.Image(axes=axes)})
    assert_as_without(op, dataset, gd.Views({"v": (4, [])}), LATER, layout="NCHW")


def test_and_views_whose_image_has_another_name_by_then():
    twins = labelled().select({"a": "image", "b": "image"})
    views = gd.Views({"v": (4, [gd.CenterCrop(9), gd.Stack(["a", "b"], into="both")])}, fields=["a", "b"])
    assert_as_without(SAME, twins, views, [gd.RandomCrop(4)])


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("op", [SAME, gd.MapBatch(dict)], ids=lambda op: op.name)
def test_objects_follow_their_views_after_a_function(op, ragged):
    dataset = labelled(
        boxes=(
            gd.Boxes(normalized=False, labels="classes", max_count=2),
            [np.array([[0, 0, 9, 9], [9, 9, 40, 35]])] * 6,
        ),
        classes=("classes", [np.array([7, 9])] * 6),
        masks=(gd.Mask(per="boxes"), [np.moveaxis(picture[..., 1:], 2, 0) for picture in PICTURES]),
        points=(gd.KeyPoints(per="boxes"), [np.array([[[5, 5, 2]], [[20, 25, 2]]])] * 6),
    )
    assert_as_without(op, dataset, gd.Views({"v": (3, [gd.RandomCrop(40)])}), LATER, ragged=ragged)


def test_a_function_may_drop_views_and_add_a_mask_that_follows_them():
    def edges(sample, rng):
        return {"v": sample["v"][1:], "edges": sample["v"][1:, ..., 2]}

    ops = [gd.Views({"v": (5, [gd.CenterCrop(30)])}), gd.Map(edges, declare={"edges": gd.Mask(axes="THW")})]
    batch = one_batch(labelled(), [*ops, gd.RandomCrop(4)])
    assert all(len(np.unique(sample, axis=0)) == 4 for sample in corners(batch["v"]))
    np.testing.assert_array_equal(batch["edges"], batch["v"][..., 2])


def test_a_function_may_make_one_image_of_the_views():
    ops = [gd.Views({"v": (2, [gd.CenterCrop(8)])}), gd.Map(lambda sample, rng: {"v": sample["v"][0]})]
    np.testing.assert_array_equal(
        one_batch(labelled(), [*ops, gd.CenterCrop(4)])["v"], one_batch(labelled(), [gd.CenterCrop(4)])["image"]
    )


def test_or_declare_them_to_be_channels():
    views = gd.Views({"v": (2, [gd.RandomCrop(8)])})
    grey, as_channels = dataset_of(noise((3, 12, 12))), gd.Map(SAME.fn, declare={"v": gd.Image(axes="CHW")})
    found = one_batch(grey, [views, as_channels, gd.CenterCrop(4)], layout="NHWC")["v"]
    np.testing.assert_array_equal(found, np.moveaxis(one_batch(grey, [views, gd.CenterCrop(4)])["v"], 1, 3))


def test_views_see_the_other_values_as_they_are_now():
    four = gd.Map(lambda sample, rng: {"label": 4}, fields="label")
    ops = [gd.Views({"v": (2, [gd.CenterCrop(4)])}), four]
    batch = one_batch(labelled(), [*ops, gd.DivideBy("label")])
    assert list(batch) == ["v", "label"]
    np.testing.assert_array_equal(batch["v"], one_batch(labelled(), ops)["v"] / 4)


def test_a_choice_that_would_share_draws_among_views_is_refused():
    with pytest.raises(ValueError, match="Put RandomInvert in a choice of its own"):
        one_batch(labelled(), [TWO_SIZES, gd.RandomApply([SAME, gd.RandomInvert()])])


@pytest.mark.parametrize("layout", [None, "NCHW"])
@pytest.mark.parametrize("axes", ["THWC", "DHWC"])
def test_views_of_frames_and_of_volumes(axes, layout):
    dataset = gd.arrays({"x": noise((3, 5, 9, 9, 2))}, {"x": gd.Image(axes=axes)})
    found = one_batch(dataset, [gd.Views({"v": (2, [gd.CenterCrop(5)])})], layout=layout)["v"]
    expected = one_batch(dataset, [gd.CenterCrop(5)], layout=layout)["x"]
    np.testing.assert_array_equal(found, np.stack([expected] * 2, axis=1))


def test_samples_may_differ_in_size_but_not_the_views_of_one():
    found = one_batch(labelled(), [gd.Views({"v": (2, [])})], ragged=["v"])["v"]
    for views, picture in zip(found, PICTURES, strict=True):
        np.testing.assert_array_equal(views, [picture] * 2)
    with pytest.raises(gd.DataError, match=r"ragged=\['v'\]"):
        one_batch(labelled(), [gd.Views({"v": (2, [])})])
    with pytest.raises(ValueError, match=r"of one sample are \d\dx\d\d and \d\dx\d\d"):
        one_batch(labelled(), [gd.Views({"v": (9, [gd.RandomRot90()])})], ragged=True)


@pytest.mark.parametrize("to", ["npy", "tfrecord"])
def test_views_are_exported_and_read_back(tmp_path, to):
    gd.export(labelled(), tmp_path / "out", [TWO_SIZES], to=to)
    found, expected = (
        one_batch(gd.open(tmp_path / "out"), layout="NCHW"),
        one_batch(labelled(), [TWO_SIZES], layout="NCHW"),
    )
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name])


def test_spec_and_output_know_the_views():
    with gd.Loader(labelled(), [TWO_SIZES], batch_size=2, output=({"x": "small"}, "label")) as loader:
        assert loader.spec[0]["x"].shape == (None, 3, 8, 8, 3)
    with pytest.raises(ValueError, match="output names the field 'image', which is not there"):
        gd.Loader(labelled(), [TWO_SIZES], batch_size=2, output="image")


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({}, "give names"),
        ([(2, [])], "give names"),
        ({"a": [gd.RandomCrop(4)]}, r"must be \(count, ops\)"),
        ({"a": [gd.RandomCrop(4), gd.RandomCrop(2)]}, r"must be \(count, ops\)"),
        ({"a": (0, [])}, "count of 'a'"),
        ({"a": (2, [gd.RandomCrop])}, "is no op"),
        ({"a": (2, [TWO_SIZES])}, "of their own"),
        ({"a": (2, [gd.RandomCrop(4, patches=2)])}, "patches"),
        ({"a": (2, [gd.MixUp()])}, "after the views"),
        ({"a": [(1, [gd.MapBatch(dict)]), (1, [])]}, "all views of 'a' at once"),
        ({"label": (2, [])}, "named 'label' already"),
    ],
)
def test_wrong_views_are_refused(views, message):
    with pytest.raises(ValueError, match=message):
        gd.Loader(labelled(), [gd.Views(views)], batch_size=2)


def test_views_may_take_the_name_of_their_image():
    assert one_batch(dataset_of(PICTURES), [gd.Views({"image": (2, gd.CenterCrop(4))})])["image"].shape == (
        6,
        2,
        4,
        4,
        3,
    )
