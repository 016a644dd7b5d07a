"""The verdict that a report opens with, and the names of its parts in plain words."""

import math
from collections import defaultdict
from collections.abc import Sequence

from gpudata import text
from gpudata.datasets.files import summary
from gpudata.loading.stats import Record

NEGLIGIBLE = 0.05  # a smaller share of the time is no reason to change anything
_TOO_LARGE_TO_DISMISS = 0.1  # a larger loss is never put down to noise
UNKNOWN = "unknown"  # the stage within a loader that is not ours
_BUSY = 0.8  # a device that is this busy with input is what holds it up
_DOINGS = {
    "read": "reading",
    "decode": "decoding",
    "augment": "augmentation",
    "copy": "the copy to the device",
    "stream": "the stream",
    "other": "the fixed cost of each batch",
}
_TITLES = {
    "synthetic": "replay a ready batch",
    "synthetic_copy": "copy a ready batch",
    "read": "read only",
    "decode": "read and decode",
    "pipeline": "whole pipeline",
    "first": "whole pipeline, first epoch",
    "later": "whole pipeline, later epochs",
    "synthetic step": "step on a ready batch",
    "real step": "step on real input",
    "step": "step on real input",
}


def slowest(stages: Sequence[Record], rate: float, has_ops: bool) -> tuple[str, str]:
    """The bottleneck, and the costliest stage within it. The host's stages share threads, so their costs add up."""
    groups: dict[str, list[Record]] = defaultdict(list)
    busy = sum(rate / stage["capacity"] for stage in stages if stage["on"] == "device") > _BUSY
    for stage in (stage for stage in stages if stage["on"] == ("device" if busy else "host")):
        named = stage["name"] if stage["name"] in ("read", "decode", "copy") else "augment"
        groups["read" if stage["name"] == "other" and not has_ops else named].append(stage)
    name = max(groups, key=lambda name: sum(stage["ms_per_sample"] for stage in groups[name]))
    return name, max(groups[name], key=lambda stage: stage["ms_per_sample"])["name"]


def judge(
    feeding: Record, step: Record | None, limit: tuple[str, str], steps: int | None, ops: Sequence[Record] = ()
) -> Record:
    """The verdict of a report.

    Input is no problem if it costs under 5% of the time, or under 10% and that may be noise. A larger loss that may
    be noise is too unsteady to tell. The part of the loss that is not waiting is the step itself running slower.

    feeding: the rate of the input alone. limit: what `slowest` gave. steps: in an epoch. ops: the costliest first.
    """
    bottleneck, stage = limit
    culprit = stage if stage.startswith("Map") else _DOINGS.get(stage, _DOINGS[bottleneck])
    if stage == "augment" and len(ops) > 1:
        culprit += f" ({ops[0]['name']} above all)"
    now = feeding if step is None else step["real"]
    epoch = None if steps is None else steps / now["batches_per_s"]
    verdict = {
        "bottleneck": bottleneck,
        "stage": stage,
        "samples_per_s": now["samples_per_s"],
        "epoch_seconds": epoch,
        **dict.fromkeys(["waiting_share", "best_gain", "best_epoch_seconds"]),
    }
    if step is None:
        limited = "" if stage == UNKNOWN else f", limited by {culprit}"
        an_epoch = "" if epoch is None else f": an epoch in {text.duration(epoch)}"
        return verdict | {
            "summary": f"Input can feed {text.number(now['samples_per_s'])} samples/s{limited}{an_epoch}."
        }

    # A short last batch lowers the samples/s of a step that takes a fixed time, and raises the batches/s of any other.
    kept = min(max(now[rate] / step["synthetic"][rate] for rate in ("samples_per_s", "batches_per_s")), 1)
    waiting = min(step["waiting_share"], 1 - kept)  # a device works on while the host waits
    verdict |= {"waiting_share": waiting, "best_gain": 1 / kept, "best_epoch_seconds": epoch and epoch * kept}
    if waiting < NEGLIGIBLE and 1 - kept < NEGLIGIBLE + noise_between(now, step["synthetic"]):
        if 1 - kept > _TOO_LARGE_TO_DISMISS:
            doubt = f"the step is {1 - kept:.0%} slower on real input, but that is within the noise"
            return verdict | {"summary": f"Too unsteady to tell: {doubt}. Raise --seconds."}
        verdict |= {"bottleneck": "step", "stage": "step"}
        return verdict | {"summary": _step_bound(verdict, feeding["batches_per_s"] / now["batches_per_s"])}
    return verdict | {"summary": _input_bound(verdict, culprit, 1 - kept - waiting)}


def set_up(report: Record) -> str:
    """One line that describes the data and the loader."""
    loader, batches = report["loader"], f"batches of {report['loader']['batch_size']:,}"
    if report["dataset"] is None:
        return f"{loader['type']}; {batches}"
    return f"{summary(report['dataset'])}; {batches}, {text.count(loader['threads'], 'thread')}, {loader['device']}"


def title(measurement: str) -> str:
    """What the text and the plot call a measurement."""
    return _TITLES.get(measurement, measurement)


def stage_label(stage: Record, most: int) -> str:
    return text.shorten(stage["name"], most) + (" (device)" if stage["on"] == "device" else "")


def noise_between(first: Record, second: Record) -> float:
    """The share by which two rates may differ by chance."""
    return 2 * math.hypot(first["error"] or 0, second["error"] or 0)


def _step_bound(verdict: Record, headroom: float) -> str:
    spare = f", and input could feed {text.number(headroom)}x as much" if headroom > 1.1 else ""
    epoch = f" An epoch takes {text.duration(verdict['epoch_seconds'])}." if verdict["epoch_seconds"] else ""
    return f"Input is not your problem: {verdict['waiting_share']:.0%} of each step is waiting{spare}.{epoch}"


def _input_bound(verdict: Record, culprit: str, contention: float) -> str:
    sharing = f", and {contention:.0%} is lost because the loader takes cores or GPU time from the step"
    sharing = sharing if contention >= NEGLIGIBLE else ""
    now, best = verdict["epoch_seconds"], verdict["best_epoch_seconds"]
    epoch = f": an epoch in {text.duration(best)} instead of {text.duration(now)}" if now else ""
    cause = "" if verdict["stage"] == UNKNOWN else f", mainly for {culprit}"
    return (
        f"Input slows your training: {verdict['waiting_share']:.0%} of each step is waiting{cause}{sharing}. "
        f"At best it would be {text.number(verdict['best_gain'])}x as fast{epoch}."
    )
