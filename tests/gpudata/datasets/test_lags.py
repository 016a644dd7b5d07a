"""`gd.windows(at=)`."""

import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from tests.makers.batches import one_batch

HOUR = {"past": ["-60min", "0min"], "target": "60min"}


def series(minutes, **more):
    minutes = np.array(minutes)
    times = np.datetime64("2014-10-20") + np.rint(minutes * 60).astype("timedelta64[s]")
    return gd.arrays({"k": np.rint(minutes).astype(int), "t": times, **more})


def frames(windows):
    return [(*sample["past/k"].tolist(), int(sample["target/k"])) for sample in windows]


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 12))), st.randoms(use_true_random=False))
def test_a_missing_frame_drops_its_windows_and_none_crosses_a_group(present, random):
    rows = sorted(present | {(3, 0), (3, 2), (3, 4)})
    random.shuffle(rows)
    dataset = series([30 * step + random.uniform(-0.4, 0.4) for _, step in rows], region=[group for group, _ in rows])
    windows = gd.windows(dataset, at=HOUR, within="1min", time="t", by="region")
    found = [(int(sample["target/region"]), *some) for sample, some in zip(windows, frames(windows), strict=True)]
    expected = [(g, 30 * s - 60, 30 * s, 30 * s + 60) for g, s in rows if (g, s - 2) in rows and (g, s + 2) in rows]
    assert sorted(found) == sorted(expected)
    assert all((sample["past/region"] == sample["target/region"]).all() for sample in windows)


def test_a_list_stacks_frames_in_its_own_order_and_one_draw_moves_all():
    images = np.arange(6)[:, None, None] * 100 + np.arange(64).reshape(8, 8)
    dataset = series(np.arange(6) * 60, data=images).select({"data": gd.Image(), "t": "t"})
    at = {"past": ["+0h", datetime.timedelta(hours=-1)], "last": [0], "target": np.timedelta64(2, "h")}
    windows = gd.windows(dataset, at=at, time="t").select(["past/data", "last/data", "target/data"])
    batch = one_batch(windows, [gd.RandomCrop(4), gd.RandomHorizontalFlip()])
    assert [array.shape for array in batch.values()] == [(3, 2, 4, 4), (3, 1, 4, 4), (3, 4, 4)]
    assert (batch["past/data"][:, 0] - batch["past/data"][:, 1] == 100).all()
    assert (batch["target/data"] - batch["last/data"][:, 0] == 200).all()


def test_a_neighbour_does_not_stand_in_for_a_missing_frame():
    assert frames(gd.windows(series([0, 60, 108, 132, 180, 240, 300]), at=HOUR, time="t")) == [(180, 240, 300)]
    assert frames(gd.windows(series([0, 60, 120]), at=HOUR, time="t", within="2h")) == [(0, 60, 120)]


def test_without_times_offsets_count_frames_and_stride_counts_windows():
    dataset = gd.arrays({"k": range(9)}).where("k != 3")
    at = {"past": [-1, 0], "target": 1}
    assert frames(gd.windows(dataset, at=at)) == [(0, 1, 2), (4, 5, 6), (5, 6, 7), (6, 7, 8)]
    assert frames(gd.windows(dataset, at=at, stride=2)) == [(0, 1, 2), (4, 5, 6), (6, 7, 8)]
    assert frames(gd.windows(series(np.arange(6) * 60), at=HOUR, time="t", stride=2)) == [
        (60, 120, 180),
        (180, 240, 300),
    ]


def test_where_balance_and_split_work_on_the_target():
    steps = np.arange(400)
    dataset = series(steps * 60, flare=steps % 10 == 5, region=steps // 20).select(["k", "flare", "region"])
    windows = gd.windows(dataset, at=HOUR, time="t", by="region")
    assert [target for *_, target in frames(windows.where("target.flare"))] == (steps[5::10] * 60).tolist()
    with gd.Loader(windows, batch_size=len(windows), balance="target/flare") as loader:
        assert next(iter(loader))["target/flare"].mean() == pytest.approx(0.5, abs=0.1)
    for options in ({"by": "region"}, {"stratify": "target/flare"}, {}):
        train, test = (np.ravel(frames(part)) for part in windows.split(0.7, **options))
        assert not set(train) & set(test)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2, "at": HOUR}, "either a size"),
        ({}, "either a size"),
        ({"size": 2, "within": "1s"}, "within= goes with at="),
        ({"at": {"past": []}}, "an offset or a list"),
        ({"at": {"past": "yesterday"}, "time": "t"}, "an offset must be a span"),
        ({"at": {"past": [-1, 0]}, "time": "t"}, "median step is 3600 s"),
        ({"at": HOUR, "time": "position"}, "whole numbers of frames"),
        ({"at": {"target": 9}}, "span 10 frames"),
    ],
)
def test_wrong_calls(options, message):
    with pytest.raises(ValueError, match=message):
        gd.windows(series([0, 60, 120]), **options)
