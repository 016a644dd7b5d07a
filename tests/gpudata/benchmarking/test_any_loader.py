"""Loaders that are not ours. With one thread and an injected clock, every figure is known beforehand."""

import json

import numpy as np
import pytest

import gpudata as gd
from gpudata.benchmarking import machine


class Theirs:
    def __init__(self, clock, milliseconds, sizes=(10,) * 50):
        self.clock, self.seconds, self.sizes = clock, milliseconds / 1000, sizes

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        for size in self.sizes:
            self.clock.work(self.seconds)
            yield [np.zeros((size, 100), np.float32), np.zeros(size)]


def near(value):
    return pytest.approx(value, rel=0.01)


def test_the_verdict_on_a_step_that_waits(clock):
    report = gd.bench(Theirs(clock, 30), step=lambda batch: clock.sleep(0.01))
    verdict, usage = report["verdict"], report["usage"]
    assert (verdict["bottleneck"], verdict["waiting_share"], verdict["best_gain"]) == ("read", near(0.75), near(4))
    assert (verdict["stage"], report["rungs"][0]["mb_per_s"]) == ("unknown", None)
    assert (verdict["samples_per_s"], verdict["epoch_seconds"]) == (near(250), near(2))
    assert verdict["best_epoch_seconds"] == near(0.5)
    assert (usage["wait_ms"]["median"], usage["cpu_ms_per_sample"], usage["cores_needed"]) == (
        near(30),
        near(3),
        near(3),
    )
    assert report["rungs"][-1]["mb_per_s"] == near(4080 / 0.03 / 1e6)
    assert str(report).startswith("Input slows your training: 75% of each step is waiting.")
    assert report.falls_below("20%") is None
    assert report.falls_below("30%") == "25.0% of the step's rate on synthetic input is below 30%"
    assert (report.falls_below(240), report.falls_below(260)[-22:]) == (None, "samples/s is below 260")


def test_progress_names_each_measurement(clock):
    calls = []
    gd.bench(Theirs(clock, 30), progress=lambda *call: calls.append(call))
    assert calls == [("first batch", 0, None), ("synthetic", 0, None), ("pipeline", 1, None)]


def test_contention_counts_though_nothing_waits(clock):
    replayed = {}

    def step(batch):
        clock.sleep(0.01 if id(batch[0]) in replayed else 0.02)
        if len(replayed) < 4:
            replayed[id(batch[0])] = batch

    verdict = gd.bench(Theirs(clock, 0.01), step=step)["verdict"]
    assert (verdict["bottleneck"], verdict["best_gain"]) == ("read", near(2))
    assert "50% is lost because the loader takes cores" in verdict["summary"]


def test_a_short_last_batch_is_no_loss(clock):
    verdict = gd.bench(Theirs(clock, 0.1, (10, 10, 10, 10, 1)), step_ms=20)["verdict"]
    assert verdict["bottleneck"] == "step"


def test_start_up_and_batches_made_ahead_are_not_counted(clock):
    def batches():
        clock.sleep(5)
        yield from [np.zeros(1)] * 100
        while True:
            clock.sleep(0.1)
            yield np.zeros(1)

    report = gd.bench(batches())
    assert (report["startup"]["seconds"], report["verdict"]["samples_per_s"]) == (near(5), near(10))


def test_a_measurement_with_a_compilation_in_it_is_repeated(clock, monkeypatch):
    compiling = []
    monkeypatch.setattr(machine, "compile_seconds", lambda: sum(compiling))

    def batches():
        for number in range(10**6):
            compiling.append(3 * (number == 15))
            clock.sleep(0.1 + compiling[-1])
            yield np.zeros(1)

    report = gd.bench(batches())
    assert (report["startup"]["compile_seconds"], report["verdict"]["samples_per_s"]) == (3, near(10))
    assert "with compiling that later runs skip" in " ".join(report.details().split())


def test_a_loader_that_runs_out(clock):
    assert gd.bench(iter(Theirs(clock, 30)))["verdict"]["samples_per_s"] == near(1000 / 3)
    with pytest.raises(ValueError, match="ran out"):
        gd.bench(iter(Theirs(clock, 1)))
    with pytest.raises(ValueError, match="no batches"):
        gd.bench([])


@pytest.mark.parametrize(("milliseconds", "change"), [(30.5, "same"), (60, "slower"), (15, "faster")])
def test_comparing(clock, tmp_path, milliseconds, change):
    (tmp_path / "old.json").write_text(json.dumps(gd.bench(Theirs(clock, 30))))
    comparison = gd.bench(Theirs(clock, milliseconds)).compare(tmp_path / "old.json")
    assert [(rate["ratio"], rate["change"]) for rate in comparison["rates"]] == [(near(30 / milliseconds), change)]
    assert comparison["differences"] == {}


@pytest.mark.parametrize("milliseconds", [30, 36])
def test_a_change_within_the_noise_is_unclear(clock, milliseconds):
    old, new = gd.bench(Theirs(clock, 30)), gd.bench(Theirs(clock, milliseconds, (10,) * 49))
    old["rungs"][-1]["error"], old["hardware"]["cores"] = 0.1, 1000
    comparison = new.compare(old)
    assert (comparison["rates"][0]["change"], list(comparison["differences"])) == ("unclear", ["cores"])
    assert "Changed: cores 1000 ->" in str(new)
    assert "may be noise" in new.falls_below("110%")


@pytest.mark.parametrize(("milliseconds", "advised"), [(30, True), (0.05, False)])
def test_a_loader_that_outruns_any_step_needs_no_remedy(clock, milliseconds, advised):
    assert bool(gd.bench(Theirs(clock, milliseconds), seconds=milliseconds / 10)["remedies"]) == advised


def test_the_trace_has_the_waits_and_the_steps(clock, tmp_path):
    gd.bench(Theirs(clock, 30), step_ms=10).trace(tmp_path / "trace.json")
    _, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(event["name"], round(event["dur"] / 1000)) for event in events} == {("wait", 30), ("step", 10)}


@pytest.mark.parametrize("options", [{"seconds": 0}, {"step_ms": -1}, {"cold": True}, {"sweep": {"threads": [1]}}])
def test_wrong_calls(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gd.bench([np.zeros(1)], **options)


@pytest.mark.parametrize("wrong", ["data/", gd.arrays({"x": np.zeros((4, 9))}), {"x": np.zeros(4)}, 3])
def test_what_gives_no_batches_is_refused(wrong):
    with pytest.raises(TypeError, match=r"Pass gd\.Loader"):
        gd.bench(wrong)


def test_a_comparison_names_a_changed_step(clock):
    old, new = (gd.bench(Theirs(clock, 30), step_ms=step_ms) for step_ms in (10, 50))
    assert new.compare(old)["differences"] == {"step_ms": [10, 50]}
