"""Our JPEG kernels against Pillow and the CPU's decoder. test_compiling.py also runs this under ASan and UBSan."""

import importlib
import os
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gpudata.backends.base import Rendering
from gpudata.backends.cuda import jpeg_tasks
from gpudata.plans.plan import Plan, scaling
from gpudata.runtime.meter import JPEG_PATH, Meter
from gpudata.runtime.workers import Workers
from indexers.base.errors import DataError
from indexers.codecs.pictures.column import Pictures
from indexers.contract import Entries, Tally
from tests.cuda.emulation.installing import PACKAGE
from tests.fuzz.seek import forged, sealed
from tests.makers.decoding import blobs_of, encode, noise, regions_of
from tests.makers.jpeg import SAVED_AS, picture_of
from tests.makers.jpeg_decoding import by_draft, by_lanes, crop, entry_of, random_regions
from tests.makers.jpeg_writer import SAMPLINGS, written

DENSE = 2**20  # room for a point at every MCU


@pytest.fixture
def gpu(cuda):
    """Gives a region of each picture, and how many of them the kernels decoded."""
    meter = Meter()
    with closing(importlib.import_module(f"{PACKAGE}.backend").CudaBackend(0, "auto", Workers(1), meter, 1)) as backend:

        def decode(pixels, regions):
            regions, plan = np.array(regions), Plan(pixels.sizes, pixels.channels, pixels.dtype)
            plan.move(scaling(1, regions[:, :2], len(regions)), regions[:, 2:])
            meter.counts.clear()
            with backend.job() as job:
                batch = job.deliver({"image": job.render(Rendering(pixels, plan, False, False))})
            images = [image.get() for image in backend.hand_over(batch, None)["image"]]
            return images, meter.counts[JPEG_PATH + "kernels"]

        yield decode


@pytest.fixture(params=["last to first", "first to last"])
def both_orders(request, cuda):
    """Two threads that wrote one address would give other pixels in one of them."""
    if "machine" in request.fixturenames:
        request.getfixturevalue("machine").runs_forwards = request.param == "first to last"
    elif request.param == "first to last":
        pytest.skip("a GPU chooses its own order")


def column_of(pictures, entries, **options):
    entries = blobs_of(*entries)
    points = Entries(entries.data, entries.starts, entries.sizes, Tally())
    return Pictures(replace(blobs_of(*pictures), seek_points=points), **options)


def room_of(data, points_a_row):
    return 24 + 8 * points_a_row * -(-by_draft(data).shape[0] // 8)


def assert_like_pillow(gpu, data, regions, room=DENSE, factor=1):
    count, whole = len(regions), by_draft(data, factor)
    pixels, _ = column_of([data] * count, [entry_of(data, room)] * count).reduced(np.full(count, factor))
    found, decoded = gpu(pixels, regions)
    assert decoded == count
    for image, region in zip(found, regions, strict=True):
        assert np.array_equal(image, crop(whole, region)), region


def assert_random_regions_like_pillow(gpu, data, rng, factor=1):
    """Each is a batch of its own, so that ASan sees the first byte outside its memory."""
    height, width, _ = by_draft(data, factor).shape
    regions = [(0, 0, height, width), *random_regions(rng, height, width, 2)]
    for region, room in zip(regions, rng.permutation([room_of(data, 1), room_of(data, 3), DENSE]), strict=True):
        assert_like_pillow(gpu, data, [region], room, factor)


@pytest.mark.parametrize("kind", [*SAVED_AS, "440", "Gray"])
def test_any_region_is_pillows(gpu, both_orders, kind):
    rng = np.random.default_rng(len(kind))
    for content in ("noise", "squares"):
        assert_random_regions_like_pillow(gpu, picture_of(kind, content, *rng.integers(17, 70, 2).tolist()), rng)


@pytest.mark.parametrize("seed", range(len(SAMPLINGS)))
def test_any_tables_samplings_and_factors_are_pillows(gpu, seed):
    rng = np.random.default_rng(seed)
    data = written(*rng.integers(17, 50, 2).tolist(), SAMPLINGS[seed], seed, interval=seed % 4)
    for factor in (1, 2, 4, 8):
        assert_random_regions_like_pillow(gpu, data, rng, factor)


@pytest.mark.parametrize("kind", ["4:2:0", "4:2:2", "440", "restart inside rows", "Gray"])
def test_every_small_and_odd_size_is_pillows(gpu, kind):
    sides = (1, 2, 3, 4, 5, 8, 15, 16, 17)
    pictures = [picture_of(kind, "noise", height, width) for height in sides for width in sides]
    wholes = [by_draft(data) for data in pictures]
    found, decoded = gpu(column_of(pictures, map(entry_of, pictures)), [(0, 0, *one.shape[:2]) for one in wholes])
    assert decoded == len(pictures)
    assert all(map(np.array_equal, found, wholes))


@pytest.mark.parametrize("kind", ["4:2:0", "4:2:2", "440"])
def test_every_edge_of_a_region_is_pillows(gpu, kind):
    regions = [(at, at, size, size) for at in range(35) for size in (1, 2, 17) if at + size <= 35]
    assert_like_pillow(gpu, picture_of(kind, "noise", 35, 35), regions)


def test_every_exif_turn_and_masks_are_the_cpus(gpu):
    pictures, exif = [], Image.Exif()
    for exif[0x0112] in range(1, 9):
        pictures.append(encode(noise(37, 45, 3), "JPEG", exif=exif))
    turned = column_of(pictures, map(entry_of, pictures), exif=True)
    mask = column_of([picture_of("Gray")] * 8, [entry_of(picture_of("Gray"))] * 8, mask=True)
    for pixels in (turned, mask):
        regions = [(3, 18, 20, 11)] * 8
        found, decoded = gpu(pixels, regions)
        assert decoded == 8
        assert all(map(np.array_equal, found, regions_of(pixels, range(8), regions)))


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_values_that_overflow_are_left_to_libjpeg_as_on_the_cpu(gpu, factor):
    pictures = [written(8, 8, [(1, 1)], seed, largest=2 ** (seed % 12) - 1, step=16) for seed in range(48)]
    entries, regions = list(map(entry_of, pictures)), [(0, 0, 8 // factor, 8 // factor)] * len(pictures)
    pictures, entries = zip(*(pair for pair in zip(pictures, entries, strict=True) if pair[1]), strict=True)
    regions = regions[: len(pictures)]
    kept = sum(one is not None for one in by_lanes(pictures, regions, entries, factors=factor)[0])
    found, decoded = gpu(column_of(pictures, entries).reduced(np.full(len(pictures), factor))[0], regions)
    assert 4 < decoded == kept < len(pictures)
    assert all(np.array_equal(image, by_draft(data, factor)) for image, data in zip(found, pictures, strict=True))


def test_stale_and_damaged_entries_are_not_used(gpu):
    data, other = picture_of("4:2:0"), picture_of("4:2:2")
    entry = entry_of(data)
    entries = [entry, b"", entry_of(other), entry[:-8], entry[:5], entry[:40] + bytes(8) + entry[48:], entry]
    found, decoded = gpu(column_of([data] * len(entries), entries), [(9, 20, 40, 50)] * len(entries))
    assert decoded == 2
    assert all(np.array_equal(image, by_draft(data)[9:49, 20:70]) for image in found)


def test_a_huge_batch_is_decoded_in_rounds(gpu, monkeypatch):
    monkeypatch.setattr(jpeg_tasks, "BLOCKS_A_ROUND", 100)
    overflowing = written(40, 40, SAMPLINGS[0], largest=1000, step=16)
    pictures = [picture_of("4:2:0", "noise", side, side) for side in (20, 21, 90, 22, 23, 24)] + [overflowing] * 2
    entries = [b"" if number == 3 else entry_of(data) for number, data in enumerate(pictures)]
    wholes = [by_draft(data) for data in pictures]
    found, decoded = gpu(column_of(pictures, entries), [(0, 0, *one.shape[:2]) for one in wholes])
    assert all(entries[-2:])
    assert decoded == 5
    assert all(map(np.array_equal, found, wholes))


def outcome(work):
    try:
        return work()[0].tolist()
    except DataError as error:
        return str(error)


@pytest.mark.parametrize("kind", ["4:2:2", "restart each MCU", "restart inside rows", "Gray"])
def test_forged_entries_and_pictures_give_the_cpus_pixels_or_its_error(gpu, kind):
    """Their checksums are right, so only the kernels stand between them and memory."""
    sound, rng, paths = picture_of(kind, "noise", 24, 50), random.Random(kind), set()
    tables_at = sound.index(b"\xff\xc4")
    for trial in range(30):
        data, entry = sound, entry_of(sound, rng.choice([room_of(sound, 1), DENSE]))
        if trial % 2:
            data = data[:tables_at] + forged(data[tables_at:], rng)
        else:
            entry = entry[:12] + forged(entry[12:], rng)
        pixels = column_of([data], [sealed(data, entry)])
        regions = random_regions(np.random.default_rng(trial), 24, 50, 1)

        def on_gpu(pixels=pixels, regions=regions):
            found, decoded = gpu(pixels, regions)
            paths.add(decoded)
            return found

        assert outcome(on_gpu) == outcome(lambda: regions_of(pixels, [0], regions)), trial  # noqa: B023
    assert paths == {0, 1}


def test_public_samples(gpu, samples):
    rng = np.random.default_rng(0)
    pictures = [data for path in sorted((samples / "images").iterdir()) if entry_of(data := path.read_bytes())]
    assert pictures
    for data in pictures:
        assert_like_pillow(gpu, data, random_regions(rng, *by_draft(data).shape[:2], 2))


def test_photographs(gpu, both_orders, photos):
    """Whole, from points as sparse as learnt ones; and a crop from points as dense as found ones."""
    rng, paths = np.random.default_rng(0), sorted(photos.rglob("*.[jJ][pP]*[gG]"))
    for path in paths if os.environ.get("GPUDATA_TEST_ALL_PHOTOS") else paths[:: len(paths) // 5 + 1]:
        if entry_of(data := path.read_bytes()):
            height, width, _ = by_draft(data).shape
            assert_like_pillow(gpu, data, [(0, 0, height, width)], room_of(data, 2))
            assert_like_pillow(gpu, data, random_regions(rng, height, width, 1), room_of(data, 20))
