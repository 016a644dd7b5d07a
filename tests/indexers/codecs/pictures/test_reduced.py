import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudata as gd
from indexers.base.errors import DataError
from indexers.codecs.jpeg import turbo
from indexers.codecs.pictures.column import Pictures
from tests.makers.arrays import regions_in
from tests.makers.decoding import blobs_of, encode, noise, regions_of
from tests.makers.entries import with_points
from tests.makers.jpeg_decoding import by_draft, crop, entry_of
from tests.makers.pictures import KINDS, jpeg_of


@settings(max_examples=150)
@given(
    st.sampled_from(sorted({*KINDS} - {"CMYK", "stray bytes"})),
    st.integers(8, 99),
    st.integers(8, 150),
    st.integers(1, 3),
    st.booleans(),
    st.data(),
)
def test_any_region_is_that_of_pillows_draft(kind, height, width, halvings, seek, draws):
    data = jpeg_of(kind, height, width)
    whole = by_draft(data, 2**halvings)
    pictures = with_points([data], [entry_of(data)])[0] if seek else Pictures(blobs_of(data))
    smaller, _ = pictures.reduced(np.array([2**halvings + 0.9]))
    assert tuple(smaller.sizes[0]) == whole.shape[:2]
    region = draws.draw(regions_in(*whole.shape[:2]))
    assert np.array_equal(regions_of(smaller, [0], [region])[0], crop(whole, region))


def test_only_plain_jpegs_are_reduced_and_never_by_more_than_was_asked():
    items = [*[jpeg_of("444")] * 4, jpeg_of("CMYK"), jpeg_of("444", 7, 99), encode(noise(64, 48, 3), "PNG")]
    assert Pictures(blobs_of(*items)).reduced(np.array([0.5, 1.99, 7, 99, 8, 8, 8]))[1].tolist() == [
        1,
        1,
        4,
        8,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("factor", [2, 4, 8])
@pytest.mark.parametrize("kind", ["progressive", "rgb"])
def test_what_only_pillow_decodes_is_reduced_alike(monkeypatch, kind, factor):
    monkeypatch.setattr(turbo, "decode_reduced", lambda *_: False)  # as for a rare subsampling
    expected = by_draft(data := jpeg_of(kind, 15, 43), factor)
    smaller, _ = Pictures(blobs_of(data)).reduced(np.array([factor]))
    assert np.array_equal(regions_of(smaller, [0], [(0, 0, *expected.shape[:2])])[0], expected)


def test_a_truncated_picture_is_still_an_error():
    smaller, _ = Pictures(blobs_of(jpeg_of("444")[:-99])).reduced(np.array([2]))
    with pytest.raises(DataError, match="truncated"):
        regions_of(smaller, [0], [(0, 0, 1, 1)])


@pytest.mark.parametrize(
    ("ops", "changes"),
    [
        ([gd.RandomResizedCrop(32), gd.RandomHorizontalFlip()], True),
        ([gd.Resize(40), gd.CenterCrop(32)], True),
        ([gd.Resize(200), gd.CenterCrop(32)], False),
        ([gd.RandomCrop(32)], False),
        ([gd.CenterCrop(160), gd.BlockMean(2)], False),
    ],
)
def test_a_loader_keeps_the_geometry_and_reduces_only_what_it_shrinks(tmp_path, ops, changes):
    for n in range(4):
        y, x = np.mgrid[: 301 + 9 * n, :403]
        waves = 128 + 100 * np.sin(np.dstack((y, x, y + x)) / 40) + noise(*y.shape, 3) / 16
        (tmp_path / f"{n}.jpg").write_bytes(encode(waves.astype(np.uint8), "JPEG", quality=95))
    batches = []
    for reduce in (False, True):
        parts = [gd.open(tmp_path / name, {"image": gd.Image(reduce=reduce)}) for name in ("[01].jpg", "[23].jpg")]
        with gd.Loader(gd.concat(parts), ops, batch_size=4, device="cpu") as loader:
            batches.append(next(iter(loader))["image"].astype(int))
    differences = np.abs(batches[0] - batches[1])
    assert differences.any() == changes
    assert differences[:, 1:-1, 1:-1].mean() < 1
