import datetime
import gzip
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from gpudata.datasets.base import Reading
from tests.makers.sources import marks, write_examples, write_fits, write_npy


def pairs(joined, **circumstances):
    return list(zip(*(marks(joined, name, **circumstances) for name in joined.fields), strict=True))


def folders(root, **parts):
    return {name: write_npy(root / name, values) for name, values in parts.items()}


def timed(seconds):
    return gd.arrays({"t": np.array(seconds, np.float64)})


def test_names_pair_up_whatever_the_suffix(tmp_path):
    low = write_npy(tmp_path / "low", {"a.1.npy": 0, "a.2.npy": 1, "a.3.npy": 2, "a.4.npy": 3})
    high = write_fits(tmp_path / "high", {"a.1.fits": {}, "a.2.fits.gz": {}, "a.3.fits": {}, "a.4.FTS": {}})
    (high / "a.3.fits").rename(high / "a.3.fits.fz")
    joined = gd.join({"low": gd.open(low)[::-1], "high": high})
    assert pairs(joined) == [(3, 3), (2, 2), (1, 1), (0, 0)]
    assert joined.dropped == {"low": 0, "high": 0}


def test_folders_tell_equal_names_apart(tmp_path):
    parts = folders(tmp_path, a={"x/1.npy": 1, "y/1.npy": 2, "z/1.npy": 3}, b={"y/1.npy": 20})
    with pytest.warns(gd.DataWarning):
        assert pairs(gd.join(parts, missing="drop")) == [(2, 20)]


def test_distinct_names_need_no_equal_folders(tmp_path):
    parts = folders(tmp_path, a={"2011/p.npy": 1, "2010/q.npy": 2}, b={"p.npy": 10, "q.npy": 20})
    assert pairs(gd.join(parts)) == [(2, 20), (1, 10)]


def test_a_rule_may_be_in_any_letter_case(tmp_path):
    assert pairs(gd.join(folders(tmp_path, a={"1.npy": 1}, b={"2.npy": 2}), on="Position")) == [(1, 2)]


def test_paths_follow_the_samples(tmp_path):
    names = {f"{k}.npy": k for k in range(4)}
    joined = gd.join(folders(tmp_path, a=names, b=names))
    assert joined[[3, 1]].paths() == [str(tmp_path / "a" / name) for name in ("3.npy", "1.npy")]
    assert gd.windows(joined, 3).paths() == joined.paths()[:2]
    rows, held = gd.open(tmp_path / "b/2.npy", rows=True), gd.arrays({"data": np.zeros((1, 6), np.float32)})
    assert gd.concat([held, rows]).paths() == [None, *[str(tmp_path / "b/2.npy")] * 4]


def test_a_missing_partner_is_listed_or_counted(tmp_path):
    parts = folders(
        tmp_path, a={"1.npy": 1, "2.npy": 2, "3.npy": 3}, b={"1.npy": 1, "3.npy": 3, "4.npy": 4, "5.npy": 5}
    )
    with pytest.raises(gd.DataError, match=r"partner in 'b' \(.*a/2.npy\).*partner in 'a' \(.*4.npy.*5.npy.*drop"):
        gd.join(parts)
    with pytest.warns(gd.DataWarning, match="made 2 samples and dropped 3"):
        joined = gd.join(parts, missing="drop")
    assert (pairs(joined), joined.dropped) == ([(1, 1), (3, 3)], {"a": 1, "b": 2})


def test_a_duplicate_key_is_listed_or_dropped_whole(tmp_path):
    parts = folders(tmp_path, a={"1.npy": 1, "2.npy": 2}, b={"1.npy": 1, "2.npy": 2})
    (parts["b"] / "1.npy.gz").write_bytes(gzip.compress((parts["b"] / "1.npy").read_bytes()))
    with pytest.raises(gd.DataError, match=r"2 with a duplicate key \(.*1.npy \| .*1.npy.gz\)"):
        gd.join(parts)
    with pytest.warns(gd.DataWarning):
        assert pairs(gd.join(parts, missing="drop")) == [(2, 2)]


def test_nothing_in_common_is_an_error_also_when_dropping(tmp_path):
    parts = folders(tmp_path, a={f"a{k}.npy": k for k in range(13)}, b={"b.npy": 1})
    with pytest.raises(gd.DataError, match=r"no samples pair up.*and 11 more.*on=.time"):
        gd.join(parts, missing="drop")


@pytest.mark.parametrize("on", [r"_(\d+)\.", re.compile(r"(?P<key>\d+)\.npy"), r"img_(\d+)|mask_(\d+)"])
def test_a_pattern_captures_the_key(tmp_path, on):
    parts = folders(tmp_path, a={"img_1.npy": 1, "img_2.npy": 2}, b={"z_mask_1.npy": 10, "mask_2.npy": 20})
    assert pairs(gd.join(parts, on=on)) == [(1, 10), (2, 20)]


def test_a_pattern_with_a_slash_sees_folders(tmp_path):
    write_npy(tmp_path, {"case1/scan.npy": 1, "case1/seg.npy": 10, "case2/scan.npy": 2, "case2/seg.npy": 20})
    parts = {name: f"{tmp_path}/*/{name}.npy" for name in ("scan", "seg")}
    assert pairs(gd.join(parts, on=r"case(\d+)/")) == [(1, 10), (2, 20)]


def test_a_name_that_the_pattern_misses_is_listed(tmp_path):
    parts = folders(tmp_path, a={"1.npy": 1, "odd.npy": 2}, b={"1.npy": 1, "odd.npy": 2})
    with pytest.raises(gd.DataError, match=r"without a key \(.*odd.npy"):
        gd.join(parts, on=r"(\d)")


def test_records_pair_up_by_file_and_number(tmp_path):
    for part, factor in (("a", 1), ("b", 10)):
        for shard, values in (("x", [1, 2, 3]), ("y", [4, 5])):
            write_examples(tmp_path / part / f"{shard}.tfrecord", [{"v": value * factor} for value in values])
    joined = gd.join({"a": gd.open(tmp_path / "a")[[4, 0, 2, 1, 3]], "b": tmp_path / "b"})
    assert pairs(joined) == [(5, 50), (1, 10), (3, 30), (2, 20), (4, 40)]


def test_positions_need_equal_lengths(tmp_path):
    folder = write_npy(tmp_path, {"p.npy": 1, "q.npy": 2})
    assert pairs(gd.join({"a": folder, "b": gd.arrays({"y": [7, 8]})}, on="position")) == [(1, 7), (2, 8)]
    with pytest.raises(gd.DataError, match="'a' has 2, 'b' has 3"):
        gd.join({"a": folder, "b": gd.arrays({"y": [7, 8, 9]})}, on="position", missing="drop")


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
def test_skipped_files_shift_no_pairs(tmp_path):
    parts = folders(tmp_path, **{part: {f"{k}.npy": k for k in range(4)} for part in "ab"})
    for path in (parts["a"] / "0.npy", parts["b"] / "2.npy"):
        path.write_bytes(path.read_bytes()[:-9])
    opened = {name: gd.open(folder, on_error="skip") for name, folder in parts.items()}
    assert pairs(gd.join(opened, missing="drop")) == [(1, 1), (3, 3)]
    with pytest.raises(gd.DataError, match=r"a/0.npy.*wrong partners"):
        gd.join(opened, on="position")


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
@pytest.mark.parametrize("on", ["name", "position"])
def test_skipped_records_shift_no_pairs(tmp_path, on):
    sound, holed = (write_examples(tmp_path / part / "x.tfrecord", [{"v": k} for k in range(9)]) for part in "ab")
    data = bytearray(holed.read_bytes())
    data[len(data) // 9 * 4] ^= 0x40
    holed.write_bytes(data)
    with pytest.raises(gd.DataError, match="wrong partners"):
        gd.join({"a": gd.open(sound)[:8], "b": gd.open(holed, on_error="skip")}, on=on, missing="drop")


SOLAR_NAMES = {
    "hmi": {"hmi.m_720s.20200512_000337_TAI.1.magnetogram.npy": 1, "hmi.m_720s.20110326_000034_TAI.1.m.npy": 2},
    "lev1": {"aia.lev1_euv_12s.2020-05-12T000300Z.193.image_lev1.npy": 1, "aia.2011-03-26T000000Z.193.npy": 2},
    "synoptic": {"AIA20200512_000300_0193.npy": 1, "AIA20110326_0000_0193.npy": 2},
}


def test_times_in_names_agree_exactly_across_leap_seconds(tmp_path):
    assert pairs(gd.join(folders(tmp_path, **SOLAR_NAMES), on="time", within=0)) == [(2, 2, 2), (1, 1, 1)]


def test_tai_needs_no_socket_and_no_astropy(tmp_path):
    script = f"""
import sys
events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.")) and events.append(event))
import gpudata as gd
assert not {{"numba", "astropy", "PIL"}} & set(sys.modules)
joined = gd.join({ {name: str(path) for name, path in folders(tmp_path, **SOLAR_NAMES).items()} }, on="time", within=0)
print(len(joined), "astropy" in sys.modules, events)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2 False []"


@pytest.mark.parametrize(
    "within", ["90s", "1.5min", "1m30s", 90, datetime.timedelta(seconds=90), np.timedelta64(90, "s")]
)
def test_within_includes_its_end(within):
    parts = {"a": timed([0, 1000, 2000]), "b": timed([90, 1091, 1950])}
    with pytest.warns(gd.DataWarning, match="within 90 s"):
        assert pairs(gd.join(parts, on="time", within=within, time="t", missing="drop")) == [(0, 90), (2000, 1950)]


def test_a_header_comes_before_the_name_unless_asked(tmp_path):
    names = ["20200101_000000.fits", "20200101_010000.fits"]
    hmi = [{"T_OBS": "2020.01.01_01:00:37_TAI", "T_REC": "2020.01.01_00:00:37_TAI"}]
    hmi.append({"T_OBS": hmi[0]["T_REC"], "T_REC": hmi[0]["T_OBS"]})
    parts = {
        "hmi": write_fits(tmp_path / "hmi", dict(zip(names, hmi, strict=True))),
        "aia": write_fits(tmp_path / "aia", [{"DATE-OBS": f"2020-01-01T0{hour}:00:00.5"} for hour in (0, 1)]),
    }
    assert pairs(gd.join(parts, on="time", within="1s")) == [(0, 1), (1, 0)]
    for source in ("name", "T_REC"):
        assert pairs(gd.join(parts, on="time", within="1s", time={"hmi": source})) == [(0, 0), (1, 1)]


def test_the_sparsest_part_chooses():
    parts = {"dense": timed(range(0, 200, 10)), "a": timed([52, 151]), "b": timed([68, 140])}
    with pytest.warns(gd.DataWarning):
        joined = gd.join(parts, on="time", within=20, time="t", missing="drop")
    assert pairs(joined) == [(50, 52, 68), (150, 151, 140)]


def test_ties_leave_nobody_out():
    joined = gd.join({"a": timed([0, 10, 20]), "b": timed([5, 15, 25])}, on="time", within=5, time="t")
    assert pairs(joined) == [(0, 5), (10, 15), (20, 25)]


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
@given(*[st.lists(st.integers(1, 60), unique=True, max_size=12)] * 2, st.integers(0, 9))
def test_time_pairs_are_those_of_a_plain_search(a, b, within):
    a, b = sorted(([*a, 0], [*b, 0]), key=len)
    nearest = sorted((abs(x - y), x, y) for x in a for y in b if abs(x - y) == min(abs(x - z) for z in b) <= within)
    expected = {}
    for _, x, y in nearest:
        if x not in expected and y not in expected.values():
            expected[x] = y
    joined = gd.join({"a": timed(a), "b": timed(b)}, on="time", within=within, time="t", missing="drop")
    assert pairs(joined) == [(x, expected[x]) for x in a if x in expected]


def test_equal_and_unknown_times_are_errors(tmp_path):
    with pytest.raises(gd.DataError, match="2 with a duplicate key"):
        gd.join({"a": timed([0, 9]), "b": timed([0, 9, 9])}, on="time", within=1, time="t")
    parts = folders(tmp_path, a={"20200101.npy": 1, "dark.npy": 2}, b={"20200101.npy": 1})
    with pytest.raises(gd.DataError, match=r"dark.npy: no time was found"):
        gd.join(parts, on="time", within=1)
    with pytest.warns(gd.DataWarning, match="dark.npy"):
        assert pairs(gd.join(parts, on="time", within=1, missing="drop")) == [(1, 1)]


def test_random_parts_are_shuffled_apart_in_each_epoch():
    joined = gd.join({"a": timed(range(20)), "b": timed(range(20)), "few": timed(range(7))}, on="random")
    epochs = [pairs(joined, seed=seed, epoch=epoch) for seed, epoch in ((0, 0), (0, 1), (1, 0), (0, 0))]
    assert epochs[0] == epochs[3]
    assert len({frozenset(epoch) for epoch in epochs}) == 3
    for epoch in epochs:
        a, b, few = zip(*epoch, strict=True)
        assert a != b
        assert sorted(a) == sorted(b) == list(range(20))
        assert sorted(Counter(few).values()) == [2] + [3] * 6
    assert joined.origin(3, "b", Reading(epoch=1)).place.startswith(f"sample {epochs[1][3][1]} ")


@pytest.mark.parametrize("call", [lambda ds: ds.split(0.5), lambda ds: ds.where("a > 1"), lambda ds: gd.windows(ds, 2)])
def test_random_pairs_cannot_be_chosen_from(call):
    with pytest.raises(ValueError, match="then join them"):
        call(gd.join({"a": timed(range(4)), "b": timed(range(4))}, on="random")[:3])


def test_fields_take_their_parts_names():
    stored = {"i": np.zeros((1, 10, 20)), "b": [[[0, 0, 0.5, 1]]], "l": [[3]]}
    left = gd.arrays(stored, {"i": gd.Image(), "b": gd.Boxes(normalized=True, labels="l"), "l": "l"})
    joined = gd.join({"y": gd.arrays({"v": [1]}), "left": left}, on="position")
    assert list(joined.fields) == ["y", "left/i", "left/b", "left/l"]
    assert (joined.fields["left/b"].of, joined.fields["left/b"].labels) == ("left/i", ("left/l",))
    renamed = joined.select({"image": "left/i", "boxes": "left/b", "labels": "left/l"})
    assert (renamed.fields["boxes"].of, renamed.fields["boxes"].labels) == ("image", ("labels",))
    assert renamed[0]["boxes"].tolist() == [[0, 0, 10, 10]]
    with pytest.raises(ValueError, match="two parts"):
        gd.join({"left/i": gd.arrays({"v": [1]}), "left": left}, on="position")


def test_headers_and_origins_reach_the_right_part(tmp_path):
    parts = {name: write_fits(tmp_path / name, [{"EXPTIME": value}]) for name, value in (("aia", 2.0), ("hmi", 9.0))}
    joined = gd.join(parts)
    assert joined.select({"e": "hmi/header/EXPTIME"})[0] == {"e": 9.0}
    assert joined.field("hmi/header/NOPE") is None
    for name, part in ((None, "aia"), ("hmi", "hmi"), ("hmi/header/EXPTIME", "hmi")):
        assert joined.origin(0, name, Reading()).path == str(parts[part] / "000.fits")


def matrix(kind, degrees, scale=1):
    return {f"{kind}1_2": -scale * np.sin(np.radians(degrees)), f"{kind}2_2": scale * np.cos(np.radians(degrees))}


@pytest.mark.parametrize("turned", [{"CROTA2": 180.08}, matrix("PC", 180), matrix("CD", 4, 1e-4), {"CDELT2": -1.0}])
def test_unequal_roll_angles_are_warned_of(tmp_path, turned):
    upright = {"CROTA2": 0.02}
    parts = {"a": write_fits(tmp_path / "a", [upright] * 3), "b": write_fits(tmp_path / "b", [upright] * 2 + [turned])}
    with pytest.warns(gd.DataWarning, match=r"roll angle is 0.0 degrees in 'a'.*b/002.fits.*fields='b'"):
        gd.join(parts)


@pytest.mark.parametrize("other", [{"CROTA2": -329.9}, matrix("PC", 30), matrix("CD", 30, 1e-4), {}])
def test_equal_or_unknown_roll_angles_are_not(tmp_path, other, recwarn):
    gd.join({"a": write_fits(tmp_path / "a", [{"CROTA2": 30.0}]), "b": write_fits(tmp_path / "b", [other])})
    assert not recwarn.list


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "tiem"}, "Did you mean 'time'"),
        ({"on": "("}, "not a regular expression"),
        ({"on": "time"}, 'within="90s"'),
        ({"on": "time", "within": "90 parsecs"}, "such as"),
        ({"on": "time", "within": -1}, "such as"),
        ({"on": "time", "within": 1, "time": {"aa": "t"}}, "Did you mean 'a'"),
        ({"on": "time", "within": 1, "time": "tt"}, "Did you mean 't'"),
        ({"within": 1}, 'for on="time"'),
        ({"missing": "skip"}, '"raise" or "drop"'),
        ({}, 'on="position"'),
    ],
)
def test_wrong_calls_name_the_cure(options, message):
    with pytest.raises(ValueError, match=message):
        gd.join({"a": timed([1]), "b": timed([1])}, **options)


def sky(scale=0.6, unit="arcsec", **others):
    header = {"CTYPE1": "HPLN-TAN", "CTYPE2": "HPLT-TAN", "CUNIT1": unit, "CUNIT2": unit, "CRPIX1": 3.5, "CRPIX2": 2.5}
    return header | {"CDELT1": scale, "CDELT2": scale} | others


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (sky(0.504), r"field of view is 3.6 x 2.4 arcsec in 'a'.* and 3.024 x 2.016 arcsec in 'b'"),
        (sky(1, CD1_1=0.5, CD2_2=0.5), "field of view"),
        (sky(CRVAL1=1.0), r"centre is at \(0.0, 0.0\) arcsec in 'a'.* and \(1.0, 0.0\)"),
        (sky(CRPIX2=1.0), "centre"),
        (sky(CDELT1=-0.6), r"first axis rises in 'a'.* and falls in 'b'.*RandomHorizontalFlip\(1, fields='b'\)"),
    ],
)
def test_other_parts_of_the_sky_are_warned_of(tmp_path, other, message):
    with pytest.warns(gd.DataWarning, match=message):
        gd.join({"a": write_fits(tmp_path / "a", [sky()]), "b": write_fits(tmp_path / "b", [other])})


def test_one_view_in_other_units_and_resolutions_is_not(tmp_path, recwarn):
    (tmp_path / "b").mkdir()
    header = fits.Header(sky(0.3 / 3600, "deg", CRPIX1=6.5, CRPIX2=4.5, CRVAL1=360.0))
    fits.CompImageHDU(np.zeros((8, 12), "i2"), header).writeto(tmp_path / "b" / "000.fits")
    gd.join({"a": write_fits(tmp_path / "a", [sky()]), "b": tmp_path / "b"})
    assert not recwarn.list


def test_fields_and_keywords_as_keys(tmp_path):
    headers = [{"HARPNUM": harp, "T_REC": f"2011.02.1{day}_00:00:00"} for harp in (377, 401) for day in (3, 4)]
    images = gd.open(write_fits(tmp_path, headers))
    days = np.array(["2011-02-14", "2011-02-13"] * 2, "datetime64[ns]")
    names = ["003.fits", "002", "001", "000.jpg"]
    table = gd.arrays({"k": [3, 2, 1, 0], "harp": [401, 401, 377, 377], "day": days, "file": names})
    for on in (
        {"image": ("HARPNUM", "T_REC"), "table": ["harp", "day"]},
        {"image": "name", "table": "file"},
        {"image": "name", "table": "k"},
    ):
        assert marks(gd.join({"image": images, "table": table}, on=on), "table/k") == [0, 1, 2, 3]
    for on in ("k", ["harp", "day"]):
        assert marks(gd.join({"a": table, "b": table[::-1]}, on=on), "b/k") == [3, 2, 1, 0]
    with pytest.raises(gd.DataError, match=r"duplicate key.*keys that tell these samples apart"):
        gd.join({"a": table, "b": table}, on="harp")
    for on in (5, [], {"a": "k"}, {"a": "k", "b": ["k", "day"]}):
        with pytest.raises((TypeError, ValueError), match="on="):
            gd.join({"a": table, "b": table}, on=on)


def test_the_tolerance_that_an_error_advises_makes_pairs():
    parts = {"a": timed([0, 5000]), "b": timed([360.2504, 9000]), "c": timed([-100, 5000])}
    with pytest.raises(gd.DataError, match=r'within="360.251s"'):
        gd.join(parts, on="time", within="90s", time="t")
    with pytest.warns(gd.DataWarning):
        assert len(gd.join(parts, on="time", within="360.251s", time="t", missing="drop")) == 1
