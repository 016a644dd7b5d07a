import numpy as np
import pytest
import tifffile

import gpudata as gd
from gpudata.inspecting.painting import NAN_COLOUR, SIDE, class_colour
from gpudata.inspecting.preview import sheet
from gpudata.inspecting.samples import show
from gpudata.inspecting.tiles import tiles_of
from tests.makers.batches import coordinates, dataset_of, magnetogram, noise
from tests.makers.objects import BOXES, scenes


def tiles(dataset, *ops):
    [shown] = show(dataset, ops, [0], {})
    sheet([shown], ops, "title")
    return tiles_of(shown, ops)


def test_a_normalised_picture_keeps_its_colours():
    image = coordinates(SIDE, SIDE)
    normalize = gd.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.1), scale=1 / 255)
    [before], [after] = tiles(dataset_of([image]), gd.RandomHorizontalFlip(1), normalize)
    np.testing.assert_array_equal(before.picture, image)
    np.testing.assert_array_equal(after.picture, image[:, ::-1])
    assert after.caption[1] == "float32 256x256x3, -3 to 7"


def test_a_fourth_band_is_shown_and_not_taken_for_alpha(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((32, 32, 4), np.uint8), photometric="rgb", extrasamples=[0])
    for stage in tiles(gd.open(tmp_path), gd.CenterCrop(8)):
        assert [tile.caption[0] for tile in stage] == [f"image, channel {number} of 4" for number in range(4)]


def test_signed_data_is_blue_white_and_red_also_in_a_crop_of_one_sign():
    image = np.repeat(np.array([[-50, 0, -1, 100, 0, 100]], np.float32), 6, axis=0)
    [before], [after] = tiles(dataset_of([image]), gd.CenterCrop(2))
    blue, white, _, red, *_ = np.asarray(before.picture)[0, SIDE // 12 :: SIDE // 6].tolist()
    assert (before.scale.low, before.scale.high, after.scale.signed) == (-100, 100, True)
    assert blue[2] > blue[0] + 50
    assert red[0] > red[2] + 50
    assert min(white) > 240


def test_brightness_stays_grey_with_noise_below_zero_and_after_normalize():
    image = np.linspace(-20, 1000, 64, dtype=np.float32).reshape(8, 8)
    for [tile] in tiles(dataset_of([image]), gd.Normalize(500, 300)):
        assert not np.ptp(np.asarray(tile.picture), axis=2).any()


def test_one_nan_in_a_large_image_shows():
    image = noise((1500, 1000), np.float32)
    image[750, 100] = np.nan
    [before], [after] = tiles(dataset_of([image]), gd.FillNaN())
    assert np.argwhere((np.asarray(before.picture) == NAN_COLOUR).all(2)).tolist() == [[128, 17]]
    assert not (np.asarray(after.picture) == NAN_COLOUR).all(2).any()
    assert before.caption[1].endswith("<0.01% NaN")


def test_boxes_and_masks_follow_their_image():
    mask = np.zeros((1, 32, 32), np.uint8)
    mask[0, :, :8] = 3
    columns = {
        "i": np.zeros((1, 32, 32, 3), np.uint8),
        "m": mask,
        "b": [np.array([[0, 8, 8, 24]])],
        "c": [np.array([7])],
    }
    fields = {"m": gd.Mask(), "i": gd.Image(), "b": gd.Boxes(normalized=False, labels="c"), "c": "c"}
    dataset, ops = gd.arrays(columns, fields), [gd.RandomHorizontalFlip(1)]
    (image, _), (flipped, flipped_mask) = tiles(dataset, *ops)
    assert [(box.edges, box.label) for box in (*image.boxes, *flipped.boxes)] == [
        ((0, 64, 64, 192), "7"),
        ((192, 64, 256, 192), "7"),
    ]
    assert np.asarray(flipped_mask.picture).any((0, 2)).tolist() == [False] * 192 + [True] * 64
    assert flipped_mask.classes == [("3", class_colour(3))]
    drawn = np.asarray(sheet(show(dataset, ops, [0], {}), ops, ""))
    assert (drawn == image.boxes[0].colour).all(2).sum() > 2 * 2 * (64 + 128)


def test_joined_fields_channels_and_frames_get_a_tile_each():
    cube = gd.arrays({"x": noise((1, 7, 8, 8), "f4")}, {"x": gd.Image(axes="CHW")})
    clip = gd.windows(dataset_of([noise((8, 8, 3))] * 2), 2)
    before, _ = tiles(gd.join({"sun": dataset_of([magnetogram(8)]), "cube": cube, "clip": clip}, on="position"))
    channels = [f"cube, channel {number} of 7" for number in (0, 2, 4, 6)]
    assert [tile.caption[0] for tile in before] == ["sun", *channels, "clip, frame 0 of 2", "clip, frame 1 of 2"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (700, 2, 3)])
def test_any_dtype_and_outline_can_be_drawn(dtype, shape):
    for image in (np.zeros(shape, dtype), (noise(shape) % 100).astype(dtype)):
        for kind in (gd.Image, gd.Mask):
            before, _ = tiles(dataset_of([image], kind))
            assert max(before[0].picture.size) == SIDE


def test_text_is_one_plain_line_however_long_or_odd():
    def drawn(label):
        dataset = gd.arrays({"x": noise((1, 8, 8)), "label": [label]}, {"x": gd.Image(), "label": "label"})
        return sheet(show(dataset, [], [0], {}), [], label)

    assert drawn("a\n\x1b[31m\u202e$x$ 太陽" * 10_000).size == drawn("a").size


def test_objects_have_the_colours_of_their_boxes_and_points_that_of_their_side():
    dataset = scenes([BOXES], points=gd.KeyPoints(flip_pairs=[(0, 1)]))
    [image, masks], [flipped, _] = tiles(dataset, gd.RandomHorizontalFlip(1))
    assert masks.caption == ["masks", "uint8 3x30x40, 3 objects"]
    for box, (x, y) in zip(image.boxes, [(8, 6), (29, 21), (14, 20)], strict=True):  # the first lies on the third
        shown = np.asarray(masks.picture)[int(y * SIDE / 40), int(x * SIDE / 40)]
        assert np.ptp(shown - 0.65 * np.array(box.colour)) <= 1
    assert [(point.x, point.y) for point in image.points[:2]] == [
        pytest.approx((16, 22.4)),
        pytest.approx((60.8, 54.4)),
    ]
    assert image.points[0].colour == flipped.points[0].colour != image.points[1].colour
    assert flipped.points[0].x == pytest.approx(SIDE - 60.8)


def test_each_view_is_drawn_in_its_colours_with_its_objects():
    views = gd.Views({"a": (5, [gd.CenterCrop(12), gd.Normalize(9, 50)]), "b": (1, [])})
    before, after = tiles(scenes([BOXES]), views, gd.Normalize(1, 2, fields="b"))
    assert [tile.caption[0] for tile in after[-4:]] == [
        "a, view 4 of 5",
        "a/masks, view 4 of 5",
        "b, view 0 of 1",
        "b/masks, view 0 of 1",
    ]
    assert [box.label for box in after[0].boxes] == ["2", "3"]
    assert set(np.unique(after[0].picture)) == {0, 120, 180}
    for stored, viewed in zip(before, after[-2:], strict=True):
        np.testing.assert_array_equal(viewed.picture, stored.picture)
        assert (viewed.boxes, viewed.points) == (stored.boxes, stored.points)
