"""`gd.bench`, which takes its measurements in an order in which none spoils the next.

They form a ladder. Each *rung* does more of the work than the one before: replay, copy, read, decode, and all of it.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from gpudata.benchmarking import machine, remedies
from gpudata.benchmarking.counterpart import counterpart
from gpudata.benchmarking.findings import FIRST, LATER, Measurements
from gpudata.benchmarking.op_costs import op_costs
from gpudata.benchmarking.rehearsal import Rehearsal, noted_by
from gpudata.benchmarking.report import Report
from gpudata.benchmarking.supplies import (
    RanOut,
    Supply,
    bytes_in,
    made_ahead,
    of_iterable,
    of_loader,
    of_replay,
    samples_in,
    with_copy,
)
from gpudata.benchmarking.synthetic import Replay, replay_of, steps_of
from gpudata.benchmarking.timing import Step, Timing, measure, simulated_step
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources
from gpudata.datasets.scalars import spread
from gpudata.datasets.streams import Stream
from gpudata.hints import check_flags
from gpudata.loader import Loader, engine_of
from gpudata.loading import stats
from gpudata.loading.engine import Engine
from gpudata.loading.stats import Record
from gpudata.ops import arguments as arg
from gpudata.ops.base import Trait
from indexers.base.background import compile_in_foreground
from indexers.base.errors import suggestion
from indexers.index.learning import LearntPoints

_COUNTS = {"threads": 1, "batch_size": 1, "prefetch": 1, "processes": 0}  # with the least of each
SWEEPABLE = (*_COUNTS, "decode", "device")
_REPLAYED = 4
_RATE = itemgetter("samples_per_s")
_TRIALS_UNTIL = 10  # in lengths of one measurement: after that, remedies are only estimated
_LEARNING_LENGTHS, _LEARNING_WINDOWS = 2, 16  # learning may take so many measurements' time, each in so many windows
_NEXT_TO_NOTHING = 0.02  # of the samples, that still yield seek points
_KEPT_SPANS = 100_000
_ONE_PLAIN_PASS: Record = {"shard": (0, 1), "weights": None, "steps_per_epoch": None, "repeat": False}


def bench(
    loader: Iterable[Any],
    *,
    step: Step | None = None,
    step_ms: float | None = None,
    seconds: float = 2.0,
    cold: bool = False,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    progress: Callable[[str, int, None], object] | None = None,
) -> Report:
    """Measure a `gd.Loader`, or any iterable of batches, and say whether it slows training. Print the result.

    loader: a `gd.Loader` is left as it was, since copies of it are measured.
    step: your training step. It is called with real and with made-up batches, so give it a model that can be thrown
        away. Work that PyTorch, JAX or TensorFlow has queued is waited for; under JAX, return the step's result.
    step_ms: sleep for this many milliseconds in place of a step. That cannot show contention for the CPU or the GPU.
    seconds: the length of each measurement. The minor ones are shorter.
    cold: drop the dataset's files from the page cache before each epoch, and measure the cached rate beside that.
        It needs no privileges and changes no file. Caches in a disk or a file server stay warm.
    sweep: values to try, one option at a time, such as `{"threads": [1, 2, 4]}`. The options are `threads`,
        `batch_size`, `prefetch`, `processes`, `decode` and `device`. A simulated step grows with the batch.
    progress: called as each measurement begins, with its name, how many are done, and None for their unknown total.

    Each rate is timed in up to eight windows, after a warm-up that uses up what was prefetched. The measurements are
    "synthetic" (one ready batch, replayed), "synthetic_copy" (the same after a copy to the device), "read" and "decode"
    (the real data up to that stage), and "pipeline" (all of it). "synthetic_copy" is what a loader with no work to do
    would deliver. It is no ceiling, since sending uint8 or compressed bytes can beat it.

    Ops run in one pass and cannot be timed apart. So the same few samples are made several times with the same draws:
    first with only the crops, resizes and `Normalize`, and then with each other kind of op put back in its turn. An
    op's cost is the time that it adds.

    Where a loader learns seek points, the first epoch and later ones are both timed, whatever is stored already. The
    verdict is for later epochs, unless learning the whole dataset would take more than twice `seconds`.

    The stages of another library's loader cannot be seen, so if it is slow the bottleneck is "read" and the stage
    "unknown". Its first four batches serve as the synthetic input. For a PyTorch DataLoader over a torchvision
    ImageFolder or DatasetFolder, the report has the `gpudata bench` command that does the same work.

    The result is a dict, and `help(report)` explains its keys.
    """
    check_flags(cold=cold)
    if isinstance(loader, Dataset | Stream | str | Mapping) or not isinstance(loader, Iterable):
        raise TypeError(
            f"bench takes batches, which this {type(loader).__name__} does not give. "
            "Pass gd.Loader(dataset, batch_size=...), or another iterable of batches"
        )
    if step is not None and (step_ms is not None or not callable(step)):
        raise ValueError("give either step, a function that takes a batch, or step_ms")
    for name, value in {"seconds": seconds, "step_ms": 1 if step_ms is None else step_ms}.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}")
    if unknown := sorted((sweep or {}).keys() - SWEEPABLE):
        raise ValueError(f"cannot sweep {unknown[0]!r}. {suggestion(unknown[0], SWEEPABLE)}")
    for name, least in _COUNTS.items():
        for value in (sweep or {}).get(name, ()):
            arg.whole(name, value, least)
    if cold and not (isinstance(loader, Loader) and opened_sources(loader.dataset)):
        raise ValueError("cold needs a gd.Loader that reads files")
    if sweep and not isinstance(loader, Loader):
        raise ValueError("sweep needs a gd.Loader, whose options are known")
    compile_in_foreground()  # or a first run would measure what stands in for a kernel
    run = _Run(step, step_ms, seconds, cold, progress, machine.compile_seconds())
    return run.of_loader(engine_of(loader), sweep or {}) if isinstance(loader, Loader) else run.of_iterable(loader)


@dataclass
class _Run:
    """One call of `bench`, with the timings that it has taken so far."""

    step: Step | None
    step_ms: float | None
    seconds: float
    cold: bool
    progress: Callable[[str, int, None], object] | None
    compiled_before: float  # seconds
    timings: dict[str, Timing] = field(default_factory=dict)
    is_learnt: bool = True  # whether the rungs have the seek points of later epochs

    def of_loader(self, loader: Engine, sweep: Mapping[str, Sequence[Any]]) -> Report:
        self._begin("first batch")
        started, compiled = time.perf_counter(), machine.compile_seconds()
        rehearsal = Rehearsal(loader.dataset)
        with rehearsal.using(rehearsal.first):
            replay = replay_of(loader)
        startup = time.perf_counter() - started - (machine.compile_seconds() - compiled)
        if noted_by(rehearsal.first):
            self._time_epochs(loader, rehearsal)
        with rehearsal.using(rehearsal.later if self.is_learnt else rehearsal.first):
            return self._of_rungs(loader, sweep, replay, startup)

    def _of_rungs(self, loader: Engine, sweep: Mapping[str, Sequence[Any]], replay: Replay, startup: float) -> Report:
        alone = loader.dataset.is_synthetic and all(op.traits == Trait.CASTS for op in loader.ops)
        started = time.perf_counter()
        with closing(self._variant(loader)) as real:
            real.meter.spans = deque(maxlen=_KEPT_SPANS)
            copying = with_copy(replay, real)
            self._time_main(of_replay(replay), copying if alone else of_loader(real, self.cold), alone)
            upkeep, spans = stats.upkeep(real), real.meter.spans.copy()
        ops: list[Record] = []
        if not alone:
            with closing(loader.variant()) as idle:
                self._time("synthetic_copy", with_copy(replay, idle), 0.25)
            self._time_stages(loader)
            ops = self._time_ops(loader) if loader.ops else []
        report = self._findings(replay, startup).report(loader, upkeep, spans, ops)
        report["sweep"] = [self._point(loader, {name: value}) for name, values in sweep.items() for value in values]
        ideas = [] if alone else remedies.ideas(report, loader)
        report["remedies"] = self._remedies(report, ideas, loader, started + _TRIALS_UNTIL * self.seconds)
        return report

    def of_iterable(self, loader: Iterable[Any]) -> Report:
        self._begin("first batch")
        feed, started, first = of_iterable(loader), time.perf_counter(), []
        with suppress(RanOut):
            first.append(next(feed.batches))
            startup = time.perf_counter() - started
            first.extend(itertools.islice(feed.batches, _REPLAYED - 1))
        if not first:
            raise ValueError("the loader gives no batches")
        steps = steps_of(loader)
        stated = getattr(loader, "batch_size", None)
        if isinstance(stated, int) and steps != 1 and samples_in(first[0]) != stated:
            feed.size = lambda _batch: stated
        replay = Replay(first, feed.size(first[0]), steps)
        self._time_main(of_replay(replay), feed, alone=False)
        report = self._findings(replay, startup).report(None, {"peak_host_bytes": stats.peak_host_bytes()}, (), [])
        report["loader"] = {"type": type(loader).__name__, "batch_size": replay.samples}
        report["remedies"] = self._remedies(report, remedies.ideas(report, None), None, 0)
        report["counterpart"] = counterpart(loader, report)
        return report

    def _begin(self, name: str) -> None:
        if self.progress:
            self.progress(name, len(self.timings), None)

    def _findings(self, replay: Replay, startup: float) -> Measurements:
        seconds = {"seconds": startup, "compile_seconds": machine.compile_seconds() - self.compiled_before}
        return Measurements(self.timings, bytes_in(replay.batches[0]), replay.steps, seconds, self.step_ms, self.cold)

    def _step(self, scale: float = 1) -> Step | None:
        return self.step if self.step_ms is None else simulated_step(self.step_ms * scale)

    def _time(self, name: str, feed: Supply, length: float = 1, step: Step | None = None) -> Timing:
        self._begin(name)
        self.timings[name] = measure(feed, length * self.seconds, step)
        return self.timings[name]

    def _variant(self, loader: Engine, until: str | None = None, **changes: Any) -> Engine:
        """A copy of the loader. Each starts on another epoch, so as not to find its samples in the page cache."""
        variant = loader.variant(until, **changes)
        if isinstance(loader.dataset, Dataset):
            variant.epochs.set_epoch(1000 * len(self.timings))
        return variant

    def _time_main(self, synthetic: Supply, real: Supply, alone: bool) -> None:
        """Time synthetic and real input, alone and with the step. `alone` means that there is no real data.

        The real input runs on from its rung into the step, with no pause in which batches could pile up.
        """
        step = self._step()
        self._time("synthetic", synthetic, 0.1)
        if step:
            self._time("synthetic step", synthetic, 1 if self.step else 0.5, step)
        self._time("synthetic_copy" if alone else "pipeline", real)
        if step:
            with closing((feed := made_ahead(real) if alone else real).batches):
                self._time("real step", feed, 1, step)

    def _time_epochs(self, loader: Engine, rehearsal: Rehearsal) -> None:
        """Time the first epoch if all seek points can be learnt quickly, and else later epochs on a few samples.

        The rungs then show the other kind of epoch.
        """
        self._begin("seek points")
        with rehearsal.using(rehearsal.later):
            self.is_learnt = self._learn(self._variant(loader), rehearsal.later)
            if not self.is_learnt and isinstance(loader.dataset, Dataset):
                # Half as many entries as were just learnt take little time and memory.
                share = noted_by(rehearsal.later) / 2 / sum(store.part_count for store in rehearsal.later)
                count = max(int(share * len(loader.dataset)), loader.options.batch_size)
                few = loader.dataset[spread(len(loader.dataset), count)]
                for store in rehearsal.later:
                    store.drop_unsaved()
                self._learn(self._variant(loader, dataset=few, **_ONE_PLAIN_PASS), rehearsal.later)
                with closing(self._variant(loader, None, dataset=few, **_ONE_PLAIN_PASS | {"repeat": True})) as later:
                    self._time(LATER, of_loader(later))
        if self.is_learnt:
            with rehearsal.using(rehearsal.first), closing(self._variant(loader)) as first:
                self._time(FIRST, of_loader(first, self.cold))

    def _learn(self, loader: Engine, stores: list[LearntPoints]) -> bool:
        """Run a loader until it learns next to no more seek points, and close it. False if that takes too long."""
        with closing(loader):
            feed, seconds = of_loader(loader), self.seconds / _LEARNING_WINDOWS
            until = time.perf_counter() + _LEARNING_LENGTHS * self.seconds
            while True:
                before, window = noted_by(stores), measure(feed, seconds).total
                if not all(store.takes_notes for store in stores):
                    return False
                if noted_by(stores) - before <= _NEXT_TO_NOTHING * window.samples:
                    return True
                epoch_seconds = (loader.epochs.steps or 0) * window.seconds / window.batches
                if time.perf_counter() > until or epoch_seconds > _LEARNING_LENGTHS * self.seconds:
                    return False

    def _time_stages(self, loader: Engine) -> None:
        for stage in ("read", "decode"):
            with closing(self._variant(loader, stage)) as partial:
                self._time(stage, of_loader(partial, self.cold), 0.5)
        if self.cold and isinstance(loader.dataset, Dataset):  # as many samples as were just read fit in the cache
            few = loader.dataset[: max(self.timings["pipeline"].total.samples, loader.options.batch_size)]
            with closing(self._variant(loader, dataset=few, **_ONE_PLAIN_PASS)) as warm:
                deque(warm.batches(), maxlen=0)
                self._time("warm", of_loader(warm), 0.5)

    def _time_ops(self, loader: Engine) -> list[Record]:
        self._begin("ops")
        with closing(loader.variant(threads=1)) as alone:
            return op_costs(alone, self.timings["pipeline"].rate / loader.threads * self.seconds / 2)

    def _point(self, loader: Engine, options: dict[str, Any]) -> Record:
        """The rate with some options changed. A simulated step grows with the batch."""
        shown = {name: value for name, value in options.items() if name in SWEEPABLE}
        step = self._step(options.get("batch_size", loader.options.batch_size) / loader.options.batch_size)
        if options.get("decode") == "gpu" and loader.device == "cpu":  # device="auto" would let it pass
            return {"options": shown, "samples_per_s": None, "problem": "no GPU is in use"}
        try:
            variant = self._variant(loader, **options)
        except (ValueError, TypeError, ImportError, RuntimeError) as error:  # no such device, or no way to pickle
            return {"options": shown, "samples_per_s": None, "problem": str(error)}
        with closing(variant):
            timing = self._time(remedies.flags(shown) or "a remedy", of_loader(variant, self.cold), 1, step)
        return {"options": shown, **timing.record()}

    def _remedies(
        self, report: Record, ideas: list[remedies.Idea], loader: Engine | None, until: float
    ) -> list[Record]:
        swept = sorted(filter(_RATE, report["sweep"]), key=_RATE)
        best = {name: point for point in swept for name in point["options"]}
        trials: list[tuple[remedies.Idea, Record | None]] = [
            (remedies.setting("the best of the sweep", 1, **point["options"]), point)
            for point in best.values()
            if not point["options"].items() <= report["loader"].items()
        ]
        for idea in (idea for idea in ideas if not idea.options.keys() & best.keys()):
            in_time = time.perf_counter() < until
            trials.append((idea, self._point(loader, idea.options) if loader and idea.options and in_time else None))
        return remedies.best_remedies(trials, report["step"]["real"] if report["step"] else report["rungs"][-1])
