"""`Dataset.where`: the samples whose single values meet a condition."""

from functools import partial

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.conditions import Condition, Operand
from gpudata.datasets.scalars import HEADER, scalar_chunks, value_name
from gpudata.datasets.subset import Subset
from gpudata.datasets.times import day_of_1970
from indexers.errors import warn


def where(dataset: Dataset, text: str) -> Subset:
    if not isinstance(text, str):
        raise TypeError('where takes a condition as text, such as "QUALITY == 0". For booleans, use ds[booleans]')
    dataset.places(np.arange(0))  # refuses samples that change with the epoch
    condition = Condition(text, partial(_resolve, dataset))
    kept: list[bool] = []
    for chunk in scalar_chunks(dataset, condition.names, np.arange(len(dataset))):
        for row in zip(*chunk.values(), strict=True):
            values = dict(zip(chunk, row, strict=True))
            try:
                if any(isinstance(value, list | np.ndarray) for value in row):
                    raise TypeError("a field has several values")
                kept.append(bool(condition.evaluate(values)))
            except TypeError as error:
                found = ", ".join(f"{name} is {value!r:.80}" for name, value in values.items())
                origin = dataset.origin(len(kept), condition.names[0], Reading())
                cause = f"cannot test {text!r:.200} where {found}: {error}"
                raise origin.error(cause, "Change the condition, or rule such samples out at its start.") from None
    if kept and not any(kept):
        last = ", ".join(f"{name} is {value!r:.80}" for name, value in values.items())
        warn(f"no sample meets {text!r:.200}. In the last, {last}.")
    return Subset(dataset, np.flatnonzero(kept))


def _resolve(dataset: Dataset, written: str) -> Operand:
    name, field = value_name(dataset, written)
    if field.kind != "value" or any(length not in (1, None) for length in field.shape or ()):
        cure = ". Filter the frames, then make windows of them" if dataset.places(np.arange(0)).windows else ""
        raise ValueError(f"a condition takes single values, but {written!r} is {field}{cure}")
    if name.startswith(HEADER):
        parts = dict.fromkeys(other.partition(f"/{HEADER}")[0] for other in dataset.unlisted() if f"/{HEADER}" in other)
        rivals = [part for part in parts if dataset.field(f"{part}/{name}") is not None]
        if len(rivals) > 1:
            keyword = name.removeprefix(HEADER)
            spelled = keyword if keyword.isidentifier() else f"`{keyword}`"
            choices = " or ".join(f"{part}.{spelled}" for part in rivals)
            raise ValueError(f"several parts of the join have the keyword {keyword}. Write {choices}")
    stored = next(dataset.trace(np.arange(min(len(dataset), 1)), name), None)
    day = day_of_1970(stored.name or "") if stored and field.dtype.kind in "iuf" else None
    return Operand(name, field.classes, day)
