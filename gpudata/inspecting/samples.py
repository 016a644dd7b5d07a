"""Samples before and after the ops, and their values in a few words."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpudata import text
from gpudata.datasets.base import Origin, Reading
from gpudata.datasets.columns import Sample, sample_sizes, to_samples
from gpudata.datasets.dataset import Dataset
from gpudata.fields import Field
from gpudata.inspecting import overview
from gpudata.inspecting.overview import Moments, Overview, is_large, is_numeric, stored_overview
from gpudata.loader import Loader, engine_of
from gpudata.ops.base import Op
from gpudata.ops.collating import sample_columns
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.text import figure, percent
from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.tasks import Task, stream_tasks
from indexers.contract import Pixels

if TYPE_CHECKING:
    from gpudata.loading.order import Picks


T = TypeVar("T")

_OF_LOADER = ("seed", "threads", "ragged", "on_error", "max_errors")

_MOST_ITEMS, _MOST_LETTERS = 6, 48


@dataclass(frozen=True)
class Outcome:
    """A batch before it is collated, so that shapes may differ and values may be missing.

    A column of large images has an `Overview` for each.
    unsplit: the images that were reshaped or have no declared axes, so that their channels are not known.
    bytewise: the images whose values run from 0 to 255.
    """

    count: int
    columns: Mapping[str, Any]
    fields: Mapping[str, Field]
    unsplit: frozenset[str]
    bytewise: frozenset[str]


def outcomes(
    dataset: Dataset, ops: Sequence[Op], digest: Callable[[Outcome], T], batch_size: int, options: Mapping[str, Any]
) -> Iterator[T]:
    """What `digest`, which runs in threads, makes of each batch in the stored order. `options` are a loader's."""
    from gpudata.loading.pipeline import sound_runs  # it brings in numba

    chosen = {name: value for name, value in options.items() if name in _OF_LOADER}
    with Loader(dataset, ops, batch_size=batch_size, **chosen) as loader:
        engine = engine_of(loader)

        def work(picks: "Picks") -> T:
            with engine.pipeline.samples(picks) as draft:
                return digest(_outcome(draft))

        def runs_of(step: int) -> list[tuple["Picks", T | DataError]]:
            return list(sound_runs(engine.order.picks(0, step), work, skip=engine.options.on_error != "raise"))

        for runs in stream_tasks([Task(partial(runs_of, step)) for step in range(len(loader))], loader.threads):
            for picks, result in runs:
                if isinstance(result, DataError):
                    engine.ledger.record({int(picks.indices[0]): result})
                else:
                    yield result


def _outcome(draft: Draft) -> Outcome:
    images = draft.images.items()
    unsplit = frozenset(name for name, image in images if image.reshape or image.field.axes is None)
    bytewise = frozenset(name for name, image in images if image.full_scale == 255)
    for image in draft.images.values():
        image.reshape = None
    large = {name: overview.planned_overviews(draft, image) for name, image in images if _is_large(image)}
    columns = large | sample_columns(draft, [name for name in draft.fields if name not in large])
    return Outcome(draft.count, {name: columns[name] for name in draft.fields}, dict(draft.fields), unsplit, bytewise)


def _is_large(image: ImageDraft) -> bool:
    """Whether its output, or the part of its source that the output comes from, takes more than one band."""
    if image.field.has_instances:  # an overview would have one plane for all objects
        return False
    plan, pixels = image.plan, image.pixels
    made = plan.full_sizes.prod(axis=1)
    read = np.minimum(made * np.abs(np.linalg.det(plan.to_source())), sample_sizes(pixels, image.field).prod(axis=1))
    nbytes = max(made.max() * plan.channels * plan.dtype.itemsize, read.max() * pixels.channels * pixels.dtype.itemsize)
    return bool(nbytes > overview.BAND_BYTES)


def planes(images: Array, field: Field, stacked: bool = False) -> Array:
    """An image, or a stack of them, as (frames, channels, height, width). A volume's planes lie one under another."""
    _, channels, depth, height, width = field.stored_axes.lengths(images.shape[stacked:])
    if field.channels_first:
        return images.reshape(-1, channels, depth * height, width)
    return images.reshape(-1, depth * height, width, channels).transpose(0, 3, 1, 2)


def middle_planes(image: Array, field: Field) -> Array:
    """An image as `planes` gives it. Of a volume, only the middle plane is taken."""
    *_, depth, height, _ = field.stored_axes.lengths(image.shape)
    return planes(image, field)[:, :, depth // 2 * height :][:, :, :height]


@dataclass(frozen=True)
class Stage:
    """A sample's values, and what their fields are at that point."""

    values: Sample
    fields: Mapping[str, Field]

    def in_words(self) -> dict[str, str]:
        return {name: in_words(value, self.fields[name]) for name, value in self.values.items()}


@dataclass(frozen=True)
class Shown:
    """One sample before and after the ops. `after` is None where there are no ops, or the sample lacks an image."""

    index: int
    origin: Origin
    before: Stage
    after: Stage | None = None


def show(dataset: Dataset, ops: Sequence[Op], indices: Iterable[int], options: Mapping[str, Any]) -> list[Shown]:
    """Some samples before and after the ops, which take them as one batch. `options` are a loader's."""
    shown = []
    for index in indices:
        if not -len(dataset) <= index < len(dataset):
            raise ValueError(f"there is no sample {index}: the dataset has {text.count(len(dataset), 'sample')}")
        index %= len(dataset)
        try:
            shown.append(Shown(index, dataset.origin(index, None, Reading()), _as_stored(dataset, index)))
        except DataError as error:
            if isinstance(error, Unavailable) or options.get("on_error", "raise") == "raise":
                raise
            warn(f"left out {error}")
    images = [name for name, field in dataset.fields.items() if field.has_pixels]
    whole = [one.index for one in shown if all(one.before.values[name] is not None for name in images)]
    if not (ops and whole):
        return shown
    stages = next(outcomes(dataset[whole], ops, _stages, len(whole), {**options, "on_error": "raise"}))
    after = dict(zip(whole, stages, strict=True))
    return [replace(one, after=after.get(one.index)) for one in shown]


def _as_stored(dataset: Dataset, index: int) -> Stage:
    columns = dataset.read(np.array([index]), list(dataset.fields), Reading(allow_missing=True))
    large = {
        name: stored_overview(column, dataset.fields[name])
        for name, column in columns.items()
        if isinstance(column, Pixels) and is_large(column)
    }
    (values,) = to_samples({name: columns[name] for name in columns if name not in large}, dataset.fields, 1)
    return Stage({name: (values | large)[name] for name in columns}, dataset.fields)


def _stages(batch: Outcome) -> list[Stage]:
    rows = ({name: column[row] for name, column in batch.columns.items()} for row in range(batch.count))
    return [Stage(values, batch.fields) for values in rows]


def in_words(value: Any, field: Field) -> str:
    """A value as one short line. Text is quoted, with its control characters escaped."""
    if value is None:
        return "missing"
    if isinstance(value, bytes | str):
        return _quoted(value)
    if isinstance(value, list):
        return _listed([in_words(item, field) for item in value[:_MOST_ITEMS]], len(value))
    if isinstance(value, Overview):
        return f"{kind_of(value)}, {value_range(value.by_channel().pooled())}"
    array = np.asarray(value)
    if field.kind == "boxes":
        first = f", the first {_listed([figure(edge) for edge in array[0]], 4)}" if len(array) else ""
        return text.count(len(array), "box") + first
    if array.dtype.name.endswith("64[ns]"):  # Python's own times have no nanoseconds, so these would show as numbers
        array = array.astype(f"{array.dtype.kind}8[us]")
    if array.ndim == 0:
        return _single(array.item(), field.classes)
    if array.ndim == 1 and (array.size <= _MOST_ITEMS or field.classes or not is_numeric(array.dtype)):
        return _listed([_single(item, field.classes) for item in array[:_MOST_ITEMS].tolist()], len(array))
    if is_numeric(array.dtype) and array.size:
        return f"{kind_of(array)}, {value_range(Moments.of(array.reshape(1, -1)))}"
    return kind_of(array)


def kind_of(value: Array | Overview) -> str:
    return f"{value.dtype} {'x'.join(map(str, value.shape))}"


def value_range(moments: Moments) -> str:
    """The range and the gaps of one channel, in words."""
    found = {name: figures[0] for name, figures in moments.figures().items()}
    parts = [] if np.isnan(found["min"]) else [f"{figure(found['min'])} to {figure(found['max'])}"]
    gaps = {"NaN": found["nan_share"], "infinite": found["infinite_share"]}
    return ", ".join(parts + [f"{percent(share)} {what}" for what, share in gaps.items() if share])


def _single(item: Any, classes: Sequence[str] | None) -> str:
    if isinstance(item, bytes | str):
        return _quoted(item)
    if classes and isinstance(item, int) and 0 <= item < len(classes):
        return f"{item} ({text.shorten(classes[item], _MOST_LETTERS)})"
    return f"{item:.7g}" if isinstance(item, float) else text.shorten(str(item), _MOST_LETTERS)


def _quoted(value: bytes | str) -> str:
    try:
        letters = value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        return f"{text.count(len(value), 'byte')}, starting {value[:8]!r}"
    rest = f"... ({len(letters):,} characters)" if len(letters) > _MOST_LETTERS else ""
    return f"{letters[:_MOST_LETTERS]!r}{rest}"


def _listed(first: list[str], count: int) -> str:
    """A list with as many items as make a short line, and at least one."""
    while len(first) > 1 and len(", ".join(first)) > _MOST_LETTERS:
        first = first[:-1]
    rest = [f"and {count - len(first):,} more"] if count > len(first) else []
    return f"[{', '.join(first + rest)}]"
