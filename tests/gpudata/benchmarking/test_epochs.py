import pytest

import gpudata as gd
from gpudata.benchmarking import ladder, machine
from indexers.codecs.jpeg import decoder
from indexers.codecs.pictures.seeking import PictureSubject
from tests.makers.learning import PICTURES, stored, used_in_run
from tests.makers.tfrecord import example, write_shard


@pytest.fixture
def shard(tmp_path, monkeypatch, clock):
    """A picture takes 0.5 ms to read, and to decode 0.5 ms from seek points and 2.5 ms without."""
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "cache"))
    decode, read = decoder.decode, PictureSubject.read

    def timed(*arguments, **options):
        decoded = decode(*arguments, **options)
        clock.work((0.0025 - 0.002 * decoded.used_entry).sum())
        return decoded

    monkeypatch.setattr(decoder, "decode", timed)
    monkeypatch.setattr(PictureSubject, "read", lambda *given: clock.work(0.0005 * len(given[1])) or read(*given))
    return write_shard(tmp_path / "a.tfrecord", [example({"image": data}) for data in PICTURES * 12])


def report_on(shard, seconds, **options):
    ops = [gd.CenterCrop(24), gd.MapBatch(dict)]
    with gd.Loader(gd.open(shard, **options), ops, batch_size=8, threads=1, prefetch=1, device="cpu") as loader:
        return gd.bench(loader, seconds=seconds)


@pytest.mark.parametrize(
    ("seconds", "is_stored", "rungs"), [(0.4, False, "later"), (0.2, False, "first"), (0.2, True, "later")]
)
def test_the_first_and_the_later_epochs_are_told_apart(shard, tmp_path, monkeypatch, seconds, is_stored, rungs):
    monkeypatch.setattr(ladder, "_TRIALS_UNTIL", 0)
    if is_stored:
        used_in_run(shard, PICTURES * 12)
    before, report = stored(tmp_path), report_on(shard, seconds)
    epochs = report["epochs"]
    assert [epochs[kind]["samples_per_s"] for kind in ("first", "later")] == pytest.approx([333, 1000], rel=0.1)
    assert (epochs["rungs"], report["verdict"]["samples_per_s"]) == (rungs, epochs[rungs]["samples_per_s"])
    assert "whole pipeline, first epoch" in str(report)
    assert stored(tmp_path) == before


def test_without_learning_there_is_one_rate_and_earlier_compiling_is_not_counted(shard, monkeypatch):
    monkeypatch.setattr(machine, "compile_seconds", lambda: 30.0)
    report = report_on(shard, 0.05, seek_points=False)
    assert (report["epochs"], report["startup"]["compile_seconds"]) == (None, 0)
