"""ImageNet training from an S3 server on loopback, with and without a delay in each request, and from local files.

    python -m benchmarks.store DATA

It needs SeaweedFS, as the tests do. The server and the proxy share the cores with the loader.
"""

import argparse
import json
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import workloads as w
from benchmarks.ours import endless, picture_loader
from benchmarks.timing import window
from tests.stores.proxy import proxy_process
from tests.stores.servers import PRIVATE, clients_use, s3_server

_LEAD_IN_SECONDS = 0.4  # for connections to open and threads to fall out of step


def rate(source: str | Path, seconds: float) -> float:
    """Samples a second, with the loader's default threads and prefetch."""
    with picture_loader(source, threads=None) as loader:
        batches = endless(loader, "image")
        window(batches, _LEAD_IN_SECONDS)
        return window(batches, seconds)["rate"]


def measure(data: Path, copies: int, delay: float, rounds: int, seconds: float) -> dict[str, list[float]]:
    with ExitStack() as stack:
        server, scratch = stack.enter_context(s3_server()), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ |= {"GPUDATA_INDEX_DIR": str(scratch / "index"), "GPUDATA_DISK_CACHE": "0"}
        local, url = w.link_copies(data.glob(w.PICTURES), copies, scratch / "shards"), f"s3://{PRIVATE}/shards"
        files = server.filesystem()
        for shard in local.iterdir():
            files.put_file(str(shard.resolve()), f"{url}/{shard.name}")
        ways = {
            "local": (local, server.url),
            "direct": (url, server.url),
            "proxy": (url, stack.enter_context(proxy_process(server.port))),
            "delayed": (url, stack.enter_context(proxy_process(server.port, delay=delay))),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name, (source, endpoint) in ways.items():
                with clients_use(endpoint):
                    rates[name].append(rate(source, seconds))
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that benchmarks.data made")
    parser.add_argument("--copies", type=int, default=8, help="of the shards, so that few records share a request")
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--json", type=Path, help="where to save every round's rates")
    options = parser.parse_args()
    rates = measure(options.data, options.copies, options.delay_ms / 1000, options.rounds, options.seconds)
    for name, own in rates.items():
        ratio = statistics.median(delayed / one for delayed, one in zip(rates["delayed"], own, strict=True))
        spread = f"({min(own):,.0f} to {max(own):,.0f})"
        print(f"{name:8} {statistics.median(own):7,.0f} samples/s {spread:20} delayed over this: {ratio:.2f}")
    if options.json:
        options.json.write_text(json.dumps(rates, indent=1) + "\n")


if __name__ == "__main__":
    main()
