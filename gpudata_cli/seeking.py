"""Finding seek points, and saying what a dataset has of them or would gain."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any

from gpudata import text
from gpudata_cli import console
from gpudata_cli.options import source_arguments
from indexers.seek.advice import Advice, Coverage, advise, coverage
from indexers.seek.finding import find_seek_points
from indexers.seek.points import SeekPoints


def find(sources: list[SeekPoints], skip_bad: bool, executor: Executor | None) -> None:
    for source in sources:
        with console.progress_bar("seek points") as progress:
            find_seek_points(source, skip_bad=skip_bad, recheck=True, progress=progress, executor=executor)
    if not any(source.subjects for source in sources):
        console.warn("seek points are for JPEG pictures and Rice images with a tile a row, and this source has none.")


def describe(sources: list[SeekPoints]) -> dict[str, Any]:
    advice = advise(sources)
    return {
        "stored": [_keyed(one) for source in sources for one in coverage(source)],
        "advice": advice and _keyed(advice),
    }


def _keyed(found: Advice | Coverage) -> dict[str, Any]:
    """With the words of the other JSON keys."""
    return {{"nbytes": "bytes", "noun": "kind"}.get(name, name): value for name, value in asdict(found).items()}


def lines(described: Mapping[str, Any]) -> Iterator[str]:
    for one in described["stored"]:
        rest = f"; {one['ordinary']:,} cannot be cut and will take the ordinary path" if one["ordinary"] else ""
        yield from text.wrap(
            f"points for {text.count(one['cut'], one['kind'])}, {text.size(one['bytes'])}{rest}", "Seek:  "
        )
    if advice := described["advice"]:
        cost = f"up to {text.size(advice['bytes'])} and about {text.duration(max(advice['seconds'], 1))}"
        gain = f"{advice['crops']} decode about {advice['gain']:.1f} times as fast, with the same pixels"
        yield from text.wrap(f"For {cost}, seek points make {gain}:", "Tip:   ")
        yield f"       gpudata index {source_arguments()} --seek-points"
