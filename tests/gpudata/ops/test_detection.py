"""The ops of detection recipes. tests/frameworks holds their draws to torchvision's."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import coordinates, one_batch, through
from tests.makers.objects import BOXES, assert_objects_agree, scenes


@pytest.mark.parametrize(
    ("op", "size"),
    [
        (gd.ScaleJitter((80, 80), (1.5, 1.5)), (90, 120)),
        (gd.ScaleJitter((20, 90), (1, 1)), (15, 20)),
        (gd.RandomShortestSize(60), (60, 80)),
        (gd.RandomShortestSize([60], max_size=60), (45, 60)),
    ],
)
def test_rescaling_is_resizing(op, size):
    found, expected = (one_batch(scenes(), [one], ragged=True) for one in (op, gd.Resize(size)))
    for name in ("image", "boxes", "masks", "points"):
        np.testing.assert_array_equal(found[name][0], expected[name][0])


def test_each_sample_draws_its_own_size():
    shapes = {image.shape[:2] for image in through([coordinates(6, 8)] * 40, [gd.RandomShortestSize([3, 6, 12])])}
    assert shapes == {(3, 4), (6, 8), (12, 16)}


def test_zooming_out_puts_the_image_on_the_fill():
    dataset = scenes([[[0, 0, 40, 30]]] * 40)
    batch = one_batch(dataset, [gd.RandomZoomOut((1, 2, 3), (2, 2), p=0.5)], ragged=True)
    assert {image.shape for image in batch["image"]} == {(30, 40, 3), (60, 80, 3)}
    assert len({tuple(boxes[0]) for boxes in batch["boxes"]}) > 10
    for image, (mask,) in zip(batch["image"], batch["masks"], strict=True):
        np.testing.assert_array_equal(image, np.where(mask[..., np.newaxis], 60, (1, 2, 3)))


def test_iou_crops_overlap_enough_and_keep_the_boxes_whose_centres_they_hold():
    dataset = scenes([BOXES] * 60, place=gd.Image("image"))
    mark = gd.Map(lambda sample, rng: {"place": coordinates(30, 40)}, fields="place")
    batch = one_batch(dataset, [mark, gd.RandomIoUCrop(sampler_options=[0.3])], ragged=True)
    assert_objects_agree(batch)
    for place, boxes, labels in zip(batch["place"], batch["boxes"], batch["labels"], strict=True):
        start, size = place[0, 0, 1::-1], np.array(place.shape[1::-1])
        assert 0.5 <= size[0] / size[1] <= 2
        centres = np.reshape(BOXES, (3, 2, 2)).mean(axis=1)
        assert labels.tolist() == (np.flatnonzero(((start < centres) & (centres < start + size)).all(1)) + 1).tolist()
        shared, whole = (np.diff(np.reshape(some, (-1, 2, 2)), axis=1).prod(2)[:, 0] for some in (boxes, BOXES))
        assert (shared / (size.prod() + whole[labels - 1] - shared)).max() >= 0.3


def test_an_iou_crop_that_cannot_be_found_is_given_up():
    batch = one_batch(scenes([[[0, 0, 1, 1]], []]), [gd.RandomIoUCrop(sampler_options=[0.9], trials=2)])
    assert (batch["image"].shape, batch["boxes_count"].tolist()) == ((2, 30, 40, 3), [1, 0])


def test_an_iou_crop_does_not_depend_on_the_batch():
    dataset, ops = scenes([BOXES, BOXES[:1]] * 4), [gd.RandomIoUCrop()]
    with gd.Loader(dataset, ops, batch_size=1, ragged=True) as loader:
        alone = [batch["boxes"][0].tolist() for batch in loader]
    assert alone == [boxes.tolist() for boxes in one_batch(dataset, ops, ragged=True)["boxes"]]


@pytest.mark.parametrize(
    ("options", "left"),
    [({}, [1, 2, 3]), ({"min_size": 7}, [2, 3]), ({"min_area": 253}, [3]), ({"without": "labels"}, [])],
)
def test_sanitizing(options, left):
    batch = one_batch(scenes([[*BOXES, [5, 5, 5, 9]]]), [gd.SanitizeBoundingBoxes(**options)], ragged=True)
    assert batch["labels"][0].tolist() == batch["masks"][0].max(axis=(1, 2), initial=0).tolist() == left


def test_a_batch_is_padded_to_its_largest_image():
    dataset = scenes([BOXES, BOXES[:1]], sizes=[(30, 40), (33, 12)])
    batch = one_batch(dataset, [gd.PadBatch(16, fill=7)])
    assert (batch["image"].shape, batch["masks"].shape) == ((2, 48, 48, 3), (2, 4, 48, 48))
    expected = np.pad(dataset[1]["image"], ((0, 15), (0, 36), (0, 0)), constant_values=7)
    np.testing.assert_array_equal(batch["image"][1], expected)
    assert batch["boxes"][1, 0].tolist() == BOXES[0]


def test_letterboxing():
    dataset = scenes([BOXES], classes=gd.Mask("image"))
    batch = one_batch(dataset, [gd.CenterCrop(40, fill=114, mask_fill=255)])
    assert [np.unique(batch[name][0, ..., :5, :, :]).tolist() for name in ("image", "classes")] == [[114], [255]]
    assert not batch["masks"][0, :, :5].any()
    assert batch["boxes"][0, 0].tolist() == [2, 8, 10, 14]


@pytest.mark.parametrize(
    "op", [gd.RandomIoUCrop(), gd.SanitizeBoundingBoxes(), gd.SanitizeBoundingBoxes(fields="image")]
)
def test_boxes_are_needed(op):
    with pytest.raises(ValueError, match="finds no boxes"):
        through([coordinates(6, 8)], [op])


@pytest.mark.parametrize(
    "make",
    [
        lambda: gd.ScaleJitter(8, (0, 1)),
        lambda: gd.RandomShortestSize([]),
        lambda: gd.RandomZoomOut(side_range=(0.5, 2)),
        lambda: gd.RandomIoUCrop(max_scale=2),
        lambda: gd.SanitizeBoundingBoxes(-1),
        lambda: gd.PadBatch(0),
    ],
)
def test_wrong_arguments(make):
    with pytest.raises(ValueError, match="must"):
        make()
