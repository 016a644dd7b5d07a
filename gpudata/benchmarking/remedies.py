"""The changes that might help, given a report, and the order in which to show them. Nothing here measures."""

import itertools
import math
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpudata import text
from gpudata.benchmarking.synthetic import steps_of
from gpudata.benchmarking.verdict import NEGLIGIBLE, noise_between
from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources, seek_points_of
from gpudata.loading.engine import Engine
from gpudata.loading.stats import Record
from gpudata.ops.base import Trait, all_ops, traits_of
from gpudata.ops.values import Cast
from indexers.base.errors import DataError
from indexers.formats.registry import FORMATS
from indexers.index.seek_points import advise

SOURCE = "SOURCE"  # stands for the data in a command

_WORTH_A_LOOK = 0.2  # of the threads' time
_BUSY = 0.7  # of the cores
_STARVED = 0.25  # cores that the threads were ready for and did not get
_MOST_THREADS = 64
_MOST_OVERLAP = 2  # calls of a source for each core, where they mostly wait
_PROBES = 32
_FASTER_THAN_ANY_STEP = 10_000  # batches a second
_MOST_SPARE = 3  # times a sample's bytes, that may be read for it
_GROUPS_A_BLOCK, _LEAST_BLOCKS = 4, 8  # a block's edges move, so it reads one group more than it has

_MOST = 3
_PRICE_OF_LOSS = 1.5  # how much more a remedy that changes training must gain than one that does not


@dataclass(frozen=True)
class Idea:
    """A change that might help.

    change: flags or a command to paste, or else what to do. options: the loader's, if it can be tried.
    lossy: whether the model would be trained on other values, or in other batches.
    """

    change: str
    why: str
    estimated_gain: float
    options: dict[str, Any] = field(default_factory=dict)
    lossy: bool = False


def flags(options: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(str(value))}" for name, value in options.items())


def ideas(report: Record, loader: Engine | None) -> list[Idea]:
    """The ideas for a loader, the likeliest first. None promises more than the step can take."""
    if report["verdict"]["bottleneck"] == "step":
        return []
    found = [*_for_any_loader(report)] if loader is None else [*_for_ours(report, loader)]
    most = report["verdict"]["best_gain"] or math.inf
    capped = [replace(idea, estimated_gain=min(idea.estimated_gain, most)) for idea in found]
    return sorted(
        (idea for idea in capped if idea.estimated_gain > 1 + NEGLIGIBLE), key=lambda idea: -idea.estimated_gain
    )


def setting(why: str, gain: float, **options: Any) -> Idea:
    """The idea of giving the loader these options, with their price if they have one."""
    prices = ["another batch size may need another learning rate"] if "batch_size" in options else []
    if options.get("decode") == "gpu":
        prices.append("the pixels of the two decoders differ slightly")
    return Idea(flags(options), "; ".join([why, *prices]), gain, options, lossy=bool(prices))


def _for_any_loader(report: Record) -> Iterator[Idea]:
    usage = report["usage"]
    if report["step"] is None and report["rungs"][-1]["batches_per_s"] > _FASTER_THAN_ANY_STEP:
        return
    if usage["cores_used"] and _has_idle_cores(usage):
        why = f"it uses {text.number(usage['cores_used'])} of {usage['cores']:g} cores"
        yield Idea("Give the loader more workers or parallel calls", why, min(usage["cores"] / usage["cores_used"], 4))
    else:
        yield from _more_cores(report)


def _more_cores(report: Record) -> Iterator[Idea]:
    usage, gain = report["usage"], report["verdict"]["best_gain"] or 2
    if usage["cores_used"] > _BUSY * usage["cores"]:
        cores = max(math.ceil(usage["cores_needed"] or 2 * usage["cores"]), math.ceil(usage["cores"]) + 1)
        yield Idea(f"Run on {cores} cores", f"the {usage['cores']:g} here are busy", min(gain, cores / usage["cores"]))


def _for_ours(report: Record, loader: Engine) -> Iterator[Idea]:
    if report["verdict"]["stage"] == "stream":
        why = "one thread draws a stream, but all share a source"
        yield Idea("Give the samples by index, with gd.source or gd.open", why, max(loader.threads, 2))
        return
    host = {stage["name"]: stage for stage in report["stages"] if stage["on"] == "host"}
    total = sum(stage["ms_per_sample"] for stage in host.values())
    shares = {name: stage["ms_per_sample"] / total for name, stage in host.items()}
    idle = {name: (stage["ms_per_sample"] - stage["cpu_ms_per_sample"]) / total for name, stage in host.items()}
    if _is_held_up_by_turns(report, loader, host):
        yield from _for_turns(report)
        return
    if rows := slow_row_groups(report, loader):
        yield from _for_row_groups(loader, rows, _share_of_groups(report, loader))
        return
    yield from _for_threads(report, loader, sum(idle.values()))
    yield from _more_cores(report)
    yield from _for_storage(report, idle.get("read", 0) - report["usage"]["cores_taken"] / loader.threads)
    if shares.get("decode", 0) > _WORTH_A_LOOK:
        yield from _for_decoding(report, loader, shares["decode"])
    usage = report["usage"]
    runs_users_code = loader.options.sources or any(op.task for op in all_ops(loader.ops))
    if (
        runs_users_code
        and not loader.options.processes
        and _has_idle_cores(usage)
        and min(usage["cores"], loader.threads) >= 2
        and 0.7 < usage["cores_used"] < 1.4
    ):
        cores = int(usage["cores"])
        yield setting("your function seems to hold the GIL", cores / usage["cores_used"], processes=cores)
    for name in (name for name in shares if name.startswith("Map") and shares[name] > _WORTH_A_LOOK):
        # No export is advised, since nothing tells whether a function is random, and a copy would freeze its draws.
        why = f"it takes {shares[name]:.0%} of the threads' time"
        yield Idea(f"Replace {name} by built-in ops", why, _gain(shares[name]))
    if report["step"] is None or report["step"]["simulated"]:  # a real step may not take other batches
        yield from _for_batches(report, loader, shares)


def slow_row_groups(report: Record, loader: Engine) -> int | None:
    """How many rows a row group or chunk has, if shuffling is slow because whole ones are read for a few rows."""
    rows = max((source.table.rows_read_together() for source in opened_sources(loader.dataset)), default=1)
    if rows == 1 or not loader.options.is_shuffled or not report["dataset"] or not report["stages"]:
        return None
    rung = next(rung for rung in report["rungs"] if rung["name"] == "pipeline")
    stored = report["dataset"]["bytes"] / max(len(source.table) for source in opened_sources(loader.dataset))
    is_slow = _share_of_groups(report, loader) > _WORTH_A_LOOK
    return rows if is_slow and 1e6 * rung["mb_per_s"] / rung["samples_per_s"] > _MOST_SPARE * stored else None


def _share_of_groups(report: Record, loader: Engine) -> float:
    """The share of the threads' time that goes to row groups or chunks. The decoding of pictures is none of it."""
    host = {stage["name"]: stage["ms_per_sample"] for stage in report["stages"] if stage["on"] == "host"}
    has_pictures = any(field.encoded for field in loader.dataset.fields.values())
    return float(host.get("read", 0) + (0 if has_pictures else host.get("decode", 0))) / sum(host.values())


def _for_row_groups(loader: Engine, rows: int, share: float) -> Iterator[Idea]:
    dataset, options = loader.dataset, loader.options
    assert isinstance(dataset, Dataset)
    why, gain = f"a row is read with its whole row group or chunk of {rows:,}", _gain(share * (1 - 2 / max(rows, 2)))
    size = min(_GROUPS_A_BLOCK * rows, len(dataset) // _LEAST_BLOCKS)
    if size > (options.shuffle_block or 1) and options.weights is None and options.balance is None:
        price = "batches then hold neighbours, so the rows should be stored in a random order"
        yield replace(setting(f"{why}; {price}", gain, shuffle_block=size), lossy=True)
    if _is_same_in_each_epoch(dataset):
        yield _export("--to tfrecord", "records", f"{why}, but a record by itself", gain)


def _is_held_up_by_turns(report: Record, loader: Engine, host: dict[str, Record]) -> bool:
    """Whether some thread is in the source nearly all the time, while cores are left over or merely wait."""
    if not loader.takes_turns or "read" not in host or report["verdict"]["stage"] != "read":
        return False
    rate = next(rung["samples_per_s"] for rung in report["rungs"] if rung["name"] == "pipeline")
    return bool(host["read"]["ms_per_sample"] * rate / 1000 > _BUSY and _has_idle_cores(report["usage"]))


def _for_turns(report: Record) -> Iterator[Idea]:
    usage, why = report["usage"], "the source is called one sample at a time"
    gain = min(usage["cores"] / max(usage["cores_used"], 0.01), _MOST_OVERLAP * usage["cores"])
    processes = max(math.floor(gain), 2)
    yield setting(f"{why} in each process", gain, processes=processes)
    yield Idea("If threads may call it at once, use gd.source(..., thread_safe=True)", why, gain)


def _for_threads(report: Record, loader: Engine, idle: float) -> Iterator[Idea]:
    usage, threads, cores = report["usage"], loader.threads, math.ceil(report["usage"]["cores"])
    if idle > _WORTH_A_LOOK and _has_idle_cores(usage) and threads < _MOST_THREADS:
        more = min(max(4 * threads, cores), _MOST_THREADS)
        gain = min(more / threads, cores / max(usage["cores_used"], 0.01))
        yield setting(
            "the threads mostly wait, so more can overlap", gain, threads=more, prefetch=max(more, loader.prefetch)
        )
    elif threads < cores:
        yield setting(f"{cores} cores are there to be used", cores / threads, threads=cores)
    feeding, step = next(rung for rung in report["rungs"] if rung["name"] == "pipeline"), report["step"]
    if step and feeding["samples_per_s"] > step["synthetic"]["samples_per_s"]:
        gain = 1 / (1 - report["verdict"]["waiting_share"])
        yield setting("input is fast enough on average, but uneven", gain, prefetch=4 * loader.prefetch)


def _for_storage(report: Record, waiting: float) -> Iterator[Idea]:
    if not (report["dataset"] and report["dataset"]["files"]):
        return
    if warm := report["storage"]["warm"]:
        waiting = 1 - report["rungs"][-1]["samples_per_s"] / warm["samples_per_s"]
    if waiting > _WORTH_A_LOOK and (warm or _has_idle_cores(report["usage"])):
        uncached = report["storage"]["remote"] and not report["storage"]["disk_cache"]
        change = "Keep the data on a local disk with --disk-cache SIZE" if uncached else None
        why = f"storage takes {waiting:.0%} of the time"
        yield Idea(change or "Copy the data to a faster or local disk", why, _gain(waiting))


def _for_decoding(report: Record, loader: Engine, share: float) -> Iterator[Idea]:
    if not isinstance(dataset := loader.dataset, Dataset) or not report["dataset"]["files"]:
        return
    if Trait.CROPS in traits_of(loader.ops):
        yield from _for_crops(dataset, share)
    images = [name for name, field in dataset.fields.items() if field.has_pixels]
    pictures = [name for name in images if dataset.fields[name].encoded and dataset.fields[name].kind == "image"]
    yield from for_jpegs(report, loader, share)
    encoded = any(FORMATS[name].needs_decoding for name in report["dataset"]["formats"])
    if (pictures or encoded) and _is_same_in_each_epoch(dataset):
        probes = np.unique(np.linspace(0, len(dataset) - 1, _PROBES).astype(np.int64))
        with suppress(DataError):  # among the probes may be a sample that the loader skips
            columns = dataset.read(probes, images, Reading())
            reduced = any(dataset.fields[name].reduce for name in images)
            yield _decoded_copy(report, columns.values(), share, reduced)
            if pictures:
                yield from _smaller_copy(loader, columns[pictures[0]], share)


def for_jpegs(report: Record, loader: Engine, share: float) -> Iterator[Idea]:
    """The idea of decoding JPEGs on the GPU, if one is in use and has decoded none of them."""
    if report["usage"]["jpeg_paths"].keys() != {"cpu"}:
        return
    is_learning = report["epochs"] and report["epochs"]["rungs"] == "first"
    if loader.options.decode == "cpu" and seek_points_of(loader.dataset):
        yield setting("the GPU can decode JPEG, with the same pixels", _gain(share), decode="auto")
    elif loader.options.decode != "gpu" and not is_learning:
        yield setting("nvImageCodec can decode JPEG without seek points", _gain(share), decode="gpu")


def _is_same_in_each_epoch(dataset: Dataset) -> bool:
    """Whether a copy can stand for it. A copy of a random join would keep one epoch's pairs for ever."""
    try:
        dataset.places(np.arange(1))
    except ValueError:
        return False
    return True


def _decoded_copy(report: Record, columns: Iterable[Any], share: float, reduced: bool) -> Idea:
    sample_bytes = sum(one.sizes.prod(axis=1).mean() * one.channels * one.dtype.itemsize for one in columns)
    nbytes, gain = sample_bytes * report["dataset"]["samples"], _gain(0.9 * share)
    why = f"{'the pixels without reduce=' if reduced else 'same pixels'}, decoded once into about {text.size(nbytes)}"
    if nbytes > report["hardware"]["memory_bytes"] / 2:
        needed = sample_bytes * report["verdict"]["samples_per_s"] * min(gain, report["verdict"]["best_gain"] or gain)
        why += f", if the disk gives {text.size(needed)}/s"
    return _export("--to npy --stack", "decoded", why, gain, lossy=reduced)


def _export(options: str, name: str, why: str, gain: float, lossy: bool = False) -> Idea:
    names = itertools.chain([name], (f"{name}{number}" for number in itertools.count(2)))
    out = next(itertools.filterfalse(os.path.lexists, names))
    command = f"gpudata export {SOURCE} {options} --out {out}"
    return Idea(command, f"{why}; then use {out} as the source", gain, lossy=lossy)


def _smaller_copy(loader: Engine, column: Any, share: float) -> Iterator[Idea]:
    if side := next((op.short_side for op in all_ops(loader.ops) if op.short_side), None):
        stored, enough = float(np.median(column.sizes.min(axis=1))), 32 * math.ceil(1.1 * side / 32)
        if stored > 1.4 * enough:
            why = f"short sides are {stored:.0f} pixels now; the copy is lossy"
            options = f"--op 'Resize({enough})' --quality 90 --to tfrecord"
            yield _export(options, "small", why, _gain(share * (1 - (enough / stored) ** 2)), lossy=True)


def _for_crops(dataset: Dataset, share: float) -> Iterator[Idea]:
    if advice := advise(seek_points_of(dataset)):
        why = f"same pixels, for up to {text.size(advice.nbytes)} of index"
        yield Idea(f"gpudata index {SOURCE} --seek-points", why, _gain(share * (1 - 1 / advice.gain)))


def _for_batches(report: Record, loader: Engine, shares: dict[str, float]) -> Iterator[Idea]:
    if shares.get("other", 0) > _WORTH_A_LOOK and (steps_of(loader) or 4) >= 4:
        yield setting(
            "each batch has a fixed cost", _gain(0.75 * shares["other"]), batch_size=4 * loader.options.batch_size
        )
    gives_float32 = Trait.NORMALISES in traits_of(loader.ops[-1:])
    if gives_float32 and report["verdict"]["stage"] in ("augment", "copy"):
        gain = 2 if report["verdict"]["stage"] == "copy" else _gain(0.3 * shares.get("augment", 0))
        yield Idea(
            "--op 'Cast(\"float16\")'",
            "half the bytes to write, and values keep three digits",
            gain,
            {"ops": [*loader.ops, Cast("float16")]},
            lossy=True,
        )


def _has_idle_cores(usage: Record) -> bool:
    # `cores_taken` misses a thread that waits for the GIL, or for a worker process, while that has no core.
    is_starved = usage["cores_taken"] > max(usage["cores_used"], _STARVED)
    return bool(not is_starved and usage["cores_used"] + usage["cores_taken"] < _BUSY * usage["cores"])


def _gain(saved_share: float) -> float:
    return 1 / max(1 - saved_share, 0.01)


def best_remedies(trials: Iterable[tuple[Idea, Record | None]], now: Record) -> list[Record]:
    """The few ideas worth showing. Each comes with its rate if it was tried, and a gain within the noise is none."""
    helpful = []
    for idea, tried in trials:
        gain = idea.estimated_gain if tried is None else (tried["samples_per_s"] or 0) / now["samples_per_s"]
        if gain > 1 + NEGLIGIBLE and (tried is None or gain > 1 + noise_between(tried, now)):
            helpful.append(
                {
                    "change": idea.change,
                    "why": idea.why,
                    "samples_per_s": gain * now["samples_per_s"],
                    "gain": gain,
                    "basis": "estimated" if tried is None else "measured",
                    "lossy": idea.lossy,
                }
            )
    return sorted(helpful, key=_rank)[:_MOST]


def _rank(remedy: Record) -> tuple[bool, float]:
    """The key that sorts measured remedies first, unless they change training."""
    return remedy["basis"] != "measured" or remedy["lossy"], -remedy["gain"] / _PRICE_OF_LOSS ** remedy["lossy"]
