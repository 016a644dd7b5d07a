import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import coordinates, noise, one_batch

IMAGES = noise((6, 8, 10, 3))
DATASET = gd.arrays({"image": IMAGES, "label": np.arange(6)}, {"image": gd.Image(), "label": "label"})


def test_ops_go_on_after_map():
    def halve(sample, rng):
        return {"image": sample["image"][::2] / 2, "twice": 2 * sample["label"], "name": f"n{sample['label']}"}

    batch = one_batch(DATASET, [gd.RandomHorizontalFlip(1), gd.Map(halve), gd.CenterCrop(4)], layout="NCHW")
    np.testing.assert_array_equal(batch["image"], (IMAGES[:, ::2, ::-1][:, :, 3:7] / 2).transpose(0, 3, 1, 2))
    assert list(batch) == ["image", "twice", "name"]
    assert (batch["twice"].tolist(), batch["name"][5]) == ([0, 2, 4, 6, 8, 10], "n5")


def test_map_draws_depend_on_the_position_and_the_epoch_alone():
    op = gd.Map(lambda sample, rng: {"draw": rng.random()})

    def draws(**options):
        with gd.Loader(DATASET, [op], **options) as loader:
            return [float(draw) for _ in range(2) for batch in loader for draw in batch["draw"]]

    assert draws(batch_size=6, threads=1) == draws(batch_size=4, threads=3)
    assert len(set(draws(batch_size=6))) == 12


def test_map_cannot_write_to_the_dataset():
    def blank(sample, rng):
        sample["image"][...] = 0
        return sample

    assert not one_batch(DATASET, [gd.Map(blank)])["image"].any()
    assert DATASET[0]["image"].any()


def test_map_takes_only_named_fields_and_declares_new_ones():
    op = gd.Map(
        lambda sample, rng: sample | {"red": sample["image"][..., 0], "seen": len(sample)},
        fields="image",
        declare={"red": gd.Mask()},
    )
    batch = one_batch(DATASET, [op, gd.RandomCrop(5)])
    np.testing.assert_array_equal(batch["red"], batch["image"][..., 0])
    assert (batch["label"].tolist(), batch["seen"].tolist()) == (list(range(6)), [1] * 6)


def test_map_may_give_images_of_any_size():
    op = gd.Map(lambda sample, rng: {"image": coordinates(4 + sample["label"], 9)})
    assert one_batch(DATASET, [op, gd.Resize((4, 4))])["image"].shape == (6, 4, 4, 3)


def test_an_error_in_map_says_which_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        one_batch(DATASET, [gd.Map(lambda sample, rng: {"x": 1 / (int(sample["label"]) - 4)})])
    assert "4" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda sample, rng: None, TypeError, "must return a dict"),
        (lambda sample, rng: {"image": 3}, TypeError, "'image' is an image"),
        (lambda sample, rng: {f"x{sample['label']}": 1}, gd.DataError, "same fields"),
        (
            lambda sample, rng: {"image": sample["image"][..., : 1 + sample["label"]]},
            gd.DataError,
            r"shape \(8, 10, 2\)",
        ),
    ],
)
def test_wrong_results_are_named(fn, error, message):
    with pytest.raises(error, match=message):
        one_batch(DATASET, [gd.Map(fn)])


@pytest.mark.parametrize("layout", [None, "NCHW"])
def test_map_batch_sees_the_layout_and_ops_may_follow(layout):
    shapes = []

    def negate(batch):
        shapes.append(batch["image"].shape)
        return batch | {"image": 255 - batch["image"], "total": batch["label"].cumsum()}

    batch = one_batch(DATASET, [gd.MapBatch(negate), gd.RandomVerticalFlip(1), gd.OneHot(6)], layout=layout)
    expected = 255 - (IMAGES[:, ::-1].transpose(0, 3, 1, 2) if layout else IMAGES[:, ::-1])
    np.testing.assert_array_equal(batch["image"], expected)
    assert shapes == [expected.shape]
    assert (batch["total"][-1], batch["label"].shape) == (15, (6, 6))


def test_a_last_map_batch_may_return_anything():
    assert one_batch(DATASET, [gd.MapBatch(lambda batch: {"n": len(batch)}, fields="image")]).keys() == {"label", "n"}


@pytest.mark.parametrize("layout", [None, "NCHW"])
def test_ops_see_that_a_function_moved_the_channels(layout):
    to_first = gd.Map(lambda sample, rng: {"image": sample["image"].transpose(2, 0, 1)})
    to_other_end = gd.MapBatch(lambda batch: {"image": np.moveaxis(batch["image"], *(1, 3)[:: 1 if layout else -1])})
    for op in (to_first, to_other_end):
        got = one_batch(DATASET, [op, gd.CenterCrop(4)], layout=layout)["image"]
        np.testing.assert_array_equal(got, IMAGES[:, 2:6, 3:7].transpose(0, 3, 1, 2))


def test_map_batch_may_add_a_channel_axis_or_drop_frames():
    grey = gd.arrays({"image": IMAGES[..., 0]}, {"image": gd.Image()})
    ops = [gd.MapBatch(lambda batch: {"image": batch["image"][..., np.newaxis]}), gd.CenterCrop(4)]
    np.testing.assert_array_equal(one_batch(grey, ops)["image"], IMAGES[:, 2:6, 3:7, :1])
    ops = [gd.MapBatch(lambda batch: {"image": batch["image"][:, :2]}), gd.CenterCrop(4)]
    np.testing.assert_array_equal(one_batch(gd.windows(grey, 3, stride=3), ops)["image"][1], IMAGES[3:5, 2:6, 3:7, 0])


def test_declarations_of_map_are_read_as_those_of_a_dataset():
    def twice(**declare):
        return [
            gd.Map(lambda sample, rng: {"film": np.stack([sample["image"]] * 2)}, declare=declare),
            gd.CenterCrop(4),
        ]

    got = one_batch(DATASET, twice(film=gd.Image(axes="THWC")))["film"]
    np.testing.assert_array_equal(got[:, 1], IMAGES[:, 2:6, 3:7])
    with pytest.raises(ValueError, match="does not describe"):
        one_batch(DATASET, twice(film=gd.Image(axes="HWC")))
    with pytest.raises(ValueError, match="Did you mean"):
        one_batch(DATASET, twice(flim=gd.Image()))


def test_lists_of_numbers_from_map_become_numbers():
    batch = one_batch(DATASET, [gd.Map(lambda sample, rng: {"size": sample["image"].shape, "words": ["a", "bc"]})])
    np.testing.assert_array_equal(batch["size"], np.tile((8, 10, 3), (6, 1)), strict=True)
    assert batch["words"][0].tolist() == ["a", "bc"]


def test_ops_after_map_batch_need_an_entry_for_each_sample():
    with pytest.raises(ValueError, match="'mean' has no entry for each"):
        one_batch(DATASET, [gd.MapBatch(lambda batch: batch | {"mean": 1.0}), gd.CenterCrop(4)])


def test_ops_after_map_batch_need_arrays():
    with pytest.raises(TypeError, match="NumPy or CuPy arrays, not as list"):
        one_batch(DATASET, [gd.MapBatch(lambda batch: {"image": batch["image"].tolist()}), gd.CenterCrop(4)])


def test_large_integers_in_a_list_are_not_rounded():
    hashed = gd.Map(lambda sample, _: {"hashes": [1, 2**63 + 1]})
    with gd.Loader(gd.arrays({"x": [0]}), [hashed], batch_size=1) as loader:
        assert next(iter(loader))["hashes"].tolist() == [[1, 2**63 + 1]]
