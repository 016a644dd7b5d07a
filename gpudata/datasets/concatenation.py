"""`gd.concat`: datasets end to end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpudata.datasets.base import Origin, Places, Reading, Trace
from gpudata.datasets.columns import Columns, common_shape, interleaved
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.times import usual_times
from gpudata.fields import Field, Shape
from indexers.base.arena import Array
from indexers.formats.catalogs import groups


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of several datasets, one dataset after another.

    Their fields must agree in name, kind, dtype, shape and class names. The height and width of images may differ.
    """
    parts = [] if isinstance(datasets, Dataset) else list(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise TypeError("gd.concat takes a list of datasets, such as [gd.open(a), gd.open(b)]")
    for number, part in enumerate(parts):
        if part.fields.keys() != parts[0].fields.keys():
            raise ValueError(
                f"dataset 0 has the fields {list(parts[0].fields)}, but dataset {number} has {list(part.fields)}. "
                "Make them agree with select"
            )
    for name in parts[0].fields:
        _check_agreement(name, parts)
    return _Concatenation(parts)


def _check_agreement(name: str, parts: Sequence[Dataset]) -> None:
    fields = parts[0].fields
    one_a_box = fields[name].kind == "value" and any(name in field.labels for field in fields.values())
    seen: dict[Field, int] = {}
    for number, part in enumerate(parts):
        field = part.fields[name]
        if field in seen:
            continue
        for earlier, other in seen.items():
            if difference := _difference(earlier, field, one_a_box):
                raise ValueError(f"the field {name!r} differs between datasets {other} and {number}: {difference}")
        seen[field] = number


def _difference(a: Field, b: Field, any_length: bool) -> str | None:
    """Why two fields cannot be one, with a next step, or None if they can."""
    if a.classes != b.classes:
        return f"its classes are {a.classes!r:.200} and {b.classes!r:.200}. Open them with the same classes="
    fits = a.channel_shape == b.channel_shape if a.has_pixels else any_length or _shapes_fit(a.shape, b.shape)
    if not fits or (a.kind, a.dtype) != (b.kind, b.dtype):
        return f"it is {a} and {b}. Declare it alike with select"
    for trait in ("axes", "frames", "of", "labels", "flip_pairs"):
        if getattr(a, trait) != getattr(b, trait):
            return f"{trait} is {getattr(a, trait)!r} and {getattr(b, trait)!r}. Declare it alike with select"
    return None


def _shapes_fit(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(m == n or None in (m, n) for m, n in zip(a, b, strict=True))


def _merged(fields: Sequence[Field]) -> Field:
    dtypes = {field.dtype for field in fields}
    return replace(
        fields[0],
        dtype=fields[0].dtype if len(dtypes) == 1 else np.result_type(*dtypes),  # as header keywords may need
        shape=common_shape(field.shape for field in fields),
        encoded=all(field.encoded for field in fields),
        reduce=all(field.reduce for field in fields),
        max_count=max(field.max_count or 0 for field in fields) or None,
    )


class _Concatenation(Dataset):
    """The dataset that `gd.concat` returns."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = parts
        self._firsts = np.cumsum([0, *map(len, parts)])
        self.fields = {name: _merged([part.fields[name] for part in parts]) for name in parts[0].fields}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def children(self) -> Sequence[Dataset]:
        return self.parts

    def identity(self) -> str:
        return fingerprint("concat", *self.parts)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        numbers, within = self._locate(indices)
        by_part = list(groups(numbers))
        pieces = [self._read_part(number, within[rows], names, reading) for number, rows in by_part]
        if len(pieces) == 1:
            return pieces[0]
        places = np.concatenate([rows for _, rows in by_part]).argsort()  # of each sample, among the pieces' rows
        return {name: interleaved([piece[name] for piece in pieces], places) for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        numbers, within = self._locate(np.array([index]))
        return self.parts[int(numbers[0])].origin(int(within[0]), name, reading)

    def field(self, name: str) -> Field | None:
        """One of `fields`, or a single value beyond them, which is absent from the parts that do not know it."""
        if name in self.fields:
            return self.fields[name]
        found = [field for part in self.parts if (field := part.field(name)) is not None]
        return _merged(found) if found and all(field.kind == "value" for field in found) else None

    def unlisted(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.unlisted()))

    def places(self, indices: Array) -> Places:
        numbers, within = self._locate(indices)
        found = [part.places(within[numbers == number]) for number, part in enumerate(self.parts)]
        order = numbers.argsort(kind="stable").argsort()
        times = None
        if any(one.times is not None for one in found):
            own = [usual_times(part, within[numbers == number]) for number, part in enumerate(self.parts)]
            times = np.concatenate(own)[order]
        return Places(
            np.concatenate([one.paths for one in found])[order],
            np.concatenate([one.series for one in found])[order] * len(found) + numbers,
            np.concatenate([one.positions for one in found])[order],
            all(one.whole_files for one in found),
            tuple(damage for one in found for damage in one.damage),
            any(one.windows for one in found),
            times,
        )

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        numbers, within = self._locate(indices)
        texts, any_has = np.full(len(indices), "", object), False
        for number, part in enumerate(self.parts):
            rows = np.flatnonzero(numbers == number)
            if part.field(name) is not None and (found := part.headers(name, within[rows], reading)) is not None:
                texts[rows], any_has = found, True
        return list(texts) if any_has else None

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        numbers, within = self._locate(indices)
        for number, rows in groups(numbers):
            if name is None or self.parts[number].field(name) is not None:
                for trace in self.parts[number].trace(within[rows], name):
                    yield trace._replace(rows=rows[trace.rows])

    def _locate(self, indices: Array) -> tuple[Array, Array]:
        """The part of each sample, and its index there."""
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return numbers, indices - self._firsts[numbers]

    def _read_part(self, number: int, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        part = self.parts[number]
        known = [name for name in names if name in self.fields or part.field(name) is not None]
        columns = part.read(indices, known, reading) if known else {}
        return {name: columns[name] if name in columns else [None] * len(indices) for name in names}
