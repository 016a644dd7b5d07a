import numpy as np
import pytest
from astropy.time import Time
from astropy.utils import iers

import gpudata as gd
from gpudata.datasets.times import as_moment, times_of
from tests.makers.sources import write_fits


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("hmi.m_720s.20110326_000000_TAI.1.magnetogram.fits", "2011-03-25T23:59:26"),
        ("hmi.sharp_cea_720s.377.20110215_020000_TAI.continuum.fits", "2011-02-15T01:59:26"),
        ("aia.lev1_euv_12s.2012-10-20T210004Z.193.image_lev1.fits", "2012-10-20T21:00:04"),
        ("AIA20200512_000300_0193.fits", "2020-05-12T00:03:00"),
        ("AIA20200512_0003_0131.fits", "2020-05-12T00:03:00"),
        ("aia_lev1_171a_2011_02_15t00_00_12_34z_image_lev1.fits", "2011-02-15T00:00:12"),
        ("20200512_000300.193.fits", "2020-05-12T00:03:00"),
        ("efz20040301.000010_s.fits", "2004-03-01T00:00:10"),
        ("2010.10.15_19:15:30.250_TAI", "2010-10-15T19:14:56.250"),
        ("2020-01-01 12:00:00.5-05:30", "2020-01-01T17:30:00.5"),
        ("2020-01-01T12:00:00.123+01:00", "2020-01-01T11:00:00.123"),
        ("20200101120000.npy", "2020-01-01T12:00:00"),
        ("2020-01-01", "2020-01-01"),
    ],
)
def test_spellings(text, utc):
    assert as_moment(text, "at") == np.datetime64(utc)


@pytest.mark.parametrize(
    "text", ["000020200101.jpg", "20200231.fits", "MISSING", "2020-0101", "2020-01-01T25:00:00", "2020-01-01T1:02:03"]
)
def test_what_is_no_time(text):
    with pytest.raises(ValueError, match="takes times"):
        as_moment(text, "at")


def test_tai_converts_as_in_astropy():
    texts = [f"{year}-{month}-01T00:00:{s:02}" for year in range(1973, 2024) for month in ("01", "07") for s in (5, 45)]
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        expected = Time(texts, scale="tai").utc.isot
    assert [as_moment(f"{text}_TAI", "at") for text in texts] == list(map(np.datetime64, expected))


def test_headers_of_every_age_give_one_time(tmp_path):
    headers = [
        {"T_OBS": "2020.01.01_12:00:37_TAI", "DATE-OBS": "2020-01-01T11:58:00"},
        {"T_OBS": "MISSING", "DATE-OBS": "2020-01-01T12:00:00"},
        {"DATE-OBS": "2020-01-01", "TIME-OBS": "12:00:00"},
        {"DATE_OBS": "2020-01-01T12:00:00Z", "TIMESYS": "TAI"},
        {"DATE-OBS": "2020-01-01T12:00:37", "TIMESYS": "TAI"},
        {"DATE-OBS": "2020-01-01T12:01:09.184", "TIMESYS": "TT"},
        {"MJD-OBS": 58849.5},
    ]
    dataset = gd.open(write_fits(tmp_path, headers))
    assert (
        set(times_of(dataset[:-1], None)) == set(times_of(dataset[-1:], "MJD-OBS")) == {np.datetime64("2020-01-01T12")}
    )


def test_public_headers(samples):
    names = ["aia_171_level1.fits", "mdi.fd_M_96m_lev182.20101015_191200_TAI.data.fits", "HinodeSOT.fits"]
    found = [str(times_of(gd.open(samples / "fits" / name), None)[0])[:22] for name in names]
    assert found == ["2011-02-15T00:00:01.34", "2010-10-15T19:14:56.00", "2014-03-01T00:00:00.57"]


def test_a_field_keeps_the_meaning_of_its_keyword_under_any_name(tmp_path):
    headers = {
        "MJD-OBS": {"MJD-OBS": 58849.5},
        "JD": {"JD": 2458850.0},
        "DATE-OBS": {"DATE-OBS": "2020-01-01", "TIME-OBS": "12:00:37", "TIMESYS": "TAI"},
    }
    parts = [gd.open(write_fits(tmp_path / key, [one]), {"t": f"header/{key}"}) for key, one in headers.items()]
    joined = gd.join({"a": gd.concat(parts[:2]), "b": gd.arrays({"k": [0, 1]})}, on="position").select({"t": "a"})
    for dataset in (*parts, joined, parts[0].cache()):
        assert set(times_of(dataset, "t")) == {np.datetime64("2020-01-01T12")}
    assert times_of(parts[0], None)[0] == np.datetime64("2020-01-01T12")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("t", 1577880000),
        ("t", 1577880000 * 10**3),
        ("t", 1577880000.0 * 10**6),
        ("t", 1577880000 * 10**9),
        ("t", 20200101120000),
        ("t", np.datetime64("2020-01-01T12", "ns")),
        ("t", np.datetime64("2020-01-01T12", "h")),
        ("t", np.timedelta64(1577880000, "s")),
        ("obs_mjd", np.float32(58849.5)),
        ("jd", 2458850),
    ],
)
def test_numbers_as_times(name, value):
    times = times_of(gd.arrays({name: [value, None]}), name)
    assert times[0] == np.datetime64("2020-01-01T12")
    assert np.isnat(times[1])


def test_a_number_of_unknown_unit_is_read_as_advised():
    stored = {"t": [10**17, 2 * 10**17]}
    with pytest.raises(gd.DataError, match=r'too large.*gd.Value\(dtype="datetime64\[ns\]"\)'):
        times_of(gd.arrays(stored), "t")
    declared = gd.arrays(stored, {"t": gd.Value(dtype="datetime64[ns]")})
    assert times_of(declared, "t")[0] == np.datetime64(10**17, "ns")
