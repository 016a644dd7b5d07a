import os
import shlex

import numpy as np
import pytest
from astropy.io import fits

from tests.makers.tfrecord import example, write_shard


def test_it_says_what_is_there_and_what_to_try(run, shards):
    lines = run("index", "data/train-0", "data/train-1", "data/train-2", "--index-dir", "kept").stdout.splitlines()
    assert lines[0].startswith("24 samples in 3 tfrecord files, ")
    assert [line.split() for line in lines[3:5]] == [
        ["image/class/label", "value", "int64", "scalar"],
        ["image/encoded", "image", "uint8", "?x?x3", "encoded"],
    ]
    assert lines[-2] == f"Index: {shards.parent / 'kept'} (3 files read)"
    assert shlex.split(lines[-1]) == ["Next:", "gpudata", "bench", "data/train-*", "--index-dir", "kept"]


def test_a_second_run_reads_only_what_changed(run, shards):
    assert [run("index", "data", "--json").record["scanned_files"] for _ in range(2)] == [3, 0]
    (shards / "train-1").write_bytes((shards / "train-0").read_bytes() * 2)
    record = run("index", "data", "--json").record
    assert (record["scanned_files"], record["samples"]) == (1, 32)
    assert record["bytes"] == sum(path.stat().st_size for path in shards.iterdir())


def test_idx_files_have_an_offset_and_a_size_for_each_record(run, tmp_path):
    write_shard(tmp_path / "a.tfrecord", [b"x", b"yyy"])
    assert "Wrote: 1 .idx file in out" in run("index", "a.tfrecord", "--idx", "out").stdout
    assert (tmp_path / "out" / "a.tfrecord.idx").read_text() == "0 17\n17 19\n"


def test_named_sources_are_joined(run, pairs, tmp_path):
    record = run("index", "low=low", "high=high/*.npy", "--json").record
    assert {name: field["shape"] for name, field in record["fields"].items()} == {"low": [8, 8], "high": [16, 16]}
    (tmp_path / "high" / "2.npy").unlink()
    assert "2.npy" in run("index", "low=low", "high=high", code=1).stderr
    assert run("index", "low=low", "high=high", "--missing", "drop", "--json").record["samples"] == 3


def test_a_path_with_an_equals_sign_is_a_path(run, pairs, tmp_path):
    (tmp_path / "low").rename(tmp_path / "year=2020")
    assert list(run("index", "year=2020", "--json").record["fields"]) == ["data"]


def test_fields_and_conditions(run, shards):
    flags = ["--field", "seg=Mask('image/encoded')", "--field", "y=image/class/label"]
    record = run("index", "data", *flags, "--where", "y >= 4", "--where", "y < 10", "--json").record
    assert {name: field["kind"] for name, field in record["fields"].items()} == {"seg": "mask", "y": "value"}
    assert record["samples"] == 6


def test_hdus_by_number_or_name_and_rows(run, tmp_path):
    fits.HDUList([fits.PrimaryHDU(np.zeros((2, 3))), fits.ImageHDU(np.zeros((5, 6, 7)), name="CUBE")]).writeto("a.fits")
    assert run("index", "a.fits", "--hdu", "1", "--json").record["fields"]["data"]["shape"] == [5, 6, 7]
    assert run("index", "a.fits", "--hdu", "CUBE", "--rows", "--json").record["samples"] == 5


def test_damage_is_an_error_unless_it_is_skipped(run, shards):
    os.truncate(shards / "train-1", (shards / "train-1").stat().st_size - 9)
    assert "train-1, record 7" in run("index", "data", code=1).stderr
    text = run("index", "data", "--on-error", "skip").stdout
    assert text.startswith("23 samples")
    assert "Left out 1 damaged part" in text


def test_names_from_files_cannot_drive_the_terminal(run, tmp_path):
    write_shard(tmp_path / "a", [example({"\x1b[2Jname\n": 1})])
    assert "\\x1b[2Jname\\n" in run("index", "a").stdout


def test_flags_replace_what_a_config_file_says(run, shards, tmp_path):
    (tmp_path / "c.toml").write_text('source = "data"\nfields = ["image/encoded"]\n[index]\nidx = "out"\n')
    record = run("index", "--config", "c.toml", "--json").record
    assert (list(record["fields"]), len(record["idx_files"])) == (["image/encoded"], 3)
    record = run("index", "--config", "c.toml", "--field", "y=image/class/label", "--json").record
    assert list(record["fields"]) == ["y"]
    (tmp_path / "c.toml").write_text('source = "data"\n[index]\nidz = "out"\n')
    assert "Did you mean 'idx'?" in run("index", "--config", "c.toml", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a SOURCE"),
        (["low=low", "high"], "high has no name"),
        (["low", "--on", "time"], "is for joins"),
        (["low", "--idx", "out"], "only tfrecord"),
        (["low", "--field", "x=dta"], "Did you mean 'data'?"),
        (["low", "--config", "absent.toml"], "absent.toml: cannot be read"),
    ],
)
def test_wrong_calls_exit_2(run, pairs, arguments, message):
    assert message in run("index", *arguments, code=2).stderr


def test_advice_is_spelled_as_flags(run, shards):
    (shards / "train-0").write_bytes((shards / "train-0").read_bytes()[:-9])
    assert "open it with --on-error skip to" in run("index", "data", code=1).stderr


@pytest.mark.parametrize("layout", ["--to fits", "--to npy --stack"])
def test_an_export_has_as_many_files_as_were_written(run, pairs, layout):
    written = run("export", "low=low", "high=high", *layout.split(), "--out", "out", "--json").record
    found = run("index", "out", "--json").record
    assert (found["files"], found["bytes"]) == (written["files"], written["bytes"])
