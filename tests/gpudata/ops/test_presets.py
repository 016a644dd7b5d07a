import numpy as np
import pytest

import gpudata as gd
from gpudata.recipes.spelling import parse_op, spell
from tests.makers.batches import dataset_of, one_batch
from tests.makers.decoding import noise
from tests.makers.pictures import png_of
from tests.makers.tiff import with_bands

RGBA = noise(8, 8, 4) // 3 * 3


def after_preset(dataset):
    dataset, ops = gd.preset("imagenet-eval", dataset)
    with gd.Loader(dataset, ops[2:], batch_size=1, threads=1) as loader:  # without the geometry
        return next(iter(loader))["image"]


def of_picture(picture, **options):
    return gd.arrays({"image": [picture]}, {"image": gd.Image(**options)})


@pytest.mark.parametrize(("kind", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bit_pictures_come_out_as_their_8_bit_versions(kind, channels):
    values = RGBA[..., :channels]
    expected = after_preset(of_picture(png_of(values, kind, 8)))
    found = after_preset(of_picture(png_of(values.astype(np.uint16) * 257, kind, 16)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_so_do_grey_arrays_and_pictures_that_state_their_white():
    grey = RGBA[..., 0]
    expected = after_preset(of_picture(png_of(grey[..., None], 0, 8)))
    pgm = b"P5 8 8 1020\n" + (grey.astype(int) * 4).astype(">u2").tobytes()
    for dataset in (of_picture(pgm), of_picture(grey), of_picture(grey[None].astype(np.uint16) * 257, axes="CHW")):
        np.testing.assert_allclose(after_preset(dataset), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (RGBA[..., :3].astype("f4"), "which value is white"),
        (RGBA[..., :3].astype("i2"), "which value is white"),
        (with_bands(RGBA.astype("u2")), "takes grey or RGB"),
    ],
    ids=["float", "signed", "bands"],
)
def test_other_images_are_refused(picture, cause):
    with pytest.raises(ValueError, match=f"{cause}.*Resize"):
        gd.preset("imagenet-eval", of_picture(picture))


@pytest.mark.parametrize("name", ["resnet-v2", "deit", "dino"])
def test_recipes_take_16_bit_grey_as_its_8_bit_version_and_print_back(name):
    grey = RGBA[..., :1]
    ordinary, deep = of_picture(png_of(grey, 0, 8)), of_picture(png_of(grey.astype(np.uint16) * 257, 0, 16))
    (_, ops), (_, more) = gd.preset(name, ordinary), gd.preset(name, deep)
    assert more[-len(ops) :] == ops == [parse_op(spell(op)) for op in ops]
    np.testing.assert_array_equal(one_batch(deep, more[: -len(ops)])["image"], one_batch(ordinary)["image"])


@pytest.mark.parametrize(("feature", "columns"), [("label", 1000), ("image/class/label", 1001)])
def test_mixed_labels_keep_their_numbers(feature, columns):
    dataset = gd.arrays(
        {"image": [RGBA[..., :3]] * 2, feature: [columns - 1] * 2}, {"image": gd.Image(), feature: feature}
    )
    labels = one_batch(*gd.preset("deit", dataset))["label"]
    np.testing.assert_allclose(labels, [0.9 * np.eye(columns)[-1] + 0.1 / columns] * 2, rtol=1e-5)


def test_timm_s_changes_come_as_often_and_as_strongly_as_there():
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    found = one_batch(dataset_of([ramp] * 1500), [gd.RandAugment(1, 9, space="timm")])["image"]
    tables = {
        "posterize": ramp & 128,
        "solarize": np.where(ramp < 26, ramp, 255 - ramp),
        "solarize and add": np.where(ramp < 128, ramp + 99, ramp),
        "invert": 255 - ramp,
    }
    shares = {name: (found == table).all(axis=(1, 2)).mean() for name, table in tables.items()}
    assert shares == pytest.approx(dict.fromkeys(tables, 1 / 30), abs=0.012)
    # A grey ramp is also left alone by colour, autocontrast, equalising and, inside its edge, sharpness.
    assert (found == ramp).all(axis=(1, 2)).mean() == pytest.approx(1 / 2 + 4 / 30, abs=0.04)
