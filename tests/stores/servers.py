"""A real S3 server on loopback, and an environment in which clients can reach nothing else."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
KEY_ID, SECRET = "MADEUPKEYID000000001", "made-up-secret-that-opens-nothing-000001"
PUBLIC, PRIVATE = "public", "private"  # Buckets. Anyone may read the first, so it also serves as a plain web server.
START_SECONDS = 60

_PARTS = ("master", "volume", "filer", "s3")
_IDENTITIES = [
    {"name": "tests", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]},
    {"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]},
]
# Ends the server when the pipe from the tests closes, which it does even if they are killed.
_WATCHDOG = '"$@" </dev/null & read -r _; kill -9 $!; wait'


def find_weed():
    """The SeaweedFS program, or None."""
    return shutil.which(os.environ.get("GPUDATA_WEED") or "weed")


def client_environment(endpoint):
    """The variables to set, and with None those to remove, so that S3 clients use `endpoint` and nothing else."""
    unwanted = [n for n in os.environ if n.startswith(("AWS_", "FSSPEC_", "S3FS_")) or n.lower().endswith("_proxy")]
    return dict.fromkeys(unwanted) | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "NO_PROXY": "*",
    }


@contextlib.contextmanager
def clients_use(endpoint):
    """Apply `client_environment` to this process and those that it starts."""
    wanted = client_environment(endpoint)
    before = {name: os.environ.get(name) for name in wanted}
    _set_variables(wanted)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values):
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@dataclass(frozen=True)
class S3Server:
    port: int
    pid: int  # of the parent of the server's process

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    def filesystem(self):
        """An s3fs client that goes straight to the server, past any proxy, and caches nothing."""
        import s3fs

        with clients_use(self.url):
            files = s3fs.S3FileSystem(
                key=KEY_ID, secret=SECRET, endpoint_url=self.url, skip_instance_cache=True, use_listings_cache=False
            )
            files.connect()
        return files


@contextlib.contextmanager
def s3_server(weed=None):
    """Run SeaweedFS with the buckets PUBLIC and PRIVATE, and remove all that it stored afterwards."""
    with starting_s3_server(weed) as ready:
        yield ready()


@contextlib.contextmanager
def starting_s3_server(weed=None):
    """Gives a function that waits for the server, which accepts no object in its first 15 seconds."""
    with tempfile.TemporaryDirectory(prefix="weed-") as name:  # Short, since it holds Unix sockets.
        folder = Path(name)
        (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
        ports = free_ports(8)
        command = ["sh", "-c", _WATCHDOG, "sh", weed or find_weed(), *_arguments(folder, ports)]
        # It sees none of the user's variables or configuration files.
        variables = {"HOME": name, "TMPDIR": name, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (
            _sockets_removed(ports),
            open(folder / "log", "wb") as log,
            subprocess.Popen(
                command, cwd=folder, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            ) as process,
        ):
            yield functools.partial(_with_buckets, S3Server(ports[-2], process.pid), folder / "log")


@contextlib.contextmanager
def _sockets_removed(ports):
    """No option moves the Unix socket that SeaweedFS makes beside each gRPC port."""
    try:
        yield
    finally:
        for part, port in zip(_PARTS, ports[1::2], strict=True):
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _arguments(folder, ports):
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {
        "dir": folder,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.peers": "none",  # No election to wait for.
        "master.telemetry": "false",
        "master.telemetry.url": "",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 200,
        "volume.minFreeSpace": "100MiB",
        "filer": "true",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return ["server", *(f"-{name}={value}" for name, value in options.items())]


def _with_buckets(server, log):
    files = server.filesystem()
    _wait_for(f"{server.url}/healthz", log)
    for bucket in (PUBLIC, PRIVATE):
        files.mkdir(bucket)
        files.pipe_file(f"{bucket}/ready", b"The first write makes a volume.")
    return server


def _wait_for(url, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            return direct.open(url, timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start. Its log ends:\n{log.read_text()[-3000:]}") from error
            time.sleep(0.05)
