"""A loader behind its public face: what gpudata's own code uses, such as `bench` and the frameworks' adapters."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpudata.datasets.dataset import Dataset
from gpudata.loading.epochs import Epochs
from gpudata.loading.nests import Nest, arranged, check_names, names_in
from gpudata.loading.state import State, digest, place_in, roster, to_state
from gpudata.ops.base import Trait
from gpudata.runtime.launchers import check_known, is_outdated
from gpudata.runtime.meter import Meter
from gpudata.runtime.processes import TURNS
from indexers.base.errors import DataError

if TYPE_CHECKING:
    from gpudata.loading.pipeline import Batch
    from gpudata.loading.recovery import Made


class Engine:
    """Epochs of batches, and the owner of the threads and memory that make them. `options` are all of `gd.Loader`'s."""

    def __init__(self, options: dict[str, Any]) -> None:
        # These bring in numba, which `import gpudata` should not wait for.
        from gpudata.loading.assembly import Assembly
        from gpudata.loading.recovery import Ledger

        self.options, self.parts = options, (parts := Assembly(**options))
        self.dataset, self.ops, self.batch_size, self.shard = parts.dataset, parts.ops, parts.batch_size, parts.shard
        self.threads, self.prefetch = parts.threads, parts.prefetch
        self.meter, self.ledger = Meter(), Ledger(parts.max_errors)
        self.pipeline = parts.pipeline(self.meter)
        self.device = self.pipeline.device.name
        self.epochs = Epochs(parts.feed(self.pipeline), parts.schedule, self.meter, parts.on_epoch_end)
        # The threads get these and never the engine, so that dropping it closes it.
        self.to_close, self._process = ExitStack(), os.getpid()
        self.to_close.callback(self.pipeline.close)
        self.to_close.callback(self.epochs.feed.close)
        self.close = weakref.finalize(self, self.to_close.close)
        self._check_ops()

    def __iter__(self) -> Iterator[Any]:
        return self.begin(self.parts.framework, self.parts.output)

    def __len__(self) -> int:
        if (steps := self.epochs.steps) is not None:
            return steps
        if self.parts.repeat:
            raise TypeError("with repeat=True an epoch never ends. Give it a length with steps_per_epoch")
        raise TypeError("a stream's length is learnt from its first full pass. Until then, give steps_per_epoch")

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, framework: str | None, output: Nest) -> Iterator[Any]:
        """The next epoch."""
        self._check_usable()
        check_known(self.options["shard"])
        return (arranged(self._deliver(made, framework), output) for made in self.epochs.begin())

    def examples(self, framework: str | None) -> list["Batch"]:
        """A few batches that belong to no epoch."""
        self._check_usable()
        return [self._hand_over(batch, framework) for batch in self.epochs.feed.examples()]

    @property
    def resumable(self) -> bool:
        return isinstance(self.dataset, Dataset) or self.dataset.repeatable

    @property
    def takes_turns(self) -> bool:
        """Whether its threads call a source one at a time."""
        return not self.parts.processes and not all(source.thread_safe for source in self.parts.sources)

    @cached_property
    def identity(self) -> State:
        """A source may give other values at each call, so only its length and its fields speak for it."""
        size = f"{len(self.dataset)} samples" if isinstance(self.dataset, Dataset) else "a stream"
        content = digest(self.parts.indexed, by_content=not self.parts.sources)
        return {"data": f"{size}, {content}", "samples": roster(self.parts.indexed), **self.parts.ordering()}

    def for_present_ranks(self) -> "Engine":
        """Itself or, if the ranks have formed a group since it was made, a successor that takes over from it."""
        if not self.close.alive or not is_outdated(self.options["shard"], self.shard, self.parts.is_shuffled):
            return self
        self._check_usable()
        successor, place = Engine({**self.options, "ops": self.ops}), self.epochs.upcoming()
        if place.step:  # a loaded state, which holds only at its own global batch size
            successor.epochs.resume(place_in(to_state(place, self.identity), successor.identity))
        else:
            successor.epochs.set_epoch(place.epoch)
        self.close()
        return successor

    def variant(self, until: str | None = None, **changes: Any) -> "Engine":
        """Another, with some options changed. For measuring, it may stop after "read" or "decode"."""
        if until is not None:
            first_pass = tuple(takewhile(lambda op: Trait.ENDS_PASS not in op.traits, self.ops))
            changes = {"output": None} | changes
            if first_pass != self.ops:
                changes |= {"ops": first_pass, "ragged": True}
                changes |= {} if self.parts.sources else {"processes": 0}
        if "dataset" in changes:
            changes["weights"] = None  # they were for other samples
        variant = Engine({**self.options, "ops": self.ops, "shard": self.shard, "on_epoch_end": None, **changes})
        variant.pipeline.host.until = variant.pipeline.device.until = until
        return variant

    def in_record_order(self, **changes: Any) -> "Engine":
        """A variant that gives every sample once, in its turn."""
        unset = dict.fromkeys(["steps_per_epoch", "weights", "balance", "shuffle_block", "shuffle_buffer"])
        plain: dict[str, Any] = {"shuffle": False, "repeat": False, "last_batch": "short", "shard": (0, 1)}
        return self.variant(None, **plain | unset | changes)

    def _deliver(self, made: "Made", framework: str | None) -> "Batch":
        self.ledger.record(made.losses)
        self.meter.count("samples", made.samples)
        self.meter.count("skipped", len(made.losses))
        return self._hand_over(made.batch, framework)

    def _hand_over(self, batch: "Batch", framework: str | None) -> "Batch":
        self._check_names(list(batch))
        return self.pipeline.device.hand_over(batch, framework)

    @property
    def is_usable(self) -> bool:
        return self.close.alive and os.getpid() == self._process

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
        first = self.parts.order.picks(0, 0).rows(np.arange(1))
        with suppress(DataError):  # a bad sample is reported when its turn comes
            if names := self.pipeline.check(first._replace(indices=first.indices % len(self.pipeline.dataset))):
                self._check_names(names)

    def _check_names(self, delivered: list[str]) -> None:
        check_names("output", names_in(self.parts.output), delivered)
        if not isinstance(self.parts.ragged, bool):
            check_names("ragged", self.parts.ragged, dict.fromkeys([*delivered, *self.dataset.fields]))
