"""Tones, blur, noise and gamma, against Pillow and plain NumPy. tests/frameworks has them against torchvision."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import gpudata as gd
from tests.makers.batches import dataset_of, magnetogram, noise, one_batch, through

PICTURE = (noise((37, 70, 3)) ** 2.0 / 330 + (9, 20, 40)).astype(np.uint8)
TONES = [
    gd.RandomInvert(1),
    gd.RandomSolarize(100, 1),
    gd.RandomPosterize(3, 1),
    gd.RandomAutocontrast(1),
    gd.RandomEqualize(1),
    gd.RandomAdjustSharpness(2, 1),
    gd.RandomGrayscale(1),
    gd.RandomGamma(0.6, 1),
    gd.GaussianBlur((7, 3), 1.5),
]


def alone(image, *ops):
    return through([image], ops)[0]


def blurred(image, sizes, sigma):
    for axis, size in zip((1, 0), sizes, strict=True):
        weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
        margins = [(size // 2,) * 2 if own == axis else (0, 0) for own in range(image.ndim)]
        image = np.apply_along_axis(
            np.convolve, axis, np.pad(image, margins, "reflect"), weights / weights.sum(), "valid"
        )
    return image


@pytest.mark.parametrize(
    ("op", "pillows", "levels"),
    [
        (TONES[0], ImageOps.invert, 0),
        (TONES[1], lambda picture: ImageOps.solarize(picture, 100), 0),
        (TONES[2], lambda picture: ImageOps.posterize(picture, 3), 0),
        (TONES[3], ImageOps.autocontrast, 1),
        (TONES[4], ImageOps.equalize, 0),
        (TONES[5], lambda picture: ImageEnhance.Sharpness(picture).enhance(2), 1),
        (TONES[6], lambda picture: picture.convert("L").convert("RGB"), 1),
        (TONES[7], lambda picture: picture.point(lambda level: int(255.999 * (level / 255) ** 0.6)), 0),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_as_in_pillow(op, pillows, levels):
    expected = np.asarray(pillows(Image.fromarray(PICTURE)), int)
    np.testing.assert_allclose(alone(PICTURE, op), expected, rtol=0, atol=levels)


@pytest.mark.parametrize("op", TONES, ids=lambda op: op.name)
def test_in_a_chain_as_by_itself(op):
    """A crop after it needs its margin or the whole image, and a crop before it hides the rest."""
    before, after = [gd.CenterCrop((30, 33)), gd.RandomRot90(1)], [gd.RandomCrop((9, 5)), gd.RandomHorizontalFlip(1)]
    within = alone(alone(PICTURE, *before), op)
    places = [gd.RandomVerticalFlip(0)] * 3  # so that the crop has the same draws
    np.testing.assert_array_equal(through([PICTURE] * 9, [*before, op, *after]), through([within] * 9, places + after))


@pytest.mark.parametrize("op", TONES[1:5], ids=lambda op: op.name)
def test_after_a_resize_it_sees_whole_levels(op):
    np.testing.assert_array_equal(alone(PICTURE, gd.Resize(25), op), alone(alone(PICTURE, gd.Resize(25)), op))


@pytest.mark.parametrize("op", [op for op in TONES if op.name != "RandomSolarize"], ids=lambda op: op.name)
def test_deeper_pictures_come_out_as_their_8_bits_would(op):
    expected = alone(PICTURE, op)
    np.testing.assert_allclose(alone(PICTURE * np.uint16(257), op) / 257, expected, atol=2)
    np.testing.assert_allclose(alone(PICTURE / np.float32(255), op) * 255, expected, atol=2)


@pytest.mark.parametrize("op", [gd.RandomInvert(0.3), gd.RandomGrayscale(0.3), gd.RandomGamma((2, 3), 0.3)], ids=repr)
def test_p_is_the_share_of_samples(op):
    images = one_batch(dataset_of([PICTURE[:2, :2]] * 2000), [op])["image"]
    assert (images != PICTURE[:2, :2]).any(axis=(1, 2, 3)).mean() == pytest.approx(0.3, abs=0.035)


def test_flat_and_tiny_pictures_stay_as_they_are():
    ops = [gd.RandomAutocontrast(1), gd.RandomEqualize(1), gd.RandomAdjustSharpness(1.7, 1), gd.GaussianBlur(9, 2)]
    for image in through([np.full(shape, 77, np.uint8) for shape in [(1, 1), (2, 3), (30, 40)]], ops):
        assert (image == 77).all()


@pytest.mark.parametrize("shape", [(37, 70), (3, 2), (20, 9, 5)])
def test_blur_takes_any_range_and_channels(shape):
    image = noise(shape, np.float32)
    np.testing.assert_allclose(alone(image, gd.GaussianBlur((9, 5), 1.7)), blurred(image, (9, 5), 1.7), atol=1e-3)


def test_nan_spreads_only_as_far_as_it_has_weight_and_is_in_no_statistic():
    disc = magnetogram(40)
    near = blurred(np.isnan(disc) * 1.0, (3, 3), 1) > 0
    np.testing.assert_array_equal(np.isnan(alone(disc, gd.GaussianBlur(21, 0.3))), near)
    for op in (gd.RandomAutocontrast(1), gd.RandomEqualize(1), gd.ColorJitter(contrast=(0.5, 0.5))):
        found = alone(disc / 1000 + 0.5, op)
        np.testing.assert_array_equal(np.isnan(found), np.isnan(disc))
        assert np.nanstd(found) > 0.04


def test_gamma_keeps_the_sign_of_any_float():
    image = magnetogram(20)
    image[9, 9:12] = 0, np.inf, 1e-20
    np.testing.assert_allclose(alone(image, gd.RandomGamma(1.5, 1)), np.sign(image) * abs(image) ** 1.5, rtol=1e-6)


def test_noise_is_normal_and_new_for_each_sample_frame_and_channel():
    frames = gd.arrays({"image": np.full((2, 2, 3, 60, 60), 500, np.float32)}, {"image": gd.Image(axes="TCHW")})
    planes = one_batch(frames, [gd.GaussianNoise(3, 20)])["image"].reshape(12, -1)
    assert (planes.mean(), planes.std()) == pytest.approx((503, 20), abs=0.3)
    assert (abs(planes - 503) > 40).mean() == pytest.approx(0.0455, abs=0.004)
    assert abs(np.corrcoef(planes) - np.eye(12)).max() < 0.07


def test_noise_holds_only_pictures_between_black_and_white():
    ramp = np.linspace(0, 1, 2500, dtype=np.float32).reshape(50, 50)
    picture, signal = through([ramp, ramp * 2], [gd.GaussianNoise()])
    assert (picture.min(), picture.max()) == (0, 1)
    assert signal.min() < 0
    assert (signal - ramp * 2).std() == pytest.approx(0.1, rel=0.05)
    assert alone(ramp, gd.GaussianNoise(clip=False)).max() > 1
    assert alone(np.full((50, 50), 128, np.uint8), gd.GaussianNoise()).std() == pytest.approx(25.5, rel=0.05)


def test_noise_and_gamma_take_spectra_of_any_length():
    spectra = [np.full(length, -4.0) for length in (4000, 4000, 3000)]
    ops = [gd.RandomGamma(0.5, 1, fields="flux"), gd.GaussianNoise(1, 0.5, fields="flux")]
    ragged, dense = (
        one_batch(gd.source([{"flux": flux} for flux in own]), ops, ragged=True)["flux"]
        for own in (spectra, spectra[:2])
    )
    np.testing.assert_array_equal(ragged[:2], dense)
    assert (ragged[2].mean(), ragged[2].std()) == pytest.approx((-1, 0.5), abs=0.03)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (lambda: [gd.Normalize(0, 1), gd.RandomInvert()], "before any normalisation"),
        (lambda: [gd.RandomSolarize(256)], "from 0 to 255"),
        (lambda: [gd.RandomPosterize(9)], "bits must be"),
        (lambda: [gd.RandomAdjustSharpness(-1)], "sharpness_factor must be"),
        (lambda: [gd.GaussianBlur(4)], "odd"),
        (lambda: [gd.GaussianBlur(3, (0, 1))], "sigma must be above zero"),
        (lambda: [gd.GaussianNoise(sigma=-1)], "sigma must be"),
        (lambda: [gd.RandomGamma((2, 1))], "lowest, highest"),
    ],
)
def test_what_is_refused(ops, message):
    with pytest.raises(ValueError, match=message):
        through([PICTURE], ops())
