"""Making several small batches as one, since the Python around a batch costs the same whatever its size."""

import math
import time
from itertools import pairwise

import numpy as np

from gpudata.loading.order import Order
from gpudata.loading.pipeline import Batch, Pipeline
from gpudata.loading.recovery import Made, make_batch
from gpudata.ops.collating import UnequalShapes
from indexers.errors import DataError

LARGEST_BUNDLE = 16
_MOST_BYTES = 2**26  # a batch that the user holds keeps its whole bundle alive
_MOST_SECONDS = 0.02  # beyond it little is won. It also bounds the scratch memory that a bundle can touch


class Bundler:
    """Batches are the same however they are bundled, as long as no op looks at a sample's company.

    size: how many steps the next bundle should have, judged by the last. It is a power of two, up to `largest`.
    """

    def __init__(self, pipeline: Pipeline, order: Order, on_error: str, largest: int) -> None:
        self._pipeline, self._order, self._on_error = pipeline, order, on_error
        self.size, self._largest = 1, min(largest, LARGEST_BUNDLE)

    def make(self, lap: int, steps: range) -> list[Made]:
        """The batches of these steps, up to the first that fails. That raises only if it is the first of all."""
        began = time.perf_counter()
        if len(steps) > 1 and (bundle := self._together(lap, steps)):
            self._resize(bundle, time.perf_counter() - began)
            return bundle
        bundle = []
        for step in steps:
            try:
                bundle.append(make_batch(self._pipeline, self._order.picks(lap, step), self._on_error, self._order))
            except DataError:
                if not bundle:
                    raise
                break
        self._resize(bundle, time.perf_counter() - began)
        return bundle

    def _together(self, lap: int, steps: range) -> list[Made]:
        """Empty if anything is wrong, since it must be found at its own step."""
        picks = self._order.picks(lap, steps.start, len(steps))
        try:
            whole = self._pipeline.make(picks)
        except DataError as error:
            if isinstance(error, UnequalShapes):  # each batch may have a shape of its own
                self._largest = 1
            return []
        # Only a lap's last step can be short.
        bounds = [*range(0, len(picks.indices), self._order.batch_size), len(picks.indices)]
        return [
            Made({name: column[start:stop] for name, column in whole.items()}, stop - start, {})
            for start, stop in pairwise(bounds)
        ]

    def _resize(self, bundle: list[Made], seconds: float) -> None:
        in_time, in_memory = _MOST_SECONDS * len(bundle) / seconds, _MOST_BYTES / (_nbytes(bundle[0].batch) + 1)
        self.size = 2 ** int(math.log2(max(min(in_time, in_memory, self._largest), 1)))


def _nbytes(batch: Batch) -> int:
    """Of its arrays. A list's members live and die one by one."""
    return sum(column.nbytes for column in batch.values() if isinstance(column, np.ndarray))
