import pickle
import weakref

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from indexers.codecs.rice import RicePixels
from tests.makers.batches import magnetogram, noise, one_batch


def images(arrays, axes="HW"):
    return gd.arrays({"data": list(arrays)}, {"data": gd.Image(axes=axes)})


def stitched(tiles, model=lambda batch: batch, batch_size=5, **options):
    with gd.Loader(tiles, batch_size=batch_size, output="data", **options) as loader:
        return [sample["data"] for sample in tiles.stitch(map(model, loader))]


def assert_equal(found, expected):
    assert [(one.dtype, one.shape, one.tobytes()) for one in found] == [
        (one.dtype, one.shape, one.tobytes()) for one in expected
    ]


@given(st.data(), st.sampled_from(["HW", "CHW", "HWC", "DHW", "CDHW", "DHWC"]), st.sampled_from(["f4", "f8", "i2"]))
def test_the_identity_gives_the_source_back(data, axes, code):
    sides = [letter for letter in axes if letter != "C"]
    size = [data.draw(st.integers(1, 6)) for _ in sides]
    overlap = [data.draw(st.integers(0, length - 1)) for length in size]
    shapes = [[2 if letter == "C" else data.draw(st.integers(1, 8)) for letter in axes] for _ in range(2)]
    arrays = [(100 * np.random.default_rng(0).normal(size=shape)).astype(code) for shape in shapes]
    if code != "i2":
        arrays[0].flat[::3], arrays[1].flat[::4], arrays[1].flat[1::4] = np.nan, np.inf, -0.0
    assert_equal(stitched(gd.tiles(images(arrays, axes), size, overlap=overlap), batch_size=64), arrays)


def test_tiles_come_row_by_row_and_the_last_ends_at_the_edge():
    image = np.arange(70).reshape(7, 10)
    tiles = gd.tiles(gd.arrays({"data": [image], "label": [3]}, {"data": gd.Image(), "label": "label"}), 4, overlap=1)
    assert [divmod(int(tile["data"][0, 0]), 10) for tile in tiles] == [(y, x) for y in (0, 3) for x in (0, 3, 6)]
    assert one_batch(tiles)["label"].tolist() == [3] * 6
    assert gd.tiles(images([image[:1, :2]]), (2, 3), fill=-1)[0]["data"].tolist() == [[0, 1, -1], [-1, -1, -1]]


def test_a_finer_image_is_cut_at_the_same_places():
    low = noise((9, 11), np.float32)
    pairs = gd.join({"low": images([low]), "high": images([low.repeat(2, 0).repeat(2, 1)])}, on="position")
    batch = one_batch(gd.tiles(pairs, 8, overlap=2, of="high"))
    assert np.array_equal(batch["high"][:, ::2, ::2], batch["low"])
    with pytest.raises(ValueError, match="multiples of 2"):
        gd.tiles(pairs, 8, overlap=3, of="high")


def test_floats_are_blended_by_distance_from_each_edge_and_classes_are_not():
    tiles = gd.tiles(images([np.zeros((9, 14), np.float32)]), 6, overlap=4)
    outputs = np.random.default_rng(0).normal(size=(len(tiles), 6, 6))
    tent = np.outer(*[[1, 3, 5, 5, 3, 1]] * 2)
    sums, weights = np.zeros((2, 9, 14))
    for output, (y, x) in zip(outputs, [(y, x) for y in (0, 2, 3) for x in range(0, 9, 2)], strict=True):
        sums[y : y + 6, x : x + 6] += tent * output
        weights[y : y + 6, x : x + 6] += tent
    np.testing.assert_allclose(next(iter(tiles.stitch(outputs)))["data"], sums / weights, atol=1e-6)
    tiles = gd.tiles(images([np.zeros((1, 10), np.float32)]), (1, 6), overlap=(0, 2))
    assert next(iter(tiles.stitch(np.repeat([1, 9], 6).reshape(2, 1, 6))))["data"].tolist() == [[1] * 5 + [9] * 5]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("shape", "axes"), [((20, 17), "HW"), ((20, 17, 3), "HWC"), ((3, 20, 17), "CHW")])
def test_channels_end_up_where_the_source_has_them(shape, axes, layout):
    source = [noise(shape, np.float32)]
    assert_equal(stitched(gd.tiles(images(source, axes), 8, overlap=2), layout=layout), source)


def test_tiles_of_windows_and_a_padded_last_batch():
    films = gd.windows(images([noise((9, 9), np.float32, seed) for seed in range(3)]), 2)
    assert_equal(stitched(gd.tiles(films, 4), last_batch="pad"), [film["data"] for film in films])


@pytest.fixture
def discs(tmp_path):
    cards = {"CTYPE1": "HPLN-TAN", "CTYPE2": "HPLT-TAN", "CUNIT1": "arcsec", "CUNIT2": "arcsec", "CROTA2": 179.9}
    cards |= {"CDELT1": 0.5, "CDELT2": 0.5, "CRPIX1": 40.3, "CRPIX2": 51.0, "OBJECT": "sun"}
    (tmp_path / "discs").mkdir()
    for number in range(3):
        hdu = fits.CompImageHDU(magnetogram(96, number), fits.Header(cards))
        hdu.writeto(tmp_path / f"discs/hmi.{number}.fits")
    return gd.open(tmp_path / "discs", seek_points=False)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_image_is_decoded_once_and_shuffled_tiles_are_crops(discs, threads, monkeypatch):
    def all_of(dataset, **options):
        heights.clear()
        with gd.Loader(dataset, batch_size=7, threads=threads, output="data", **options) as loader:
            return sorted(tile.tobytes() for batch in loader for tile in batch)

    def counted(self, *arguments):
        heights.extend(self.regions["height"].tolist())
        decode(self, *arguments)

    tiles, heights, decode = gd.tiles(discs, 32, overlap=8), [], RicePixels.decode_into
    monkeypatch.setattr(RicePixels, "decode_into", counted)
    in_order = all_of(
        pickle.loads(pickle.dumps(tiles)), ops=[gd.MapBatch(lambda batch: batch)]
    )  # which ends prefetching at the epoch
    assert heights == [96] * 3
    assert all_of(tiles, shuffle=True) == in_order
    assert set(heights) == {32}
    monkeypatch.setenv("GPUDATA_MAX_PIXELS", str(96 * 96 - 1))  # too large to be held whole
    assert all_of(gd.tiles(discs, 32, overlap=8)) == in_order
    assert set(heights) == {32}


def test_masks_with_a_plane_for_each_object_are_not_passed_on_uncut():
    stored = {"image": np.zeros((2, 8, 8)), "masks": [np.ones((count, 8, 8), np.uint8) for count in (1, 2)]}
    dataset = gd.arrays(stored, {"image": gd.Image(), "masks": gd.Mask(axes="CHW")})
    with pytest.raises(ValueError, match="cannot cut 'masks'"):
        gd.tiles(dataset, 4)
    with pytest.raises(ValueError, match="cannot cut 'masks'"):
        gd.cutouts(dataset[:1], {"x": [3], "y": [3]}, 4, at=("x", "y"), pixels=True)
    with pytest.raises(ValueError, match="catalogue without rows"):
        gd.cutouts(dataset[:1].select("image"), {"x": [], "y": []}, 4, at=("x", "y"), pixels=True)


def test_a_super_resolved_disc_keeps_its_name_its_header_and_its_place_in_the_sky(discs, tmp_path):
    tiles = gd.tiles(discs, 40, overlap=8)
    with gd.Loader(tiles, batch_size=4, layout="NCHW") as loader:
        gd.export(
            tiles.stitch(batch["data"].repeat(4, 2).repeat(4, 3) for batch in loader), tmp_path / "out", to="fits"
        )
    for number, disc in enumerate(discs):
        data, header = fits.getdata(tmp_path / f"out/hmi.{number}.fits", header=True)
        np.testing.assert_array_equal(data, disc["data"].repeat(4, 0).repeat(4, 1))
        assert header["OBJECT"] == "sun"
        places, before = np.array([[0, 0], [95, 7], [30.5, 60]]), WCS(fits.getheader(discs.paths()[number], 1))
        np.testing.assert_allclose(WCS(header).all_pix2world(places * 4 + 1.5, 0), before.all_pix2world(places, 0))


def test_only_the_image_that_is_being_filled_is_held():
    tiles = gd.tiles(images(np.zeros((4, 8, 8), np.float32)), 4)
    stream = tiles.stitch(np.ones((1, 4, 4), np.float32) for _ in range(16))
    assert stream.fields["data"].shape == (None, None)
    seen = []
    for item in stream.items():
        assert not any(image() is not None for image in seen)
        seen.append(weakref.ref(item.content["data"]))
    assert len(seen) == 4
    with pytest.raises(ValueError, match="used up"):
        list(stream)


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        ([np.ones((3, 4, 4))], gd.DataError, "end after 3 of 4 tiles"),
        ([np.ones((4, 4, 4))] * 2, gd.DataError, "more outputs than the 4 tiles"),
        ([np.ones((2, 4, 4)), np.ones((2, 8, 8))], gd.DataError, "from tile 2 on"),
        ([np.ones((4, 1, 1))], gd.DataError, "multiples of 4"),
        ([np.ones((4, 4, 4, 4))], ValueError, "layout="),
        ([np.ones((4, 4))], ValueError, "whole batches"),
        ([(np.ones((2, 4, 4)),) * 2] * 2, TypeError, "batches of numbers"),
        ([{"data": np.ones((4, 4, 4))}], TypeError, "batches of numbers"),
    ],
)
def test_outputs_that_do_not_fit(outputs, error, message):
    with pytest.raises(error, match=message):
        list(gd.tiles(images([np.zeros((7, 7))]), 4).stitch(outputs))


@pytest.mark.parametrize("batch_size", [1, 5])
def test_shuffled_tiles_are_refused_whatever_came_before(batch_size):
    source = [noise((30, 30), np.float32)]
    tiles, options = gd.tiles(images(source), 2), {"batch_size": batch_size, "threads": 1, "prefetch": 1}
    for _ in range(2):
        with pytest.raises(ValueError, match="shuffle=True"):
            stitched(tiles, shuffle=True, **options)
        assert_equal(stitched(tiles, **options), source)


@pytest.mark.parametrize(("axes", "planes", "kept"), [("CHW", 4, True), ("CHW", 3, False), ("DHW", 4, True)])
def test_a_cube_keeps_its_third_axis_unless_the_outputs_have_other_channels(tmp_path, axes, planes, kept):
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CTYPE3": "FREQ", "CRVAL3": 1e9, "PC3_3": 2.0}
    fits.writeto(tmp_path / "a.fits", noise((4, 8, 8), np.float32), fits.Header(cards))
    tiles = gd.tiles(gd.open(tmp_path / "a.fits", {"data": gd.Image(axes=axes)}), (4, 4))
    gd.export(tiles.stitch(one_batch(tiles)["data"][:, :planes]), tmp_path / "out", to="fits")
    header = fits.getheader(tmp_path / "out/a.fits")
    assert [header.get(keyword) == value for keyword, value in cards.items()] == [True, True, kept, kept, kept]


def test_a_prediction_or_a_crop_has_none_of_its_sources_statistics(tmp_path):
    cards = {"DATAMEAN": 3.0, "DATAP99": 9.0, "DATARMS2": 1.0, "DATATYPE": "science"}
    fits.writeto(tmp_path / "a.fits", noise((8, 8), np.float32), fits.Header(cards))
    tiles = gd.tiles(gd.open(tmp_path / "a.fits"), 4)
    gd.export(tiles.stitch(2 * one_batch(tiles)["data"]), tmp_path / "out", to="fits")
    gd.export(gd.open(tmp_path / "a.fits"), tmp_path / "cut", [gd.CenterCrop(4)], to="fits")
    gd.export(tiles, tmp_path / "tiles", to="fits")
    for folder in ("out", "cut", "tiles"):
        assert cards.keys() & set(fits.getheader(min((tmp_path / folder).glob("*.fits")))) == {"DATATYPE"}


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(
    "op",
    [
        gd.RandomHorizontalFlip(),
        gd.RandomRot90(),
        gd.RandomApply([gd.RandomVerticalFlip()]),
        gd.RandomApply([gd.RandomVerticalFlip(1)]),
        gd.RandomChoice([gd.RandomRot90(1), gd.RandomRot90(2)]),
        gd.CenterCrop(2),
        gd.RandomCrop(4, padding=1),
    ],
)
def test_tiles_that_were_cropped_or_moved_at_random_are_refused(op, batch_size):
    tiles = gd.tiles(images(source := [noise((12, 12), np.float32)]), 4)
    with pytest.raises(ValueError, match=f"{op.name} moves or crops"):
        stitched(tiles, ops=[op], batch_size=batch_size)
    assert_equal(stitched(tiles, batch_size=batch_size), source)


def test_a_margin_must_be_cut_off_before_stitching():
    tiles = gd.tiles(images(source := [noise((12, 12), np.float32)]), 4)
    with pytest.raises(ValueError, match="Pad adds a margin"):
        stitched(tiles, ops=[gd.Pad(2)])
    with pytest.raises(ValueError, match="Pad moves or crops"):
        stitched(tiles, ops=[gd.Pad(2), gd.Resize(4)])
    assert_equal(stitched(tiles, lambda batch: batch[:, 2:-2, 2:-2], ops=[gd.Pad(2)]), source)


def test_a_sure_flip_that_the_model_undoes_is_stitched():
    tiles = gd.tiles(images(source := [noise((12, 12), np.float32)]), 4)
    assert_equal(stitched(tiles, lambda batch: batch[:, :, ::-1], ops=[gd.RandomHorizontalFlip(1)]), source)


def test_one_padded_batch_is_in_order_after_shuffled_training():
    tiles = gd.tiles(images(source := [noise((8, 12), np.float32)]), 4)
    one_batch(tiles, shuffle=True)
    assert_equal(stitched(tiles, batch_size=16, last_batch="pad"), source)


def test_the_share_of_one_rank_is_refused_before_any_image_is_given():
    tiles = gd.tiles(images(np.zeros((4, 16, 16), np.float32)), 4)
    with gd.Loader(tiles, batch_size=4, shard=(0, 2)) as loader, pytest.raises(ValueError, match="passed over"):
        next(iter(tiles.stitch(batch["data"] for batch in loader)))


def test_images_that_are_larger_than_the_first_are_covered():
    arrays = [noise((9 + number, 9), np.float32) for number in range(3)]
    assert_equal(stitched(gd.tiles(gd.source([{"data": one} for one in arrays], {"data": gd.Image()}), 4)), arrays)


def stamps(dataset, size, **options):
    return gd.cutouts(dataset, {"x": [0.25], "y": [0]}, size, at=("x", "y"), pixels=True, **options)


@pytest.mark.parametrize("cut", [gd.tiles, stamps])
def test_masks_have_a_fill_of_their_own(cut):
    columns = {"image": np.ones((1, 1, 1), "f4"), "mask": np.ones((1, 1, 1), "u1")}
    dataset = gd.arrays(columns, {"image": gd.Image(), "mask": gd.Mask()})
    for fill in (114, -1000, np.nan):
        sample = cut(dataset, (1, 2), fill=fill)[0]
        np.testing.assert_array_equal([sample["image"], sample["mask"]], [[[1, fill]], [[1, 0]]])
    assert cut(dataset, (1, 2), mask_fill=255)[0]["mask"].tolist() == [[1, 255]]
    with pytest.raises(ValueError, match="mask_fill="):
        cut(dataset, (1, 2), mask_fill=-1)


def test_text_is_no_flag():
    with pytest.raises(ValueError, match="pixels must be True or False"):
        gd.cutouts(images([np.eye(2)]), {"x": [0], "y": [0]}, 1, at=("x", "y"), pixels="False")
    with pytest.raises(ValueError, match="exif must be True or False"):
        gd.arrays({"data": [np.eye(2)]}, {"data": gd.Image(exif="False")})
