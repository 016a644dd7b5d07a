"""Check `gd.bench` against plain loops: python -m benchmarks.truth [rate] [epochs] [gain] [instruments]

Run it on an idle machine. `gain` needs PyTorch. It exits 1 if a figure is outside its tolerance.
"""

import argparse
import math
import statistics
import sys
import tempfile
import timeit
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gpudata as gd
from benchmarks.timing import stopwatch
from benchmarks.workloads import link_copies
from gpudata.benchmarking.defaults import sample_data
from gpudata.runtime.meter import Clock, Meter

_BATCH = 32
_PAIRS_A_ROUND = 8
_COPIES = 12


class Finding(NamedTuple):
    what: str
    error: float
    tolerance: float


def photographs(dataset: gd.Dataset | None = None, **options: Any) -> gd.Loader:
    dataset = dataset or gd.open(sample_data()[0])
    return gd.Loader(*gd.preset("imagenet-train", dataset), batch_size=_BATCH, shuffle=True, **options)


def rate(rounds: int, seconds: float) -> Iterator[Finding]:
    reported, timed = [], []
    with photographs() as loader:
        stopwatch(loader, seconds / 4)
        for _ in range(rounds):
            reported.append(gd.bench(loader, seconds=seconds)["verdict"]["samples_per_s"])
            timed.append(stopwatch(loader, 2 * seconds))
    ours, theirs = statistics.median(reported), statistics.median(timed)
    yield Finding(f"rate: bench {ours:,.0f} samples/s, stopwatch {theirs:,.0f}", ours / theirs - 1, 0.10)


def epochs(rounds: int, seconds: float) -> Iterator[Finding]:
    """A plain loop's first and second epoch over links to the sample data, each time with an empty cache folder."""
    reported, timed = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            links = link_copies(sample_data()[0].glob("*.tfrecord"), _COPIES, Path(scratch, "links"))
            with photographs(gd.open(links, index_dir=Path(scratch, "cache"))) as loader:
                found = gd.bench(loader, seconds=seconds)["epochs"]
                for kind in ("first", "later"):
                    reported[kind].append(found[kind]["samples_per_s"])
                    timed[kind].append(stopwatch(loader))
    for kind in reported:
        ours, theirs = statistics.median(reported[kind]), statistics.median(timed[kind])
        yield Finding(f"epochs, {kind}: bench {ours:,.0f} samples/s, stopwatch {theirs:,.0f}", ours / theirs - 1, 0.10)


def gain(rounds: int, seconds: float) -> Iterator[Finding]:
    """What a model really gains is its rate on real batches that lie ready in memory over its rate on the loader."""
    step, predicted, gained = _training_step(), [], []
    with photographs(threads=1, layout="NCHW", framework="torch") as loader:
        ready = list(loader)
        stopwatch(ready, seconds / 4, step)
        for _ in range(rounds):
            predicted.append(gd.bench(loader, step=step, seconds=seconds)["verdict"]["best_gain"])
            gained.append(stopwatch(ready, seconds, step) / stopwatch(loader, 2 * seconds, step))
    ours, theirs = statistics.median(predicted), statistics.median(gained)
    yield Finding(f"gain: predicted {ours:.2f}x, the model gained {theirs:.2f}x", ours / theirs - 1, 0.15)


def _training_step() -> Callable[[Any], None]:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 1000))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()

    return step


def instruments(rounds: int, seconds: float) -> Iterator[Finding]:
    """Twice over: by counting laps, and by taking the clocks out, which sees every effect but through more noise."""
    with photographs() as loader:
        stopwatch(loader, seconds / 4)
        yield Finding("instruments: laps counted, times the cost of one", _counted_cost(loader), 0.02)
        costs = []
        for pair in range(rounds * _PAIRS_A_ROUND):
            rates = {}
            for metered in (True, False)[:: (-1) ** pair]:
                with nullcontext() if metered else mock.patch.object(Meter, "clock", _NoClock):
                    rates[metered] = stopwatch(loader, seconds / _PAIRS_A_ROUND)
            costs.append(rates[False] / rates[True] - 1)
    noise = 2 * statistics.stdev(costs) / math.sqrt(len(costs))
    yield Finding(f"instruments: with and without, noise {noise:.1%}", statistics.mean(costs), 0.02 + noise)


def _counted_cost(loader: gd.Loader) -> float:
    """As if every lap made a clock of its own, and all of them held up every thread."""
    meter = Meter()
    one_lap = timeit.timeit(lambda: meter.clock().lap("read"), number=10_000) / 10_000
    seconds = timeit.timeit(lambda: deque(loader, 0), number=1)
    with mock.patch.object(Clock, "lap") as lap:
        deque(loader, 0)
    return (lap.call_count + 3 * len(loader)) * one_lap / seconds  # each batch also adds a wait and two counts


class _NoClock:
    def lap(self, stage: str, nbytes: int = 0) -> None:
        pass


def main() -> int:
    proofs = {proof.__name__: proof for proof in (rate, epochs, gain, instruments)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proofs", nargs="*", metavar="PROOF", help="by default all")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    arguments, failed = parser.parse_args(), False
    if unknown := set(arguments.proofs) - proofs.keys():
        parser.error(f"there is no proof {min(unknown)!r}")
    for name in arguments.proofs or proofs:
        for what, error, tolerance in proofs[name](arguments.rounds, arguments.seconds):
            failed |= (outside := abs(error) > tolerance)
            print(f"{what:<56} {error:+6.2%}  {'OUTSIDE' if outside else 'within'} {tolerance:.1%}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
