import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from tests.makers.batches import coordinates, dataset_of, magnetogram, noise, one_batch, through

PILLOW = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}


def levels_apart(first, second):
    return np.abs(np.asarray(first, np.float64) - np.asarray(second)).max()


@pytest.mark.parametrize("source", [(1, 1), (2, 300), (97, 61), (375, 500)])
@pytest.mark.parametrize("size", [(1, 1), (33, 7), (224, 224)])
def test_resize_is_within_one_level_of_pillow(source, size):
    for picture in (coordinates(*source), noise((*source, 3))):
        expected = Image.fromarray(picture).resize(size[::-1], Image.BILINEAR)
        assert levels_apart(through([picture], [gd.Resize(size)])[0], expected) <= 1


@pytest.mark.parametrize("interpolation", PILLOW)
@pytest.mark.parametrize("size", [(20, 31), (150, 101)])
def test_resizing_floats_matches_pillow(interpolation, size):
    image = noise((61, 47), np.float32)
    expected = Image.fromarray(image).resize(size[::-1], PILLOW[interpolation])
    assert levels_apart(through([image], [gd.Resize(size, interpolation)])[0], expected) < 1e-3


@pytest.mark.parametrize(
    ("shape", "op", "size"),
    [
        ((375, 500), gd.Resize(256), (256, 341)),
        ((500, 333), gd.Resize(256), (384, 256)),
        ((100, 500), gd.Resize(64, max_size=200), (40, 200)),
    ],
)
def test_one_number_resizes_the_shorter_side(shape, op, size):
    assert through([noise(shape)], [op])[0].shape == size


def test_crop_then_resize_sees_nothing_outside_the_crop():
    image = np.full((40, 40), 255, np.uint8)
    image[10:30, 10:30] = 0
    for op in (
        gd.Resize(7),
        gd.Resize(50, "bicubic"),
        gd.RandomRotation((30, 30), "bilinear"),
        gd.Pad(4, padding_mode="edge"),
    ):
        assert not through([image], [gd.CenterCrop(20), op])[0].any()
    assert not through([image], [gd.Resize(80, "nearest"), gd.CenterCrop(40), gd.RandomRotation((30, 30), "bilinear")])[
        0
    ].any()


def test_resize_then_crop_reads_beyond_the_crop():
    picture = noise((375, 500, 3))
    expected = np.asarray(Image.fromarray(picture).resize((341, 256), Image.BILINEAR))[16:240, 58:282]
    assert levels_apart(through([picture], [gd.Resize(256), gd.CenterCrop(224)])[0], expected) <= 1


def test_two_resizes_lose_detail_as_asked():
    image = noise((64, 64), np.float32)
    expected = Image.fromarray(image).resize((16, 16), Image.BICUBIC).resize((64, 64), Image.BICUBIC)
    assert levels_apart(through([image], [gd.Resize(16, "bicubic"), gd.Resize(64, "bicubic")])[0], expected) < 1e-3


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32", "int64", "float64"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_crops_flips_and_turns_copy_bits(dtype, channels):
    shape = (9, 12, *channels)
    bits = np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    image = np.frombuffer(bits, dtype).reshape(shape) if dtype != "bool" else noise(shape) > 99
    ops = [gd.CenterCrop((5, 8)), gd.RandomHorizontalFlip(1), gd.RandomRot90(1), gd.RandomVerticalFlip(1)]
    assert through([image], ops)[0].tobytes() == np.rot90(image[2:7, 2:10][:, ::-1])[::-1].tobytes()


def test_random_crops_reach_every_place_and_flips_are_fair():
    batch = one_batch(dataset_of([coordinates(6, 7)] * 600), [gd.RandomCrop(4), gd.RandomHorizontalFlip(0.25)])["image"]
    corners = {(int(crop[0, 0, 0]), int(crop[0, :, 1].min())) for crop in batch}
    assert corners == {(y, x) for y in range(3) for x in range(4)}
    assert 0.18 < np.mean(batch[:, 0, 0, 1] > batch[:, 0, 1, 1]) < 0.32


def test_random_resized_crop_keeps_to_its_scale_and_ratio():
    op = gd.RandomResizedCrop(256, (0.2, 0.5), (1, 2), "nearest")
    batch = one_batch(dataset_of([coordinates(200, 250)] * 100), [op])["image"].astype(int)
    heights, widths = (batch[:, -1, -1, axis] - batch[:, 0, 0, axis] + 1 for axis in (0, 1))
    assert 0.19 < (heights * widths).min() / 50_000 < 0.25
    assert 0.45 < (heights * widths).max() / 50_000 < 0.51
    assert 0.98 < (widths / heights).min() < 1.1
    assert 1.8 < (widths / heights).max() < 2.03


def test_a_small_image_is_named_unless_padding_is_asked_for():
    with pytest.raises(gd.DataError, match=r"is 5x9, which is smaller than the 6x6 of RandomCrop.*pad_if_needed"):
        through([noise((8, 8)), noise((5, 9))], [gd.RandomCrop(6)])


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("angle", [17, -90, 200])
def test_rotation_matches_pillow(interpolation, expand, angle):
    image = noise((30, 42), np.float32)
    expected = np.asarray(Image.fromarray(image).rotate(angle, PILLOW[interpolation], expand, fillcolor=9))
    (got,) = through([image], [gd.RandomRotation((angle, angle), interpolation, expand, fill=9)])
    assert got.shape == expected.shape
    assert np.mean(np.abs(got - expected) > 1e-3) < 0.003  # Pillow's nearest neighbour works in fixed point


def test_rotation_about_another_centre_matches_pillow():
    image = noise((30, 42), np.float32)
    expected = Image.fromarray(image).rotate(25, Image.BILINEAR, center=(10, 5))
    assert levels_apart(through([image], [gd.RandomRotation((25, 25), "bilinear", center=(10, 5))])[0], expected) < 1e-3


def test_resampling_gives_nan_only_where_nan_has_weight():
    image = np.ones((8, 8), np.float32)
    image[3, 3] = np.nan
    for interpolation in ("bilinear", "bicubic"):
        np.testing.assert_array_equal(through([image], [gd.Resize(8, interpolation)])[0], image)
    halved = through([image], [gd.Resize(4)])[0]
    assert np.argwhere(np.isnan(halved)).tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]
    assert np.nanmin(halved) == pytest.approx(1)


def test_block_mean_is_exact_beside_other_resampling():
    image = magnetogram(24)
    means = image.reshape(6, 4, 8, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(through([image], [gd.BlockMean((4, 3))])[0], means, atol=1e-4)
    enlarged = through([image], [gd.BlockMean((4, 3)), gd.Resize((12, 16))])[0]
    np.testing.assert_allclose(enlarged, through([means], [gd.Resize((12, 16))])[0], atol=1e-4)
    assert through([np.array([[1, 2], [2, 2]], np.uint8)], [gd.BlockMean(2)])[0].tolist() == [[1.75]]
    with pytest.raises(gd.DataError, match="24x24, which blocks of 5x5 do not divide"):
        through([image], [gd.BlockMean(5)])


def pairs(count=40, low=16):
    lows = [magnetogram(low, seed) for seed in range(count)]
    highs = [image.repeat(4, axis=0).repeat(4, axis=1) for image in lows]
    return gd.arrays({"low": lows, "high": highs}, {"low": gd.Image(), "high": gd.Image()})


@pytest.mark.parametrize(
    "crop",
    [
        gd.RandomCrop(6),
        gd.RandomCrop(24, of="high"),
        gd.CenterCrop(12, of="high"),
        gd.RandomCrop(8, 2),
        gd.RandomCrop(6, min_valid=1),
    ],
)
def test_one_draw_moves_fields_of_different_resolution(crop):
    ops = [
        gd.RandomRot90(),
        crop,
        gd.RandomHorizontalFlip(),
        gd.RandomVerticalFlip(),
        gd.RandomRot90(),
        gd.RandomErasing(of="high"),
    ]
    batch = one_batch(pairs(), ops)
    np.testing.assert_array_equal(batch["high"], batch["low"].repeat(4, axis=1).repeat(4, axis=2))


def test_resizing_keeps_the_ratio_of_fields():
    batch = one_batch(
        pairs(), [gd.RandomResizedCrop(8, interpolation="nearest"), gd.Resize(4), gd.RandomRotation(20, expand=False)]
    )
    assert (batch["low"].shape, batch["high"].shape) == ((40, 4, 4), (40, 16, 16))


def test_a_crop_off_the_coarsest_grid_is_refused():
    with pytest.raises(gd.DataError, match="multiples of 4x4"):
        one_batch(pairs(), [gd.RandomCrop(10, of="high")])
    unrelated = gd.arrays({"a": [noise((50, 50))], "b": [noise((61, 47))]}, {"a": gd.Image(), "b": gd.Image()})
    with pytest.raises(gd.DataError, match=r"share no grid.*fields="):
        one_batch(unrelated, [gd.RandomResizedCrop(8)])


def test_fields_gives_two_views_their_own_draws():
    views = gd.arrays({"x": [coordinates(50, 50)] * 20}, {"a": gd.Image("x"), "b": gd.Image("x")})
    together = one_batch(views, [gd.RandomCrop(8)])
    apart = one_batch(views, [gd.RandomCrop(8, fields="a"), gd.RandomCrop(8, fields="b")])
    assert np.array_equal(together["a"], together["b"])
    assert (apart["a"] != apart["b"]).any(axis=(1, 2, 3)).sum() >= 19


def test_min_valid_redraws_and_falls_back_on_the_best():
    half = np.ones((32, 32), np.float32)
    half[:, :16] = np.nan
    shares = np.isfinite(
        one_batch(dataset_of([half] * 50), [gd.RandomHorizontalFlip(), gd.RandomCrop(8, min_valid=0.75)])["image"]
    )
    assert shares.mean(axis=(1, 2)).min() >= 0.75
    best = np.isfinite(one_batch(dataset_of([half] * 50), [gd.RandomCrop((8, 30), min_valid=1)])["image"])
    assert set(best.mean(axis=(1, 2))) == {16 / 30}


@pytest.mark.parametrize("ops", [[], [gd.RandomVerticalFlip(1)], [gd.Normalize(1, 2)], [gd.Resize(5)]])
def test_layouts_hold_the_same_values(ops):
    pictures = noise((2, 6, 7, 3))
    expected = one_batch(dataset_of(pictures), ops)["image"]
    planar = gd.arrays({"image": pictures.transpose(0, 3, 1, 2)}, {"image": gd.Image(axes="CHW")})
    for dataset in (dataset_of(pictures), planar):
        np.testing.assert_array_equal(one_batch(dataset, ops, layout="NHWC")["image"], expected)
        np.testing.assert_array_equal(one_batch(dataset, ops, layout="NCHW")["image"], expected.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(one_batch(planar, ops)["image"], expected.transpose(0, 3, 1, 2))


def test_a_layout_gives_a_flat_image_a_channel_axis():
    shapes = [
        one_batch(dataset_of(noise((2, 6, 7))), layout=layout)["image"].shape for layout in (None, "NHWC", "NCHW")
    ]
    assert shapes == [(2, 6, 7), (2, 6, 7, 1), (2, 1, 6, 7)]


def test_ambiguous_axes_are_asked_for_only_when_needed():
    cubes = gd.arrays({"image": noise((2, 8, 8, 8))}, {"image": gd.Image()})
    assert one_batch(cubes, [gd.Normalize(0, 2)])["image"].shape == (2, 8, 8, 8)
    with pytest.raises(ValueError, match=r'gd.Image\(axes="CHW"\)'):
        gd.Loader(cubes, [gd.RandomCrop(4)], batch_size=1)


def test_min_valid_looks_at_each_samples_own_pixels():
    images = np.ones((20, 8, 32), np.float32)
    images[:10, :, :12] = images[10:, :, 20:] = np.nan
    dataset = gd.arrays({"image": images}, {"image": gd.Image()})
    assert np.isfinite(one_batch(dataset, [gd.RandomCrop(8, min_valid=1)], shuffle=True)["image"]).all()


def test_min_valid_leaves_an_earlier_contrast_as_it_is():
    images, jitter = np.abs(noise((2, 8, 8, 3), np.float32)) / 400, gd.ColorJitter(contrast=0.5)
    np.testing.assert_allclose(
        through(images, [jitter, gd.RandomCrop(8, min_valid=1)]), through(images, [jitter]), atol=1e-6
    )


def test_shifts_snap_to_the_coarsest_grid():
    low = noise((8, 16, 16))
    pairs = gd.arrays({"high": low.repeat(4, 1).repeat(4, 2), "low": low}, {"high": gd.Image(), "low": gd.Image()})
    batch = one_batch(pairs, [gd.RandomAffine(0, translate=(0.3, 0.3))])
    np.testing.assert_array_equal(batch["high"], batch["low"].repeat(4, 1).repeat(4, 2))
    assert (batch["low"] != low).any()
