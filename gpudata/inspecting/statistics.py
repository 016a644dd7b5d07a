"""The statistics of `gpudata inspect --stats`, and the Normalize that they call for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpudata.datasets.dataset import Dataset
from gpudata.inspecting.chunks import chunk_length
from gpudata.inspecting.overview import Moments, Overview, arrays_in, is_numeric
from gpudata.inspecting.samples import Outcome, outcomes, planes
from gpudata.ops.base import Op
from gpudata.ops.values import Normalize
from indexers.base.arena import Array
from indexers.base.tasks import Progress

_FIGURES = 5  # of the deviation, and as many decimals of the mean


def statistics(
    dataset: Dataset,
    ops: Sequence[Op],
    options: Mapping[str, Any],
    *,
    limit: int | None = None,
    progress: Progress = lambda _done, _total: None,
) -> dict[str, Any]:
    """Figures of every numeric field after the ops, as JSON: by channel for images. `options` are a loader's.

    Every finite value counts alike, so a large picture weighs more than a small one. An image whose axes are not
    declared has one figure for all channels. Each image gets the `Normalize` that can follow the same ops.

    limit: read only this many samples, drawn at random.
    """
    if limit is not None and limit < len(dataset):
        generator = np.random.default_rng(abs(options.get("seed", 0)))
        dataset = dataset[np.sort(generator.choice(len(dataset), limit, replace=False))]
    totals: dict[str, Moments] = {}
    count, last = 0, None
    for last in outcomes(dataset, ops, _digest, chunk_length(dataset), options) if len(dataset) else ():
        totals |= {name: totals[name] + new if name in totals else new for name, new in last.columns.items()}
        count += last.count
        progress(count, max(count, len(dataset)))
    fields: dict[str, Any] = {
        name: {**moments.figures(), "normalize": None, "axes_unknown": False} for name, moments in totals.items()
    }
    if last is not None:
        images = [name for name, field in last.fields.items() if field.kind == "image"]
        for name in images:
            fields[name]["axes_unknown"] = last.fields[name].axes is None
            fields[name]["normalize"] = _normalize(fields[name], name in last.bytewise, name if images[1:] else None)
    return {"samples": count, "fields": fields}


def _digest(batch: Outcome) -> Outcome:
    """The batch with moments in place of its columns."""
    parts = {name: list(_moments(batch, name)) for name in batch.columns}
    return replace(batch, columns={name: reduce(add, moments) for name, moments in parts.items() if moments})


def _moments(batch: Outcome, name: str) -> Iterator[Moments]:
    if isinstance(batch.columns[name][0], Overview):
        for image in batch.columns[name]:
            is_split = batch.fields[name].kind == "image" and name not in batch.unsplit
            yield image.by_channel() if is_split else image.by_channel().pooled()
    else:
        yield from (Moments.of(rows) for rows in _by_channel(batch, name) if rows.size)


def _by_channel(batch: Outcome, name: str) -> Iterator[Array]:
    column, field = batch.columns[name], batch.fields[name]
    dense = isinstance(column, np.ndarray)
    if field.kind == "image" and name not in batch.unsplit:
        for images in [column] if dense else column:
            channels = planes(images, field, stacked=dense).swapaxes(0, 1)
            yield channels.reshape(len(channels), -1)
    elif field.kind != "boxes" and is_numeric(field.dtype) and (arrays := list(arrays_in(column))):
        yield np.concatenate(arrays, axis=None)[np.newaxis]


def _normalize(figures: Mapping[str, list[float]], bytewise: bool, name: str | None) -> str | None:
    """The spelling of the Normalize for these figures.

    A channel that is constant, or holds no number, is not scaled.
    """
    means, stds = np.array(figures["mean"]), np.array(figures["std"])
    if np.isnan(means).all() or np.isinf([means, stds]).any():
        return None
    means, stds = np.nan_to_num(means), np.where(stds > 0, stds, 1)
    # On 8-bit data Normalize takes such small figures for a forgotten scale, so the scale is spelled out.
    divisor = 255 if bytewise and means.max() < 2 else 1
    pairs = [_rounded(mean / divisor, std / divisor) for mean, std in zip(means.tolist(), stds.tolist(), strict=True)]
    mean, std = pairs[0] if len(pairs) == 1 else zip(*pairs, strict=True)
    return repr(Normalize(mean, std, 1 / divisor, fields=name)).replace(repr(1 / 255), "1/255")


def _rounded(mean: float, std: float) -> tuple[float, float]:
    decimals = _FIGURES - 1 - math.floor(math.log10(std))
    return round(mean, decimals), round(std, decimals)
