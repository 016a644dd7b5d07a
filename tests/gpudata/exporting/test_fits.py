import time
import warnings

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

import gpudata as gd
from tests.makers.batches import magnetogram, noise
from tests.makers.exports import assert_same, contents, exact, frames

SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 30.0, "CRVAL2": 40.0, "CRPIX1": 7.25, "CRPIX2": -3.0}
STEPS = {"CDELT1": -0.01, "CDELT2": 0.02}
SYSTEMS = {
    "cdelt": STEPS,
    "crota": STEPS | {"CROTA2": 170.0},
    "latitude first": STEPS | {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CROTA1": 30.0},
    "pc": STEPS | {"PC1_1": 0.8, "PC1_2": 0.6, "PC2_1": -0.6},
    "cd": {"CD1_1": 0.01, "CD1_2": 0.003, "CD2_2": 0.02},
}
SIP = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3, "B_1_1": 2e-3}
GEOMETRIES = {
    "crop": [gd.RandomCrop((10, 14), patches=2)],
    "turn": [gd.RandomCrop(20), gd.RandomHorizontalFlip(1), gd.RandomRot90()],
    "shrink": [gd.BlockMean(2)],
    "stretch": [gd.Pad(4, padding_mode="edge"), gd.Resize((64, 50)), gd.CenterCrop(20)],
    "rotate": [gd.RandomRotation((20, 40), "bilinear"), gd.CenterCrop(8)],
}


def ramps(path, **cards):
    """Two planes, whose values are their own x and y."""
    fits.writeto(path, np.mgrid[:24, :32][::-1].astype(np.float32), fits.Header(SKY | cards))
    return path


def assert_true_wcs(source, out, key=" "):
    before, paths = WCS(fits.getheader(source), naxis=2, key=key), list(out.glob("*.fits"))
    assert paths
    for path in paths:
        data, header = fits.getdata(path, header=True)
        y, x = np.mgrid[: data.shape[1], : data.shape[2]]
        found = WCS(header, naxis=2, key=key).all_pix2world(x, y, 0)
        np.testing.assert_allclose(found, before.all_pix2world(*data, 0), atol=1e-6, rtol=0)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_every_pixel_keeps_its_place_in_the_sky(tmp_path, system, geometry):
    source = ramps(
        tmp_path / "a.fits", **SYSTEMS[system], CTYPE1A="X", CTYPE2A="Y", CRPIX1A=2.0, CDELT2A=1e-3, CDELT1A=1e-3
    )
    gd.export(source, tmp_path / "out", GEOMETRIES[geometry], to="fits", epochs=2)
    assert_true_wcs(source, tmp_path / "out")
    assert_true_wcs(source, tmp_path / "out", "A")


def test_the_wcs_follows_through_other_formats_and_a_shift_keeps_distortion(tmp_path):
    source = ramps(tmp_path / "a.fits", **SYSTEMS["cd"], **SIP)
    gd.export(source, tmp_path / "npy", [gd.RandomCrop(20)], to="npy", stack=True)
    gd.export(tmp_path / "npy", tmp_path / "out", [gd.RandomCrop(9)], to="fits")
    assert_true_wcs(source, tmp_path / "out")


@pytest.mark.parametrize("ops", [[gd.RandomVerticalFlip(1)], GEOMETRIES["stretch"], [gd.BlockMean(2)] * 2])
def test_distortion_follows_flips_and_scaling(tmp_path, ops):
    source = ramps(tmp_path / "a.fits", **SYSTEMS["cd"], **SIP)
    gd.export(source, tmp_path / "out", ops, to="fits")
    assert_true_wcs(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("cards", "ops"),
    [
        (SIP, [gd.RandomRot90(1)]),
        ({"CPDIS1": "Lookup"}, [gd.CenterCrop(8)]),
        ({"CDELT1": "nan"}, [gd.RandomHorizontalFlip(1)]),
        ({}, [gd.Map(lambda sample, rng: {"data": sample["data"][:, ::-1]})]),
    ],
)
def test_a_wcs_that_cannot_follow_is_dropped_with_a_warning(tmp_path, cards, ops):
    source = ramps(tmp_path / "a.fits", **cards, OBJECT="sun", DATAMAX=31)
    with pytest.warns(gd.DataWarning, match="WCS of 'data'"):
        gd.export(source, tmp_path / "out", ops, to="fits")
    assert list(fits.getheader(tmp_path / "out/a.fits"))[6:] == ["OBJECT", "CHECKSUM", "DATASUM"]


DISC = STEPS | {"R_SUN": 10.0, "X0": 15.5, "Y0": 11.0, "SOLAR_R": 970.0}


@pytest.mark.parametrize(
    ("geometry", "radius"), [("crop", 10), ("turn", 10), ("shrink", 5), ("stretch", None), ("rotate", 10)]
)
def test_the_suns_radius_and_centre_in_pixels_follow(tmp_path, geometry, radius):
    source = ramps(tmp_path / "a.fits", **DISC)
    gd.export(source, tmp_path / "out", GEOMETRIES[geometry], to="fits")
    header = fits.getheader(min((tmp_path / "out").glob("*.fits")))
    assert header.get("R_SUN") == pytest.approx(radius)
    assert header["SOLAR_R"] == 970  # in arcseconds
    before = WCS(fits.getheader(source), naxis=2).all_pix2world(15.5, 11, 0)
    np.testing.assert_allclose(WCS(header, naxis=2).all_pix2world(header["X0"], header["Y0"], 0), before, atol=1e-6)


def test_eits_radius_stays_the_same_angle(tmp_path):
    source = ramps(tmp_path / "a.fits", INSTRUME="EIT", SOLAR_R=372.0, CDELT1=2.5, CDELT2=2.5, X0=3.0)
    gd.export(source, tmp_path / "out", [gd.BlockMean(2)], to="fits")
    header = fits.getheader(tmp_path / "out/a.fits")
    assert (header["SOLAR_R"], header["CDELT1"], header["X0"]) == (186, 5, 3)


def test_a_disc_that_cannot_follow_is_removed(tmp_path):
    cut = gd.Map(lambda sample, rng: {"data": sample["data"][:, 1:]})
    with pytest.warns(gd.DataWarning, match="WCS of 'data'"):
        gd.export(ramps(tmp_path / "a.fits", **DISC), tmp_path / "mapped", [cut], to="fits")
    gd.export(ramps(tmp_path / "b.fits", **DISC | {"R_SUN": "none"}), tmp_path / "text", [gd.BlockMean(2)], to="fits")
    for path in (tmp_path / "mapped/a.fits", tmp_path / "text/b.fits"):
        assert not {"R_SUN", "X0", "Y0"} & set(fits.getheader(path))


def test_a_plane_of_a_cube_keeps_its_place(tmp_path):
    source = gd.open(ramps(tmp_path / "a.fits", CTYPE3="FREQ", CRPIX3=1.0), rows=True)
    gd.export(source, tmp_path / "out", to="fits")
    assert [fits.getval(path, "CRPIX3") for path in sorted((tmp_path / "out").glob("*.fits"))] == [1, 0]


@pytest.mark.parametrize("compress", [None, "rice"])
@pytest.mark.parametrize("code", ["u1", "i1", "u2", "i2", "i4", "u4", "f4", "f8"])
def test_astropy_and_fitsio_read_the_values_and_true_checksums(tmp_path, code, compress):
    source = frames(tmp_path / "in", 1, (5, 7), code)
    gd.export(source, tmp_path / "out", to="fits", compress=compress)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with fits.open(tmp_path / "out/sun-0.fits", checksum=True) as hdus:
            hdus.verify("exception")
            assert exact(hdus[-1].data.astype(hdus[-1].data.dtype.newbyteorder("="))) == exact(source[0]["data"])
    with fitsio.FITS(tmp_path / "out/sun-0.fits") as hdus:
        assert np.array_equal(hdus[-1].read(), source[0]["data"])
        assert hdus[-1].read_header().get("ZCMPTYPE") == (compress and ("GZIP_2" if "f" in code else "RICE_1"))
        for hdu in hdus:
            hdu.verify_checksum()


@pytest.mark.parametrize("quantize", [None, 8])
def test_compressed_floats_do_not_depend_on_the_clock(tmp_path, monkeypatch, quantize):
    image = magnetogram(32)
    image[5] = 3  # a row that cannot be quantised, so that it is gzipped
    for now in (1e9, 2e9):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        source = gd.arrays({"data": [image]}, {"data": gd.Image()})
        gd.export(source, tmp_path / str(now), to="fits", compress="rice", quantize=quantize, verify=True)
    assert contents(tmp_path / str(1e9)) == contents(tmp_path / str(2e9))
    path = tmp_path / str(1e9) / "000000.fits"
    np.testing.assert_array_equal(fitsio.read(path), fits.getdata(path))


@pytest.mark.parametrize("through", [{"to": "fits", "compress": "rice"}, {"to": "npy"}, {"to": "tfrecord"}])
def test_headers_survive_and_scaling_is_made_true(tmp_path, through):
    cards = {"LONG": "word " * 40 + "end", "HIERARCH ESO DET GAIN": 1.5, "HISTORY": "made", "QUALITY": 4}
    image = fits.CompImageHDU(np.int16([[1, 2, -9]]), fits.Header(cards), name="SCI")
    image.header.update(BSCALE=0.5, BZERO=10, BLANK=-9)
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"TELESCOP": "SDO"})), image]).writeto(tmp_path / "a.fits")
    gd.export(tmp_path / "a.fits", tmp_path / "between", **through)
    between = gd.open(tmp_path / "between", {"renamed": "data"})
    with pytest.warns(gd.DataWarning, match="no sample meets 'QUALITY == 5'"):
        assert (len(between.where("QUALITY == 4")), len(between.where("QUALITY == 5"))) == (1, 0)
    gd.export(between, tmp_path / "out", to="fits")
    (path,) = (tmp_path / "out").glob("*.fits")
    data, header = fits.getdata(path, header=True)
    np.testing.assert_array_equal(data, [[10.5, 11, np.nan]])
    assert [header[key] for key in ("LONG", "ESO DET GAIN", "TELESCOP", "EXTNAME")] == [
        cards["LONG"],
        1.5,
        "SDO",
        "SCI",
    ]
    assert list(header["HISTORY"]) == ["made"]
    assert not {"BSCALE", "BZERO", "BLANK", "ZIMAGE"} & set(header)


@pytest.mark.parametrize("to", ["fits", "npy"])
def test_each_field_keeps_its_own_header(tmp_path, to):
    images = [fits.ImageHDU(noise((4, 4), seed=n), fits.Header({"WHO": f"hdu{n}"})) for n in (1, 2)]
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto(tmp_path / "a.fits")
    parts = {"pair": gd.open(tmp_path / "a.fits", hdu=(1, 2)), "sun": frames(tmp_path / "sun", 1, WHO="sun")}
    source = gd.join(parts, on="position").select({"x": "sun", "y": "pair/2", "z": "pair/1"})
    gd.export(source, tmp_path / "between", to=to)
    assert_same(gd.open(tmp_path / "between"), source)
    gd.export(gd.open(tmp_path / "between", ["z", "y", "x"]), tmp_path / "out", to="fits")
    assert [fits.getval(tmp_path / "out" / name / "a.fits", "WHO") for name in "xyz"] == ["sun", "hdu2", "hdu1"]


@pytest.mark.parametrize("declare", [gd.Value, gd.Image])
def test_a_declared_shape_drops_the_wcs(tmp_path, declare):
    source = gd.open(ramps(tmp_path / "a.fits"), {"data": declare(shape=(2, 32, 24))})
    with pytest.warns(gd.DataWarning, match="WCS of 'data'"):
        gd.export(source, tmp_path / "out", to="fits")
    assert "CRPIX1" not in fits.getheader(tmp_path / "out/a.fits")


@pytest.mark.parametrize("cards", [{"CPDIS1": "Lookup"}, {"CTYPE3": "FREQ-TAB"}])
def test_tables_that_stay_behind_are_told(tmp_path, cards):
    with pytest.warns(gd.DataWarning, match="look-up tables"):
        gd.export(ramps(tmp_path / "a.fits", **cards), tmp_path / "out", to="fits")


@pytest.mark.parametrize("shape", [(9,), (4, 5)])
def test_headers_come_through_a_concatenation(tmp_path, shape):
    source = frames(tmp_path / "in", 2, shape)
    gd.export(source, tmp_path / "npy", to="npy")
    gd.export(gd.concat([source, gd.open(tmp_path / "npy")[::-1]]), tmp_path / "out", to="fits")
    assert [one["time"] for one in gd.open(tmp_path / "out", {"time": "header/EXPTIME"})] == [0, 1, 1, 0]


def test_headers_that_go_with_no_field_are_told(tmp_path):
    source, rename = frames(tmp_path / "in"), gd.Map(lambda sample, rng: {"other": sample["data"]})
    for dataset, ops, count in [(source, [], 0), (gd.windows(source, 2), [], 1), (source, [rename], 1)]:
        lossy = gd.export(dataset, tmp_path / "out", ops, to="fits", dry_run=True).lossy
        assert sum("FITS headers" in loss for loss in lossy) == count
    cube = frames(tmp_path / "cubes", shape=(2, 4, 4)).select({"data": gd.Image(axes="THW")})
    assert gd.export(cube, tmp_path / "clips", [gd.CenterCrop(2)], to="fits").lossy == ()
    assert len(gd.open(tmp_path / "clips").where("EXPTIME > 0")) == 2


@pytest.mark.parametrize(("shape", "code"), [((3, 4), "i8"), ((2, 2, 3, 4), "i2")])
def test_what_fitsio_cannot_read_in_tiles_stays_plain(tmp_path, shape, code):
    source = frames(tmp_path / "in", 1, shape, code)
    gd.export(source, tmp_path / "out", to="fits", compress="rice")
    assert np.array_equal(fitsio.read(tmp_path / "out/sun-0.fits"), source[0]["data"])


@pytest.mark.parametrize("code", ["u1", "f4"])
def test_an_image_with_its_channels_last_gets_a_tile_for_each_line(tmp_path, code):
    source = gd.arrays({"data": [noise((5, 40, 3), code)]}, {"data": gd.Image()})
    gd.export(source, tmp_path / "out", to="fits", compress="rice", verify=True)
    path = tmp_path / "out/000000.fits"
    assert fits.getheader(path, 1, disable_image_compression=True)["NAXIS2"] == 5
    for found in (fitsio.read(path), fits.getdata(path)):
        assert np.array_equal(found, source[0]["data"])


def test_a_keyword_that_only_begins_like_a_distortion_keeps_the_wcs(tmp_path):
    source = ramps(tmp_path / "a.fits", **STEPS, DPC=1229328320)  # as MDI has
    gd.export(source, tmp_path / "out", GEOMETRIES["turn"], to="fits")
    assert_true_wcs(source, tmp_path / "out")
    assert fits.getval(tmp_path / "out/a.fits", "DPC") == 1229328320
