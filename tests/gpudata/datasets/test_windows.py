import numpy as np
import pytest

import gpudata as gd
from tests.makers.sources import png, read, write_examples, write_fits, write_npy


def frames(dataset, name="data"):
    return [[int(np.ravel(frame)[0]) for frame in sample[name]] for sample in read(dataset)]


def at_minutes(folder, minutes):
    return gd.open(write_npy(folder, {f"20200101_00{minute:02}00.npy": minute for minute in minutes}))


def test_images_and_values_get_a_first_axis():
    images = np.arange(5 * 6 * 7 * 3, dtype=np.uint8).reshape(5, 6, 7, 3)
    stored = {"i": images, "m": images[..., 0], "v": images[:, 0, 0], "s": list("abcde")}
    dataset = gd.windows(gd.arrays(stored, {"i": gd.Image(), "m": gd.Mask(), "v": "v", "s": "s"}), 3, stride=2)
    assert [(field.shape, field.frames) for field in dataset.fields.values()] == [
        ((3, 6, 7, 3), 3),
        ((3, 6, 7), 3),
        ((3, 3), None),
        ((3,), None),
    ]
    for sample, first in zip([*read(dataset, [1, 0]), *dataset.select(list(stored))], (2, 0, 0, 2), strict=True):
        np.testing.assert_equal(sample, {name: values[first : first + 3] for name, values in stored.items()})


def test_never_across_a_file(tmp_path):
    for name, values in (("20200101", range(5)), ("20200102", range(5, 7)), ("20200103", range(7, 10))):
        write_examples(tmp_path / f"{name}.tfrecord", [{"v": value, "t": value * 60} for value in values])
    for time in (None, "t"):
        assert frames(gd.windows(gd.open(tmp_path), 3, stride=2, time=time), "v") == [[0, 1, 2], [2, 3, 4], [7, 8, 9]]


def test_never_across_a_file_of_any_part(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2))
    np.save(tmp_path / "b.npy", np.arange(2, 4))
    joined = gd.join({"k": gd.arrays({"k": range(4)}), "rows": gd.open(tmp_path, rows=True)}, on="position")
    assert frames(gd.windows(joined, 2), "rows") == [[0, 1], [2, 3]]


def test_never_across_a_gap_in_time(tmp_path):
    dataset = at_minutes(tmp_path, [0, 10, 21, 30, 50, 59])
    assert frames(gd.windows(dataset, 2)) == [[0, 10], [10, 21], [21, 30], [50, 59]]
    assert frames(gd.windows(dataset, 2, max_gap="10min")) == [[0, 10], [21, 30], [50, 59]]
    assert len(gd.windows(dataset, 6, max_gap="20min")) == len(gd.windows(dataset, 6, time="position")) == 1


def test_headers_give_the_order_and_filters_make_gaps(tmp_path):
    headers = [{"DATE-OBS": f"2020-01-01T00:0{5 - k}:00", "QUALITY": int(k == 2)} for k in range(6)]
    windows = gd.windows(gd.open(write_fits(tmp_path, headers)).where("QUALITY == 0"), 2)
    assert frames(windows) == [[5, 4], [4, 3], [1, 0]]
    assert windows.select("header/QUALITY")[0]["header/QUALITY"].tolist() == [0, 0]
    assert [frames(part) for part in windows.split(by="time", at="2020-01-01T00:02")] == [[[5, 4], [4, 3]], [[1, 0]]]


def test_without_times_holes_folders_and_parts_are_gaps(tmp_path):
    counted = gd.arrays({"data": range(7)})
    assert frames(gd.windows(counted.where("data != 2"), 3)) == [[3, 4, 5], [4, 5, 6]]
    assert frames(gd.windows(counted[::2], 3)) == [[0, 2, 4], [2, 4, 6]]
    assert frames(gd.windows(gd.concat([counted[:2], counted[2:4]]), 2)) == [[0, 1], [2, 3]]
    clips = gd.open(write_npy(tmp_path, {"a/0.npy": 0, "a/1.npy": 1, "b/0.npy": 2, "b/1.npy": 3}))
    assert frames(gd.windows(clips, 2)) == [[0, 1], [2, 3]]


def test_a_skipped_file_without_times_is_warned_of(tmp_path):
    write_npy(tmp_path, {f"{k}.npy": k for k in range(5)})
    (tmp_path / "2.npy").write_bytes((tmp_path / "2.npy").read_bytes()[:-9])
    with pytest.warns(gd.DataWarning, match=r"left out what is damaged in .*2.npy"):
        dataset = gd.open(tmp_path, on_error="skip")
    with pytest.warns(gd.DataWarning, match=r"2.npy.*may span the hole"):
        gd.windows(dataset, 2)


def test_pictures_and_their_masks():
    pixels = [np.full((5, 6), k, np.uint8) for k in range(3)]
    windows = gd.windows(gd.arrays({"p": [png(one, palette=True) for one in pixels]}, {"p": gd.Image()}), 2)
    assert windows[1]["p"].shape == (2, 5, 6, 3)
    np.testing.assert_array_equal(windows.select({"m": gd.Mask("p")})[1]["m"], pixels[1:])


def test_bad_series_name_their_files(tmp_path):
    at_minutes(tmp_path, [0, 1, 2])
    write_npy(tmp_path, {"20200101_000300.npy": 3}, shape=(5, 5))
    with pytest.raises(gd.DataError, match=r"000300.npy: 'data' is 5x5, but the first frame of its window is 4x6"):
        gd.windows(gd.open(tmp_path), 2)[2]
    with pytest.raises(gd.DataError, match=r"flat.npy: no time"):
        gd.windows(gd.open(write_npy(tmp_path, {"flat.npy": 0})), 2)
    with pytest.raises(gd.DataError, match=r"000100.npy: it has the same time as .*000100_b.npy"):
        gd.windows(gd.open(write_npy(tmp_path, {"20200101_000100_b.npy": 0}))[:-1], 2)


def test_wrong_calls():
    dataset = gd.arrays({"i": np.zeros((3, 2, 2))}, {"i": gd.Image()})
    with pytest.raises(ValueError, match="longest run without a gap has 3"):
        gd.windows(dataset, 4)
    with pytest.raises(ValueError, match="at least 1"):
        gd.windows(dataset, 2, stride=0)
    with pytest.raises(ValueError, match="cannot stack 'i'"):
        gd.windows(gd.windows(dataset, 2), 2)
    with pytest.raises(gd.DataError, match="no time"):
        gd.windows(dataset, 2, max_gap="1h")
    with pytest.raises(TypeError, match="takes a dataset"):
        gd.windows("folder/", 2)
    for options in ({"size": 1}, {"at": {"now": 0}}):
        with pytest.raises(ValueError, match="without samples"):
            gd.windows(dataset[:0], **options)


def runs(*ranges, size=2):
    return [list(one[at : at + size]) for one in ranges for at in range(len(one) - size + 1)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({f"{k}.npy": k for k in range(1, 13)}, [range(1, 13)]),
        ({f"run7_step{k * 50}_v2.npy": k for k in range(12)}, [range(12)]),
        ({f"t{k / 8}.npy": k for k in range(100)}, [range(100)]),
        ({f"a.1.{k}.npy": k for k in range(1, 13)}, [range(1, 13)]),
        ({f"{k}_{'xy'[k % 2]}.npy": k for k in range(8, 12)}, [range(8, 12)]),
        ({f"{k:03}.npy": k for k in (1, 2, 3, 9, 10, 11)}, [range(1, 4), range(9, 12)]),
        ({f"{'ab'[k // 4]}_{k % 4 + 8}.npy": k for k in range(8)}, [range(4), range(4, 8)]),
        ({f"clip{k // 3 + 9}_{k % 3}.npy": k for k in range(6)}, [range(3), range(3, 6)]),
        ({f"{'ab'[k // 3]}/{k + 8}.npy": k for k in range(6)}, [range(3), range(3, 6)]),
        ({f"{name}.npy": k for k, name in enumerate("abdz")}, [range(4)]),
        ({"sst_201911.npy": 0, "sst_201912.npy": 1, "sst_202001.npy": 2, "sst_202003.npy": 4}, [range(3)]),
        ({"1899-11.npy": 0, "1899-12.npy": 1, "1900-01.npy": 2}, [range(3)]),
        ({"A2020365.h08.npy": 0, "A2020366.h08.npy": 1, "A2021001.h08.npy": 2, "A2021003.h08.npy": 4}, [range(3)]),
    ],
)
def test_frames_follow_the_numbers_in_their_names(tmp_path, names, expected):
    assert frames(gd.windows(gd.open(write_npy(tmp_path, names)), 2)) == runs(*expected)


def test_numbers_hold_through_filters_joins_and_concatenations(tmp_path):
    dataset = gd.open(write_npy(tmp_path, {f"{k}.npy": k for k in (8, 9, 10, 11, 12, 20)}))  # 8 and 9 come last
    assert frames(gd.windows(dataset[[0, 2, 4, 5]], 2)) == runs(range(8, 11))
    assert frames(gd.windows(gd.join({"a": dataset, "b": dataset}), 2), "b") == runs(range(8, 13))
    twice = runs(range(8, 13), range(8, 13))
    assert frames(gd.windows(gd.concat([dataset, dataset]), 2)) == twice
    assert frames(gd.windows(dataset[[*range(6), *range(6)]], 2)) == twice
    assert frames(gd.windows(dataset, 6, time="position")) == [[8, 9, 10, 11, 12, 20]]
    assert frames(gd.windows(gd.open([tmp_path / f"{k}.npy" for k in (9, 20, 8)]), 3)) == [[9, 20, 8]]


@pytest.mark.parametrize("step", [1e-15, 1e-12, 1.4e-6, 0.1])
def test_times_may_lie_close_together(step):
    counts = np.array([0, 1, 2, 3, 7, 8])
    dataset = gd.arrays({"data": counts, "t": counts * step})
    assert frames(gd.windows(dataset, 2, time="t")) == runs(range(4), range(7, 9))
    assert len(gd.windows(dataset, 2, time="t", max_gap=4.5 * step)) == 5
    assert [len(part) for part in dataset.split(0.5, by="time", time="t", gap=1.5 * step)] == [2, 3]
    later = gd.arrays({"t": (counts + 0.2) * step})
    assert len(gd.join({"a": dataset, "b": later}, on="time", time="t", within=0.3 * step)) == 6


def test_two_wavelengths_are_warned_of_and_kept_apart_as_advised(tmp_path, recwarn):
    headers = [{"WAVELNTH": (171, 193)[k % 2], "DATE-OBS": f"2014-01-01T00:{k * 6:02}:00"} for k in range(6)]
    dataset = gd.open(write_fits(tmp_path, headers))
    with pytest.warns(gd.DataWarning, match=r"WAVELNTH is 171 .*000.fits.* and 193 .*001.fits.*by='WAVELNTH'"):
        gd.windows(dataset, 3)
    for time in (None, "position"):
        assert frames(gd.windows(dataset, 3, by="WAVELNTH", time=time)) == [[0, 2, 4], [1, 3, 5]]
    assert len(gd.windows(gd.concat([dataset[::2], dataset[1::2]]), 3)) == 2
    assert not recwarn.list


def test_windows_are_balanced_by_the_label_that_their_frames_share():
    dataset = gd.arrays({"label": [0] * 8 + [1] * 2})
    with pytest.raises(ValueError, match=r"one for each frame.*window 7 differ.*by='label'"):
        gd.Loader(gd.windows(dataset, 2), batch_size=8, balance="label")
    with gd.Loader(gd.windows(dataset, 2, by="label"), batch_size=8, balance="label") as loader:
        assert sorted(next(iter(loader))["label"].tolist()) == [[0, 0]] * 4 + [[1, 1]] * 4


@pytest.mark.parametrize("shapes", [[(2, 3), (3, 3), (4, 3)], [(2, 3), (2, 4), (2, 5)]])
def test_frames_of_unequal_shapes_come_as_lists(shapes):
    windows = gd.windows(gd.arrays({"pos": [np.ones(shape) for shape in shapes]}), 2)
    for ragged in (True, False):
        with gd.Loader(windows, [gd.Cast("float16", fields="pos")], batch_size=2, ragged=ragged) as loader:
            found = [[(one.shape, one.dtype) for one in window] for window in next(iter(loader))["pos"]]
        assert found == [[(shape, np.float16) for shape in shapes[first : first + 2]] for first in (0, 1)]
