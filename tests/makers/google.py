"""A stand-in for Google's object store, on loopback."""

import http.server
import json
import time
from collections import Counter
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from indexers.storage.remote import requests
from tests.makers.web import serving
from tests.stores.reading import shard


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
