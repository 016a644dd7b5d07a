"""Random chains, folded into one pass, against the reference applied op by op."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudata as gd
from tests import reference
from tests.makers.batches import noise, through

lengths = st.integers(1, 40)
sizes = st.tuples(lengths, lengths)
fills = st.sampled_from([0, 7, 200])
borders = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
seeds = st.integers(0, 2**32)

turns = st.sampled_from([gd.RandomHorizontalFlip(), gd.RandomVerticalFlip(), gd.RandomRot90()])
exact = st.one_of(
    turns,
    st.builds(gd.CenterCrop, sizes),
    st.builds(gd.RandomCrop, sizes, pad_if_needed=st.just(True), fill=fills, padding_mode=borders, mask_fill=fills),
    st.builds(gd.Pad, st.tuples(*[st.integers(0, 9)] * 4), fills, borders, mask_fill=fills),
    st.builds(gd.RandomErasing, st.just(0.9), value=fills),
)
values = st.sampled_from([gd.Normalize(3, 2), gd.Clip(-50, 150), gd.SignedLog(10), gd.Asinh(30), gd.FillNaN(5)])
colours = st.sampled_from(
    [
        gd.Grayscale(1),
        gd.Grayscale(3),
        gd.ColorJitter((0.5, 1.5), (0.5, 1.5), (0.2, 2), (-0.5, 0.5)),
        gd.ColorJitter(brightness=(0.5, 1.5), hue=(-0.1, 0.3)),
    ]
)


def resampling(*filters):
    interpolation = st.sampled_from(filters)
    return st.one_of(
        st.builds(gd.Resize, sizes, interpolation, antialias=st.booleans()),
        st.builds(gd.RandomResizedCrop, sizes, interpolation=interpolation),
        st.builds(gd.RandomRotation, st.just(180), interpolation, fill=fills, mask_fill=fills),
        st.builds(
            gd.RandomAffine, st.just(40), st.just((0.2, 0.1)), st.just((0.6, 1.5)), st.just(20), interpolation, fills
        ),
    )


def with_one_resampling(others):
    around = st.lists(others, max_size=3)
    middle = st.lists(resampling("bilinear", "bicubic"), max_size=1)
    return st.tuples(around, middle, around).map(lambda parts: [op for part in parts for op in part])


def results(images, ops, seed, **options):
    """Pairs of what the loader and the reference give."""
    got = through(images, ops, seed=seed, **options)
    mask = options.get("kind") is gd.Mask
    pairs = [
        (got[row], reference.run(image, ops, position=row, seed=seed, mask=mask)) for row, image in enumerate(images)
    ]
    assert [ours.shape for ours, _ in pairs] == [expected.shape for _, expected in pairs]
    return pairs


@settings(max_examples=300)
@given(st.lists(sizes, min_size=1, max_size=3), with_one_resampling(exact | resampling("nearest") | colours), seeds)
def test_pictures_agree_to_rounding(shapes, ops, seed):
    for got, expected in results([noise((*shape, 3), seed=seed) for shape in shapes], ops, seed):
        assert got.dtype == np.uint8
        assert np.abs(got - expected).max() <= 0.52


@settings(max_examples=300)
@given(
    sizes,
    st.sampled_from([(), (2,), (5,)]),
    st.sampled_from([np.float32, np.float32, np.float64]),
    with_one_resampling(exact | resampling("nearest") | values),
    seeds,
)
def test_floats_agree_and_nan_spreads_by_its_rule(size, channels, dtype, ops, seed):
    image = noise(size + channels, dtype, seed)
    image[image > 200] = np.nan
    ((got, expected),) = results([image], ops, seed)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * max(np.ptp(np.nan_to_num(expected)), 100))


@settings(max_examples=150)
@given(sizes, st.lists(exact | resampling("nearest", "bilinear", "bicubic") | values, max_size=5), seeds)
def test_masks_follow_any_chain_exactly(size, ops, seed):
    mask = noise(size, np.int32, seed)
    dataset = gd.arrays({"image": [noise(size)], "mask": [mask]}, {"image": gd.Image(), "mask": gd.Mask()})
    with gd.Loader(dataset, ops, batch_size=1, seed=seed, threads=1) as loader:
        got = next(iter(loader))["mask"][0]
    np.testing.assert_array_equal(got, reference.run(mask, ops, seed=seed, mask=True))


large = st.integers(48, 72)
smooth_resampling = st.one_of(
    st.builds(gd.Resize, st.tuples(large, large), st.sampled_from(["bilinear", "bicubic"])),
    st.builds(gd.RandomResizedCrop, large, st.just((0.5, 1))),
    st.builds(gd.RandomRotation, st.just(180), st.sampled_from(["bilinear", "bicubic"])),
    st.builds(
        gd.RandomAffine, st.just(30), scale=st.just((0.8, 1.3)), shear=st.just(10), interpolation=st.just("bilinear")
    ),
)
gentle = st.one_of(turns, st.builds(gd.CenterCrop, large), st.builds(gd.Pad, st.just(5)), st.just(gd.RandomErasing(1)))


@given(st.lists(st.tuples(smooth_resampling, gentle), min_size=2, max_size=3), seeds)
def test_several_resamplings_agree_on_smooth_pictures_away_from_edges(parts, seed):
    from scipy.ndimage import minimum_filter

    ops = [op for part in parts for op in part]
    y, x = np.mgrid[:64, :64]
    image = np.rint(128 + 50 * np.sin(y / 11) + 50 * np.cos(x / 13)).astype(np.uint8)
    ((got, expected),) = results([image], ops, seed)
    untouched_by_fills = np.isclose(reference.run(np.ones((64, 64)), ops, seed=seed), 1)
    inner = minimum_filter(untouched_by_fills, 7, mode="constant")
    assert np.abs(got - expected)[inner].max(initial=0) <= 2
