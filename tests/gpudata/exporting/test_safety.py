import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import gpudata as gd
from indexers.storage.folder import Output
from tests.makers.batches import noise
from tests.makers.exports import assert_same, contents, frames, pets
from tests.makers.tfrecord import example, write_shard

LAYOUTS = [
    {"to": "tfrecord", "shard_size": 4, "compress": "gzip"},
    {"to": "npy", "stack": True, "shard_size": 4},
    {"to": "images"},
]

# The command line, which waits for a signal in the middle of its third shard.
STALLING = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
from indexers.storage.folder import Output
from gpudata_cli.main import main
from indexers.base import tasks
tasks._LAST_SECONDS = 0.1
def write(self, buffers, write=Output.write):
    write(self, buffers)
    if "00002-of" in self.path:
        print("stalled", flush=True)
        time.sleep(60)
Output.write = write
main(sys.argv[1:])
"""


class Stop(BaseException):
    pass


class Draws:
    """A copy of it in a worker would repeat its draws."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rng.random()


def numbers(count=6, first=0):
    return gd.arrays({"n": np.arange(count) + first})


def stopped_after(monkeypatch, steps, *arguments, **options):
    """Export, but stop dead instead of a rename or removal, and clear nothing away. False if it got to its end."""
    left = [steps]

    def counted(function):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise Stop
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Output, "discard", Output._release)
        patch.setattr("gpudata.exporting.driver.open_table", lambda *_, **__: None)
        for name in ("replace", "unlink"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            gd.export(*arguments, threads=1, **options)
        except Stop:
            return True
    return False


@pytest.mark.parametrize("options", LAYOUTS)
def test_the_bytes_do_not_depend_on_the_threads_or_on_tasks_that_run_twice(tmp_path, options):
    class Twice(ThreadPoolExecutor):
        def submit(self, task, *arguments):
            twin = super().submit(task, *arguments)
            return super().submit(lambda: (task(*arguments), twin.result())[0])

    source, options = pets(tmp_path / "pets"), options | {"shuffle": True, "epochs": 3, "batch_size": 2}
    with Twice(4) as twice:
        for name, place in {"one": {"threads": 1}, "many": {"threads": 16}, "twice": {"executor": twice}}.items():
            gd.export(source, tmp_path / name, [gd.RandomCrop(9)], **options, **place)
    assert contents(tmp_path / "one") == contents(tmp_path / "many") == contents(tmp_path / "twice")


def test_tasks_run_in_other_processes(tmp_path):
    source, ops = pets(tmp_path / "pets")[::-1], [gd.RandomCrop(9)]
    gd.export(source, tmp_path / "here", ops, **LAYOUTS[1])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        gd.export(source, tmp_path / "there", ops, executor=executor, verify=True, **LAYOUTS[1])
        gd.export(gd.source(Draws()), tmp_path / "drawn", executor=executor, **LAYOUTS[1])
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    assert not {sample["data"] for sample in gd.open(tmp_path / "drawn")} & set(np.random.default_rng(0).random(20))


def test_a_stop_at_any_step_shows_no_part_of_an_export_and_is_resumed(tmp_path, monkeypatch):
    new, options = gd.arrays({"a": [5, 6, 7], "c": [b"x", b"", b"z"]}), {"to": "npy", "stack": True, "shard_size": 2}
    gd.export(new, tmp_path / "unbroken", **options)
    for steps in range(100):
        out = tmp_path / str(steps)
        if not stopped_after(monkeypatch, steps, new, out, **options):
            break
        if steps:
            with pytest.raises(gd.DataError, match="unfinished"):
                gd.open(out)
        gd.export(new, out, **options)
        assert contents(out) == contents(tmp_path / "unbroken")
        assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "unbroken"))
    assert 10 < steps < 99


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_killed_command_is_resumed(tmp_path, number):
    shard, out = write_shard(tmp_path / "shard", [example({"n": n}) for n in range(10)]), tmp_path / "out"
    gd.export(shard, tmp_path / "unbroken", to="tfrecord", shard_size="2")
    flags = ["--to", "tfrecord", "--out", out, "--shard-size", "2", "--threads", "1"]
    with subprocess.Popen([sys.executable, "-c", STALLING, "export", shard, *flags], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"stalled\n"
            with pytest.raises(ValueError, match="another export is writing"):
                gd.export(numbers(), out, to="npy", overwrite=True)
        finally:
            process.send_signal(number)
            process.communicate()  # closing the pipe first would end it in another way
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: -15}[number]
    assert len(list(out.glob("*.tfrecord"))) == 2
    assert gd.export(shard, out, to="tfrecord", shard_size="2", threads=3).resumed == 4
    assert contents(out) == contents(tmp_path / "unbroken")


def test_an_interrupt_stops_the_tasks_and_leaves_no_partial_file(tmp_path):
    began, interrupted, calls = threading.Event(), threading.Event(), []

    def slow(sample, rng):
        if threading.current_thread() is not threading.main_thread():
            calls.append(began.set())
            interrupted.wait()
            threading.Event().wait(0.02)
        return sample

    def progress(_stage, _done, _total):
        began.wait()
        interrupted.set()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gd.export(numbers(100), tmp_path, [gd.Map(slow)], to="tfrecord", batch_size=1, threads=1, progress=progress)
    assert len(calls) < 50
    assert list(contents(tmp_path)) == ["gpudata-unfinished.json"]


def test_a_full_disk_is_told_and_resumed(tmp_path):
    source, out = gd.arrays({"x": [noise(size) for size in (10, 10, 100_000, 10)]}), tmp_path / "out"
    options = {"to": "npy", "stack": True, "shard_size": 1}
    gd.export(source, tmp_path / "unbroken", **options)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"goes on from where it stopped.*data-00002-of-00004\.npy"):
            gd.export(source, out, threads=1, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.rglob("*.partial"))
    assert gd.export(source, out, **options).resumed >= 2
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("source", ["all/out", "all", "all/*", "all/out/*/*.npy", "all/**/*.npy", "all/out/a/*"])
def test_an_unfinished_export_is_refused_however_it_is_reached(tmp_path, monkeypatch, source, steps):
    assert stopped_after(monkeypatch, steps, gd.arrays({"a": [1, 2], "b": [3, 4]}), tmp_path / "all/out", to="npy")
    for sources in [tmp_path / source, *([path] for path in tmp_path.rglob("*.npy"))]:
        with pytest.raises(gd.DataError, match="unfinished") as error:
            gd.open(sources, on_error="skip")
        assert error.value.path == str(tmp_path / "all/out")


def test_another_export_never_resumes_an_unfinished_one(tmp_path, monkeypatch):
    source, out, values = frames(tmp_path / "in"), tmp_path / "out", np.zeros(1000)
    assert stopped_after(monkeypatch, 3, source, out, to="npy")
    for other, options in [(source[::-1], {}), (source, {"seed": 1}), (source.select({"x": "data"}), {})]:
        with pytest.raises(ValueError, match="an unfinished export of other data"):
            gd.export(other, out, to="npy", **options)
    gd.export(gd.arrays({"x": values}), out, to="tfrecord", overwrite=True)
    values[777] = 1
    with pytest.raises(ValueError, match="an export of other data"):
        gd.export(gd.arrays({"x": values}), out, to="tfrecord")
    assert not list(out.glob("*.npy"))


def test_the_same_export_again_changes_nothing(tmp_path):
    source = frames(tmp_path / "in")
    gd.export(source, tmp_path / "out", to="npy")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    source.where("EXPTIME > 0")
    assert gd.export(source, tmp_path / "out", to="npy").resumed == 3
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    assert gd.export(source, tmp_path / "out", to="npy", overwrite=True).resumed == 0


def test_overwrite_removes_only_what_an_export_wrote(tmp_path):
    (tmp_path / "mine.npy").write_bytes(b"mine")
    with pytest.raises(ValueError, match=r"not empty: it holds mine\.npy"):
        gd.export(numbers(), tmp_path, to="npy")
    gd.export(gd.arrays({"a": [1], "b": [2]}), tmp_path, to="npy", overwrite=True)
    (tmp_path / "a/notes").write_bytes(b"notes")
    gd.export(numbers(1), tmp_path, to="fits", overwrite=True)
    assert set(os.listdir(tmp_path)) == {"000000.fits", "a", "mine.npy", "gpudata-export.json", "gpudata-parts.jsonl"}
    assert os.listdir(tmp_path / "a") == ["notes"]
    assert_same(gd.open(tmp_path), numbers(1))
    (tmp_path / "000000.npy").write_bytes(b"mine too")
    for _ in range(2):
        with pytest.raises(ValueError, match="in the way"):
            gd.export(numbers(1), tmp_path, to="npy", overwrite=True)
    assert (tmp_path / "000000.npy").read_bytes() == b"mine too"


def test_neither_a_link_nor_a_listed_path_leads_outside(tmp_path):
    source, out = gd.arrays({"a": [1], "b": [2]}), tmp_path / "out"
    gd.export(source, out, to="npy")
    (out / "a").rename(tmp_path / "moved")
    (out / "a").symlink_to(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"in the way|leads out"):
        gd.export(source, out, to="npy", overwrite=True)
    gd.export(source, other := tmp_path / "other", to="npy")
    (parts := other / "gpudata-parts.jsonl").write_text(parts.read_text().replace('"a/0', '"../moved/0'))
    with pytest.raises(gd.DataError, match="does not lie inside"):
        gd.export(source, other, to="npy", overwrite=True)
    assert os.listdir(tmp_path / "moved") == ["000000.npy"]


@pytest.mark.parametrize(
    ("source", "out"),
    [("in", "in"), ("in", "in/out"), ("in/*", "in/out"), ("in/sun-0.fits", "."), ("in", "link/out"), ("link", "in")],
)
def test_it_refuses_to_write_into_its_input(tmp_path, source, out):
    frames(tmp_path / "in")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(ValueError, match="the input"):
        gd.export(tmp_path / source, tmp_path / out, to="fits", overwrite=True)
    assert len(os.listdir(tmp_path / "in")) == 3


def test_verify_finds_a_changed_file_and_a_changed_sample(tmp_path):
    gd.export(numbers(), tmp_path / "a", to="npy")
    np.save(tmp_path / "a/000004.npy", np.int64(9))
    with pytest.raises(gd.DataError, match=r"000004\.npy: .*checksum"):
        gd.export(numbers(), tmp_path / "a", to="npy", verify=True)
    written = tmp_path / "b/gpudata-export.json"
    drifting = gd.Map(lambda sample, rng: {"n": sample["n"] + (sample["n"] == 4 and written.exists())})
    with pytest.raises(gd.DataError, match=r"000004\.npy: the field 'n' differs"):
        gd.export(numbers(), tmp_path / "b", [drifting], to="npy", verify=True)


def test_an_export_is_indexed_and_notices_what_is_lost(tmp_path):
    gd.export(pets(tmp_path / "pets"), out := tmp_path / "out", to="images", shuffle=True)
    whole = gd.open(out)
    assert whole.base.indexed.scanned == 0
    os.unlink(whole.base.table.files.paths[1])
    with pytest.raises(gd.DataError, match="No such file"):
        gd.open(out)
    with pytest.warns(gd.DataWarning, match="left out"):
        assert_same(gd.open(out, on_error="skip"), whole[[0, 2, 3, 4, 5]])

    gd.export(numbers(), out, to="tfrecord", overwrite=True)
    (shard,) = out.glob("*.tfrecord")
    os.truncate(shard, shard.stat().st_size // 2)
    with pytest.raises(gd.DataError, match="holds 3 samples, but the export wrote 6"):
        gd.open(out)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "Upgrade gpudata"),
        ({"layout": "shards"}, "damaged"),
        ({"fields": {"n": {}}}, "damaged"),
        ({"parts": {"crc32c": 1}}, "checksum"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_a_data_error(tmp_path, change, cause):
    gd.export(numbers(), tmp_path, to="npy")
    (path := tmp_path / "gpudata-export.json").write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(gd.DataError, match=cause):
        gd.open(tmp_path)


def test_the_idx_files_of_other_records_stay(tmp_path):
    options = {"to": "tfrecord", "idx": tmp_path / "idx"}
    for _ in range(2):
        gd.export(numbers(3), tmp_path / "train", **options)
    before = contents(tmp_path / "idx")
    with pytest.raises(ValueError, match="index of other records"):
        gd.export(numbers(5), tmp_path / "val", **options)
    assert contents(tmp_path / "idx") == before
    gd.export(numbers(5), tmp_path / "val", overwrite=True, **options)
    assert [text.count(b"\n") for text in contents(tmp_path / "idx").values()] == [5]


def test_a_folder_that_the_source_pattern_would_find_is_refused(tmp_path):
    frames(tmp_path / "in")
    with pytest.raises(ValueError, match="lies in the input"):
        gd.export(f"{tmp_path}/*/*.fits", tmp_path / "out", to="fits")
    assert gd.export(f"{tmp_path}/*/*.fits", tmp_path / "out", to="npy").samples == 3


def test_every_field_of_a_source_that_is_an_export_counts_as_its_files(tmp_path):
    gd.export(gd.arrays({"x": np.arange(999), "y": np.arange(999)}), tmp_path / "in", to="npy", stack=True)
    gd.export(tmp_path / "in", tmp_path / "out", to="tfrecord")
    np.load(next((tmp_path / "in/y").iterdir()), "r+")[7] = -1
    with pytest.raises(ValueError, match="other data"):
        gd.export(tmp_path / "in", tmp_path / "out", to="tfrecord")
