"""Crops that are made to contain a mask's foreground."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.volumes import bytes_read


def dotted(shape, *places):
    mask = np.zeros(shape, np.uint8)
    for place in places:
        mask[place] = 1
    return mask


def pairs(mask, count=200, scale=1):
    image, axes = np.kron(mask, np.ones((scale,) * mask.ndim, np.float32)), "DHW"[-mask.ndim :]
    fields = {"image": gd.Image(axes=axes), "mask": gd.Mask(axes=axes)}
    return gd.arrays({"image": [image] * count, "mask": [mask] * count}, fields)


def share_with_foreground(dataset, ops):
    masks = one_batch(dataset, ops)["mask"]
    return masks.reshape(len(masks), -1).any(axis=1).mean()


@pytest.mark.parametrize("place", [(0, 0, 0), (29, 39, 49), (11, 20, 7), (0, 49), (20, 30)])
@pytest.mark.parametrize("scale", [1, 2])
def test_every_crop_that_contains_the_place_is_drawn(place, scale):
    shape = (30, 40, 50)[-len(place) :]
    ops = [gd.RandomCrop((2 * scale,) * len(place), around="mask")]
    batch = one_batch(pairs(dotted(shape, place), 60, scale), ops)
    found = {tuple(np.argwhere(mask)[0]) for mask in batch["mask"]}
    assert len(found) == 2 ** sum(0 < at < length - 1 for at, length in zip(place, shape, strict=True))
    assert batch["image"].sum() == 60 * scale ** len(place)


def test_the_share_is_p_and_the_other_crops_are_as_without():
    dataset = pairs(dotted((20, 60, 60), (5, 9, 40)), 400)
    assert share_with_foreground(dataset, [gd.RandomCrop((2, 3, 3), around="mask", p=0.4)]) == pytest.approx(0.4, 0.2)
    numbered = gd.arrays({"mask": [np.arange(900).reshape(30, 30)] * 9}, {"mask": gd.Mask()})
    crops = [one_batch(numbered, [gd.RandomCrop(4, **options)]) for options in ({}, {"around": "mask", "p": 0})]
    np.testing.assert_equal(*crops)


def test_places_are_equally_likely_and_an_empty_mask_is_cropped_anywhere():
    mask = dotted((6, 40), np.s_[1, 2:5]) + 2 * dotted((6, 40), (4, 30))
    assert (one_batch(pairs(mask, 400), [gd.RandomCrop(1, around="mask")])["mask"] == 2).mean() == pytest.approx(
        0.25, 0.3
    )
    assert share_with_foreground(pairs(0 * mask, 3), [gd.RandomCrop(2, around="mask")]) == 0


@pytest.mark.parametrize(
    "before",
    [
        [gd.RandomDepthFlip(), gd.RandomRot90(), gd.RandomHorizontalFlip()],
        [gd.RandomCrop((6, 12, 12)), gd.Pad(5)],
        [gd.CenterCrop((14, 20, 30)), gd.Resize((9, 11, 13))],
        [gd.RandomRotation(40), gd.Resize(50)],
        [gd.Clip(max=0, fields="mask")],
        [gd.Map(lambda sample, rng: {name: np.roll(one, rng.integers(9), 1) for name, one in sample.items()})],
    ],
)
def test_the_foreground_is_followed_through_earlier_ops(before):
    dataset = pairs(dotted((10, 24, 24), np.s_[0, 0, :], np.s_[1:9, :3, :3], (5, 12, 12), (6, 15, 9)), 40)
    whole, crops = (
        one_batch(dataset, before + more)["mask"] for more in ([], [gd.RandomCrop((1, 2, 2), around="mask")])
    )
    np.testing.assert_array_equal(crops.any(axis=(1, 2, 3)), whole.any(axis=(1, 2, 3)))


def test_a_mask_is_searched_once(tmp_path):
    np.save(tmp_path / "0.npy", mask := dotted((30, 40, 50), (3, 4, 5)))
    dataset, ops = gd.open(tmp_path, {"data": gd.Mask(axes="DHW")}), [gd.RandomCrop((2, 2, 2), around="data")]
    assert bytes_read(dataset, ops, epochs=2) < mask.nbytes / 100


def test_a_source_may_give_another_mask_each_time():
    rng = np.random.default_rng(0)

    class Changing:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"mask": dotted((30, 30), tuple(rng.integers(30, size=2)))}

    with gd.Loader(
        gd.source(Changing(), {"mask": gd.Mask()}), [gd.RandomCrop(1, around="mask")], batch_size=4
    ) as loader:
        assert all(batch["mask"].all() for _ in range(3) for batch in loader)


def test_around_takes_a_mask():
    with pytest.raises(ValueError, match=r"around='image' must be a mask.*gd.Mask\(\)"):
        one_batch(pairs(dotted((4, 4)), 1), [gd.RandomCrop(2, around="image")])
    with pytest.raises(ValueError, match="name one with around="):
        gd.RandomCrop(2, p=0.5)


def test_any_channel_or_frame_counts_and_nan_does_not():
    mask = np.zeros((2, 2, 3, 4, 5), np.float32)
    mask[0, 0, :2], mask[1, 0, 0, 3, 4], mask[0, 1, 1, 0, 0] = np.nan, -1, 2
    dataset = gd.arrays({"mask": [mask] * 20}, {"mask": gd.Mask(axes="TCDHW")})
    crops = one_batch(dataset, [gd.RandomCrop((1, 1, 1), around="mask")])["mask"]
    assert set(np.nansum(crops, axis=(1, 2, 3, 4, 5))) == {-1, 2}
