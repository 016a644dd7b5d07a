import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.sources import open_examples, png

BOXES = [[2, 3, 10, 9], [20, 14, 38, 28], [12, 0, 18, 30]]


def scenes(boxes_by_sample, max_count=4):
    """Each box is painted into a 30x40 mask with its label."""
    masks = np.zeros((len(boxes_by_sample), 30, 40), np.uint8)
    for mask, boxes in zip(masks, boxes_by_sample, strict=True):
        for label, (x0, y0, x1, y1) in enumerate(boxes, 1):
            mask[y0:y1, x0:x1] = label
    columns = {
        "image": masks,
        "boxes": [np.array(boxes, np.float32).reshape(-1, 4) for boxes in boxes_by_sample],
        "labels": [np.arange(1, len(boxes) + 1) for boxes in boxes_by_sample],
    }
    boxes = gd.Boxes(normalized=False, labels="labels", max_count=max_count)
    return gd.arrays(columns, {"image": gd.Image(), "mask": gd.Mask("image"), "boxes": boxes, "labels": "labels"})


upright = st.sampled_from(
    [
        gd.RandomCrop(16, pad_if_needed=True),
        gd.RandomHorizontalFlip(),
        gd.RandomVerticalFlip(),
        gd.RandomRot90(),
        gd.Pad((1, 2, 3, 4)),
        gd.RandomAffine(0, translate=(0.4, 0.4)),
        gd.Map(lambda sample, rng: sample),
        gd.ColorJitter(contrast=0.2),
    ]
)


@given(st.lists(upright, max_size=4), st.integers(0, 999))
def test_boxes_hug_what_is_left_of_their_object(ops, seed):
    batch = one_batch(scenes([BOXES, [], BOXES[:1]]), ops, seed=seed, ragged=["image", "mask"])
    assert (batch["boxes"].shape, batch["boxes"].dtype) == ((3, 4, 4), np.float32)
    for mask, boxes, labels, count in zip(
        *(batch[name] for name in ("mask", "boxes", "labels", "boxes_count")), strict=True
    ):
        assert labels.tolist() == sorted(set(mask.ravel()) - {0}) + [-1] * (4 - count)
        assert not boxes[count:].any()
        for box, label in zip(boxes[:count], labels, strict=False):
            ys, xs = np.nonzero(mask == label)
            assert box.tolist() == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1e-4)


def test_boxes_scale_and_turn():
    assert one_batch(scenes([BOXES]), [gd.Resize((60, 20))])["boxes"][0, 0].tolist() == [1, 6, 5, 18]
    turned = one_batch(scenes([[[15, 10, 25, 20]]]), [gd.RandomRotation((45, 45))])["boxes"][0, 0]
    assert turned.tolist() == pytest.approx(np.array([20, 15, 20, 15]) + np.array([-1, -1, 1, 1]) * 50**0.5)


def test_boxes_follow_their_image_when_only_it_is_named():
    assert one_batch(scenes([BOXES]), [gd.RandomHorizontalFlip(1, fields="image")])["boxes"][0, 0].tolist() == [
        30,
        3,
        38,
        9,
    ]


def test_boxes_come_through_map_batch():
    ops = [gd.MapBatch(lambda batch: batch), gd.CenterCrop((30, 20)), gd.LabelOffset(-1, fields="labels")]
    batch = one_batch(scenes([BOXES, []]), ops)
    assert batch["labels"].tolist() == [[1, 2, -1, -1], [-1] * 4]
    assert batch["boxes"][0, :2].tolist() == [[10, 14, 20, 28], [2, 0, 8, 30]]


def test_a_batch_without_boxes():
    batch = one_batch(scenes([[], []]), [gd.RandomResizedCrop(8)])
    assert batch["boxes_count"].tolist() == [0, 0]
    assert (batch["boxes"].shape, batch["labels"].shape, batch["labels"].dtype) == ((2, 4, 4), (2, 4), np.int64)


def test_too_many_boxes_are_never_cut_off():
    with pytest.raises(gd.DataError, match=r"has 3 boxes.*room for 2.*max_count"):
        one_batch(scenes([BOXES], max_count=2))


def test_labels_must_match_the_boxes():
    columns = {"boxes": [np.zeros((2, 4))], "labels": [np.arange(3)]}
    with pytest.raises(gd.DataError, match="3 entries for the 2 boxes"):
        one_batch(gd.arrays(columns, {"boxes": gd.Boxes(normalized=False, labels="labels"), "labels": "labels"}))


def test_without_an_image_boxes_follow_the_mask():
    batch = one_batch(scenes([BOXES[:1]]).select(["mask", "boxes"]), [gd.RandomHorizontalFlip(1)])
    assert batch["boxes"][0, 0].tolist() == [30, 3, 38, 9]


def test_boxes_are_never_left_behind_in_silence():
    rename = gd.Map(lambda sample, rng: {"photo": sample["image"]}, fields="image", declare={"photo": gd.Image()})
    with pytest.raises(ValueError, match="their image 'image' is gone"):
        one_batch(scenes([BOXES]), [rename, gd.RandomHorizontalFlip()])
    for op in (gd.RandomHorizontalFlip(fields=["mask", "boxes"]), gd.Cast("float16", fields=["image", "boxes"])):
        with pytest.raises(ValueError, match="only follow the geometry of 'image'"):
            one_batch(scenes([BOXES]), [op])
    flipped = one_batch(scenes([BOXES]), [gd.RandomHorizontalFlip(1, fields=["image", "boxes"])])
    assert flipped["boxes"][0, 0].tolist() == [30, 3, 38, 9]


@pytest.mark.parametrize("rebuild", [np.ndarray.tolist, lambda labels: np.array(list(labels))])
@pytest.mark.parametrize("boxes", [[[], BOXES], [[], []]])
def test_labels_from_map_keep_their_dtype_beside_samples_without_boxes(rebuild, boxes):
    op = gd.Map(lambda sample, rng: sample | {"labels": rebuild(sample["labels"])})
    labels = one_batch(scenes([*boxes, BOXES])[:2], [op])["labels"]
    assert (labels.dtype, labels[0].tolist()) == (np.int64, [-1] * 4)


def test_wrong_boxes_from_functions_are_named():
    with pytest.raises(gd.DataError, match=r"shape \(4, 5\)"):
        one_batch(scenes([BOXES]), [gd.Map(lambda sample, rng: sample | {"boxes": np.zeros((4, 5))})])
    forget = gd.MapBatch(lambda batch: {name: batch[name] for name in ("image", "boxes")})
    with pytest.raises(ValueError, match="boxes_count"):
        one_batch(scenes([BOXES]), [forget, gd.RandomHorizontalFlip()])


def test_one_hot_labels_of_records_with_one_box_or_none(tmp_path):
    picture = {"image": [png(np.zeros((30, 40), np.uint8))]}
    records = [picture | {"boxes": [2.0, 3.0, 10.0, 9.0], "labels": [2]}, picture]
    boxes = gd.Boxes(normalized=False, labels="labels", max_count=1)
    dataset = open_examples(tmp_path, records, {"image": "image", "boxes": boxes, "labels": "labels"})
    with gd.Loader(dataset, [gd.OneHot(3, fields="labels")], batch_size=1) as loader:
        assert [batch["labels"].tolist() for batch in loader] == [[[[0, 0, 1]]], [[[0, 0, 0]]]]


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_padding_that_copies_objects_refuses_their_boxes(mode):
    for op in (gd.Pad(15, padding_mode=mode), gd.RandomCrop(30, 8, padding_mode=mode)):
        with pytest.raises(ValueError, match="boxes 'boxes' do not cover them"):
            one_batch(scenes([BOXES]), [op])
    unboxed = one_batch(scenes([BOXES]), [gd.Pad(2, padding_mode=mode, fields="mask")])
    assert (unboxed["mask"].shape, unboxed["boxes"][0, 0].tolist()) == ((1, 34, 44), BOXES[0])
