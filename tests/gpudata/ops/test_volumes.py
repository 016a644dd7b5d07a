"""Geometry along depth, and the other ops on volumes."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import noise, one_batch
from tests.makers.volumes import numbered_volume, source_of, volumes_of

FLIPS = [gd.RandomDepthFlip(), gd.RandomVerticalFlip(), gd.RandomHorizontalFlip()]


@pytest.mark.parametrize("axes", ["DHW", "CDHW", "DHWC", "TCDHW"])
def test_crops_and_flips_copy_a_box_of_volumes_of_any_depth(axes):
    images = [numbered_volume(axes, depth) for depth in (5, 9, 7, 6) * 12]
    crops = one_batch(volumes_of(images, axes), [gd.RandomCrop((4, 5, 6)), *FLIPS])["image"]
    assert crops.shape[1:] == numbered_volume(axes, 4, size=(5, 6)).shape
    found = [source_of(crop, image, axes) for crop, image in zip(crops, images, strict=True)]
    np.testing.assert_array_equal(crops, [box for box, _ in found])
    assert len({flips for _, flips in found}) == 8


@pytest.mark.parametrize(("axes", "first"), [("DHW", "CDHW"), ("CDHW", "CDHW"), ("DHWC", "CDHW")])
@pytest.mark.parametrize("ops", [[], [gd.Clip(0)]])
def test_layouts(axes, first, ops):
    images = np.stack([numbered_volume(axes, start=start) for start in (0, 5000)])
    expected = {"DHW": images[:, None], "CDHW": images, "DHWC": np.moveaxis(images, -1, 1)}[axes]
    dataset = volumes_of(images, axes)
    np.testing.assert_array_equal(one_batch(dataset, ops, layout="NCHW")["image"], expected)
    np.testing.assert_array_equal(one_batch(dataset, ops, layout="NHWC")["image"], np.moveaxis(expected, 1, -1))


def test_two_sizes_apply_to_every_plane_alike():
    images = [noise((depth, 10, 12, 3), np.float32, depth) for depth in (2, 5)]
    ops = [gd.RandomResizedCrop(7), gd.RandomRotation(30, "bilinear"), gd.RandomErasing(1), gd.Normalize([1, 2, 3], 2)]
    found = one_batch(volumes_of(images, "DHWC"), ops, ragged=True)["image"]
    for z in range(2):
        planes = volumes_of([image[z] for image in images], "HWC")
        np.testing.assert_array_equal([volume[z] for volume in found], one_batch(planes, ops)["image"])
    with pytest.raises(gd.DataError, match=r"shape \(5, 7, 7, 3\).*three numbers"):
        one_batch(volumes_of(images, "DHWC"), ops)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_reaches_along_depth(mode):
    image = numbered_volume("CDHW", 3)
    ops = [gd.Normalize(1, 1), gd.RandomCrop((11, 18, 20), 4, fill=-7, padding_mode=mode), gd.RandomDepthFlip(1)]
    found = one_batch(volumes_of([image], "CDHW"), [*ops, gd.Normalize(0, 0.5)])["image"][0]
    padded = np.pad(image - 1, [(0, 0), *[(4, 4)] * 3], mode, **{"constant_values": -7} if mode == "constant" else {})
    np.testing.assert_array_equal(found, 2 * padded[:, ::-1])


def test_a_central_crop_pads_only_the_shallow_volume():
    images = [numbered_volume("DHW", depth, start=1) for depth in (2, 8)]
    shallow, deep = one_batch(volumes_of(images, "DHW"), [gd.CenterCrop((4, 6, 6))])["image"]
    np.testing.assert_array_equal(shallow, np.pad(images[0][:, 2:8, 3:9], [(1, 1), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(deep, images[1][2:6, 2:8, 3:9])


def test_fields_of_other_depths_and_flat_ones_follow():
    fine = numbered_volume("DHW", 8, size=(12, 12))
    arrays = {"flat": [fine[0] % 144] * 8, "coarse": [fine[::2, ::2, ::2]] * 8, "fine": [fine] * 8}
    dataset = gd.arrays(arrays, {"flat": gd.Image(), "coarse": gd.Image(axes="DHW"), "fine": gd.Image(axes="DHW")})
    batch = one_batch(dataset, [gd.RandomCrop((2, 3, 3))])
    np.testing.assert_array_equal(batch["coarse"], batch["fine"][:, ::2, ::2, ::2])
    assert batch["fine"].shape == (8, 4, 6, 6)
    np.testing.assert_array_equal(batch["flat"], batch["fine"][:, 0] % 144)


@pytest.mark.parametrize("op", [gd.RandomDepthFlip(), gd.RandomCrop((2, 2, 2)), gd.Resize((2, 2, 2))])
def test_a_volume_that_is_taken_for_channels_is_not_left_behind(op):
    arrays = {"image": [numbered_volume("DHW")], "mask": [numbered_volume("DHW")]}
    with pytest.raises(ValueError, match=r"'mask'.*not declared as a volume.*gd.Mask\(axes=\"DHW\"\)"):
        one_batch(gd.arrays(arrays, {"image": gd.Image(axes="DHW"), "mask": gd.Mask(axes="CHW")}), [op])
    with pytest.raises(ValueError, match=r"'image'.*not declared as a volume"):
        one_batch(gd.arrays(arrays, {"image": gd.Image(axes="CHW")}), [op])


def resized_along(array, axis, length, **options):
    """By the 2-D resampler, which is tested against Pillow."""
    moved = np.moveaxis(array, axis, 0)
    flat = volumes_of([moved.reshape(len(moved), -1)], "HW")
    found = one_batch(flat, [gd.Resize((length, moved[0].size), **options)])["image"][0]
    return np.moveaxis(found.reshape(length, *moved.shape[1:]), 0, axis)


@pytest.mark.parametrize("options", [{}, {"antialias": False}, {"interpolation": "bicubic"}])
def test_depth_is_resampled_as_height_is(options):
    images = [noise((2, depth, 6, 7), np.float32, depth) for depth in (1, 3, 5, 17)]
    images[3][0, 8, 2, 2] = np.nan
    masks = [noise(image.shape[1:]) for image in images]
    batch = one_batch(volumes_of(images, "CDHW", masks), [gd.Resize((5, 4, 9), **options), gd.Clip(0)])
    for row, (image, mask) in enumerate(zip(images, masks, strict=True)):
        for axis, length in ((-1, 9), (-2, 4), (-3, 5)):
            image = resized_along(image, axis, length, **options)
            mask = resized_along(mask, axis, length, interpolation="nearest")
        np.testing.assert_allclose(batch["image"][row], image.clip(0), atol=1e-3)
        np.testing.assert_array_equal(batch["mask"][row], mask)


def test_resized_integers_are_rounded_once():
    image = noise((6, 8, 8))
    found, exact = (
        one_batch(volumes_of([one], "DHW"), [gd.Resize((4, 5, 5))])["image"] for one in (image, 1.0 * image)
    )
    assert found.dtype == np.uint8
    assert np.abs(found - exact).max() <= 0.501


def test_min_valid_counts_the_planes_under_the_crop():
    image = np.full((12, 4, 4), np.nan, np.float32)
    image[7:11] = 1
    crops = one_batch(volumes_of([image] * 8, "DHW"), [gd.RandomDepthFlip(), gd.RandomCrop((2, 4, 4), min_valid=1)])
    assert (crops["image"] == 1).all()


def test_functions_and_mixes_take_volumes():
    images = np.stack([np.full((2, 3, 8, 8), number, np.float32) for number in range(3)])
    ops = [gd.Map(lambda sample, _: {"image": sample["image"][:, 1:]}), gd.MapBatch(dict), gd.RandomDepthFlip()]
    mixed = one_batch(volumes_of(images, "CDHW"), [*ops, gd.CutMix(50, labels=())], layout="NHWC")["image"]
    assert mixed.shape == (3, 2, 8, 8, 2)
    assert [set(volume.flat) for volume in mixed] == [{0, 2}, {0, 1}, {1, 2}]
    assert (mixed == mixed[:, :1, ..., :1]).all()


@pytest.mark.parametrize("op", [gd.RandomAutocontrast(), gd.RandomEqualize(), gd.ColorJitter(0.3, 0.5)])
def test_statistics_are_those_of_the_whole_volume(op):
    images = [
        noise((depth, 20, 30)) // np.arange(2, depth + 2, dtype=np.uint8).reshape(-1, 1, 1) for depth in (2, 5, 3, 4)
    ]
    found = one_batch(volumes_of(images, "DHW"), [op], ragged=True)["image"]
    tall = one_batch(volumes_of([image.reshape(-1, 30) for image in images], "HW"), [op], ragged=True)["image"]
    np.testing.assert_equal([volume.reshape(-1, 30) for volume in found], tall)


@pytest.mark.parametrize("op", [gd.RandomDepthFlip(1), gd.CenterCrop((9, 4, 4)), gd.Resize((3, 4, 5))])
def test_a_choice_moves_the_planes_of_some_samples(op):
    dataset = volumes_of([numbered_volume("CDHW", depth) for depth in (5, 7) * 6], "CDHW")
    choices = [one_batch(dataset, ops, ragged=True)["image"] for ops in ([], [op], [gd.RandomApply([op])])]
    same = [[np.array_equal(one, chosen) for one in both] for *both, chosen in zip(*choices, strict=True)]
    assert {tuple(pair) for pair in same} == {(True, False), (False, True)}


def test_windows_views_caches_and_concatenations_of_volumes():
    images = [numbered_volume("DHW", depth, start=1000 * number) for number, depth in enumerate((6, 6, 6, 4))]
    dataset = gd.concat([volumes_of(images[:1], "DHW"), volumes_of(images[1:], "DHW").cache()])
    views = gd.Views({"crops": (3, [gd.RandomCrop((2, 3, 4)), gd.RandomDepthFlip()])})
    for crops, image in zip(one_batch(dataset, [views])["crops"], images, strict=True):
        np.testing.assert_array_equal(crops, [source_of(crop, image, "DHW")[0] for crop in crops])
    pairs = one_batch(gd.windows(dataset[1:3], 2, time="position"), [gd.CenterCrop((2, 10, 12))], layout="NCHW")
    np.testing.assert_array_equal(pairs["image"][0, :, 0], np.stack(images[1:3])[:, 2:4])


def test_a_batch_is_padded_along_depth_too():
    images = [numbered_volume("DHW", depth) for depth in (3, 5)]
    found = one_batch(volumes_of(images, "DHW"), [gd.PadBatch(4, fill=-1)])["image"]
    np.testing.assert_array_equal(found[0], np.pad(images[0], [(0, 5), (0, 2), (0, 0)], constant_values=-1))
