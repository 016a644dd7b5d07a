import os
from collections import Counter

import numpy as np
import pytest

import gpudata as gd
from gpudata.benchmarking import remedies, supplies, verdict
from gpudata.benchmarking import remedies as ranking
from gpudata.benchmarking.findings import Measurements
from gpudata.benchmarking.remedies import Idea
from gpudata.benchmarking.timing import Timing, Window
from gpudata.loader import engine_of
from gpudata.loading import stats
from gpudata.runtime.meter import Totals
from tests.makers.seek_points import PICTURES
from tests.makers.tfrecord import example, write_shard


def test_synthetic_batches_are_like_the_loaders():
    masks = np.random.default_rng(0).choice(np.uint8([3, 9]), (40, 32, 32))
    data = {"image": np.zeros((40, 32, 32, 3), np.uint8), "mask": masks, "label": 5 + np.arange(40) % 3}
    dataset = gd.arrays(data, {"image": gd.Image(), "mask": gd.Mask(), "label": "label"})
    output = ({"image": "image"}, ("mask", "label"))
    with gd.Loader(dataset, [gd.Normalize(1, 2)], batch_size=16, layout="NCHW", output=output) as loader:
        fake, (real_inputs, real_targets) = gd.synthetic(loader), next(iter(loader))
    assert len(fake) == len(list(fake)) == len(list(fake)) == 3
    inputs, (mask, label) = next(iter(fake))
    for made, real in zip([inputs["image"], mask, label], [real_inputs["image"], *real_targets], strict=True):
        assert (made.shape, made.dtype) == (real.shape, real.dtype)
    assert (inputs["image"].mean(), inputs["image"].min()) == (pytest.approx(127, abs=1), pytest.approx(7, abs=1))
    assert (set(mask.flat), set(label)) == ({3, 9}, {5, 6, 7})


def test_stats_during_training(clock):
    def slow(sample, rng):
        clock.work(0.002)
        return sample

    with gd.Loader(gd.arrays({"x": np.arange(1000)}), [gd.Map(slow)], batch_size=10, threads=1) as loader:
        assert loader.stats()["samples_per_s"] is None
        list(loader)
        found = loader.stats()
    assert (found["samples"], found["skipped"], found["fallbacks"]) == (1000, 0, {})
    assert found["samples_per_s"] == pytest.approx(500, rel=0.1)
    assert found["cpu_ms_per_sample"] == pytest.approx(2, rel=0.1)
    assert max(found["stages"], key=lambda stage: stage["ms_per_sample"])["name"] == "Map(slow)"
    assert found["wait_ms"]["median"] <= found["wait_ms"]["p99"]


@pytest.mark.parametrize(("rate", "bottleneck"), [(950, "copy"), (400, "decode")])
def test_a_device_is_the_limit_only_when_it_is_busy(rate, bottleneck):
    stages = [stats.stage("decode", 0.005, 0.005, 2), stats.stage("copy", 0.001, None, 2)]
    assert verdict.slowest(stages, rate, has_ops=True) == (bottleneck, bottleneck)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_cold_drops_every_file_of_a_join_before_each_epoch(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", np.zeros(3))
    dropped = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *call: dropped.append((os.fstat(file).st_ino, *call)))
    with gd.Loader(gd.join({"a": tmp_path / "a", "b": tmp_path / "b"})[:1], batch_size=1) as loader:
        batches = supplies.of_loader(engine_of(loader), cold=True).batches
        next(batches), next(batches)
    assert dropped == [((tmp_path / name / "0.npy").stat().st_ino, 0, 0, os.POSIX_FADV_DONTNEED) for name in "abab"]


def test_lossless_remedies_come_before_lossy_ones_of_similar_gain_and_noise_is_no_gain():
    ideas = [Idea("similar", "", 1.7, lossy=True), Idea("exact", "", 1.3), Idea("far better", "", 4, lossy=True)]
    lucky = Idea("lucky", "", 2), {"samples_per_s": 120, "error": 0.1}
    best = ranking.best_remedies([*((idea, None) for idea in ideas), lucky], {"samples_per_s": 100, "error": 0.1})
    assert [remedy["change"] for remedy in best] == ["far better", "exact", "similar"]


@pytest.mark.parametrize(
    ("rate", "error", "start"),
    [(93, 0.1, "Input is not"), (67, 0.15, "Too unsteady to tell: the step is 33% slower"), (67, 0.01, "Input slows")],
)
def test_noise_does_not_explain_a_large_loss_away(rate, error, start):
    real, synthetic = ({"samples_per_s": one, "batches_per_s": one, "error": error} for one in (rate, 100))
    step = {"real": real, "synthetic": synthetic, "waiting_share": 0.03}
    assert verdict.judge(real, step, ("decode", "decode"), 10)["summary"].startswith(start)


def test_an_export_is_advised_under_a_free_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("decoded")
    idea = remedies._export("--to npy", "decoded", "faster", 2)
    assert (idea.change.split()[-1], idea.why) == ("decoded2", "faster; then use decoded2 as the source")


def test_time_off_the_cpu_stays_with_the_decoding_that_was_timed_as_reading():
    def timing(seconds, cpu_seconds):
        return Timing([Window(1, 1, 1000)], spent=Totals(1, {"read": seconds}, {"read": cpu_seconds}, {}, Counter()))

    stages = Measurements({"read": timing(1.5, 0.3), "pipeline": timing(7, 1.4)}, 0, 1, 0, None, False)._stages(2)
    assert {stage["name"]: stage["ms_per_sample"] for stage in stages} == pytest.approx({"read": 1.5, "decode": 5.5})


def test_pictures_that_cannot_use_seek_points_are_fallbacks(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", [example({"image": data}) for data in PICTURES])
    ops = [gd.CenterCrop(8), gd.MapBatch(dict)]  # a user's function is not run ahead into the next epoch
    with gd.Loader(gd.open(shard, seek_points=True), ops, batch_size=2) as loader:
        list(loader)
        assert loader.stats()["fallbacks"] == {"seek_points_unused": 1, "jpeg_by_libjpeg": 1}
