"""What each op costs. Ops share one pass, so they are put back one at a time, and the same samples are made again."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from gpudata.loading import stats
from gpudata.loading.engine import Engine
from gpudata.loading.stats import Record
from gpudata.ops.base import LeftOut, Op, Trait, all_ops, rewritten, traits_of
from gpudata.runtime.meter import OTHER

_ROUNDS = 3  # of which the quickest counts, since the first may compile
_FEWEST_SAMPLES = 4


def op_costs(engine: Engine, samples: float) -> list[Record]:
    """The time that each kind of op adds to a sample, the costliest first. All trials together take about `samples`.

    The ops that set the output's size or type stay in every trial, and count as one.
    """
    units = list(_units(engine.ops))
    fixed = [op for op in units if Trait.CROPS in op.traits or op.short_side or Trait.NORMALISES in op.traits]
    names = list(dict.fromkeys(_name(op) for op in units if op not in fixed))
    rows = max(math.ceil(samples / (_ROUNDS * (len(names) + 1))), _FEWEST_SAMPLES)
    trials = [rewritten(engine.ops, partial(_unless_named, names[count:])) for count in range(len(names) + 1)]
    rounds = [
        [engine.pipeline.workers.submit(partial(_cost, engine, ops, rows)).result() for ops in trials]
        for _ in range(_ROUNDS)
    ]
    sizing = [op for op in fixed if Trait.NORMALISES not in op.traits]
    added = [list(dict.fromkeys(map(_name, sizing or fixed))), *([name] for name in names)]
    costs, before, unmeasured = {}, 0.0, []
    for more, cost in zip(added, np.min(rounds, axis=0).tolist(), strict=True):
        unmeasured += more
        if cost < math.inf:
            costs[" + ".join(unmeasured)], before, unmeasured = max(cost - before, 0), max(cost, before), []
    costs.pop("", None)
    total = sum(costs.values())
    ranked = sorted(costs, key=costs.__getitem__, reverse=True) if total else []
    return [{"name": name, "ms_per_sample": costs[name], "share": costs[name] / total} for name in ranked]


def _cost(engine: Engine, ops: Sequence[Op], rows: int) -> float:
    """The milliseconds for a sample beyond reading and decoding, or infinity if these ops need one that is left out."""
    from gpudata.loading.pipeline import make_batch  # it brings in numba

    # Without an op that pads, shapes may differ. An op on whole batches must get its arrays all the same.
    ragged = engine.pipeline.ragged if Trait.WHOLE_BATCH in traits_of(ops) else True
    pipeline = dataclasses.replace(engine.pipeline, ops=ops, ragged=ragged)
    meter, picks = engine.meter, engine.order.picks(0, 0)
    picks = picks._replace(indices=picks.indices % len(pipeline.dataset)).rows(np.arange(min(rows, len(picks.indices))))
    meter.clock().lap(OTHER)
    before = meter.totals()
    with suppress(Exception):  # a user's function may raise anything; the whole pipeline has run without fault
        make_batch(pipeline, picks, engine.options.on_error, engine.order)
        pipeline.device.synchronize()
        meter.clock().lap(OTHER)
        stages = stats.costs(meter.totals().since(before), len(picks.indices), 1)["stages"]
        return float(sum(map(_milliseconds, stages)))
    return math.inf


def _milliseconds(stage: Record) -> float:
    """Our own code counts by its CPU time, which other programs do not disturb. A user's function may wait."""
    if stage["name"] in ("read", "decode", "copy"):
        return 0
    is_ours = stage["on"] == "host" and stage["name"] in ("augment", OTHER)
    return float(stage["cpu_ms_per_sample" if is_ours else "ms_per_sample"])


def _is_unit(op: Op) -> bool:
    """Whether an op is costed as a whole. A choice between MixUp and CutMix is, since a batch shows only one."""
    return not op.children or Trait.MIXES_SAMPLES in op.traits


def _units(ops: Sequence[Op]) -> Iterator[Op]:
    for op in ops:
        yield from [op] if _is_unit(op) else _units(op.children)


def _name(op: Op) -> str:
    return " or ".join(dict.fromkeys(one.label for one in all_ops([op]) if not one.children))


def _unless_named(names: Sequence[str], op: Op) -> Op | None:
    if not _is_unit(op):
        return None
    return LeftOut() if _name(op) in names else op
