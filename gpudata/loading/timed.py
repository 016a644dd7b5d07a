"""Applying ops, with the time in each of the user's functions put down to a stage of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpudata.ops.base import Op
from gpudata.ops.draft import Draft
from gpudata.ops.functions import Map, MapBatch
from gpudata.randomness import Draws
from gpudata.runtime.meter import Meter


def apply_timed(ops: Sequence[Op], place: int, draft: Draft, draws: Draws, meter: Meter) -> None:
    op = ops[place]
    if not isinstance(op, Map | MapBatch):
        op.apply(draft, draws)
        return
    names = [_stage_name(other) for other in ops[: place + 1] if isinstance(other, Map | MapBatch)]
    stage = names[-1] + f" #{names.count(names[-1])}" * (names[-1] in names[:-1])

    def timed(*arguments: Any) -> Any:
        clock = meter.clock()
        result = op.fn(*arguments)
        clock.lap(stage)
        return result

    if isinstance(op, Map) and getattr(draft.workers, "processes", None):  # they know only the function itself
        op.apply(draft, draws)
        meter.resumed_clock().lap(stage)
    else:
        replace(op, fn=timed).apply(draft, draws)


def _stage_name(op: Map | MapBatch) -> str:
    function = getattr(op.fn, "func", op.fn)  # of a partial
    return f"{op.name}({getattr(function, '__name__', type(function).__name__)})"
