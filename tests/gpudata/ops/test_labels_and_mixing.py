import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import dataset_of, one_batch


def flat_pictures(count=6, **more):
    """Picture k has the value 10 k everywhere, and the label k."""
    images = np.broadcast_to(10 * np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 16, 20, 3))
    fields = {"image": gd.Image(), "label": "label"} | dict.fromkeys(more, gd.Mask())
    return gd.arrays({"image": images, "label": np.arange(count)} | more, fields)


def test_offset_then_one_hot():
    dataset = gd.arrays({"label": np.array([1, 3])})
    assert one_batch(dataset, [gd.LabelOffset(-1), gd.OneHot(3)])["label"].tolist() == [[1, 0, 0], [0, 0, 1]]
    np.testing.assert_allclose(one_batch(dataset, [gd.OneHot(4, smoothing=0.2)])["label"][0], [0.05, 0.85, 0.05, 0.05])


@pytest.mark.parametrize(
    ("labels", "op", "message"),
    [
        ([1, 1000], gd.OneHot(1000), "1000 is not a whole number of 0 to 999"),
        ([1, 0], gd.LabelOffset(-1), "0, with offset -1, is not"),
        ([1, 5], gd.LabelOffset(-1, 4), "0 to 3"),
        ([1, 1.5], gd.OneHot(3), "1.5 is not"),
    ],
)
def test_a_label_out_of_range_is_an_error_that_names_the_sample(labels, op, message):
    with pytest.raises(gd.DataError, match=message) as caught:
        one_batch(gd.arrays({"label": np.array(labels)}), [op])
    assert "1" in caught.value.place


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("mix", [gd.MixUp, gd.CutMix])
@pytest.mark.parametrize("seed", range(3))
def test_labels_say_what_share_of_each_picture_is_there(mix, layout, seed):
    batch = one_batch(flat_pictures(), [mix(4, num_classes=6), gd.Normalize(0, 10)], layout=layout, seed=seed)
    labels = batch["label"]
    assert labels.dtype == np.float32
    assert 0 < labels[3, 3] < 1
    np.testing.assert_allclose(labels.diagonal() + np.roll(labels, 1, axis=1).diagonal(), 1, atol=1e-6)
    np.testing.assert_allclose(batch["image"].mean(axis=(1, 2, 3)), labels @ np.arange(6), atol=1e-4)


def test_cutmix_moves_masks_along_and_keeps_dtypes():
    masks = np.broadcast_to(np.arange(6)[:, None, None], (6, 8, 10))
    batch = one_batch(flat_pictures(mask=masks), [gd.OneHot(6), gd.CutMix(4)])
    assert batch["image"].dtype == np.uint8
    assert set(batch["mask"][2].ravel()) == {1, 2}
    np.testing.assert_array_equal(batch["image"][..., 0], 10 * batch["mask"].repeat(2, axis=1).repeat(2, axis=2))


def test_what_cannot_be_mixed_is_refused():
    with pytest.raises(ValueError, match="num_classes"):
        one_batch(flat_pictures(), [gd.MixUp()])
    with pytest.raises(ValueError, match="cannot blend the mask"):
        one_batch(flat_pictures(mask=np.zeros((6, 16, 20), int)), [gd.MixUp(num_classes=6)])


def test_refusals_to_mix_name_a_cure_that_works():
    images = [np.ones((4, 4), np.float32), np.ones((4, 5), np.float32)]
    with pytest.raises(gd.DataError, match=r"to one size \(.*\)\.$"):
        one_batch(dataset_of(images), [gd.MixUp(labels=())], ragged=True)
    with pytest.raises(ValueError, match=r"labels=\(\)"):
        one_batch(dataset_of(images[:1]), [gd.CutMix()])
    with pytest.raises(ValueError, match="put FillNaN after it"):
        one_batch(dataset_of(images[:1]), [gd.FillNaN(mask=True), gd.MixUp(labels=())])
