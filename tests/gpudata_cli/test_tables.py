import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudata as gd
from gpudata.runtime.meter import Clock
from tests.gpudata.benchmarking.conftest import clock  # noqa: F401
from tests.makers.archives import picture, saved, tar_of, zip_of
from tests.makers.chunked import hdf5

CONFIG = """
on = { low = "name", table = "id" }
source = { low = "low", table = "labels.csv" }
fields = { low = "low", label = 'Value("table/breed", classes=["pug", "akita"])' }
"""
FIELDS = ("--field", "low", "--field", "label=Value('table/breed', classes=['pug', 'akita'])")


@pytest.fixture
def labels(pairs, tmp_path):
    (tmp_path / "labels.csv").write_text("id,breed\n3,pug\n1,akita\n0,pug\n2,akita\n")
    (tmp_path / "join.toml").write_text(CONFIG)


@pytest.mark.parametrize(
    "arguments",
    [
        ("low=low", "table=labels.csv", "--on", "low=name", "--on", "table=id", *FIELDS),
        ("low=low", "table=labels.csv", "--on", "low=name,table=id", *FIELDS),
        ("--config", "join.toml"),
    ],
)
def test_a_join_by_key_from_flags_and_toml(run, labels, arguments):
    run("export", *arguments, "--to", "parquet", "--out", "out")
    assert [(sample["low"][0, 0], sample["label"]) for sample in gd.open("out")] == [(0, 0), (1, 1), (2, 1), (3, 0)]


@pytest.mark.parametrize(("flags", "code"), [((), 1), (("--on", "id"), 2)])
def test_the_advice_for_a_part_without_a_key_works(run, labels, flags, code):
    advice = run("index", "low=low", "table=labels.csv", *flags, code=code).output.rpartition("as in ")[2]
    assert (
        run("index", "low=low", "table=labels.csv", *shlex.split(advice.strip(".\n")), "--json").record["samples"] == 4
    )


@pytest.fixture
def slow_disk(clock, monkeypatch):  # noqa: F811
    """On the injected clock, a megabyte takes 10 ms to read."""
    lap = Clock.lap
    monkeypatch.setattr(
        Clock, "lap", lambda self, stage, nbytes=0: clock.work(nbytes / 1e8) or lap(self, stage, nbytes)
    )


def test_bench_names_row_groups_and_its_cure_reads_less(run, monkeypatch, slow_disk):
    monkeypatch.setenv("GPUDATA_MAX_ROW_CACHE_BYTES", "1MB")
    rows = np.random.default_rng(0).integers(0, 256, (4000, 2000), np.uint8)
    pq.write_table(pa.table({"x": list(map(bytes, rows))}), "a.parquet", row_group_size=100)
    options = ("a.parquet", "--batch-size", 16, "--seconds", 0.05, "--json")
    slow = run("bench", *options).record
    assert any("Row groups or chunks of 100 rows" in note for note in slow["notes"])
    cured = run("bench", *options, "--shuffle-block", 400).record
    assert not any("Row groups" in note for note in cured["notes"])
    assert {remedy["change"] for remedy in slow["remedies"]} == {
        "--shuffle-block 400",
        "gpudata export a.parquet --to tfrecord --out records",
    }


def test_bench_names_chunks_that_span_many_rows(run, tmp_path, slow_disk):
    rows = {"x": np.random.default_rng(0).integers(0, 9, (2000, 32, 32), np.uint8)}
    for height, is_named in [(100, True), (1, False)]:
        path = hdf5(tmp_path / f"{height}.h5", rows, chunks=(height, 32, 32), compression="lzf")
        report = run("bench", path, "--rows", "--batch-size", 16, "--seconds", 0.05, "--json").record
        assert any("Row groups or chunks" in note for note in report["notes"]) == is_named
        assert any("chunk of 100" in remedy["why"] for remedy in report["remedies"]) == is_named


def test_a_split_chooses_among_the_pictures_of_a_zip_and_leaves_its_table_whole(run, tmp_path):
    members = {"train/07.png": picture(0, "PNG"), "test/08.png": picture(1, "PNG")}
    saved(tmp_path / "pets.zip", zip_of(members | dict.fromkeys(["labels.csv", "test.csv"], b"id,breed\n07,pug\n")))
    options = ("image=pets.zip", "--split", "train", "--on", "image=name,table=id")
    run("export", "table=pets.zip/labels.csv", *options, "--to", "webdataset", "--out", "out")
    assert [(sample["table/id"], sample["table/breed"]) for sample in gd.open("out")] == [("07", "pug")]
    assert "no files of the split" in run("index", "table=pets.zip/test.csv", *options, code=2).output


@pytest.mark.parametrize("command", ["index", "inspect", "bench --seconds 0.01", "export --to npy --out a --dry-run"])
def test_a_lone_file_of_many_rows_gets_a_tip(run, tmp_path, command):
    path = hdf5(tmp_path / "galaxies.h5", {"images": np.zeros((30, 8, 8, 3), np.uint8), "ans": np.arange(30)})
    assert "30 rows" in run(*command.split(), path).output
    assert "Tip" not in run(*command.split(), path, "--rows").output


@pytest.mark.parametrize("command", ["index", "inspect"])
def test_text_is_called_text_and_bytes_bytes(run, tmp_path, command):
    (tmp_path / "a.csv").write_text("words,number\npug,1\nakita,2\n")
    pq.write_table(pa.table({"words": ["pug", "akita"], "raw": [b"\xff", b"\0"]}), "a.parquet")
    saved(tmp_path / "a.tar", tar_of({"0.txt": b"pug", "0.bin": b"\xff", "1.txt": b"akita", "1.bin": b"\0"}))
    run("export", "a.parquet", "--to", "tfrecord", "--out", "records")
    for source, text, raw in [("a.parquet", "words", "raw"), ("a.tar", "txt", "bin"), ("records", "words", "raw")]:
        fields = run(command, source, "--json").record["fields"]
        assert (fields[text]["dtype"], fields[raw]["dtype"]) == ("text", "bytes"), source
    assert ["words", "value", "text", "scalar"] in map(str.split, run(command, "a.csv").stdout.splitlines())
