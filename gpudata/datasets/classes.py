"""`gd.Value(classes=)`: labels as the numbers of their classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples, sifted
from gpudata.datasets.bindings import Binding
from gpudata.datasets.columns import Columns, stacked_if_alike
from gpudata.datasets.values import Reinterpretation, plain_values
from gpudata.fields import Field, Value
from indexers.base.errors import DataError, suggestion
from indexers.contract import Blame

_CHUNK = 2**10  # samples, whose records may be large


@dataclass(frozen=True)
class LabelBinding(Binding):
    """Stored labels as class numbers. `numbers` maps the text of each label to its number."""

    numbers: dict[str, int]
    reinterpretation: Reinterpretation

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Value, base: Samples) -> "LabelBinding":
        """The binding for a declaration. `classes=True` reads every sample, unless the feature has named classes."""
        source, default = base.field(features[0]), wanted.default
        assert source is not None
        if features[1:] or source.kind != "value" or source.dtype.kind not in "OSUiubf":
            found = "several" if features[1:] else source
            raise ValueError(f"classes= is for one feature of text or whole numbers, but {name!r} has {found}")
        labels = wanted.classes
        if isinstance(labels, bool):
            labels = source.classes or _sorted_labels(base, features[0], default)
        elif not labels:
            raise ValueError(f"the classes of {name!r} are an empty list. List them, or say classes=True to find them")
        classes = tuple(map(str, labels))
        if twice := [text for text, count in Counter(classes).items() if count > 1]:
            raise ValueError(f"the classes of {name!r} list {twice[0]!r} twice")
        if isinstance(default, str) and default not in classes:
            raise ValueError(f"the default of {name!r}, {default!r}, is none of its classes: add it, or give a number")
        default = classes.index(default) if isinstance(default, str) else default
        numbered = Field("value", np.dtype(np.int64), source.shape)
        change = Reinterpretation.declared(name, numbered, wanted.dtype, wanted.shape, default)
        field = Field("value", change.dtype, change.shape, classes=classes)
        return cls(name, features, field, _numbers_of(classes, source), change)

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        column = plain_values(stored[self.features[0]])
        rows = column.tolist() if isinstance(column, np.ndarray) else column
        known = [self.numbers.get(str(value)) if isinstance(value, str | int) else None for value in rows]
        if None not in known:
            return self.reinterpretation.apply(np.array(known, np.int64), blame)
        numbers = stacked_if_alike([self._numbers(value, row, blame) for row, value in enumerate(rows)])
        return self.reinterpretation.apply(numbers, blame)

    def _numbers(self, value: Any, row: int, blame: Blame) -> Any:
        if np.iterable(value) and not isinstance(value, str | bytes):
            numbers = [self._numbers(one, row, blame) for one in value]
            if any(number is None for number in numbers):
                raise blame(row, f"one of the labels of {self.name!r} is blank", "Fill it in, or leave the sample out.")
            return np.array(numbers, np.int64)
        if (label := _label(value)) is None:
            return None
        if str(label) not in self.numbers:
            advice = f"{suggestion(str(label), self.field.classes or ())} Or add it to classes=."
            raise blame(row, f"field {self.name!r} has the label {label!r:.80}, which is none of its classes", advice)
        return np.int64(self.numbers[str(label)])


def _numbers_of(classes: Sequence[str], source: Field) -> dict[str, int]:
    """The class number for each label that may be stored, by the label's text."""
    numbers = {text: number for number, text in enumerate(classes)}
    if source.classes:  # stored numbers stand for those names, and -1 for none, as in a test set
        return {"-1": -1} | {str(at): numbers[text] for at, text in enumerate(source.classes) if text in numbers}
    if source.dtype.kind in "iu" and not all(text.removeprefix("-").isdecimal() for text in classes):
        return {str(number): number for number in numbers.values()}  # the stored numbers stay, and only get names
    return numbers


def _label(value: Any) -> Any:
    """A stored label as text or a Python number, or None for a blank one."""
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float):  # as pandas makes of whole numbers beside a blank
        return int(value) if value.is_integer() else value if value == value else None
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    return None if text == "" else text


def _sorted_labels(base: Samples, feature: str, default: Any) -> list[Any]:
    """The distinct labels of all samples, in order. A damaged sample is passed over, and raises when it is loaded."""
    found: set[Any] = {default} if isinstance(default, str) else set()

    def note(values: Any) -> None:
        for value in values.tolist() if isinstance(values, np.ndarray) else values:
            if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
                note(value)
            else:
                found.add(value[()] if isinstance(value, np.ndarray) else value)

    for first in range(0, len(base), _CHUNK):
        indices = np.arange(first, min(first + _CHUNK, len(base)))
        for _, column in sifted(indices, lambda some: plain_values(base.read(some, [feature], Reading())[feature])):
            if not isinstance(column, DataError):
                note(column)
    return sorted(set(map(_label, found)) - {None}, key=lambda label: (isinstance(label, str), label))
