"""An HTTP proxy on loopback that logs requests and plants faults.

    proxy.delay = 0.03                                  # seconds added to each request
    proxy.answer(503, times=2, method="GET", path=r"\\.tfrecord")
    proxy.ignore_range(); proxy.cut(after=100); proxy.hang(); proxy.drop(); proxy.lose_reply()
    with proxy.down(): ...                              # connections are refused
    proxy.requests                                      # what came in, in order
    proxy.reset()

A fault applies to the requests whose method is `method` and in whose target the expression `path` is found: to all,
or to `times` of them after `skip` have passed. Its `hits` counts them.
"""

import asyncio
import contextlib
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

LOOPBACK = "127.0.0.1"
CHUNK = 1 << 20
S3_CODES = {400: "RequestTimeout", 403: "AccessDenied", 404: "NoSuchKey", 500: "InternalError", 503: "SlowDown"}


@dataclass
class Request:
    method: str
    path: str  # with the query
    headers: dict = field(repr=False)  # by lower-case name
    status: int | None = None
    nbytes: int = 0  # of the reply's body, as sent

    @property
    def range(self):
        return self.headers.get("range")

    @property
    def asked(self):
        """The length of the range. `nbytes` falls short of it for a read-ahead that is under way or was abandoned."""
        first, last = map(int, self.range.removeprefix("bytes=").split("-"))
        return last - first + 1


@dataclass
class Fault:
    kind: str
    value: int | None = None
    method: str | None = None
    path: str = ""
    times: int | None = None
    skip: int = 0
    hits: int = 0

    def takes(self, request):
        if self.method not in (None, request.method) or not re.search(self.path, request.path):
            return False
        self.skip -= 1
        taken = self.skip < 0 and self.hits != self.times
        self.hits += taken
        return taken


class Proxy:
    """Serves from a thread while in a `with` block. `tls` is a server's `ssl.SSLContext`."""

    def __init__(self, upstream_port, *, tls=None, log=True):
        self.upstream_port, self.tls, self.log, self.port = upstream_port, tls, log, 0
        self._connections = set()
        self.reset()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{LOOPBACK}:{self.port}"

    def reset(self):
        self.delay, self.faults, self.requests = 0.0, [], []

    def answer(self, status, **which):
        return self._plant("answer", status, which)

    def ignore_range(self, **which):
        """Send the whole object with a 200. Range is signed, so this works for the public bucket only."""
        return self._plant("ignore_range", None, which)

    def cut(self, after=None, **which):
        """Close the connection after so many bytes of the reply's body; by default, half."""
        return self._plant("cut", after, which)

    def hang(self, **which):
        """Say nothing until the client gives up."""
        return self._plant("hang", None, which)

    def drop(self, **which):
        """Close the connection without passing the request on."""
        return self._plant("drop", None, which)

    def lose_reply(self, **which):
        """Let the server carry out the request, and close the connection in place of its reply."""
        return self._plant("lose_reply", None, which)

    @contextlib.contextmanager
    def down(self):
        self._call(self._stop())
        try:
            yield
        finally:
            self._call(self._listen())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._call(self._listen())
        return self

    def __exit__(self, *_):
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _plant(self, kind, value, which):
        fault = Fault(kind, value, **which)
        self.faults.append(fault)
        return fault

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _listen(self):
        def accept(reader, writer):
            task = asyncio.create_task(self._serve(reader, writer))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)
            task.add_done_callback(lambda _: writer.close())

        self._server = await asyncio.start_server(accept, LOOPBACK, self.port, ssl=self.tls, limit=CHUNK, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]

    async def _stop(self):
        self._server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            upstream = await asyncio.open_connection(LOOPBACK, self.upstream_port, limit=CHUNK)
            with contextlib.closing(upstream[1]):
                while await self._exchange(reader, writer, *upstream):
                    pass

    async def _exchange(self, from_client, to_client, from_server, to_server):
        """Handle one request, and say whether the connection stays open."""
        head = await from_client.readuntil(b"\r\n\r\n")
        (method, path, _), headers = _parse(head)
        request = Request(method, path, headers)
        if self.log:
            self.requests.append(request)
        fault = next((fault for fault in self.faults if fault.takes(request)), Fault("none"))
        if self.delay:
            await asyncio.sleep(self.delay)
        if "expect" in headers:
            to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            head = _without(head, b"expect")

        if fault.kind in ("answer", "hang", "drop"):
            async for _ in _body(from_client, headers):
                pass
            if fault.kind == "hang":
                await from_client.read()
            elif fault.kind == "answer":
                request.status = fault.value
                to_client.write(_refusal(fault.value, method))
            return fault.kind == "answer"

        to_server.write(_without(head, b"range|if-range|authorization") if fault.kind == "ignore_range" else head)
        async for piece in _body(from_client, headers):
            to_server.write(piece)
            await to_server.drain()
        head = await from_server.readuntil(b"\r\n\r\n")
        (_, status, _), headers = _parse(head)
        if fault.kind == "lose_reply":
            return False
        request.status = int(status)
        to_client.write(head)
        if method != "HEAD" and request.status not in (204, 304):
            limit = sys.maxsize
            if fault.kind == "cut":
                limit = int(headers.get("content-length", 0)) // 2 if fault.value is None else fault.value
            async for piece in _body(from_server, headers):
                sent = piece[: limit - request.nbytes]
                request.nbytes += len(sent)
                to_client.write(sent)
                await to_client.drain()
                if len(sent) < len(piece):
                    return False
        return "close" not in (headers.get("connection"), request.headers.get("connection"))


def _parse(head):
    first, *lines = head.decode("latin-1").split("\r\n")[:-2]
    return first.split(" ", 2), {n.lower(): value.strip() for n, _, value in (line.partition(":") for line in lines)}


def _without(head, names):
    return re.sub(rb"(?im)^(?:%s):.*\n" % names, b"", head)


async def _body(reader, headers):
    """The bytes of a body as they come, with their chunk framing."""
    if headers.get("transfer-encoding") == "chunked":
        while size := int((line := await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield line + await reader.readexactly(size + 2)
        yield line
        while line != b"\r\n":
            yield (line := await reader.readuntil(b"\r\n"))
        return
    left = int(headers.get("content-length", 0))
    while left:
        if not (piece := await reader.read(min(left, CHUNK))):
            raise ConnectionResetError
        left -= len(piece)
        yield piece


def _refusal(status, method):
    phrase = HTTPStatus(status).phrase
    body = f"<Error><Code>{S3_CODES.get(status, phrase.replace(' ', ''))}</Code><Message>{phrase}</Message></Error>"
    head = f"HTTP/1.1 {status} {phrase}\r\nContent-Type: application/xml\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head if method == "HEAD" else head + body).encode()


@contextlib.contextmanager
def proxy_process(upstream_port, *, delay=0.0):
    """The URL of a proxy that only delays, in a process of its own, so that it takes no GIL from what is timed."""
    command = [sys.executable, "-I", str(Path(__file__)), str(upstream_port), str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


if __name__ == "__main__":
    with Proxy(int(sys.argv[1]), log=False) as running:
        running.delay = float(sys.argv[2])
        print(running.url, flush=True)
        sys.stdin.read()
