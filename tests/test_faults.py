"""Everyday faults and odd places, as a user meets them: through gd.Loader and the command line."""

import gzip
import os
import re
import struct
import tracemalloc
import warnings
from collections import Counter

import numpy as np
import pytest

import gpudata as gd
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers import faults
from tests.makers.faults import BAD, COUNT, FAULTS, MISFITS, SOUND, numbers_in, write
from tests.makers.fits import compressed, hdu_bytes, plain, with_cards
from tests.makers.tfrecord import masked_crc

# ruff: noqa: F811

EVERY = list(range(COUNT))


def epoch(dataset, **options):
    with gd.Loader(dataset, **{"batch_size": 4, "threads": 2} | options) as loader:
        return [number for batch in loader for number in numbers_in(batch)]


@pytest.mark.parametrize("name", FAULTS | MISFITS)
def test_a_fault_is_named_with_its_file_place_cause_and_next_step(name, tmp_path):
    fault = (FAULTS | MISFITS)[name]()
    path = fault.write(tmp_path)
    with pytest.raises(gd.DataError) as caught:
        epoch(gd.open(tmp_path))
    error = caught.value
    assert (error.path, error.place) == (str(path), fault.place)
    assert re.search(fault.cause, error.cause)
    assert all(part in str(error) for part in (error.path, error.place or "", error.cause, error.advice))
    assert len(error.advice.split()) > 2


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("name", FAULTS | MISFITS)
def test_going_on_loses_only_what_is_bad_and_keeps_the_ranks_in_step(name, on_error, tmp_path):
    fault = (FAULTS | MISFITS)[name]()
    path, seen, steps = fault.write(tmp_path), [], set()
    with pytest.warns(gd.DataWarning, match=re.escape(str(path))):  # noqa: PT031
        dataset = gd.open(tmp_path, on_error="skip")
        for rank in range(2):
            with gd.Loader(dataset, batch_size=3, shuffle=True, shard=(rank, 2), on_error=on_error) as loader:
                batches = [numbers_in(batch) for batch in loader]
                steps |= {len(batches), len(loader)}
                seen += [number for batch in batches for number in batch]
                assert {error.path for error in loader.errors} <= {str(path)}
    assert steps == {2}
    assert set(seen) == set(EVERY) - set(fault.lost)
    assert len(seen) == (len(dataset) if on_error == "replace" else COUNT - len(fault.lost))


@pytest.mark.parametrize("name", FAULTS)
def test_verify_lists_a_fault_and_reads_all_the_rest(name, tmp_path, run):
    fault = FAULTS[name]()
    path = fault.write(tmp_path / "data")
    fields = ["--field", "image", "--field", "label"] if name == "missing label" else []
    health = run("index", tmp_path / "data", *fields, "--verify", "--json", code=1).record["health"]
    found = health["damage"][0]
    assert (found["path"], found["place"]) == (str(path), fault.place)
    assert re.search(fault.cause, found["cause"])
    assert {one["path"] for one in health["damage"]} == {str(path)}
    assert health["readable"] == COUNT - len(fault.lost)


def test_the_command_line_gives_a_fault_in_one_line_and_can_go_on(tmp_path, run):
    FAULTS["bit in a payload"]().write(tmp_path / "data")
    [line] = run("inspect", "data", "--stats", code=1).stderr.splitlines()
    assert re.match(r"error: .*train-1-of-3, record 2: the payload fails its checksum .*skip", line)
    result = run("inspect", "data", "--stats", "--on-error", "skip", "--json")
    assert result.record["stats"]["samples"] == COUNT - 1
    assert "record 2" in result.stderr


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
def test_a_loader_lists_its_losses_and_stops_past_its_budget(tmp_path):
    write(tmp_path, SOUND["jpeg"]() | {f"{number:02}.jpg": faults.jpeg(number)[:-9] for number in (1, 5, 9)})
    with gd.Loader(gd.open(tmp_path), batch_size=4, on_error="skip", max_errors=3) as loader:
        assert [sum(len(batch["image"]) for batch in loader) for _ in range(2)] == [9, 9]
        assert [os.path.basename(error.path) for error in loader.errors] == ["01.jpg", "05.jpg", "09.jpg"]
    with pytest.raises(gd.DataError, match=r"09\.jpg.*over max_errors=2.*--verify"):
        epoch(gd.open(tmp_path), on_error="skip", max_errors=2)


def test_channels_in_another_arrangement_are_not_taken_for_the_usual(tmp_path):
    shapes = [(2, 3, 5, 6), (3, 2, 5, 6), (2, 3, 5, 6)]
    write(tmp_path, {f"{number}.fits": plain(np.zeros(shape, np.uint8)) for number, shape in enumerate(shapes)})
    assert [sample["data"].shape for sample in gd.open(tmp_path)] == shapes


def test_an_empty_shard_is_a_warning(tmp_path, run):
    write(tmp_path / "data", SOUND["tfrecord"]() | {"train-3-of-3": b""})
    with pytest.warns(gd.DataWarning, match="train-3-of-3: an empty shard"):
        assert epoch(gd.open(tmp_path / "data")) == EVERY
    assert "an empty shard" in run("index", "data", "--verify").stderr


@pytest.mark.parametrize("rows", [[], ["--rows"]])
def test_a_wrong_datasum_is_damage(tmp_path, run, rows):
    content = compressed(faults.pixels(BAD, np.int16), checksum=True)
    write(tmp_path / "data", SOUND["rice"]() | {"06.fits": with_cards(content, ("DATASUM", "1"))})
    dataset = gd.open(tmp_path / "data")
    with pytest.raises(gd.DataError, match=r"06\.fits, HDU 1: .*DATASUM says 1\b"):
        epoch(dataset)
    result = run("index", "data", *rows, "--verify", code=1)
    assert re.search(r"06\.fits, HDU 1: .*DATASUM says 1\b", result.stdout)
    assert not result.stderr


def rewrite(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


def replace(path):
    (other := path.with_name(".new")).write_bytes(path.read_bytes()[::-1])
    other.replace(path)


HARMS = {
    "vanish": (os.remove, "vanished"),
    "shrink": (lambda path: os.truncate(path, 100), r"shrank .* expected [\d,]+ bytes, found 100"),
    "rewrite": (rewrite, "changed"),
    "replace": (replace, "changed"),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", SOUND)
def test_a_file_that_changes_in_mid_epoch(kind, harm, tmp_path):
    files = SOUND[kind]()
    dataset, last = gd.open(write(tmp_path, files)), tmp_path / max(files)
    assert epoch(dataset) == EVERY  # so that the files are open
    with gd.Loader(dataset, batch_size=2, threads=1, prefetch=1) as loader:
        batches = iter(loader)
        next(batches)
        HARMS[harm][0](last)
        with pytest.raises(gd.DataError, match=f"{re.escape(str(last))}.*{HARMS[harm][1]}.*Open the dataset again"):
            list(batches)
    with pytest.warns(gd.DataWarning, match=last.name):
        assert epoch(dataset, on_error="skip") == EVERY[: -COUNT // len(files)]


def _huge_record(path):
    length = struct.pack("<Q", 2**32)
    path.write_bytes(length + masked_crc(length))
    os.truncate(path, 2**32 + 16)  # sparse


def _huge_jpeg(path):
    content = faults.jpeg(0)
    at = content.index(b"\xff\xc0") + 5
    path.write_bytes(content[:at] + b"\xff" * 4 + content[at + 4 :])


def _huge_rice(path):
    sides = [(f"{name}{axis}", 2**20) for name in ("ZNAXIS", "ZTILE") for axis in (1, 2)]
    path.write_bytes(compressed(faults.pixels(0, np.int16), *sides, tile_shape=(16, 16)))


PAST_LIMITS = {
    "record": ("RECORD_BYTES", None, _huge_record),
    "jpeg": ("PIXELS", None, _huge_jpeg),
    "rice": ("PIXELS", None, _huge_rice),
    "npy header": ("HEADER_BYTES", None, lambda path: path.write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{")),
    "fits header": (
        "HEADER_BYTES",
        1e5,
        lambda path: path.write_bytes(hdu_bytes([("SIMPLE", True)] + ["COMMENT"] * 10**5)),
    ),
    "gzip": ("EXPANDED_BYTES", 1e6, lambda path: path.write_bytes(gzip.compress(faults.npy(np.zeros(2**22)), 1))),
    "npz": ("EXPANDED_BYTES", 1e6, lambda path: path.write_bytes(faults.npy(np.zeros(2**22), np.savez_compressed))),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_a_file_past_a_limit_is_refused_in_little_memory(name, tmp_path, monkeypatch):
    variable, value, make = PAST_LIMITS[name]
    make(path := tmp_path / "big")
    if value:
        monkeypatch.setenv(f"GPUDATA_MAX_{variable}", str(value))

    def refuse():
        with pytest.raises(gd.DataError, match=f"big.*limit.*GPUDATA_MAX_{variable}"):
            gd.open(path)[0]

    refuse()  # imports and compiles
    tracemalloc.start()
    try:
        refuse()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", SOUND)
@pytest.mark.parametrize("folder", ["my data [v2] (é)", "a*b?", "-x=1 'q'", os.fsdecode(b"caf\xe9")])
def test_odd_paths_and_links(kind, folder, tmp_path, run):
    files = {f"ü {name.upper()}": content for name, content in SOUND[kind]().items()}
    home = write(tmp_path / folder, files)
    (tmp_path / "link").symlink_to(home)
    (links := tmp_path / "links").mkdir()
    for name in files:
        (links / name).symlink_to(home / name)
    for source in (home, f"{home}/ü *", tmp_path / "link", links, sorted(home.iterdir())):
        assert epoch(gd.open(source)) == EVERY
    assert "no damage in 12 samples" in run("index", "--verify", "--", folder).stdout
    assert "Wrote: s.png" in run("inspect", "--preview", "s.png", "--count", 1, "--", folder).stdout


@pytest.mark.parametrize("gzipped", [False, True])
def test_nothing_need_be_writable(gzipped, tmp_path):
    files = {name: gzip.compress(shard) if gzipped else shard for name, shard in SOUND["tfrecord"]().items()}
    data = write(tmp_path / "data", files)
    data.chmod(0o555)
    (tmp_path / "blocked").touch()  # unlike a folder's mode, this stops root too
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert epoch(gd.open(data, index_dir=tmp_path / "blocked" / "cache")) == EVERY
    assert Counter("cannot save the index" in str(warning.message) for warning in caught)[True] == 1
    assert sorted(os.listdir(data)) == sorted(files)
