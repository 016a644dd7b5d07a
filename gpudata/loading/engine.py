"""The engine behind a loader, which builds its parts from its options. `bench` and the adapters use it directly."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import reads_objects, seek_points_of
from gpudata.loading.epochs import Epochs, Made
from gpudata.loading.nests import Batch, arranged, check_names
from gpudata.loading.options import LoaderOptions
from gpudata.loading.state import State, digest, place_in, roster, to_state
from gpudata.ops.base import Trait
from gpudata.runtime.launchers import check_known, is_outdated, rank_and_world_size
from gpudata.runtime.meter import Meter
from gpudata.runtime.processes import TURNS
from gpudata.runtime.tensors import Nest
from indexers.base.errors import DataError, warn
from indexers.base.tasks import core_count
from indexers.index.learning import save_notes
from indexers.index.seek_points import SeekPoints

_SAMPLES_A_THREAD = 8  # how many are under way for each thread, so that none is idle
_SAMPLES_ON_THE_WAY = 256  # how many are being fetched from a store, besides those that the cores work on


class Engine:
    """One rank's epochs under some options. It owns the threads and the memory that make their batches.

    shard, threads, prefetch, device: the values that those options came to on this machine.
    """

    def __init__(self, options: LoaderOptions) -> None:
        # These bring in numba, which `import gpudata` should not wait for.
        from gpudata.loading.feeds import LARGEST_BUNDLE, feed_for
        from gpudata.loading.order import order_for
        from gpudata.loading.pipeline import open_pipeline

        self.options, self.dataset, self.ops = options, options.dataset, options.ops
        self.shard = rank_and_world_size(options.shard, options.is_shuffled)
        self.order = order_for(options, self.shard)
        self.threads, self.prefetch, enough = _effort(options)
        self.meter, self.ledger = Meter(), _Ledger(options.max_errors)
        self.pipeline = open_pipeline(options, self.threads, self.prefetch, self.meter)
        self.device = self.pipeline.device.name
        feed = feed_for(options, self.pipeline, self.order, self.prefetch, options.prefetch or LARGEST_BUNDLE * enough)
        self.epochs = Epochs(feed, options.schedule, self.meter, options.on_epoch_end)
        # The threads get these and never the engine, so that dropping it closes it.
        self.to_close, self._process = ExitStack(), os.getpid()
        self.to_close.callback(self.pipeline.close)
        self.to_close.callback(feed.close)
        self.close = weakref.finalize(self, self.to_close.close)
        self._check_ops()

    def batches(self) -> Iterator[Any]:
        """The batches of the next epoch, with the `framework` and the `output` of the options."""
        return self.begin(self.options.framework, self.options.output)

    def begin(self, framework: str | None, output: Nest) -> Iterator[Any]:
        """The batches of the next epoch, with another `framework` or `output`."""
        self._check_usable()
        check_known(self.options.shard)
        for points in self._seek_points:
            points.learnt()  # takes up those that were learnt since the last epoch, also by other ranks
        return self._epoch(self.epochs.begin(), framework, output)

    def examples(self, framework: str | None) -> list[Batch]:
        """A few batches to learn shapes from. They belong to no epoch."""
        self._check_usable()
        return [self._hand_over(batch, framework) for batch in self.epochs.feed.examples()]

    @property
    def is_usable(self) -> bool:
        return self.close.alive and os.getpid() == self._process

    @property
    def resumable(self) -> bool:
        return isinstance(self.dataset, Dataset) or self.dataset.repeatable

    @property
    def takes_turns(self) -> bool:
        """Whether its threads call a source one at a time."""
        return not self.options.processes and not all(source.thread_safe for source in self.options.sources)

    @cached_property
    def identity(self) -> State:
        """What a state must match to be loaded. A `gd.source` may change its values, so those are not part of it."""
        size = f"{len(self.dataset)} samples" if isinstance(self.dataset, Dataset) else "a stream"
        content = digest(self.options.samples, by_content=not self.options.sources)
        return {"data": f"{size}, {content}", "samples": roster(self.options.samples), **self._ordering()}

    def for_present_ranks(self) -> "Engine":
        """This engine, or a new one that takes its place if the ranks have formed a group since it was made."""
        if not self.close.alive or not is_outdated(self.options.shard, self.shard, self.options.is_shuffled):
            return self
        self._check_usable()
        successor, place = Engine(self.options), self.epochs.upcoming()
        if place.step:  # a loaded state, which holds only at its own global batch size
            successor.epochs.resume(place_in(to_state(place, self.identity), successor.identity))
        else:
            successor.epochs.set_epoch(place.epoch)
        self.close()
        return successor

    def variant(self, until: str | None = None, **changes: Any) -> "Engine":
        """Another engine with some options changed. To time a stage, `until` stops it after "read" or "decode"."""
        if until is not None:
            first_pass = tuple(takewhile(lambda op: Trait.ENDS_PASS not in op.traits, self.ops))
            changes = {"output": None} | changes
            if first_pass != self.ops:
                changes |= {"ops": first_pass, "ragged": True}
                if not self.options.sources:
                    changes["processes"] = 0
        if "dataset" in changes:
            changes["weights"] = None  # they were for other samples
        changes = {"shard": self.shard, "on_epoch_end": None} | changes
        variant = Engine(replace(self.options, **changes))
        variant.pipeline.host.until = variant.pipeline.device.until = until
        return variant

    def in_record_order(self, **changes: Any) -> "Engine":
        """A variant that gives every sample once, in stored order."""
        unset = dict.fromkeys(["steps_per_epoch", "weights", "balance", "shuffle_block", "shuffle_buffer"])
        plain: dict[str, Any] = {
            "shuffle": False,
            "repeat": False,
            "repeats": 1,
            "last_batch": "short",
            "shard": (0, 1),
        }
        return self.variant(None, **plain | unset | changes)

    def _ordering(self) -> State:
        """The options that decide which samples make each step, taken over all ranks together."""
        options, order = self.options, self.order
        shuffle = order.shuffle if isinstance(order.shuffle, bool) else str(order.shuffle)
        return {
            "seed": options.seed,
            "shuffle": f"buffer of {options.buffer}" if options.buffer else shuffle,
            "global_batch_size": order.step_size,
            "drop_last": options.last_batch == "drop",
            "patches": order.patches,
            "repeats": order.repeats,
            "steps_per_epoch": options.steps_per_epoch,
            "repeat": bool(options.repeat),
        }

    @cached_property
    def _seek_points(self) -> list[SeekPoints]:
        """The dataset's seek points, which are learnt from the first epoch on. An export learns none."""
        sources = [points for points in seek_points_of(self.dataset) if points.subjects]
        for points in sources:
            self.to_close.enter_context(points.learning())
        if sources:
            self.to_close.callback(save_notes)
        return sources

    def _epoch(self, epoch: Iterator[Made], framework: str | None, output: Nest) -> Iterator[Any]:
        yield from (arranged(self._deliver(made, framework), output) for made in epoch)
        if self._seek_points:
            save_notes()

    def _deliver(self, made: Made, framework: str | None) -> Batch:
        self.ledger.record(made.losses)
        self.meter.count("samples", made.samples)
        self.meter.count("skipped", len(made.losses))
        return self._hand_over(made.batch, framework)

    def _hand_over(self, batch: Batch, framework: str | None) -> Batch:
        self._check_names(list(batch))
        return self.pipeline.device.hand_over(batch, framework)

    def _check_usable(self) -> None:
        if not self.close.alive:
            raise RuntimeError("the loader is closed")
        if os.getpid() != self._process:
            raise RuntimeError(
                "a loader's threads do not survive a fork. Make the loader in the process that uses it, "
                "as in Lightning's train_dataloader() or an IterableDataset's __iter__()"
            )
        if TURNS.is_held_here and self.takes_turns:
            raise RuntimeError(
                "this loader is used within a source's __getitem__, and its own source would wait for that call to "
                "end. Declare either of them with gd.source(..., thread_safe=True)"
            )

    def _check_ops(self) -> None:
        """Try the ops on one sample, so that a mistake in them shows when the loader is made."""
        first = self.order.picks(0, 0).rows(np.arange(1))
        with suppress(DataError):  # a bad sample is reported when its turn comes
            if names := self.pipeline.check(first._replace(indices=first.indices % len(self.pipeline.dataset))):
                self._check_names(names)

    def _check_names(self, delivered: list[str]) -> None:
        check_names("output", self.options.output_names, delivered)
        if not isinstance(ragged := self.options.ragged_names, bool):
            check_names("ragged", ragged, dict.fromkeys([*delivered, *self.dataset.fields]))


def _effort(options: LoaderOptions) -> tuple[int, int, int]:
    """How many threads there are, how many batches are made ahead, and how many would keep every thread busy."""
    waiting = min(max(_SAMPLES_ON_THE_WAY // options.batch_size, 2), 8) if reads_objects(options.dataset) else 0
    threads = options.threads or core_count() + waiting
    busy = max(threads, options.processes)
    enough = max(busy * _SAMPLES_A_THREAD // options.batch_size, min(busy, 4 + waiting)) + 1
    return threads, options.prefetch or min(enough, 2 * busy) + min(options.processes, 2), enough


class _Ledger:
    """The record of the samples that a loader has lost. Each is counted and warned of once."""

    def __init__(self, max_errors: int) -> None:
        self.losses: dict[int, DataError] = {}
        self._max_errors = max_errors

    def record(self, losses: dict[int, DataError]) -> None:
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
