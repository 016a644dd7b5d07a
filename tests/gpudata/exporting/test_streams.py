"""Streams are exported with the promises that datasets have."""

import tracemalloc

import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from gpudata.datasets.streams import Drawn, Item, Stream
from gpudata.fields import Field
from indexers.formats.registry import targets
from tests.makers.batches import noise
from tests.makers.exports import assert_same, contents

FIELDS = {"image": gd.Image(), "label": gd.Value()}
SAMPLES = [
    {"image": noise((6 + number % 2, 8, 3), np.uint8, number), "label": np.int64(number % 3)} for number in range(7)
]


class Named(Stream):
    """Images with names and headers, as `tiles.stitch` gives them."""

    repeatable = True

    def __init__(self, count, side):
        self.count, self.side = count, side
        self.first_items = [next(self.items())]

    def identity(self):
        return "named"

    def items(self):
        for number in range(self.count):
            header = fits.Header({"EXPTIME": number, "DATE-OBS": f"2020-01-{number + 1:02}T00:00:00"}).tostring()
            image = np.full((self.side, self.side), number, np.float32)
            yield Item(number, {"data": image}, f"/sun/{number % 2}/disc-{number}.fits", header)

    def view(self, items):
        return Drawn(items, {"data": Field("value", np.dtype(np.float32), (None, None))})


@pytest.mark.parametrize("to", targets())
def test_a_stream_gives_the_files_of_a_dataset_with_its_samples(tmp_path, to):
    options = {"to": to, "shuffle": True, "verify": True}
    summary = gd.export(gd.stream(lambda: iter(SAMPLES), FIELDS), tmp_path / "stream", **options)
    gd.export(gd.source(SAMPLES, FIELDS), tmp_path / "source", **options)
    assert (summary.samples, summary.verified) == (7, True)
    assert_same(gd.open(tmp_path / "stream"), gd.open(tmp_path / "source"))
    assert contents(tmp_path / "stream").keys() == contents(tmp_path / "source").keys()


def test_samples_keep_their_names_and_headers(tmp_path):
    gd.export(Named(3, 4).select({"data": gd.Image()}), tmp_path / "out", to="fits")
    for number in range(3):
        data, header = fits.getdata(tmp_path / f"out/{number % 2}/disc-{number}.fits", header=True)
        assert (data.tolist(), header["EXPTIME"]) == ([[number] * 4] * 4, number)
    gd.export(Named(3, 4).select({"data": gd.Image()}), tmp_path / "records", to="tfrecord")
    assert len(gd.open(tmp_path / "records").where("EXPTIME > 0")) == 2
    assert [len(part) for part in gd.open(tmp_path / "records").split(by="time", at="2020-01-02")] == [1, 2]


def test_memory_does_not_grow_with_the_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("gpudata.exporting.planning._PROBE_BYTES", 1)
    gd.export(Named(1, 4).select({"data": gd.Image()}), tmp_path / "warm", to="fits")
    tracemalloc.start()
    try:
        gd.export(Named(24, 512).select({"data": gd.Image()}), tmp_path / "out", to="fits", threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20  # of 24 MiB


def test_the_same_samples_are_the_same_export_and_others_are_refused(tmp_path):
    out = tmp_path / "out"
    gd.export(gd.stream(lambda: iter(SAMPLES)), out, to="tfrecord", shard_size=3)
    written = contents(out)
    next(out.glob("*.tfrecord")).unlink()
    assert gd.export(gd.stream(lambda: iter(SAMPLES)), out, to="tfrecord", shard_size=3).resumed > 0
    assert {name for name, data in contents(out).items() if data != written[name]} <= {"gpudata-export.json"}
    with pytest.raises(ValueError, match="holds an export of other data"):
        gd.export(gd.stream(lambda: iter([*SAMPLES[:6], SAMPLES[0]])), out, to="tfrecord", shard_size=3)


def test_a_stream_that_fails_leaves_the_old_export_and_nothing_else(tmp_path):
    def failing():
        yield from SAMPLES
        raise KeyError("broken")

    gd.export(gd.source(SAMPLES), tmp_path / "out", to="npy")
    before = contents(tmp_path / "out")
    with pytest.raises(KeyError, match="broken"):
        gd.export(gd.stream(failing), tmp_path / "out", to="npy", overwrite=True)
    assert contents(tmp_path / "out") == before


def test_what_is_refused_is_refused_before_the_stream_is_spent(tmp_path):
    drawn = []
    stream = gd.stream(lambda: (drawn.append(number) or {"text": "a"} for number in range(100)))
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "mine").touch()
    with pytest.raises(ValueError, match="not empty"):
        gd.export(stream, tmp_path / "full", to="npy")
    with pytest.raises(ValueError, match="fits cannot hold"):
        gd.export(stream, tmp_path / "out", to="fits")
    with pytest.raises(ValueError, match="repeatable=True"):
        gd.export(stream, tmp_path / "out", to="npy", epochs=2)
    assert len(drawn) == 3
    assert gd.export(stream, tmp_path / "out", to="npy", stack=True).samples == 100
