"""Datasets and streams say what they are made of, and what decides their samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import gpudata as gd
from gpudata.datasets.base import Node
from gpudata.datasets.memory import UsersArrays


class Squares:
    def __init__(self, offset: int) -> None:
        self.offset, self.reads = offset, 0

    def __len__(self) -> int:
        return 6

    def __getitem__(self, index: int) -> dict[str, int]:
        self.reads += 1
        return {"x": index**2 + self.offset}


def counting(last: int) -> gd.Stream:
    def samples() -> Iterator[dict[str, Any]]:
        return ({"x": number} for number in range(last))

    return gd.stream(samples)


def every_kind() -> list[Any]:
    a, b = gd.arrays({"x": np.arange(6)}), gd.arrays({"x": np.arange(6) % 5})
    return [
        *(a, b, a[:3], a[3:], a.select({"y": "x"}), a.select({"x": gd.Value(dtype="f4")})),
        *(gd.concat([a, b]), gd.concat([b, a]), gd.windows(a, 2), gd.windows(a, 3), gd.windows(a, 2, stride=2)),
        *(gd.join({"a": a, "b": b}, on=on) for on in ("position", "random")),
        *(gd.join({"a": b, "b": a}, on="position"), gd.source(Squares(0)), gd.source(Squares(1)).cache()),
        *(counting(5), counting(6), counting(5).select({"y": "x"}), counting(5).zip(counting(5).select({"y": "x"}))),
    ]


def test_identities_tell_datasets_apart_and_outlast_reading() -> None:
    datasets = every_kind()
    before = [dataset.identity() for dataset in datasets]
    assert len(set(before)) == len(datasets)
    for dataset in datasets:
        assert list(gd.Loader(dataset, batch_size=2, threads=1))
    assert [dataset.identity() for dataset in datasets] == before == [one.identity() for one in every_kind()]


def test_a_walk_meets_each_part_once() -> None:
    a, b = gd.arrays({"x": np.arange(6)}), gd.arrays({"x": np.arange(6)})
    whole = gd.windows(gd.join({"a": gd.concat([a[:3], a[3:]]).cache(), "b": b}, on="position"), 2)
    assert whole.walk(UsersArrays) == [*a.children(), *b.children()]
    stream = counting(3)
    assert stream in stream.zip(counting(3).select({"y": "x"})).walk(Node)
