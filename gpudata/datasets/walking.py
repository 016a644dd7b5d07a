"""The datasets that a dataset is made of."""

from gpudata.datasets.base import Kind, Node


def parts_of(whole: object, kind: type[Kind]) -> list[Kind]:
    return whole.walk(kind) if isinstance(whole, Node) else []
