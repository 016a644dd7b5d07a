"""What `processes=` gains for a pure-Python function: python -m benchmarks.processes

Exits with 1 if two processes are not 1.6 times as fast as the better of one thread and two.
"""

import statistics
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

import gpudata as gd
from benchmarks.timing import stopwatch

TARGET, ROUNDS, SAMPLES, BATCH_SIZE = 1.6, 5, 256, 16
SETTINGS: dict[str, dict[str, Any]] = {
    "1 thread": {"threads": 1},
    "2 threads": {"threads": 2},
    "2 processes": {"threads": 2, "processes": 2},
}
IMAGE = np.zeros((224, 224, 3), np.uint8)


def scramble(number: int) -> int:
    """A millisecond or two with the GIL held."""
    for _ in range(20_000):
        number = (number * 1103515245 + 12345) % 2**31
    return number


class Source:
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": IMAGE, "label": scramble(index)}


def relabel(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample | {"label": scramble(int(sample["label"]))}


def gain(work: str, dataset: gd.Dataset, ops: list[gd.Op]) -> float:
    """A round is a whole epoch. The user's code is not run ahead into an epoch, so all of its work is timed."""
    with ExitStack() as stack:
        loaders = {
            name: stack.enter_context(gd.Loader(dataset, ops, batch_size=BATCH_SIZE, **options))
            for name, options in SETTINGS.items()
        }
        _, *rounds = ({name: stopwatch(loader) for name, loader in loaders.items()} for _ in range(1 + ROUNDS))
    medians = {name: statistics.median(rates[name] for rates in rounds) for name in SETTINGS}
    gains = sorted(rates["2 processes"] / max(rates["1 thread"], rates["2 threads"]) for rates in rounds)
    print(
        f"{work:6}  " + ", ".join(f"{name} {rate:,.0f}" for name, rate in medians.items()),
        f"samples/s: {statistics.median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})",
    )
    return statistics.median(gains)


if __name__ == "__main__":
    source = gd.source(Source(), {"image": gd.Image(), "label": "label"})
    gains = gain("source", source, []), gain("Map", gd.synthetic(count=SAMPLES), [gd.Map(relabel)])
    sys.exit(min(gains) < TARGET)
