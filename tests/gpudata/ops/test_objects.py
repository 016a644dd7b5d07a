"""Instance masks and keypoints follow their image, and leave with their box."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.objects import BOXES, SCENES, assert_objects_agree, scene, scenes
from tests.makers.sources import open_examples, png


def same(sample, rng):
    return sample


STEPS = [
    gd.RandomCrop(16, pad_if_needed=True),
    gd.RandomCrop(20, pad_if_needed=True, fields="image"),
    gd.RandomHorizontalFlip(),
    gd.RandomRot90(),
    gd.Pad((1, 2, 3, 4), fill=9, mask_fill=255),
    gd.RandomAffine(0, translate=(0.4, 0.4)),
    gd.RandomZoomOut(side_range=(1, 2)),
    gd.RandomIoUCrop(),
    gd.SanitizeBoundingBoxes(4),
    gd.PadBatch(8),
    gd.RandomApply([gd.RandomIoUCrop(), gd.RandomVerticalFlip(1)]),
    gd.RandomChoice([gd.RandomZoomOut(p=1), gd.SanitizeBoundingBoxes(7), gd.CenterCrop(14)]),
    gd.Map(same),
    gd.Map(same, fields="masks"),
    gd.Map(same, fields="points"),
    gd.Map(same, fields="boxes"),
    gd.MapBatch(lambda batch: batch),
]


@settings(max_examples=50)
@given(st.lists(st.sampled_from(STEPS), max_size=5), st.integers(0, 999))
def test_objects_stay_together(ops, seed):
    assert_objects_agree(one_batch(scenes(), ops, seed=seed, ragged=True))


@pytest.mark.parametrize("layout", [None, "NCHW", "NHWC"])
@pytest.mark.parametrize("after", [[], [gd.MapBatch(lambda batch: batch), gd.Pad(0)]])
def test_they_are_padded_like_their_boxes(layout, after):
    ops = [gd.CenterCrop((30, 16)), *after]
    padded, lists = one_batch(scenes(), ops, layout=layout), one_batch(scenes(), ops, ragged=True)
    assert padded["boxes_count"].tolist() == [2, 0, 0, 2]
    assert (padded["masks"].shape, padded["points"].shape) == ((4, 4, 30, 16), (4, 4, 2, 3))
    for name in ("boxes", "masks", "points"):
        for rows, own in zip(padded[name], lists[name], strict=True):
            np.testing.assert_array_equal(rows[: len(own)], own)
            assert not rows[len(own) :].any()


def test_only_what_ragged_names_comes_as_lists_and_those_have_no_limit():
    batch = one_batch(scenes(), ragged=["boxes", "masks"])
    assert [len(boxes) for boxes in batch["boxes"]] == [len(masks) for masks in batch["masks"]] == [3, 0, 1, 2]
    assert batch["labels"].shape == (4, 4)
    assert len(one_batch(scenes([BOXES * 2]), ragged=True)["masks"][0]) == 6
    with pytest.raises(gd.DataError, match="room for 4"):
        one_batch(scenes([BOXES * 2]), ragged=["boxes", "labels", "points"])


def test_a_mask_among_the_labels_has_a_plane_for_each_box():
    boxes = gd.Boxes(normalized=False, labels=("labels", "masks"))
    assert_objects_agree(one_batch(scenes(boxes=boxes, masks=gd.Mask(axes="CHW")), [gd.CenterCrop(12)], ragged=True))
    with pytest.raises(ValueError, match=r"gd.Mask\(per='boxes'\)"):
        scenes(boxes=boxes, masks=gd.Image(axes="CHW"))


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ([gd.RandomHorizontalFlip(1)], [[30.5, 8.5, 2], [37.5, 3.5, 2]]),
        ([gd.RandomVerticalFlip(1)], [[9.5, 21.5, 2], [2.5, 26.5, 2]]),
        ([gd.RandomHorizontalFlip(1), gd.RandomVerticalFlip(1)], [[37.5, 26.5, 2], [30.5, 21.5, 2]]),
        ([gd.Resize((60, 20))], [[1.25, 7, 2], [4.75, 17, 2]]),
        ([gd.CenterCrop(30), gd.Pad(5)], [[0, 0, 0], [9.5, 13.5, 2]]),
    ],
)
def test_points_trade_places_in_a_mirror_and_stay_hidden_once_cropped(ops, expected):
    dataset = scenes([BOXES], points=gd.KeyPoints(flip_pairs=[(0, 1), (1, 0)]))
    np.testing.assert_allclose(one_batch(dataset, ops)["points"][0, 0], expected)


def test_points_without_a_visibility_may_lie_outside():
    sample = scene(BOXES) | {"points": scene(BOXES)["points"][..., :2]}
    fields = {"image": gd.Image(), "boxes": gd.Boxes(normalized=False), "points": gd.KeyPoints()}
    points = one_batch(gd.source([sample], fields), [gd.CenterCrop(30)])["points"]
    assert points[0, 0].tolist() == [[-2.5, 3.5], [4.5, 8.5]]


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("way", ["source", "cache", "concat", "Map"])
def test_masks_without_boxes_may_differ_in_their_planes(way, batch_size):
    fields, ops = {"image": gd.Image(), "masks": gd.Mask(axes="CHW")}, [gd.CenterCrop(16)]
    dataset = gd.source([scene(boxes) for boxes in SCENES], fields)
    if way == "Map":
        dataset = scenes(masks=gd.Value()).select(["image", "masks"])
        ops.insert(0, gd.Map(same, declare={"masks": fields["masks"]}))
    dataset = dataset.cache("1MB") if way == "cache" else gd.concat([dataset[:1], dataset[1:]])
    with gd.Loader(dataset, ops, batch_size=batch_size, ragged=["masks"]) as loader:
        found = [masks for batch in loader for masks in batch["masks"]]
    for masks, boxes in zip(found, SCENES, strict=True):
        np.testing.assert_array_equal(masks, scene(boxes)["masks"][:, 7:23, 12:28])
    with pytest.raises(gd.DataError, match=r"\(0, 16, 16\).*ragged=\['masks'\]"):
        one_batch(dataset, ops)


def test_a_map_may_draw_the_masks():
    def draw(sample, rng):
        return {"masks": scene(SCENES[0][: len(sample["labels"])])["masks"]}

    dataset = scenes([BOXES, [], BOXES[:1]]).select(["image", "boxes", "labels", "points"])
    keep = gd.Map(
        lambda sample, rng: sample | draw(sample, rng), fields="labels", declare={"masks": gd.Mask(per="boxes")}
    )
    assert_objects_agree(one_batch(dataset, [keep, gd.CenterCrop(12)], ragged=True))


def test_they_keep_their_boxes_through_other_datasets():
    renamed = scenes().select({"i": "image", "b": "boxes", "l": "labels", "m": "masks", "p": "points"})
    joined = gd.join(
        {"a": gd.concat([renamed[2:], renamed[:2]]).cache("1MB"), "b": gd.synthetic(count=4)}, on="position"
    )
    back = joined.select({"image": "a/i", "boxes": "a/b", "labels": "a/l", "masks": "a/m", "points": "a/p"})
    for _ in range(2):
        assert_objects_agree(one_batch(back, [gd.RandomCrop(12)], ragged=True))
    assert_objects_agree(one_batch(scenes(), [gd.RandomCrop(12, patches=2)], ragged=True))
    assert_objects_agree(one_batch(scenes(), [gd.RandomCrop(12)], ragged=True, repeats=2))


def test_they_follow_into_each_view():
    batch = one_batch(scenes(), [gd.Views({"v": (2, [gd.RandomCrop(12)])})], ragged=True)
    names = {"image": "v"} | {name: f"v/{name}" for name in ("boxes", "labels", "masks", "points", "boxes_count")}
    for row in range(len(SCENES)):
        assert_objects_agree({name: batch[public][row] for name, public in names.items()})
    assert one_batch(scenes(), [gd.Views({"v": (2, [gd.RandomCrop(12)])})])["v/masks"].shape == (4, 2, 4, 12, 12)


def test_records_of_the_object_detection_api(tmp_path):
    def record(boxes):
        sample = scene(boxes)
        shares = sample["points"][..., :2] / (40, 30)
        return {
            "image": png(sample["image"]),
            "corners": sample["boxes"].ravel().tolist(),
            "labels": sample["labels"].tolist(),
            "masks": [png(mask) for mask in sample["masks"]],
            "x": shares[..., 0].ravel().tolist(),
            "y": shares[..., 1].ravel().tolist(),
            "seen": [2] * shares[..., 0].size,
        }

    fields = {
        "image": "image",
        "boxes": gd.Boxes("corners", normalized=False, labels="labels"),
        "labels": "labels",
        "masks": gd.Mask(per="boxes"),
        "points": gd.KeyPoints(["x", "y", "seen"], normalized=True, shape=(2, 3)),
    }
    dataset = open_examples(tmp_path, [record(boxes) for boxes in SCENES], fields)
    assert dataset[1]["masks"].shape == (0, 30, 40)
    np.testing.assert_array_equal(dataset[0]["masks"], scene(BOXES)["masks"])
    assert_objects_agree(one_batch(dataset, [gd.CenterCrop(24)], ragged=True))


@pytest.mark.parametrize("name", ["masks", "points"])
def test_a_missing_entry_is_an_error(name):
    dataset = gd.source([scene(BOXES), scene(BOXES) | {name: scene(BOXES[1:])[name]}], scenes().declarations)
    with pytest.raises(gd.DataError, match=f"sample 1.*'{name}' has 2 entries for the 3 boxes"):
        one_batch(dataset)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: scenes(masks=gd.Mask(per="box")), "'box', which are not there"),
        (lambda: scenes().select(["image", "points"]), "'boxes', which are not there"),
        (lambda: scenes(points=gd.KeyPoints(flip_pairs=[(0, 2)])), "0 to 1"),
        (lambda: scenes(points=gd.KeyPoints("boxes")), "shape="),
        (lambda: gd.KeyPoints(flip_pairs=[1, 2]), "pairs"),
        (
            lambda: one_batch(scenes(), [gd.Map(lambda s, _: {"image": s["image"], "points": s["points"]}), gd.Pad(1)]),
            "gone",
        ),
    ],
)
def test_wrong_uses(use, words):
    with pytest.raises(ValueError, match=words):
        use()


@pytest.mark.parametrize("policy", [gd.TrivialAugmentWide(), gd.RandAugment(1, 20)])
def test_the_geometry_of_a_policy_moves_them(policy):
    points = np.array([[[20.5, 15.5, 2], [15.5, 12.5, 2]]])  # well inside the mask, which hence stays under them
    dataset = gd.source([scene([[12, 9, 28, 21]]) | {"points": points}] * 60, scenes().declarations)
    batch = one_batch(dataset, [policy], ragged=True)
    assert len({boxes.tobytes() for boxes in batch["boxes"]}) > 5
    for boxes, masks, points in zip(batch["boxes"], batch["masks"], batch["points"], strict=True):
        for (x0, y0, x1, y1), mask, own in zip(boxes, masks, points, strict=True):
            ys, xs = np.nonzero(mask)
            assert (np.abs(xs + 0.5 - (x0 + x1) / 2) <= (x1 - x0) / 2 + 1e-3).all()
            assert (np.abs(ys + 0.5 - (y0 + y1) / 2) <= (y1 - y0) / 2 + 1e-3).all()
            assert all(mask[int(y), int(x)] for x, y, visibility in own if visibility)
