"""Exports from a bucket to a bucket, on a Dask cluster. The workers reach the server by a proxy of their own."""

from functools import partial

import pytest

import gpudata as gd
from gpudata.runtime.cluster import connect
from tests.cluster.mishaps import SHARDS, Twice, dying_once, meeting
from tests.cluster.nodes import Nodes
from tests.makers.tfrecord import example, write_shard
from tests.stores.proxy import Proxy
from tests.stores.servers import clients_use


@pytest.fixture(scope="module")
def nodes(server):
    with Proxy(server.port) as own, clients_use(own.url), Nodes() as running:
        yield running


@pytest.fixture
def source(tmp_path, nodes, private_place):
    for number in range(2):
        shard = write_shard(tmp_path / "shard", [example({"n": 4 * number + n}) for n in range(4)])
        private_place.write(f"in/{number}.tfrecord", shard.read_bytes())
    return f"{private_place.s3}/in"


def test_no_shard_passes_through_the_driver(source, nodes, private_place, proxy):
    here, there = private_place / "here", private_place / "there"
    with connect(nodes.address) as executor:
        gd.export(source, there.s3, executor=executor, shuffle=True, verify=True, **SHARDS)
    assert proxy.requests
    assert not [request for request in proxy.requests if ".tfrecord" in request.path and request.method != "HEAD"]
    gd.export(source, here.s3, shuffle=True, **SHARDS)
    assert here.contents() == there.contents()


def test_tasks_that_run_twice_at_the_same_time(tmp_path, source, nodes, private_place):
    here, there, ops = private_place / "here", private_place / "there", [gd.Map(partial(meeting, tmp_path / "met"))]
    gd.export(source, here.s3, ops, **SHARDS)
    (tmp_path / "met").mkdir()
    with connect(nodes.address) as executor:
        gd.export(source, there.s3, ops, executor=Twice(executor), **SHARDS)
    assert len(list((tmp_path / "met").iterdir())) == 2 * 8
    assert here.contents() == there.contents()


def test_a_worker_that_is_killed_in_the_middle_of_a_shard(tmp_path, source, nodes, private_place):
    here, there, ops = private_place / "here", private_place / "there", [gd.Map(partial(dying_once, tmp_path / "flag"))]
    gd.export(source, here.s3, ops, **SHARDS)
    (tmp_path / "flag").touch()
    with connect(nodes.address) as executor:
        gd.export(source, there.s3, ops, executor=executor, **SHARDS)
    assert nodes.replace_the_dead() == 1
    assert here.contents() == there.contents()
