"""How the timings of a run become a report, with its notes."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpudata import text
from gpudata.benchmarking import machine, remedies, verdict
from gpudata.benchmarking.report import SCHEMA, Report
from gpudata.benchmarking.timing import Timing, events
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import describe, opened_sources
from gpudata.loading import stats
from gpudata.loading.engine import Engine
from gpudata.loading.stats import Record
from gpudata.recipes.spelling import spell
from gpudata.runtime.meter import Span
from indexers.base.tasks import usable_cores

FIRST, LATER = "first epoch", "later epochs"

_RUNGS = ("synthetic", "synthetic_copy", "read", "decode", "pipeline")
_CROWDED = 0.15  # of the cores
_UNSTEADY = 0.1  # the error of a rate, as a share of it


@dataclass(frozen=True)
class Measurements:
    """What a run has measured.

    timings: by the name of the rung, and also "synthetic step", "real step" and "warm". Where seek points are learnt,
        the rungs show one kind of epoch, and FIRST or LATER has the other.
    steps: how many an epoch has.
    """

    timings: Mapping[str, Timing]
    batch_bytes: int
    steps: int | None
    startup: Record
    step_ms: float | None
    cold: bool

    def report(self, loader: Engine | None, upkeep: Record, spans: Iterable[Span], ops: list[Record]) -> Report:
        """The report, still without its sweep and remedies. `ops` is what `op_costs` gave."""
        has_data = loader is not None and "pipeline" in self.timings
        stages, step = self._stages(loader.pipeline.workers.count) if loader and has_data else [], self._step()
        report = Report(
            schema=SCHEMA,
            verdict=verdict.judge(self._feeding.record(), step, self._limit(loader, stages), self.steps, ops),
            rungs=[self._rung(name, has_data) for name in _RUNGS if name in self.timings],
            step=step,
            stages=stages,
            ops=ops,
            usage=self._usage() | upkeep,
            storage=self._storage(loader) if has_data else None,
            epochs=self._epochs(),
            startup=self.startup,
            sweep=[],
            remedies=[],
            counterpart=None,
            dataset=describe(loader.dataset) if loader and isinstance(loader.dataset, Dataset) else None,
            loader=_settings(loader) if loader else None,
            hardware=machine.hardware(loader.device if loader else None),
            versions=machine.versions(),
        )
        report["notes"], report.events = list(_notes(report, loader)), events(self._training, spans, step is not None)
        return report

    @property
    def _feeding(self) -> Timing:
        return self.timings.get("pipeline") or self.timings["synthetic_copy"]

    @property
    def _training(self) -> Timing:
        return self.timings.get("real step", self._feeding)

    def _limit(self, loader: Engine | None, stages: list[Record]) -> tuple[str, str]:
        """The input's bottleneck, and the costliest stage within it."""
        if loader is None:
            return "read", verdict.UNKNOWN
        if "pipeline" not in self.timings:
            return "copy", "copy"
        if not isinstance(loader.dataset, Dataset) and self.timings["read"].rate < 2 * self._feeding.rate:
            return "read", "stream"  # which is drawn outside the timed stages
        return verdict.slowest(stages, self._feeding.rate, bool(loader.ops))

    def _rung(self, name: str, has_data: bool) -> Record:
        """The record of one rung. Its `mb_per_s` counts the bytes read, or if no data is read the bytes delivered."""
        timing, baseline = self.timings[name], self.timings.get("synthetic_copy")
        delivered = timing.total.batches * self.batch_bytes
        nbytes = timing.spent.counts["nbytes"] if has_data and not name.startswith("synthetic") else delivered
        share = baseline and timing.rate / baseline.rate
        mb_per_s = None if name == "synthetic" else nbytes / 1e6 / timing.total.seconds
        return {"name": name, "mb_per_s": mb_per_s, "share": share, **timing.record()}

    def _epochs(self) -> Record | None:
        """The input's rate while seek points are learnt, and afterwards. `rungs` says which the rest is about."""
        if FIRST in self.timings:
            return {"first": self.timings[FIRST].record(), "later": self._feeding.record(), "rungs": "later"}
        if LATER not in self.timings:
            return None
        # These few samples were in the page cache, which the whole data may not be.
        slowed = max(self.timings[LATER].rate / self.timings["read"].rate, 1)
        return {"first": self._feeding.record(), "later": self.timings[LATER].record(slowed), "rungs": "first"}

    def _step(self) -> Record | None:
        if "real step" not in self.timings:
            return None
        return {
            "simulated": self.step_ms is not None,
            "ms": self.step_ms,
            "synthetic": self.timings["synthetic step"].record(),
            "real": self._training.record(),
            "waiting_share": self._training.waited / self._training.total.seconds,
        }

    def _stages(self, threads: int) -> list[Record]:
        whole, reading = (
            stats.costs(timing.spent, timing.total.samples, threads)["stages"]
            for timing in (self._feeding, self.timings["read"])
        )
        # Compressed arrays may be read and decoded in one call. The read rung then tells the two apart.
        names = [stage["name"] for stage in whole]
        if "decode" not in names and names[:1] == ["read"] and reading:
            ms, cpu_ms = (whole[0][key] - reading[0][key] for key in ("ms_per_sample", "cpu_ms_per_sample"))
            if cpu_ms > 2 * reading[0]["cpu_ms_per_sample"]:
                return [reading[0], stats.stage("decode", ms / 1000, cpu_ms / 1000, threads), *whole[1:]]
        return list(whole)

    def _usage(self) -> Record:
        """The record of waits and CPU time. The CPU time is that of the input alone, with no step running."""
        feeding, best = self._feeding, self.timings.get("synthetic step")
        cpu_seconds, seconds = feeding.cpu_seconds / feeding.total.samples, feeding.total.seconds
        skipped = feeding.spent.counts["skipped"]
        return {
            "wait_ms": stats.wait_percentiles(turn.came - turn.asked for turn in self._training.turns),
            "cpu_ms_per_sample": 1000 * cpu_seconds,
            "cores_used": feeding.cpu_seconds / seconds,
            "cores": usable_cores(),
            "cores_taken": max(min(feeding.queued_seconds, usable_cores() * seconds - feeding.cpu_seconds), 0)
            / seconds,
            "skipped_share": skipped / (skipped + feeding.total.samples),
            "cores_needed": best and cpu_seconds * best.rate,
        }

    def _storage(self, loader: Engine | None) -> Record:
        stored, read, warm = self._feeding.storage_bytes, self._feeding.spent.counts["nbytes"], self.timings.get("warm")
        sources = opened_sources(loader.dataset) if loader else []
        remote = [one.table.files for one in sources if one.table.files.remote]
        stored = None if remote else stored
        return {
            "cold": self.cold,
            "remote": bool(remote),
            "disk_cache": any(files.cache for files in remote),
            "uncached_share": min(stored / read, 1) if read and stored is not None else None,
            "warm": warm and warm.record(),
        }


def _settings(loader: Engine) -> Record:
    chosen = {"threads": loader.threads, "prefetch": loader.prefetch, "device": loader.device}
    given = loader.options.settings()
    plain = {
        name: value if isinstance(value, str | int | None) else reprlib.repr(value) for name, value in given.items()
    }
    return {"type": "gpudata.Loader", "ops": [spell(op) for op in loader.ops], **plain, **chosen}


def _notes(report: Record, loader: Engine | None) -> Iterator[str]:
    step, storage, usage = report["step"], report["storage"], report["usage"]
    if loader and (rows := remedies.slow_row_groups(report, loader)):
        yield f"Row groups or chunks of {rows:,} rows make this shuffle slow, as each is read for a few of its rows."
    if step and step["simulated"]:
        yield "A simulated step cannot show contention for the device."
    if step and report["rungs"][-1]["name"] != "pipeline":
        yield 'With no data, "real" input is the synthetic batch and its copy.'
    if report["epochs"] and report["epochs"]["rungs"] == "first":
        yield "The verdict is for the first epoch, which also finds seek points. Later ones were timed on some samples."
    if storage and report["dataset"] and report["dataset"]["files"]:
        yield from _storage_notes(report, storage)
    if usage["cores_taken"] > _CROWDED * usage["cores"]:
        yield f"Other work took about {usage['cores_taken']:.1f} cores, which lowers these rates."
    if usage["skipped_share"]:
        yield f"{text.number(100 * usage['skipped_share'])}% of the samples were bad: see gpudata index --verify."
    if (report["loader"] or {}).get("decode") == "gpu" and report["loader"]["device"] == "cpu":
        yield "No GPU is in use, so --decode gpu has no effect."
    for name, count in usage.get("fallbacks", {}).items():
        yield f"A slower path was taken: {name} ({count:,})."
    judged = [step["real"], step["synthetic"]] if step else report["rungs"][-1:]
    if any(rate["error"] is None or rate["error"] > _UNSTEADY for rate in judged):
        yield "The rate is unsteady: raise --seconds."


def _storage_notes(report: Record, storage: Record) -> Iterator[str]:
    cached = storage["uncached_share"] is not None and storage["uncached_share"] < 0.1
    fits = report["dataset"]["bytes"] < report["hardware"]["memory_bytes"] / 2
    if storage["remote"] and not storage["disk_cache"]:
        yield "Every read went to the store. With --disk-cache SIZE, later epochs come from a local disk."
    elif storage["remote"] and not storage["cold"]:
        yield "Some reads may have come from the disk cache, which hides the store: try --cold."
    elif storage["cold"] and cached:
        yield "No reads reached storage despite --cold: the files are in memory, just written, or on a special mount."
    elif storage["cold"]:
        cold, warm = report["rungs"][-1]["samples_per_s"], storage["warm"]["samples_per_s"]
        when = " until the data is cached" if fits else ""
        costs = f"storage costs {1 - cold / warm:.0%}{when}" if cold < 0.9 * warm else "storage is not the limit"
        yield f"Cold {text.number(cold)} samples/s, cached {text.number(warm)}: {costs}."
    elif fits:
        yield "The data fits in the page cache, which hides storage: try --cold."
    elif cached:
        yield "These reads came from the page cache, which cannot hold all the data: try --cold."
