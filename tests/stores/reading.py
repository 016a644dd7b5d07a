"""What the tests of reading share."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.tfrecord import example, record


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    """Empty caches, and little patience."""
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "indexes"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUDATA_STORE_ATTEMPTS", "3")
    monkeypatch.setattr("indexers.storage.remote.requests._FIRST_PAUSE", 0.001)
    for name in ("GPUDATA_DISK_CACHE", "GPUDATA_DISK_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


def payload(number, nbytes):
    return np.random.default_rng(number).bytes(nbytes)


def shard(numbers, nbytes=100):
    return b"".join(record(example({"n": number, "blob": payload(number, nbytes)})) for number in numbers)


def put(place, files):
    place.files.pipe({f"{place.key}/{name}": content for name, content in files.items()})


def numbers(dataset, **options):
    with gd.Loader(dataset.select(["n"]), **{"batch_size": 4, **options}) as loader:
        return [int(number) for batch in loader for number in batch["n"]]


def batches(dataset, ops=(), **options):
    with gd.Loader(dataset, ops, **{"batch_size": 4, "shuffle": True, **options}) as loader:
        return list(loader)


def assert_same(remote, local, ops=(), **options):
    assert (len(remote), remote.fields) == (len(local), local.fields)
    np.testing.assert_equal(remote[len(local) - 1], local[len(local) - 1])
    np.testing.assert_equal(batches(remote, ops, **options), batches(local, ops, **options))


def reads(proxy, ending=""):
    """The successful requests for bytes of objects whose names end so."""
    return [
        r for r in proxy.requests if r.range and r.status in (200, 206) and r.path.partition("?")[0].endswith(ending)
    ]
