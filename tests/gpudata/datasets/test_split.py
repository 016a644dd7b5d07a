import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from tests.makers.sources import marks, read, write_fits, write_npy


def members(parts, name="k"):
    return [marks(part, name) for part in parts]


@pytest.fixture(scope="module")
def hourly(tmp_path_factory):
    names = {f"{(7 * hour) % 10}_20200101_{hour:02}0000.npy": hour for hour in range(10)}
    return gd.open(write_npy(tmp_path_factory.mktemp("hourly"), names))


@given(st.integers(10, 200), st.integers(0, 5))
def test_parts_are_disjoint_complete_and_in_order(count, seed):
    parts = members(gd.arrays({"k": range(count)}).split(0.7, 0.2, 0.1, seed=seed))
    assert sorted(k for part in parts for k in part) == list(range(count))
    for part, share in zip(parts, (0.7, 0.2, 0.1), strict=True):
        assert part == sorted(part)
        assert abs(len(part) - share * count) <= 1


def test_the_seed_alone_decides():
    dataset = gd.arrays({"k": range(100)})
    assert members(dataset.split(0.8)) == members(dataset.split([0.8, 0.2])) != members(dataset.split(0.8, seed=1))
    assert members(dataset.split(0.8))[0] != list(range(80))


@pytest.mark.parametrize(
    ("fractions", "options", "expected"),
    [
        ((0.6,), {}, [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]),
        ((0.5, 0.3, 0.2), {"gap": "2h"}, [[0, 1, 2, 3], [5, 6], [8, 9]]),
        ((), {"at": "2020-01-01T07:00", "gap": "2.5h"}, [[0, 1, 2, 3, 4], [7, 8, 9]]),
        ((), {"at": [datetime.datetime(2020, 1, 1, 1), np.datetime64("2020-01-01T08:30")]}, [[0], [*range(1, 9)], [9]]),
    ],
)
def test_by_time(hourly, fractions, options, expected):
    assert list(map(sorted, members(hourly.split(*fractions, by="time", **options), "data"))) == expected


def test_equal_times_stay_together():
    dataset = gd.arrays({"k": range(4), "t": np.array(["2020", "2021", "2021", "2022"], "datetime64[ns]")})
    assert members(dataset.split(0.5, by="time", time="t")) == [[0], [1, 2, 3]]


def test_samples_without_times():
    with pytest.raises(gd.DataError, match=r"no time was found.*time="):
        gd.arrays({"k": range(4)}).split(0.5, by="time")


@pytest.mark.parametrize(
    ("fractions", "options", "message"),
    [
        ((0.5, 0.4), {}, "add up to 1"),
        ((80, 20), {}, "add up to 1"),
        ((1.5,), {}, "between 0 and 1"),
        ((0.99,), {}, "part 2 of 2 would have none"),
        ((0.99,), {"by": "time"}, "part 2 of 2 would have none"),
        ((), {}, "either fractions"),
        ((0.5,), {"gap": "1h"}, 'for by="time"'),
        ((0.5,), {"by": "date"}, "no field or header keyword 'date'"),
        ((0.5,), {"by": "time", "stratify": "name"}, "cannot be stratified"),
        ((0.5,), {"by": "time", "gap": "1d"}, "shorten the gap"),
        ((), {"by": "time", "at": "1999-01-01"}, r"run from 20\d\d-.* to 20\d\d-"),
        ((), {"by": "time", "at": ["2021-01-01", "2020-01-01"]}, "rising order"),
        ((), {"by": "time", "at": "soon"}, "takes times"),
        ((), {"by": "time", "at": 2020}, "takes times"),
    ],
)
def test_wrong_calls(hourly, fractions, options, message):
    with pytest.raises(ValueError, match=message):
        hourly.split(*fractions, **options)


def test_no_gap_is_promised_between_windows(tmp_path):
    films = gd.windows(gd.open(write_npy(tmp_path, {f"2011030{day}.npy": day for day in range(1, 9)})), 3)
    for dataset in (films, gd.concat([films[:3], films[3:]]), gd.join({"a": films, "b": films})):
        with pytest.raises(ValueError, match="Split the frames by time"):
            dataset.split(0.5, by="time", gap="1d")


def frames_in(part):
    return {int(frame) for sample in read(part) for value in sample.values() for frame in np.ravel(value)}


@given(st.integers(2, 6), st.integers(1, 3), st.integers(0, 50))
def test_overlapping_windows_share_no_frame_and_few_are_lost(size, stride, seed):
    windows = gd.windows(gd.arrays({"k": range(150)}), size, stride=stride)
    parts = windows.split(0.6, 0.2, 0.2, seed=seed)
    assert sum(len(frames_in(part)) for part in parts) == len(set().union(*map(frames_in, parts)))
    assert sum(map(len, parts)) >= len(windows) - 3 * (size - 1)
    assert abs(len(parts[2]) - 0.2 * len(windows)) <= 1


def test_no_frame_is_shared_however_the_windows_are_wrapped():
    counted = gd.arrays({"k": range(100)})
    windows = gd.windows(counted, 4, time="k")
    for dataset, options in [
        (windows[np.random.default_rng(0).permutation(97)], {}),
        (gd.concat([windows[50:], windows[:50]]).cache(), {}),
        (gd.join({"past": windows[:-4], "next": windows[4:]}, on="position"), {}),
        (gd.join({"first": counted[:97], "all": windows}, on="position"), {}),
        (windows, {"by": "time", "time": "k"}),
    ]:
        train, test = dataset.split(0.7, **options)
        assert not frames_in(train) & frames_in(test)
        assert len(train) + len(test) >= len(dataset) - 14
    assert len({frozenset(frames_in(windows.split(0.7, seed=seed)[1])) for seed in range(4)}) == 4


def test_clips_and_repeated_samples_stay_whole():
    numbers = np.arange(200)
    clips = gd.windows(gd.arrays({"k": numbers, "clip": numbers // 10}), 4, by="clip").select("k")
    train, test = clips.split(0.8)
    assert (len(train), len(test), len({k // 10 for k in frames_in(test)})) == (112, 28, 4)
    plain = gd.arrays({"k": numbers})
    train, test = gd.concat([plain, plain[:50], plain[:50]]).split(0.8)
    assert (len(train) + len(test), frames_in(train) & frames_in(test)) == (300, set())


def test_samples_that_do_not_overlap_split_as_any_others():
    plain = gd.arrays({"k": range(40)})
    one_flat_field = gd.join({"k": plain, "flat": plain[[0] * 40]}, on="position")
    assert members(one_flat_field.split(0.8)) == members(plain.split(0.8))
    assert members(gd.windows(plain, 2, stride=2).split(0.8)) == members(plain[::2].split(0.8))
    with pytest.raises(ValueError, match="overlap too much"):
        gd.windows(plain, 38).split(0.5)


def regions(count, frames=5):
    return gd.arrays({"k": range(count * frames), "region": np.arange(count).repeat(frames)})


def test_groups_stay_whole_and_come_close_to_the_fractions():
    parts = regions(1000).split(0.7, 0.2, 0.1, by="region")
    groups = [set(marks(part, "region")) for part in parts]
    assert sum(map(len, groups)) == 1000
    assert [len(part) for part in parts] == [5 * len(own) for own in groups]
    assert np.allclose([len(own) / 1000 for own in groups], [0.7, 0.2, 0.1], atol=0.04)
    assert set(marks(regions(1000).split(0.7, 0.2, 0.1, by="region", seed=1)[2], "region")) != groups[2]


def test_a_group_stays_in_its_part_when_samples_are_added_or_its_type_changes():
    _, test = regions(40).split(0.8, by="region")
    held_out = sorted(set(marks(test, "region")))
    assert held_out == [0, 1, 10, 13, 22, 29, 36, 39]  # and so from release to release
    for spell in (int, float, "{:04}".format):
        more = gd.arrays({"k": range(90, -1, -1), "region": [spell(k) for k in range(90, -1, -1)]})
        assert sorted(k for k in marks(more.split(0.8, by="region")[1], "k") if k < 40) == held_out


def test_groups_by_keyword_and_by_file_name(tmp_path):
    headers = {f"{k:02}.fits": {"HARPNUM": k // 3} for k in range(60)}
    train, test = gd.open(write_fits(tmp_path / "sharps", headers)).split(0.5, by="HARPNUM")
    assert not set(marks(train.select("header/HARPNUM"), "header/HARPNUM")) & set(
        marks(test.select("header/HARPNUM"), "header/HARPNUM")
    )
    for scan in range(12):
        np.save(tmp_path / f"{scan}.npy", np.zeros((4, 2, 2)))
    train, test = gd.open(tmp_path / "*.npy", rows=True).split(0.5, by="name")
    assert not set(train.paths()) & set(test.paths())
    assert len(train) + len(test) == 48


def test_a_sample_without_a_group_is_named():
    with pytest.raises(gd.DataError, match="no value for by='region'"):
        gd.arrays({"region": [1, np.nan, 2]}).split(0.5, by="region")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(0, 3))
def test_stratified_parts_keep_the_share_of_each_class(counts, seed):
    labels = np.random.default_rng(0).permutation(np.arange(len(counts) + 1).repeat([10, *counts]))
    dataset = gd.arrays({"k": range(len(labels)), "label": labels})
    train, test = members(dataset.split(0.75, stratify="label", seed=seed))
    assert sorted(train + test) == list(range(len(labels)))
    assert len(train) == round(0.75 * len(labels))
    found, total = np.bincount(labels[test], minlength=len(counts) + 1), np.bincount(labels)
    assert np.abs(found - total * len(test) / len(labels)).max() <= 1


def test_groups_and_classes_are_kept_together():
    region = np.arange(200).repeat(np.random.default_rng(0).integers(1, 9, 200))
    flare = region % 20 == 0
    dataset = gd.arrays({"k": range(len(region)), "region": region, "flare": flare})
    tests = [members(dataset.split(0.8, by="region", stratify="flare", seed=seed)) for seed in range(3)]
    for train, test in tests:
        assert not set(region[train]) & set(region[test])
        assert len(test) / len(region) == pytest.approx(0.2, abs=0.01)
        assert flare[test].sum() / flare.sum() == pytest.approx(0.2, abs=0.05)
    assert tests[0] != tests[1]


def test_stratified_windows_share_no_frame():
    k = np.arange(200)
    clips = gd.windows(gd.arrays({"k": k, "clip": k // 10, "label": k // 10 % 2}), 3, by="clip")
    train, test = (np.array([sample["k"] for sample in part]) for part in clips.split(0.8, stratify="label"))
    assert not set(train.ravel()) & set(test.ravel())
    assert np.bincount(test[:, 0] // 10 % 2).tolist() == [16, 16]


def test_a_dataset_without_samples_is_named_as_the_cause():
    with pytest.raises(ValueError, match="without samples"):
        gd.arrays({"x": range(4)})[:0].split(0.5)
