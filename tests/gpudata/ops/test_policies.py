"""The policies. tests/frameworks has their pixels and their distributions against torchvision's."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.ops.sub_policies import CHANGES
from gpudata.randomness import Draws, key_of
from tests.makers.batches import dataset_of, noise, one_batch
from tests.makers.objects import BOXES, scenes

POLICIES = [gd.RandAugment, gd.TrivialAugmentWide, gd.AutoAugment]


def turns_of(policy, count, place=0):
    """What a loader draws for the policy at this place among its ops."""
    return list(policy._turns(Draws(key_of("op", place, 0, 0), np.arange(count))))


def drew(turn, *names):
    return np.isin(turn.changes, [CHANGES.index(name) for name in names])


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_geometry_shows_the_fill_and_never_what_was_cropped_away(interpolation):
    picture = np.full((60, 60, 3), 255, np.uint8)
    picture[15:45, 15:45] = 100
    policy = gd.TrivialAugmentWide(interpolation=interpolation, fill=(1, 2, 3))
    images = one_batch(dataset_of([picture] * 100), [gd.CenterCrop(30), gd.Resize(48), policy])["image"]
    (turn,) = turns_of(policy, 100, place=2)
    moved = images[drew(turn, *CHANGES[1:6]) & (turn.magnitudes > 2) & (turn.magnitudes != 20)]  # 20 is a quarter turn
    assert len(moved) > 20
    for image in moved:
        assert set(map(tuple, image.reshape(-1, 3).tolist())) == {(100, 100, 100), (1, 2, 3)}


def test_geometry_moves_masks_boxes_and_points_and_tones_leave_them():
    policy = gd.TrivialAugmentWide()
    batch, (turn,) = one_batch(scenes([BOXES[1:2]] * 80), [gd.Pad(60), policy], ragged=True), turns_of(policy, 80, 1)
    moves = drew(turn, *CHANGES[1:6])
    for row in np.flatnonzero(batch["boxes_count"]):
        image, (box,), (mask,), (points,) = (batch[name][row] for name in ("image", "boxes", "masks", "points"))
        ys, xs = np.nonzero(mask)
        if box.min() == 0 or (box[2:] == image.shape[1::-1]).any():  # a slanted box is cut upright
            continue
        np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.5)
        assert all(np.hypot(xs + 0.5 - x, ys + 0.5 - y).min() < 1.5 for x, y, seen in points if seen)
        if moves[row]:
            np.testing.assert_array_equal(image[..., 0], mask * 60)
        else:
            assert box.tolist() == [80, 74, 98, 88]
    assert len({boxes.tobytes() for boxes in batch["boxes"]}) > 15


def test_a_magnitude_of_zero_leaves_all_but_the_stretches_alone():
    picture, policy = noise((16, 20, 3)) // 2, gd.RandAugment(1, 0, interpolation="bilinear")
    images, (turn,) = one_batch(dataset_of([picture] * 100), [policy])["image"], turns_of(policy, 100)
    np.testing.assert_array_equal((images != picture).any(axis=(1, 2, 3)), drew(turn, "AutoContrast", "Equalize"))


def test_magnitude_std_spreads_the_magnitudes():
    first, second = (turn.magnitudes for turn in turns_of(gd.RandAugment(2, 9, 11, magnitude_std=0.5), 5000))
    assert (np.median(first), np.percentile(first, 15.87), first.max()) == pytest.approx((9, 8.5, 10), abs=0.04)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    (turn,) = turns_of(gd.RandAugment(1, 8, magnitude_std=np.inf), 5000)
    np.testing.assert_allclose(np.percentile(turn.magnitudes, [0, 50, 100]), [0, 4, 8], atol=0.2)


@pytest.mark.parametrize("policy", POLICIES)
def test_grey_frames_are_changed_alike(policy):
    frames = np.broadcast_to(noise((40, 1, 12, 12)), (40, 2, 12, 12))
    found = one_batch(gd.arrays({"image": frames}, {"image": gd.Image(axes="THW")}), [policy()])["image"]
    np.testing.assert_array_equal(found[:, 0], found[:, 1])
    assert (found != frames).any(axis=(1, 2, 3)).mean() > 0.3


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (lambda: [gd.RandAugment(magnitude=31)], "from 0 to 30"),
        (lambda: [gd.RandAugment(magnitude_std=-1)], "magnitude_std"),
        (lambda: [gd.TrivialAugmentWide(1)], "at least 2"),
        (lambda: [gd.AutoAugment("cifar")], "cifar10"),
        (lambda: [gd.AutoAugment(fill=300)], "cannot hold"),
        (lambda: [gd.Normalize(0, 1), gd.RandAugment()], "before any normalisation"),
    ],
)
def test_what_is_refused(ops, message):
    with pytest.raises(ValueError, match=message):
        gd.Loader(dataset_of([noise((4, 4, 3))]), ops(), batch_size=1)
