"""The datasets that a dataset is made of."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import TypeVar

from gpudata.datasets.base import Dataset

Kind = TypeVar("Kind", bound=Dataset)


def parts_of(whole: object, kind: type[Kind]) -> list[Kind]:
    """Each part of this kind once, through whatever joins, selections and subsets."""
    return list({id(part): part for part in _walk(whole) if isinstance(part, kind)}.values())


def _walk(whole: object) -> Iterator[object]:
    yield whole
    for member in vars(whole).values():
        inner = member.values() if isinstance(member, Mapping) else member
        held = inner if isinstance(member, Mapping | list | tuple) else [member]
        for part in takewhile(lambda one: isinstance(one, Dataset), held):  # a cache holds millions of other things
            yield from _walk(part)
