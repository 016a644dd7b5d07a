"""Each bottleneck is planted in a real loader, on an injected clock, and the verdict must name it."""

import io
import itertools
import time

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from gpudata.benchmarking import remedies
from gpudata.benchmarking.supplies import Supply
from gpudata.benchmarking.timing import measure
from gpudata.runtime.meter import Meter
from indexers.codecs.pictures.column import JpegPixels
from indexers.formats.tfrecord.records import RecordTable
from tests.makers.tfrecord import example, write_shard

BATCH = 4


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    Image.new("RGB", (128, 96)).save(jpeg := io.BytesIO(), "JPEG")
    records = [example({"image": jpeg.getvalue(), "label": label}) for label in range(400)]
    return gd.open(write_shard(tmp_path_factory.mktemp("planted") / "shard", records))


@pytest.fixture
def plant(clock, monkeypatch):
    """Make each sample's read wait, and its decoding work, for so many milliseconds."""

    def slow_down(read_ms, decode_ms):
        read, decode = RecordTable.read, JpegPixels.decode

        def throttled(self, indices, *rest):
            clock.sleep(len(indices) * read_ms / 1000)
            return read(self, indices, *rest)

        def laborious(self, arena):
            clock.work(len(self.picks) * decode_ms / 1000)
            return decode(self, arena)

        monkeypatch.setattr(RecordTable, "read", throttled)
        monkeypatch.setattr(JpegPixels, "decode", laborious)

    return slow_down


def bench(dataset, *ops, **options):
    with gd.Loader(dataset, [gd.RandomResizedCrop(24), *ops], batch_size=BATCH, threads=1, prefetch=1) as loader:
        return gd.bench(loader, **options)


def stage(report, name):
    return next(stage for stage in report["stages"] if stage["name"] == name)


def changes(report):
    return [remedy["change"] for remedy in report["remedies"]]


def test_throttled_storage(dataset, plant):
    plant(read_ms=9, decode_ms=1)
    report = bench(dataset)
    assert report["verdict"]["bottleneck"] == "read"
    assert report["verdict"]["samples_per_s"] == pytest.approx(100, rel=0.1)
    assert report["verdict"]["epoch_seconds"] == pytest.approx(4, rel=0.1)
    assert stage(report, "read")["ms_per_sample"] == pytest.approx(9, rel=0.1)
    assert stage(report, "read")["cpu_ms_per_sample"] == 0
    assert "Copy the data to a faster or local disk" in changes(report)


def test_large_jpegs(dataset, plant):
    plant(read_ms=2, decode_ms=18)
    report = bench(dataset, seconds=4)
    assert report["verdict"]["bottleneck"] == "decode"
    rates = {rung["name"]: rung["samples_per_s"] for rung in report["rungs"][2:]}
    assert rates == pytest.approx({"read": 500, "decode": 50, "pipeline": 50}, rel=0.1)
    assert stage(report, "decode")["capacity"] == pytest.approx(1000 / 18, rel=0.1)
    assert report["usage"]["cores_used"] == pytest.approx(0.9, rel=0.1)
    assert changes(report) == [
        "gpudata export SOURCE --to npy --stack --out decoded",
        "gpudata export SOURCE --op 'Resize(32)' --quality 90 --to tfrecord --out small",
    ]
    assert "into about 14.7 MB;" in report["remedies"][0]["why"]  # 400 x 128 x 96 x 3
    # Threads gain nothing on one shared clock, so that remedy is tried and dropped.
    assert [remedy["basis"] for remedy in report["remedies"]] == ["estimated"] * 2


def test_a_report_with_a_step_and_remedies_fits_a_screen(dataset, plant):
    plant(read_ms=2, decode_ms=18)
    lines = str(bench(dataset, step_ms=10)).splitlines()
    assert sum(line.startswith("Try:") for line in lines) >= 2
    assert len(lines) <= 22  # a third remedy takes two more


def test_a_slow_map_beside_a_quick_one(dataset, plant, clock):
    def quick(sample, rng):
        return sample

    def slow(sample, rng):
        clock.work(0.015)
        return sample

    plant(read_ms=2, decode_ms=3)
    report = bench(dataset, gd.Map(quick), gd.Map(slow), gd.Map(quick))
    assert (report["verdict"]["bottleneck"], report["verdict"]["stage"]) == ("augment", "Map(slow)")
    assert stage(report, "Map(slow)")["cpu_ms_per_sample"] == pytest.approx(15, rel=0.1)
    assert stage(report, "Map(quick) #2")["ms_per_sample"] < 0.1
    assert "limited by Map(slow)" in str(report)


def test_a_slow_step(dataset, plant):
    plant(read_ms=0.1, decode_ms=0.1)
    report = bench(dataset, step_ms=100, seconds=0.2)
    assert (report["verdict"]["bottleneck"], report["remedies"]) == ("step", [])
    assert str(report).startswith("Input is not your problem")
    assert report["usage"]["cores_needed"] == pytest.approx(0.0001 * BATCH / 0.1, rel=0.1)
    assert "A simulated step cannot show contention" in str(report)


def test_a_measurement_outlasts_the_batches_that_were_made_ahead(clock):
    meter = Meter()

    def batches():
        for number in itertools.count():
            stopwatch = meter.clock()
            clock.work(0.1)
            if number >= 40:
                stopwatch.lap("read")
            yield np.zeros(1)

    assert measure(Supply(batches(), meter=meter), seconds=1).spent.cpu_seconds["read"] > 0.09


def test_a_slow_stream(clock):
    def samples():
        while True:
            clock.sleep(0.01)
            yield {"x": np.zeros((32, 32), np.float32)}

    report = bench(gd.stream(samples, {"x": gd.Image()}), seconds=1)
    assert (report["verdict"]["bottleneck"], report["verdict"]["epoch_seconds"]) == ("read", None)
    assert "limited by the stream" in str(report)


def test_a_remedy_that_helps_is_measured_and_the_loader_is_left_alone():
    def remote(sample, rng):
        time.sleep(0.02)
        return sample

    with gd.Loader(gd.arrays({"x": np.arange(1000)}), [gd.Map(remote)], batch_size=1, threads=1) as loader:
        report = gd.bench(loader, seconds=0.05, sweep={"threads": [1, 16]})
        assert (loader.epoch, loader.stats()["samples"]) == (0, 0)
    assert (report["remedies"][0]["change"], report["remedies"][0]["basis"]) == ("--threads 16", "measured")


def test_no_copy_is_advised_that_would_freeze_random_draws(dataset, plant, clock):
    def shake(sample, rng):
        clock.work(0.02)
        return sample | {"image": np.roll(sample["image"], rng.integers(9), 0)}

    plant(read_ms=1, decode_ms=1)
    with gd.Loader(dataset, [gd.Map(shake)], batch_size=BATCH, threads=1) as loader:
        assert changes(gd.bench(loader, seconds=1)) == ["Replace Map(shake) by built-in ops"]
    plant(read_ms=0, decode_ms=17)  # on top of the above
    assert not any("export" in change for change in changes(bench(gd.join({"a": dataset, "b": dataset}, on="random"))))


def test_remedies_that_change_training_say_so(dataset, plant):
    plant(read_ms=2, decode_ms=18)
    report = bench(dataset)
    assert [remedy["lossy"] for remedy in report["remedies"]] == [False, True]
    assert str(report).count("changes training") == 1
    options = [{"threads": 4}, {"batch_size": 64}, {"decode": "gpu"}, {"decode": "auto"}]
    assert [remedies.setting("faster", 2, **one).lossy for one in options] == [False, True, True, False]


@pytest.mark.parametrize("thread_safe", [False, True])
def test_a_source_that_takes_turns(clock, monkeypatch, thread_safe):
    class Remote:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            clock.sleep(0.01)
            return np.zeros((32, 32), np.float32)

    monkeypatch.setattr("gpudata.runtime.processes.Processes", None)  # they would not share the clock
    report = bench(gd.source(Remote(), {"data": gd.Image()}, thread_safe=thread_safe), seconds=1)
    assert report["verdict"]["bottleneck"] == "read"
    assert ("thread_safe=True" in str(report)) != thread_safe


def test_the_costliest_op_is_named(dataset, plant, clock, monkeypatch):
    plant(read_ms=1, decode_ms=1)
    for kind, milliseconds in {gd.RandomErasing: 6, gd.RandomVerticalFlip: 2}.items():

        def laborious(self, draft, draws, apply=kind.apply, milliseconds=milliseconds):
            clock.work(draft.count * milliseconds / 1000)
            apply(self, draft, draws)

        monkeypatch.setattr(kind, "apply", laborious)
    report = bench(dataset, gd.RandomVerticalFlip(), gd.RandomErasing(), seconds=0.5)
    costs = {op["name"]: op["ms_per_sample"] for op in report["ops"]}
    assert costs == pytest.approx({"RandomErasing": 6, "RandomVerticalFlip": 2, "RandomResizedCrop": 0}, abs=0.1)
    assert "Costliest ops: RandomErasing 75%, RandomVerticalFlip 25%" in str(report)


def test_ops_within_others_and_functions_of_the_batch_have_their_own_costs(dataset, plant, clock):
    plant(read_ms=1, decode_ms=1)

    def each(sample, rng):
        clock.work(0.002)
        return sample

    def whole(batch):
        clock.sleep(batch["v"].shape[0] * 0.001)
        return batch

    report = bench(dataset, gd.Views({"v": (3, [gd.Map(each)])}), gd.MapBatch(whole), seconds=0.2)
    costs = [(op["name"], op["ms_per_sample"]) for op in report["ops"][:2]]
    assert costs == [("Map(each)", pytest.approx(6, abs=0.3)), ("MapBatch(whole)", pytest.approx(1, abs=0.3))]


def test_waiting_for_a_core_is_not_waiting_for_storage(dataset, plant, clock, monkeypatch):
    plant(read_ms=9, decode_ms=1)
    monkeypatch.setattr("gpudata.benchmarking.machine.queued_seconds", lambda: clock.now / 2)
    assert "Copy the data to a faster or local disk" not in changes(bench(dataset))
