import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.makers.arrays import regions_in
from tests.makers.jpeg import SAVED_AS, picture_of
from tests.makers.jpeg_decoding import by_draft, by_lanes, crop, entries_in, entry_of, random_regions
from tests.makers.jpeg_writer import SAMPLINGS, segment, written

KINDS = [*SAVED_AS, "440", "Gray"]
CORNER = (0, 0, 4, 4)


def assert_like_pillow(data, regions, factor=1, room=2**20):
    """Without seek points, while noting them, and from them."""
    whole, count = by_draft(data, factor), len(regions)
    plain, _ = by_lanes([data] * count, regions, factors=factor)
    noting, decoded = by_lanes([data] * count, regions, factors=factor, rooms=room)
    assert entries_in(decoded.notes) == [entry_of(data, room)] * count
    seeking, decoded = by_lanes([data] * count, regions, entries_in(decoded.notes), factors=factor, rooms=room)
    assert decoded.used_entry.all()
    assert not decoded.notes.sizes.any()
    for region, found in zip(regions * 3, plain + noting + seeking, strict=True):
        assert np.array_equal(found, crop(whole, region)), region


def assert_drawn_regions_like_pillow(data, height, width, draws):
    factor = draws.draw(st.sampled_from([one for one in (1, 1, 2, 4, 8) if one <= min(height, width)]))
    regions = [draws.draw(regions_in(-(-height // factor), -(-width // factor))) for _ in range(2)]
    assert_like_pillow(data, regions, factor, 24 + 8 * -(-height // 8) * draws.draw(st.sampled_from([1, 3, 25])))


@settings(max_examples=300)
@given(
    st.sampled_from(KINDS),
    st.sampled_from(["noise", "ramp", "squares"]),
    st.integers(1, 70),
    st.integers(1, 450),
    st.data(),
)
def test_any_region_at_any_size_is_pillows(kind, content, height, width, draws):
    assert_drawn_regions_like_pillow(picture_of(kind, content, height, width), height, width, draws)


@settings(max_examples=100)
@given(st.sampled_from(SAMPLINGS), st.integers(1, 40), st.integers(1, 50), st.integers(0, 5), st.data())
def test_any_tables_and_samplings_are_pillows(sampling, height, width, interval, draws):
    assert_drawn_regions_like_pillow(written(height, width, sampling, height * width, interval), height, width, draws)


@pytest.mark.parametrize("seed", range(len(SAMPLINGS)))
def test_skipping_with_any_tables_leads_to_pillows_pixels(seed):
    data = written(120, 260, SAMPLINGS[seed], seed, interval=seed % 2 * 7, largest=(1, 1, 3)[seed % 3], by_rank=True)
    assert_like_pillow(data, [(99, 230, 21, 30), (0, 250, 120, 10), (100, 99, 9, 9)], room=150)


@pytest.mark.parametrize("kind", ["4:2:0", "4:2:2", "440", "restart inside rows"])
@pytest.mark.parametrize("side", [3, 4, 5, 48, 49, 50])
def test_every_edge_of_a_region_is_pillows(kind, side):
    regions = [(at, at, size, size) for at in range(side) for size in (1, 2, 31, 32, 33) if at + size <= side]
    assert_like_pillow(picture_of(kind, "noise", side, side), regions)


def test_pictures_of_all_kinds_share_the_lanes_and_a_bad_one_harms_no_other():
    rng, sizes = np.random.default_rng(0), [(70, 150), (9, 9), (200, 33)]
    cases = [(picture_of(kind, "noise", *size), size) for kind in KINDS for size in sizes] * 3
    cases = [cases[k] for k in rng.permutation(len(cases))]
    regions = [random_regions(rng, *size, 1)[0] for _, size in cases]
    entries = [entry_of(data) if rng.random() < 0.5 else b"" for data, _ in cases]
    spoilt = rng.random(len(cases)) < 0.2
    pictures = [
        data[: data.index(b"\xff\xda") + 15] + b"\xff\xd9" if bad else data
        for (data, _), bad in zip(cases, spoilt, strict=True)
    ]
    for data, region, bad, found in zip(
        pictures, regions, spoilt, by_lanes(pictures, regions, entries)[0], strict=True
    ):
        assert found is None if bad else np.array_equal(found, crop(by_draft(data), region))


def test_grey_may_have_one_channel_and_colour_may_not():
    (grey, colour), _ = by_lanes([picture_of("Gray"), picture_of("440")], [(3, 5, 60, 99)] * 2, channels=1)
    assert np.array_equal(grey, by_draft(picture_of("Gray"))[3:63, 5:104, :1])
    assert colour is None


def test_values_that_libjpeg_would_overflow_on_are_left():
    pictures = [written(8, 8, [(1, 1)], seed, largest=2 ** (seed % 12) - 1, step=16) for seed in range(120)]
    found, _ = by_lanes(pictures, [(0, 0, 8, 8)] * len(pictures))
    kept = [(data, pixels) for data, pixels in zip(pictures, found, strict=True) if pixels is not None]
    assert 10 < len(kept) < 110
    assert all(np.array_equal(pixels, by_draft(data)) for data, pixels in kept)


def with_segment(data, marker, content):
    return data[:2] + segment(marker, content) + data[2:]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1],
        lambda data: data[:-2] + b"\xff\xd8",
        lambda data: data.replace(b"\xff\xc1", b"\xff\xc2", 1),
        lambda data: data.replace(b"\xff\xc1", b"\0\xff\xc1", 1),
        lambda data: data.replace(b"\xff\xdb", b"\xff\xfe", 1),
        lambda data: data.replace(b"\xff\xc4", b"\xff\xfe", 1),
        lambda data: data.replace(b"\0\x3f\0", b"\0\x3e\0", 1),
        lambda data: data.replace(b"\xff\xd0", b"\xff\xd1", 1),
        lambda data: data.replace(b"\xff\xd0", b"\0\xff\xd0", 1),
        lambda data: with_segment(data, 0xEE, b"Adobe" + bytes(7)),
        lambda data: with_segment(data, 0xDB, bytes(60)),
        lambda data: with_segment(data, 0xC4, b"\x04" + bytes(16)),
        lambda _: written(16, 40, [(4, 1), (1, 1), (1, 1)]),
        lambda _: written(16, 40, [(1, 1), (2, 2), (2, 2)]),
        lambda _: written(16, 40, [(2, 2), (2, 1), (1, 1)]),
        lambda _: b"",
    ],
)
def test_what_is_unusual_or_unsound_is_left(change):
    data = written(16, 40, SAMPLINGS[0], interval=2)
    (sound, changed), decoded = by_lanes([data, change(data)], [CORNER] * 2, rooms=999)
    assert np.array_equal(sound, crop(by_draft(data), CORNER))
    assert changed is None
    assert (decoded.notes.sizes > 0).tolist() == [True, False]


@pytest.mark.parametrize("kind", ["4:2:0", "restart each row"])
def test_bytes_after_the_end_do_no_harm(kind):
    assert_like_pillow(picture_of(kind) + b"what a phone appends", [CORNER, (0, 0, 70, 150)])


def test_a_region_outside_the_picture_is_left():
    regions = [(70, 0, 1, 1), (0, 149, 1, 2), (-1, 0, 2, 2), (0, -1, 2, 2)]
    assert by_lanes([picture_of("4:2:0")] * 4, regions)[0] == [None] * 4


def test_damage_below_a_region_costs_only_the_points():
    data = picture_of("finest")
    (above, below), decoded = by_lanes([data[:-3000] + b"\xff\xd9"] * 2, [CORNER, (66, 0, 4, 4)], rooms=999)
    assert np.array_equal(above, crop(by_draft(data), CORNER))
    assert below is None
    assert not decoded.notes.sizes.any()


@pytest.mark.parametrize("damage", [b"\xff\xd5", b"\0\xff\xd4", b""])
def test_lanes_that_share_a_picture_notice_a_wrong_restart_marker(damage):
    data = picture_of("restart each row", height=160)
    changed = data.replace(b"\xff\xd4", damage)  # after the fifth row of MCUs
    (above, below), decoded = by_lanes([changed] * 2, [(0, 0, 79, 150), (150, 0, 4, 4)], rooms=999)
    assert np.array_equal(above, by_draft(data)[:79])
    assert below is None
    assert not decoded.notes.sizes.any()


def test_an_entry_has_as_many_points_as_fit_and_at_least_one_a_row():
    data, rows, columns = picture_of("finest"), 9, 19
    sizes = [len(entry_of(data, 24 + 8 * points)) for points in (rows - 1, rows, 3 * rows - 1, 9999)]
    assert sizes == [0, 24 + 8 * rows, 24 + 8 * 2 * rows, 24 + 8 * rows * columns]


def test_public_samples(samples):
    rng, left = np.random.default_rng(0), set()
    for path in (samples / "images").iterdir():
        if (data := path.read_bytes()).startswith(b"\xff\xd8"):
            if entry_of(data):
                assert_like_pillow(data, random_regions(rng, *by_draft(data).shape[:2], 8))
            else:
                left.add(path.name)
    odd = {"411.jpg", "mjpeg.jpg", "rgb_no_ycbcr.jpg", "tower_progressive.jpg", "jpg-size-6x6.jpg"}
    assert left <= {*odd, "cat-3449999_640_grayscale_12bit.jpg", "ycck.jpg", "jpg-cmyk-2.jpg"}


def test_photographs(photos):
    rng = np.random.default_rng(0)
    for number, path in enumerate(sorted(photos.glob("*.JPEG"))):
        data, factor = path.read_bytes(), (1, 1, 2, 1, 4, 1, 8)[number % 7]
        height, width, _ = by_draft(data, factor).shape
        assert_like_pillow(data, [(0, 0, height, width), *random_regions(rng, height, width, 2)], factor, 2000)


@pytest.mark.usefixtures("photos")
@pytest.mark.slow
def test_the_pixels_are_the_same_on_a_generic_cpu():
    command = [sys.executable, "-m", "pytest", __file__, "-k", "pillows or photographs"]
    generic = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    result = subprocess.run(command, env=generic, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
