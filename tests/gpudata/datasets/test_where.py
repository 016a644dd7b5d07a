import numpy as np
import pytest

import gpudata as gd
from tests.makers.sources import marks, open_examples, png, write_fits

HEADERS = [
    {"QUALITY": 0, "EXPTIME": 2.0, "DATE-OBS": "2011-01-01", "CAMERA": "a`b", "OPEN": True},
    {"QUALITY": 0, "EXPTIME": 3, "DATE-OBS": "2012-01-01", "CAMERA": "AIA_2", "OPEN": False},
    {"QUALITY": 65540, "EXPTIME": 2.5, "DATE-OBS": "2013-01-01", "CAMERA": "AIA_3", "OPEN": True},
    {"EXPTIME": 0.0, "CAMERA": "7"},
]


@pytest.fixture(scope="module")
def sun(tmp_path_factory):
    return gd.open(write_fits(tmp_path_factory.mktemp("sun"), HEADERS))


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("QUALITY == 0 and 1 < EXPTIME < 3", [0]),
        ("  quality == 0\n or EXPTIME == 0", [0, 1, 3]),
        ("QUALITY != 0", [2]),
        ("not QUALITY == 0", [2]),
        ("~(QUALITY == 0)", [2]),
        ("not (QUALITY == 0 and EXPTIME > 1)", [2, 3]),
        ("QUALITY is None", [3]),
        ("QUALITY is not None", [0, 1, 2]),
        ("QUALITY & (1 << 16)", [2]),
        ("QUALITY & 0x4 == 0", [0, 1]),
        ("abs(-EXPTIME * 2 + 5) ** 2 < 0.5", [2]),
        ("1 / EXPTIME < 1", [0, 1, 2]),
        ("EXPTIME in (2, 3)", [0, 1]),
        ("CAMERA not in ['AIA_2', 'a`b']", [2, 3]),
        ("'AIA' in CAMERA", [1, 2]),
        ("`DATE-OBS` >= '2012'", [1, 2]),
        ("`header/OPEN` and OPEN == True", [0, 2]),
        ("EXPTIME\xa0>\xa02.7 or CAMERA == 'AIA\xa03'", [1]),
    ],
)
def test_conditions(sun, condition, kept):
    assert marks(sun.where(condition)) == kept


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("QUALTY == 0", "Did you mean 'QUALITY'"),
        ("DATE-OBS > '2012'", "`DATE-OBS`"),
        ("QUALITY = 0", "write =="),
        ("QUALITY == 0 & EXPTIME > 1", "Join conditions with and"),
        ("QUALITY == 0) or (1", "not an expression"),
        ("QUALITY == 0  # good\n and OPEN", "has a comment"),
        ("QUALITY == None", "is None"),
        ("data > 0", "single values"),
        ("1 == 1", "names no field"),
        ("len(CAMERA) > 1", "not allowed"),
        ("CAMERA[0] == 'A'", "not allowed"),
        ("'a'.upper == CAMERA", "has no fields"),
        ("QUALITY" + " + 1" * 300, "too deeply"),
        ("1 < " * 50_000, "characters long"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_conditions(sun, condition, message):
    with pytest.raises(ValueError, match=message):
        sun.where(condition)


@pytest.mark.parametrize("condition", ["CAMERA > 1", "EXPTIME & 1", "CAMERA * 9", "QUALITY == '0'", "QUALITY << 99"])
def test_values_that_do_not_suit_name_their_file(sun, condition):
    with pytest.raises(gd.DataError, match=r"000.fits.*cannot test"):
        sun.where(condition)


def test_text_among_numbers_can_be_ruled_out(tmp_path):
    dataset = gd.open(write_fits(tmp_path, [{"X": "MISSING"}, {"X": 2.5}]))
    assert marks(dataset.where("X != 'MISSING' and X > 2")) == [1]


def test_features_that_were_not_selected_and_no_picture_is_decoded(tmp_path):
    broken = png(np.zeros((8, 8), np.uint8))[:-30]
    examples = [{"image/encoded": broken, "image/class/label": k, "name": f"n{k % 3}"} for k in range(100)]
    dataset = open_examples(tmp_path, examples, {"image": "image/encoded", "k": "image/class/label"})
    chosen = dataset.where("`image/class/label` > 90").where("name == 'n0' and image.`class`.label != 96")
    assert marks(chosen.select("k"), "k") == [93, 99]


def test_float32_nan_and_lists():
    dataset = gd.arrays({"k": range(3), "x": np.float32([0.1, np.nan, 2]), "some": [[5], [], [1, 2]]})
    assert [marks(dataset.where(text), "k") for text in ("x == 0.1", "x != 0.1", "x is None")] == [[0], [2], [1]]
    assert marks(dataset[:2].where("some == 5"), "k") == [0]
    with pytest.raises(gd.DataError, match=r"sample 2.*several values"):
        dataset.where("some == 5")


def test_classes_go_by_name(tmp_path):
    for name in ("cat", "dog", "eel"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(png(np.zeros((2, 2), np.uint8)))
    dataset = gd.open(tmp_path)
    assert marks(dataset.where("label in ('eel', 0) or 'dog' == label"), "label") == [0, 1, 2]
    assert marks(dataset.where("label != 'dog'"), "label") == [0, 2]
    with pytest.raises(ValueError, match="Did you mean 'dog'"):
        dataset.where("label == 'dogs'")


def test_on_a_join_a_bare_keyword_must_belong_to_one_part(tmp_path, sun):
    joined = gd.join({"aia": sun, "hmi": write_fits(tmp_path, [{"QUALITY": k % 2, "HMI": k} for k in range(4)])})
    assert marks(joined.where("HMI > 0 and EXPTIME > 1"), "hmi") == [1, 2]
    assert marks(joined.where("aia.QUALITY == hmi.QUALITY and aia.`DATE-OBS` > '2000'"), "hmi") == [0]
    with pytest.raises(ValueError, match=r"Write aia.QUALITY or hmi.QUALITY"):
        joined[1:].select("aia").where("QUALITY == 0")
    with pytest.raises(ValueError, match="Did you mean 'hmi/QUALITY'"):
        joined.where("hmi.QUALTY == 0")


def test_a_name_with_slashes_is_offered_in_backticks():
    with pytest.raises(ValueError, match="is `image/class/label`, with the backticks"):
        gd.arrays({"image/class/label": [1]}).where("image/class/label < 3")


def test_a_condition_that_keeps_nothing_warns(sun):
    with pytest.warns(gd.DataWarning, match="no sample meets 'EXPTIME > 99'. In the last, header/EXPTIME is 0.0"):
        assert len(sun.where("EXPTIME > 99")) == 0


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("T_REC < '2011-02-15'", [0, 1]),
        ("T_REC >= '2011-02-15'", [2, 3]),
        ("'2011-02' < T_REC < '2011-03'", [1, 2]),
        ("T_REC == '2011-02-15T00:00'", [2]),
        ("T_REC in ('2011/01/31', '2011.03.01')", [0, 3]),
        ("T_REC < '2011-02-15T00:00:00Z'", [0, 1, 2]),  # TAI was 34 s ahead
    ],
)
def test_times_compare_as_times_however_they_are_spelled(tmp_path, condition, kept):
    days = [{"T_REC": f"2011.{day}_00:00:00_TAI"} for day in ("01.31", "02.13", "02.15", "03.01")]
    hmi = gd.open(write_fits(tmp_path, days))
    assert marks(hmi.where(condition)) == kept
    with pytest.raises(gd.DataError, match=r"only one of .* is a time"):
        hmi.where("T_REC < '15/02/2011'")


@pytest.mark.parametrize("kind", ["datetime64[D]", "datetime64[ns]", "date", "datetime", "mjd"])
def test_times_of_any_type_compare_with_text(kind):
    days = np.array(["1850-01-01", "2014-01-01", "2015-01-01", "NaT"], "datetime64[D]")
    others = {"date": days.tolist(), "datetime": days.astype("datetime64[s]").tolist()}
    others["mjd"] = (days - np.datetime64("1858-11-17")) / np.timedelta64(1, "D")
    stored = {"mjd" if kind == "mjd" else "x": others[kind] if kind in others else days.astype(kind)}
    dataset = gd.arrays({"k": range(4), **stored}, {"k": "k", "t": next(iter(stored))})
    for condition, expected in {
        "t < '2014-06-01'": [0, 1],
        "'1900' < t <= '2014.01.01_00:00:35_TAI'": [1],
        "t == '2015-01'": [2],
        "t != '2014-01-01T00:00Z'": [0, 2],
        "t in ('1850-01-01', '2015-01-01')": [0, 2],
        "t is None": [3],
    }.items():
        assert [int(sample["k"]) for sample in dataset.where(condition)] == expected, condition


def test_spans_compare_with_text_and_times_with_nothing_else():
    start = np.array(["2014-01-01", "2014-01-02"], "datetime64[s]")
    dataset = gd.arrays({"start": start, "end": start + np.array([60, 7200])})
    assert [sample["start"] for sample in dataset.where("end - start > '1h'")] == [start[1]]
    for condition in ("start == 2014", "start != 'soon'"):
        with pytest.raises(gd.DataError, match=r"only one of .* is a time"):
            dataset.where(condition)
