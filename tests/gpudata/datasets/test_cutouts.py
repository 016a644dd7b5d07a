import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.table import MaskedColumn, QTable, Table
from astropy.wcs import WCS

import gpudata as gd
from gpudata.datasets.base import Reading
from gpudata.datasets.columns import decoded_images
from tests.makers.batches import one_batch

TAN = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 0.0, "CRVAL2": 40.0, "CRPIX1": 30.2, "CRPIX2": 20.0}
TAN |= {"CDELT1": -1e-3, "CDELT2": 1e-3}
SYSTEMS = {
    "across zero": TAN,
    "at the pole": TAN | {"CRVAL2": 90.0, "CROTA2": 30.0},
    "fk4": TAN | {"RADESYS": "FK4", "EQUINOX": 1950.0},
    "galactic": TAN | {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN"},
    "latitude first": TAN | {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN"},
    "sip": TAN | {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3},
}


def mosaic(path, cards=TAN, dtype="f4", shape=(50, 70), rice=False):
    image = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    (fits.CompImageHDU if rice else fits.PrimaryHDU)(image, fits.Header(cards)).writeto(path)
    return image, WCS(fits.Header(cards), naxis=2)


def catalogue(system, x, y):
    sky = system.pixel_to_world(np.array(x, float), np.array(y, float)).icrs
    return {"id": np.arange(len(x)), "ra": sky.ra.deg, "dec": sky.dec.deg}


def by_astropy(image, system, row, size, fill=np.nan):
    sky = SkyCoord(row["ra"], row["dec"], unit="deg")
    place = system.world_to_pixel(sky)
    return Cutout2D(image, np.array(place), size, wcs=system, mode="partial", fill_value=fill)


@pytest.mark.parametrize("size", [8, (5, 12)])
@pytest.mark.parametrize("name", SYSTEMS)
def test_stamps_equal_those_of_astropy(tmp_path, name, size):
    image, system = mosaic(tmp_path / "a.fits", SYSTEMS[name])
    x, y = np.random.default_rng(0).uniform(-10, 80, (2, 40))
    rows = catalogue(system, x, y)
    rows["ra"][0], rows["dec"][1], rows["ra"][1] = np.nan, -rows["dec"][1], rows["ra"][1] + 180
    batch = one_batch(gd.cutouts(tmp_path, rows, size))
    inside = np.flatnonzero((x > -0.5) & (x < 69.5) & (y > -0.5) & (y < 49.5))
    assert batch["id"].tolist() == inside[inside > 1].tolist()
    assert np.isnan(batch["data"]).any()
    for stamp, ra, dec in zip(batch["data"], batch["ra"], batch["dec"], strict=True):
        np.testing.assert_array_equal(stamp, by_astropy(image, system, {"ra": ra, "dec": dec}, size).data)


def test_bands_on_other_grids_and_the_wcs_of_an_exported_stamp(tmp_path):
    g, r = (
        mosaic(tmp_path / "g.fits", SYSTEMS["sip"], "i4", rice=True),
        mosaic(tmp_path / "r.fits", TAN | {"CRPIX1": 9}),
    )
    with pytest.warns(gd.DataWarning, match="do not line up"):
        bands = gd.join({"g": tmp_path / "g.fits", "r": tmp_path / "r.fits"}, on="position")
    rows = catalogue(g[1], [3, 25.3, 60.1], [20, 1.2, 30.7])
    with pytest.raises(ValueError, match="'g' is int32, which cannot hold nan"):
        gd.cutouts(bands, rows, 9)
    stamps = gd.cutouts(bands, rows, 9, fill=-1)
    assert [int(stamp["id"]) for stamp in stamps] == [1, 2]
    for name, (image, system) in {"g": g, "r": r}.items():
        gd.export(stamps.select(name), tmp_path / name, to="fits")
        for stamp, path in zip(stamps, sorted((tmp_path / name).glob("*.fits")), strict=True):
            expected, (data, header) = by_astropy(image, system, stamp, 9, -1), fits.getdata(path, header=True)
            np.testing.assert_array_equal(data, expected.data)
            corners = np.array([[0, 0], [8, 3]])
            np.testing.assert_allclose(WCS(header).all_pix2world(corners, 0), expected.wcs.all_pix2world(corners, 0))


def test_a_row_takes_the_mosaic_that_it_lies_deepest_in(tmp_path):
    _, system = mosaic(tmp_path / "a.fits")
    mosaic(tmp_path / "b.fits", TAN | {"CRPIX1": -19.8})
    stamps = gd.cutouts(tmp_path, catalogue(system, [100, 55, 65, 130, 5], [25] * 5), 4)
    assert [path[-6] for path in stamps.paths()] == ["b", "a", "b", "a"]
    assert sorted(map(len, stamps.split(0.75))) == [1, 3]
    assert len(stamps.where("id > 1 and CRPIX1 > 0")) == 1


def test_bands_that_are_not_joined_are_refused(tmp_path):
    for band in "gr":
        _, system = mosaic(tmp_path / f"{band}.fits", TAN | {"FILTER": band})
    with pytest.raises(gd.DataError, match=r"FILTER is 'r'.*join"):
        gd.cutouts(tmp_path, catalogue(system, [9], [9]), 4)


def test_pixel_positions_in_named_mosaics(tmp_path):
    cubes = {
        name: mosaic(tmp_path / f"{name}.fits", {}, shape=(2, side, side))[0] for name, side in [("a", 20), ("b", 30)]
    }
    rows = {"x": [25, 25, 0.5, 3], "y": [4, 4.5, 7.49, 3], "file": ["a", "b.fits", "a", "c"]}
    with pytest.raises(ValueError, match="on="):
        gd.cutouts(tmp_path, rows, 4, at=("x", "y"), pixels=True)
    stamps = gd.cutouts(tmp_path, rows, 4, at=("x", "y"), pixels=True, on="file")
    for stamp, name in zip(stamps, "ba", strict=True):
        expected = [Cutout2D(plane, (stamp["x"], stamp["y"]), 4, mode="partial").data for plane in cubes[name]]
        np.testing.assert_array_equal(stamp["data"], expected)


def test_a_stamp_costs_the_tiles_under_it(tmp_path):
    image = np.random.default_rng(0).integers(0, 999, (400, 400), np.int32)
    fits.CompImageHDU(image, tile_shape=(20, 20)).writeto(tmp_path / "a.fits")
    stamps = gd.cutouts(tmp_path, {"x": [200], "y": [100]}, 16, at=("x", "y"), pixels=True)
    reading = Reading()
    read = []
    (found,) = decoded_images(stamps.read(np.array([0]), ["data"], reading)["data"], stamps.fields["data"], read.append)
    np.testing.assert_array_equal(found, image[92:108, 192:208])
    assert 0 < sum(read) < (tmp_path / "a.fits").stat().st_size / 50


@pytest.mark.parametrize(
    ("cards", "rows", "message"),
    [
        (TAN, {"ra": [40.0], "dec": [0.0]}, "none of the catalogue's 1 rows"),
        (TAN, {"ra": [40.0], "dec": [120.0]}, "not a latitude"),
        (TAN, {"ra": ["00:00:01"], "dec": [40.0]}, "decimal numbers"),
        ({}, {"ra": [0.0], "dec": [40.0]}, r"a\.fits.*on the sky"),
    ],
)
def test_what_cannot_be_placed_is_named(tmp_path, cards, rows, message):
    mosaic(tmp_path / "a.fits", cards)
    with pytest.raises(gd.DataError, match=message):
        gd.cutouts(tmp_path, rows, 4)


@pytest.mark.parametrize(
    ("longitude", "frame"), [("gal_ra", "icrs"), ("RAB1950", "fk4"), ("LII", "galactic"), ("glon_deg", "galactic")]
)
def test_the_name_of_a_longitude_says_its_frame(tmp_path, longitude, frame):
    image, system = mosaic(tmp_path / "a.fits")
    place = system.pixel_to_world(20, 30).transform_to(frame).spherical
    stamps = gd.cutouts(tmp_path, {longitude: [place.lon.deg], "b": [place.lat.deg]}, 1, at=(longitude, "b"))
    assert stamps[0]["data"] == image[30, 20]


def test_catalogues_as_astronomers_hold_them(tmp_path):
    image, system = mosaic(tmp_path / "a.fits")
    table = Table(catalogue(system, [5, 9, 11], [7, 3, 4]) | {"name": ["M 31", "M 3", "M 1"]}, units={"dec": "deg"})
    table["ra"] = MaskedColumn(table["ra"], mask=[False, False, True])
    table.write(path := tmp_path / "rows.fits")
    for rows in (table, QTable(table), Table.read(path), fits.getdata(path), path):
        batch = one_batch(gd.cutouts(tmp_path / "a.fits", rows, 1).where("name != 'M 3'"))
        assert batch["data"].ravel().tolist() == [image[7, 5]]
