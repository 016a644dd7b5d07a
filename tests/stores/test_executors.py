"""Indexing through an executor gives the bytes that local threads give."""

import gzip
import pickle
from concurrent.futures import Executor, Future

import pytest

import gpudata as gd
from indexers.storage import urls
from tests.makers import faults
from tests.makers.executors import (
    SHARDS,
    no_local_work,  # noqa: F401
    stored,
)
from tests.makers.web import PASSWORD, site  # noqa: F401
from tests.stores.reading import numbers, own_caches, shard  # noqa: F401


class Twice(Executor):
    """Runs each task twice, as after a worker's death, with only what a pickle carries."""

    def __init__(self, after=lambda: None):
        self.shown, self._after = [], after

    def submit(self, fn, /, *args, **kwargs):
        self.shown.append(repr((fn, args, kwargs)))
        future, task, known = Future(), pickle.dumps((fn, args, kwargs)), urls._addresses
        urls._addresses = {}
        try:
            for _ in range(2):
                fn, args, kwargs = pickle.loads(task)
                result = pickle.dumps(fn(*args, **kwargs))
            self._after()
            future.set_result(pickle.loads(result))
        except gd.DataError as error:
            future.set_exception(pickle.loads(pickle.dumps(error)))
        urls._addresses = known
        return future


@pytest.mark.parametrize("remote", [False, True])
def test_the_index_and_the_seek_points_are_the_same(tmp_path, site, no_local_work, remote):  # noqa: F811
    faults.write(tmp_path / "site" / "data", SHARDS | {"train-2-of-3": gzip.compress(SHARDS["train-2-of-3"])})
    source = f"{site}/data/" if remote else tmp_path / "site" / "data"
    gd.open(source, index_dir=tmp_path / "here", seek_points=True)
    no_local_work()
    dataset = gd.open(source, index_dir=tmp_path / "there", seek_points=True, executor=(executor := Twice()))
    assert (len(dataset), len(stored(tmp_path / "here"))) == (6, 2)
    assert stored(tmp_path / "there") == stored(tmp_path / "here")
    assert PASSWORD not in str(executor.shown)


def test_what_stays_on_a_workers_own_disk_is_made_again(tmp_path):
    def forget():
        for path in [*(tmp_path / "indexes").rglob("*.expanded"), *(tmp_path / "indexes").rglob("*.points")]:
            path.unlink()

    faults.write(tmp_path / "data", {name: gzip.compress(content) for name, content in SHARDS.items()})
    gd.open(tmp_path / "data", executor=Twice(forget))
    dataset = gd.open(
        tmp_path / "data",
        seek_points=True,
        executor=Twice(lambda: [path.unlink() for path in tmp_path.rglob("*.points")]),
    )
    assert (dataset[5]["image"].shape[0], len(stored(tmp_path / "indexes"))) == (96, 2)


def test_damage_comes_back(tmp_path):
    faults.write(tmp_path / "data", {"0.tfrecord": shard([0]), "1.tfrecord": shard([1, 2])[:-5], "2.tfrecord": b""})
    with pytest.raises(gd.DataError, match=r"1\.tfrecord, record 1: the file is cut short"):
        gd.open(tmp_path / "data", executor=Twice())
    with pytest.warns(gd.DataWarning) as caught:
        assert numbers(gd.open(tmp_path / "data", on_error="skip", executor=Twice())) == [0, 1]
    assert ["empty shard" in str(one.message) for one in caught] == [True, False]


def test_a_file_that_a_worker_cannot_see_is_not_skipped(tmp_path):
    faults.write(tmp_path / "data", {"0": shard([0]), "1": shard([1])})
    with pytest.raises(gd.DataError, match="cannot see this file"):
        gd.open(
            tmp_path / "data", on_error="skip", executor=Twice(lambda: (tmp_path / "data/1").unlink(missing_ok=True))
        )
    with pytest.raises(TypeError, match="executor must be"):
        gd.open(tmp_path / "data", executor="tcp://127.0.0.1:1")
