"""gs://, through gcsfs, against a stand-in for the JSON API of Cloud Storage."""

import pytest

import gpudata as gd
from indexers.base.errors import Unavailable
from indexers.storage.remote import objects
from tests.makers.google import bucket  # noqa: F401
from tests.stores.reading import numbers, own_caches, shard  # noqa: F401

# ruff: noqa: F811


def test_a_read_takes_two_requests_and_sees_a_change(bucket):
    dataset = gd.open("gs://bucket/data")
    assert numbers(dataset) == [0, 1, 2, 3, 4]
    bucket.requests.clear()
    assert dataset[3]["n"] == 3
    assert bucket.requests == {"media": 1, "facts": 1}
    bucket.objects["data/3 #?.tfrecord"] = shard([9])
    with pytest.raises(Unavailable, match="changed after it was indexed"):
        dataset[3]


def test_an_empty_object_is_not_an_absent_one(bucket):
    bucket.objects["empty"] = b""
    assert objects.read_all(["gs://bucket/empty", "gs://bucket/absent"]) == [b"", None]


def test_an_object_is_read_without_the_right_to_list(bucket):
    bucket.objects["a"] = shard([7])
    bucket.status_of = lambda kind, name: None if name == "a" else 403
    assert numbers(gd.open("gs://bucket/a")) == [7]


@pytest.mark.parametrize(
    ("status", "attempts", "cause"),
    [(401, 1, "access is denied"), (403, 1, "access is denied"), (503, 3, "3 attempts"), (429, 3, "3 attempts")],
)
def test_only_what_may_pass_is_tried_again(bucket, status, attempts, cause):
    dataset = gd.open("gs://bucket/data/")
    bucket.status_of = lambda kind, name: status
    bucket.requests.clear()
    with pytest.raises(Unavailable, match=cause):
        dataset[0]
    assert bucket.requests == {"media": attempts}


def test_the_time_out_bounds_a_silence_and_not_a_reply(bucket, monkeypatch):
    dataset = gd.open("gs://bucket/data/")
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", "1")
    bucket.pause = 0.2
    assert dataset[2]["n"] == 2
