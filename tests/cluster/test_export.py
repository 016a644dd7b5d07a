"""Exports on a real Dask cluster."""

import json
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cloudpickle
import numpy as np
import pytest
from click.testing import CliRunner

import gpudata as gd
from gpudata.exporting import delivery
from gpudata.runtime.cluster import ClusterError, client_of
from gpudata_cli.main import main
from tests.cluster.mishaps import SHARDS, Twice, dying_once, in_a_part, meeting, wait_for
from tests.makers.exports import contents, frames, pets
from tests.makers.tfrecord import example, write_shard


def numbers(count=8, first=0):
    return gd.arrays({"n": np.arange(count) + first})


def kept_by(executor):
    return client_of(executor).run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))


@pytest.mark.parametrize(
    ("make", "ops", "options"),
    [
        (pets, [gd.RandomCrop(9)], {"to": "npy", "stack": True, "shard_size": 4, "shuffle": True, "epochs": 3}),
        (pets, [], {"to": "images", "batch_size": 2}),
        (pets, [], {"to": "zarr", "shard_size": 4, "on_error": "skip"}),
        (pets, [], {"to": "webdataset", "shard_size": 4, "shuffle": True}),
        (pets, [gd.RandomCrop(9)], {"to": "parquet", "shard_size": 4}),
        (frames, [gd.Map(lambda sample, rng: {"data": sample["data"] + rng.integers(9)})], {"to": "tfrecord"}),
        (frames, [], {"to": "fits", "batch_size": 1}),
    ],
)
def test_the_bytes_are_those_of_a_local_run(tmp_path, executor, monkeypatch, make, ops, options):
    monkeypatch.setattr(delivery, "_PIECE_BYTES", 3000)
    source, before = make(tmp_path / "in"), kept_by(executor)
    gd.export(source, tmp_path / "here", ops, **options)
    assert gd.export(source, tmp_path / "there", ops, executor=executor, verify=True, **options).verified
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    assert kept_by(executor) == before


def test_the_command_reads_no_record_itself(tmp_path, nodes, monkeypatch):
    for number in range(3):
        write_shard(tmp_path / f"in-{number}", [example({"n": 10 * number + n}) for n in range(5)])
    command = ["export", f"{tmp_path}/in-*", "--to", "tfrecord", "--shard-size", "4", "--shuffle", "--verify", "--json"]
    with monkeypatch.context() as patch:
        for reader in (
            "indexers.storage.files.File.read_into",
            "indexers.storage.files.FileSet.run",
            "indexers.storage.folder.checksum_of",
        ):
            patch.setattr(reader, lambda *_: pytest.fail("the driver read data"))
        result = CliRunner().invoke(main, [*command, "--out", f"{tmp_path}/there", "--scheduler", nodes.address])
    assert json.loads(result.stdout)["verified"]
    CliRunner().invoke(main, [*command, "--out", f"{tmp_path}/here"])
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_a_task_is_as_small_for_a_large_dataset(tmp_path, executor, monkeypatch):
    sizes, submit = [], executor.submit
    monkeypatch.setattr(executor, "submit", lambda task: (sizes.append(len(cloudpickle.dumps(task))), submit(task))[1])
    gd.export(numbers(100_000), tmp_path, to="npy", stack=True, shard_size=50_000, executor=executor, verify=True)
    assert len(sizes) >= 5
    assert max(sizes) < 4000


def test_the_same_holds_for_a_pool_of_processes(tmp_path, monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        test_a_task_is_as_small_for_a_large_dataset(tmp_path, pool, monkeypatch)


def test_a_worker_that_is_killed_in_the_middle_of_a_shard(tmp_path, nodes, executor):
    ops = [gd.Map(partial(dying_once, tmp_path / "flag"))]
    gd.export(numbers(), tmp_path / "here", ops, **SHARDS)
    (tmp_path / "flag").touch()
    try:
        gd.export(numbers(), tmp_path / "there", ops, executor=executor, **SHARDS)
    finally:
        assert nodes.replace_the_dead() == 1
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_tasks_that_run_twice_at_the_same_time(tmp_path, executor):
    ops = [gd.Map(partial(meeting, tmp_path / "met"))]
    gd.export(numbers(), tmp_path / "here", ops, **SHARDS)
    (tmp_path / "met").mkdir()
    gd.export(numbers(), tmp_path / "there", ops, executor=Twice(executor), **SHARDS)
    assert len(os.listdir(tmp_path / "met")) == 2 * 8
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


@pytest.mark.parametrize("ends_before_the_swap", [True, False])
def test_a_task_that_outlives_its_export_spoils_no_other(tmp_path, executor, ends_before_the_swap):
    began, go_on, out = tmp_path / "began", tmp_path / "go-on", tmp_path / "out"

    def stalling(sample, rng):
        if in_a_part():
            began.touch()
            wait_for(go_on.exists)
        return sample

    def progress(_stage, _done, _total):
        if began.exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gd.export(numbers(2), out, [gd.Map(stalling)], executor=executor, progress=progress, **SHARDS)

    def let_it_end():
        go_on.touch()
        wait_for(lambda: not any(client_of(executor).run(lambda dask_worker: len(dask_worker.active_keys)).values()))

    def meanwhile(_stage, _done, _total):
        if ends_before_the_swap:
            let_it_end()

    gd.export(numbers(2, first=10), out, overwrite=True, progress=meanwhile, **SHARDS)
    let_it_end()
    gd.export(numbers(2, first=10), tmp_path / "alone", **SHARDS)
    assert contents(out) == contents(tmp_path / "alone")


def test_errors_of_workers_arrive_as_they_are(tmp_path, executor):
    source = frames(tmp_path / "in")
    with pytest.raises(ZeroDivisionError):
        gd.export(source, tmp_path / "out", [gd.Map(lambda sample, rng: 1 // 0)], to="npy", executor=executor)
    with pytest.raises(TypeError, match="must be picklable"):
        gd.export(source, tmp_path / "out", [gd.Map(partial(meeting, threading.Lock()))], to="npy", executor=executor)
    with pytest.raises(TypeError, match=r"client\.get_executor\(\)"):
        gd.export(source, tmp_path / "out", to="npy", executor=client_of(executor))
    shard = write_shard(tmp_path / "shard", [example({"n": n}) for n in range(4)])
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(gd.DataError, match="shard, record 3: the payload fails"):
        gd.export(shard, tmp_path / "out", to="tfrecord", executor=client_of(executor).get_executor())


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs a path that differs between processes")
def test_paths_that_workers_cannot_see(tmp_path, executor, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ClusterError, match="cannot see /proc/self/cwd/out/gpudata-unfinished"):
        gd.export(numbers(), "/proc/self/cwd/out", to="npy", executor=executor)
    source = frames(type(tmp_path)("/proc/self/cwd/in"))
    with pytest.raises(ClusterError, match=r"cannot see /proc/self/cwd/in/sun-0\.fits"):
        gd.export(source, tmp_path / "other", to="npy", on_error="skip", executor=executor)


def test_what_a_killed_command_left_with_the_scheduler_is_removed(tmp_path, executor):
    before = kept_by(executor)
    client_of(executor).register_plugin(delivery._Piece(b"index", list), name="gpudata Client-gone token 0")
    gd.export(numbers(), tmp_path, to="npy", executor=executor)
    assert kept_by(executor) == before
