"""gs://, through gcsfs, against a stand-in for the JSON API of Cloud Storage."""

import http.server
import json
import time
from collections import Counter
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import gpudata as gd
from indexers.base.errors import Unavailable
from indexers.storage.remote import objects, requests
from tests.stores.reading import numbers, own_caches, shard  # noqa: F401
from tests.stores.test_web import serving


class Bucket:
    def __init__(self):
        self.objects, self.requests = {}, Counter()
        self.status_of = lambda kind, name: None
        self.pause = 0

    def facts(self, name):
        return {"name": name, "size": str(len(self.objects[name])), "generation": str(hash(self.objects[name]))}

    def answer(self, target, span):
        url = urlsplit(target)
        query, name = parse_qs(url.query), unquote(url.path.partition("/o/")[2])
        kind = "media" if "alt" in query else "facts" if name else "list"
        self.requests[kind] += 1
        if status := self.status_of(kind, name) or (404 if name and name not in self.objects else None):
            return status, {"error": {"code": status, "message": "No."}}
        if kind == "facts":
            return 200, self.facts(name)
        if kind == "list":
            names = sorted(name for name in self.objects if name.startswith(query.get("prefix", [""])[0]))
            first = int(query.get("pageToken", [0])[0])
            more = {"nextPageToken": str(first + 2)} if first + 2 < len(names) else {}
            return 200, {"items": list(map(self.facts, names[first : first + 2]))} | more
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        data = self.objects[name][first : last + 1]
        return (206, data) if data else (416, b"Request range not satisfiable")


@pytest.fixture
def bucket(monkeypatch):
    held = Bucket()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = held.answer(self.path, self.headers["Range"])
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            step = len(body) // 6 + 1
            for at in range(0, len(body), step):
                time.sleep(held.pause if status == 206 else 0)
                self.wfile.write(body[at : at + step])

        def log_message(self, *_):
            pass

    with serving(Handler) as host:
        # Without these, gcsfs would look for Google's metadata server.
        settings = {"STORAGE_EMULATOR_HOST": f"http://{host}", "NO_GCE_CHECK": "true", "DO_NOT_TRACK": "1"}
        for name, value in (settings | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}).items():
            monkeypatch.setenv(name, value)
        pytest.importorskip("gcsfs")
        import fsspec

        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        held.objects = {f"data/{number} #?.tfrecord": shard([number]) for number in range(5)}
        yield held
        requests._system.cache_clear()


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
