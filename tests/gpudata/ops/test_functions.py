import numpy as np
import pytest

import gpudata as gd
from tests.gpudata.helpers import coordinates, noise, one_batch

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
