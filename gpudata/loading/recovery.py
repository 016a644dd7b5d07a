"""`on_error="skip"` and `"replace"`: batches without their bad samples."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from gpudata.loading.order import Order, Picks
from gpudata.loading.pipeline import Batch, Pipeline
from gpudata.ops.collating import UnequalShapes
from gpudata.randomness import Draws, key_of
from indexers.base.errors import DataError, Unavailable, warn

T = TypeVar("T")

ON_ERRORS = ("raise", "skip", "replace")
_REPLACEMENT_ATTEMPTS = 64

Losses = dict[int, DataError]  # by index


class Made(NamedTuple):
    batch: Batch
    samples: int
    losses: Losses


def make_batch(pipeline: Pipeline, picks: Picks, on_error: str, order: Order) -> Made:
    if on_error == "raise":
        return Made(pipeline.make(picks), len(picks.indices), {})
    return _make_without_bad(pipeline, picks, order, replace=on_error == "replace")


def _make_without_bad(pipeline: Pipeline, picks: Picks, order: Order, replace: bool) -> Made:
    """Replacements depend on seed, epoch and position alone."""
    losses: Losses = {}
    standing_in = False  # for a batch that lost everything, and still needs its shapes
    for attempt in range(_REPLACEMENT_ATTEMPTS):
        try:
            batch = pipeline.make(picks)
        except DataError as error:
            if not (bad := _bad_rows(pipeline, picks, error)):
                raise
            losses |= {int(picks.indices[row]): own_error for row, own_error in bad.items()}
        else:
            if standing_in:
                batch.update({name: array[:0] for name, array in batch.items()})
            return Made(batch, 0 if standing_in else len(picks.indices), losses)
        is_bad = np.isin(np.arange(len(picks.indices)), list(bad))
        if replace or is_bad.all():
            draws = Draws(key_of("replace", attempt, pipeline.seed, picks.epoch), picks.positions)
            others = order.any_samples(draws.uniform(1)[:, 0], len(pipeline.dataset))
            picks, standing_in = picks._replace(indices=np.where(is_bad, others, picks.indices)), not replace
        else:
            picks = picks.rows(np.flatnonzero(~is_bad))
    first = next(iter(losses.values()))
    raise DataError(f"found no sound sample in {_REPLACEMENT_ATTEMPTS} attempts. The first error: {first}")


def _bad_rows(pipeline: Pipeline, picks: Picks, error: DataError) -> dict[int, DataError]:
    """Halve the batch until the errors stand alone. A sample's draws do not depend on its company."""
    count = len(picks.indices)
    if isinstance(error, Unavailable):  # no fault of these samples
        raise error
    if isinstance(error, UnequalShapes):
        return error.by_row
    if count == 1:
        return {0: error}
    bad: dict[int, DataError] = {}
    for rows in np.array_split(np.arange(count), 2):
        try:
            pipeline.make(picks.rows(rows))
        except UnequalShapes:
            continue  # which shape is odd can only be judged among all that are left
        except DataError as own_error:
            bad |= {int(rows[row]): found for row, found in _bad_rows(pipeline, picks.rows(rows), own_error).items()}
    return bad


def sound_runs(picks: Picks, work: Callable[[Picks], T], skip: bool) -> Iterator[tuple[Picks, T | DataError]]:
    """`work` on the picks. With `skip`, they are halved until each bad sample stands alone, with its error."""
    try:
        yield picks, work(picks)
        return
    except DataError as error:
        if not skip or isinstance(error, Unavailable):
            raise
        if len(picks.indices) == 1:
            yield picks, error.with_traceback(None)
            return
    for rows in np.array_split(np.arange(len(picks.indices)), 2):
        yield from sound_runs(picks.rows(rows), work, skip)


class Ledger:
    """The samples that a loader has lost, each counted once."""

    def __init__(self, max_errors: int) -> None:
        self.losses: Losses = {}
        self._max_errors = max_errors

    def record(self, losses: Losses) -> None:
        for index, error in losses.items():
            if index not in self.losses:
                self.losses[index] = error.with_traceback(None)
                if len(self.losses) > self._max_errors:
                    more = 10 * len(self.losses)
                    advice = f"Find all damage with `gpudata index SOURCE --verify`, or allow max_errors={more}."
                    cause = (
                        f"{error.cause}; that makes {len(self.losses)} bad samples, over max_errors={self._max_errors}"
                    )
                    raise DataError(cause, path=error.path, place=error.place, advice=advice)
                warn(f"left out {error}")
