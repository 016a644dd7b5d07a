"""What an export costs the workers, the scheduler and the driver of a Dask cluster.

    python -m benchmarks.cluster DATA [work] [store] [tasks] [records]

A scheduler and two workers run on loopback; `store` also needs SeaweedFS, as the tests do. Times are CPU time, so they
leave out waiting for a disk or a store. Every export starts without indexes, and ends by indexing what it wrote.

These costs were measured with gpudata 0.2 on two cores of an AMD EPYC virtual machine:

    Work                                     Workers' seconds a GB    For each sample
    Copy JPEG records of 115 kB              0.95                     0.11 ms
    The same between buckets, without TLS    7.2                      0.83 ms
    Copy records of 114 bytes                2.6                      0.3 µs
    Shrink JPEG records to 256 pixels        25                       2.9 ms
    Rice FITS of 4096 x 4096 to npy          5.0                      85 ms
    Upload a tiny file for each sample                                5.6 ms

    Each further    Driver               Scheduler           Workers
    Task            1.5 ms, 14 kB        2.1 ms, 9 kB        5.6 ms, 1.4 kB
    Record          0.09 µs, 22 bytes    0.04 µs, 7 bytes    24 bytes in each process

The manual's estimate for 100 TB is arithmetic on them, and no measurement. It takes 870 million such JPEG records in
100,000 shards, between buckets, on 100 nodes that each have 32 cores, four worker processes and 10 Gbit/s:

    Workers' CPU           4 min to copy (up to 30, since a process makes its requests from one thread), 13 to shrink
    Each node's network    40 min for 3 TB in (index, copy, index again) and 1 TB out
    The store              40 min for 400 TB if it sustains 170 GB/s, and 5.6 h at 20 GB/s
    Scheduler              37 min to send an index of 7 GB to 400 processes; 11 min of CPU for three tasks a shard
    Driver                 9 min of CPU, beside the rest
    Memory                 19 GB in the driver, 7 GB in the scheduler and 84 GB on each node
    Each node's TMPDIR     32 GB, which is a shard for each thread

That makes about an hour and a half. The largest index that has really been sent to workers is 80 MB.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import uuid
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import gpudata as gd
from benchmarks import workloads as w
from benchmarks.machine import resident_mb
from gpudata.runtime.cluster import connect
from tests.cluster.nodes import Nodes
from tests.stores.servers import PRIVATE, clients_use, s3_server

Figures = dict[str, dict[str, float]]

_TASKS = 100, 1100


class Cluster(ExitStack):
    def __enter__(self) -> "Cluster":
        self.nodes = self.enter_context(Nodes())
        self.executor: Executor = self.enter_context(connect(self.nodes.address))
        self.roles = {
            "workers": [psutil.Process(worker.pid) for worker in self.nodes.workers],
            "scheduler": [psutil.Process(self.nodes.scheduler.pid)],
            "driver": [psutil.Process()],
        }
        return self

    def cost(self, source: Any, bucket: str | None = None, **options: Any) -> tuple[Any, dict[str, float]]:
        """The summary of an export, and each role's seconds of CPU."""
        with tempfile.TemporaryDirectory() as scratch:
            out, before = f"{bucket or scratch}/{uuid.uuid4().hex}", self._seconds()
            summary = gd.export(source, out, executor=self.executor, index_dir=f"{scratch}/index", **options)
            return summary, {role: seconds - before[role] for role, seconds in self._seconds().items()}

    def peak_bytes(self) -> dict[str, float]:
        return {
            role: 1e6 * max(resident_mb(one.pid, peak=True) for one in processes)
            for role, processes in self.roles.items()
        }

    def _seconds(self) -> dict[str, float]:
        return {role: sum(sum(one.cpu_times()[:2]) for one in processes) for role, processes in self.roles.items()}


def _per_byte(cluster: Cluster, source: Any, nbytes: int, rounds: int, **options: Any) -> dict[str, float]:
    """The first round loads compiled code, and does not count."""
    runs = [cluster.cost(source, **options) for _ in range(rounds + 1)][1:]
    seconds = [cost["workers"] for _, cost in runs]
    return {
        "worker_s_per_gb": statistics.median(seconds) / nbytes * 1e9,
        "least": min(seconds) / nbytes * 1e9,
        "most": max(seconds) / nbytes * 1e9,
        "worker_us_per_sample": statistics.median(seconds) / runs[0][0].samples * 1e6,
    }


def work(data: Path, rounds: int) -> Figures:
    """Workers' time for each GB of the source, from local files to local files."""
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "copy JPEG records": (w.LARGE_RECORDS, {"to": "tfrecord"}),
        "copy small records": (w.SMALL_RECORDS, {"to": "tfrecord"}),
        "shrink JPEG records": (w.PICTURES, {"to": "tfrecord", "max_side": 256, "quality": 90, "shard_size": 140}),
        "Rice FITS to npy": ("fits_rice/*.fits", {"to": "npy"}),
    }
    with Cluster() as cluster:
        sizes = {name: sum(path.stat().st_size for path in data.glob(case[0])) for name, case in cases.items()}
        return {
            name: _per_byte(cluster, data / glob, sizes[name], rounds, **how) for name, (glob, how) in cases.items()
        }


def store(data: Path, rounds: int) -> Figures:
    """The same from a bucket to a bucket. The server's own time is not counted."""
    with s3_server() as server, clients_use(server.url), Cluster() as cluster:
        shards, files, bucket = sorted(data.glob(w.PICTURES)), server.filesystem(), f"s3://{PRIVATE}"
        joined = b"".join(shard.read_bytes() for shard in shards) * 4
        files.pipe({f"{bucket}/in/{number}.tfrecord": joined for number in range(2)})
        copying = _per_byte(cluster, f"{bucket}/in", 2 * len(joined), rounds, bucket=bucket, to="tfrecord")
        numbers = gd.arrays({"n": np.arange(256)})
        singly = _per_byte(cluster, numbers, 1, 1, bucket=bucket, to="npy", batch_size=32)["worker_us_per_sample"]
        return {"copy JPEG records, in a bucket": copying, "a file for each sample": {"worker_us_per_file": singly}}


def _in_a_new_cluster(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, float], dict[str, float]]:
    with Cluster() as cluster:
        cluster.cost(gd.arrays({"n": np.arange(8)}), to="tfrecord", shard_size=1)
        summary, seconds = cluster.cost(source, **options)
        return summary, seconds, cluster.peak_bytes()


def _growth(small: tuple[Any, ...], large: tuple[Any, ...], *, counted: str) -> Figures:
    """What each further file or sample adds. Both runs have processes of their own, for the sake of peak memory."""
    runs = []
    for arguments in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            runs.append(fresh.submit(_in_a_new_cluster, *arguments).result())
    (few, seconds, peaks), (many, more_seconds, higher_peaks) = runs
    more = getattr(many, counted) - getattr(few, counted)
    return {
        role: {
            "us": (more_seconds[role] - seconds[role]) / more * 1e6,
            "bytes": (higher_peaks[role] - peaks[role]) / more,
        }
        for role in seconds
    }


def tasks(_data: Path, _rounds: int) -> Figures:
    """For each further shard, of one tiny record."""
    runs = [(gd.arrays({"n": np.arange(count)}), {"to": "tfrecord", "shard_size": 1}) for count in _TASKS]
    return _growth(*runs, counted="files")


def records(data: Path, _rounds: int) -> Figures:
    """For each further record, in as many shards."""
    runs = [(data / w.MILLION, 10**6), (data / w.TEN_MILLION, 10**7)]
    return _growth(*((path, {"to": "tfrecord", "shard_size": count // 40}) for path, count in runs), counted="samples")


def main() -> None:
    parts = {part.__name__: part for part in (work, store, tasks, records)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that benchmarks.data made")
    parser.add_argument("parts", nargs="*", default=list(parts), help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for wrong in set(arguments.parts) - set(parts):
        parser.error(f"{wrong} is not one of {', '.join(parts)}")
    data = arguments.data.absolute()
    print(json.dumps({name: parts[name](data, arguments.rounds) for name in arguments.parts}, indent=1))


if __name__ == "__main__":
    main()
