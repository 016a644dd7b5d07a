"""The kernels' source text. Constants and records are written out from Python's, so that the two cannot drift."""

import functools
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cuda import jpeg_tasks
from gpudata.plans import steps
from indexers.codecs import records

# Without fused multiply-adds, positions and FITS scaling have the CPU's bits. Filters ask for theirs by name.
# Warning 177 is for the constants that a file does not use.
OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177")

STRIP, LANES = 4, 3  # rows and channels of a thread; the colour steps need three lanes
TILE_WIDTH, TILE_HEIGHT = 32, 16  # pixels of a block of threads
THREADS = TILE_WIDTH * TILE_HEIGHT // STRIP
SUMS = 1024  # parts that an image's statistic is made of
VALUES_A_THREAD = 8  # in kernels that only stream through memory

_RENDERING, _LOOKING = ("strip", "values", "render"), ("strip", "values", "neighbours")
# Every specialisation that is ever launched, and the files that it needs. Each is compiled when it is first used.
KERNELS = {
    "render<Exact<float>>": _RENDERING,
    "render<Exact<double>>": _RENDERING,
    "render<Filtered<u8, float, float>>": _RENDERING,
    "render<Filtered<float, float, double>>": _RENDERING,
    "render<Filtered<double, double, double>>": _RENDERING,
    **{f"copy<u{bits}>": ("strip",) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["unpack", "expand_rice"], ("stored",)),
    **{f"{name}<{real}>": _LOOKING for name in ("smooth", "measure", "settle") for real in ("float", "double")},
    **{f"jpeg::{name}": ("jpeg",) for name in ("build_tables", "read_runs", "draw_blocks", "paint")},
    **{f"weigh_planes<{real}>": ("depth",) for real in ("float", "double")},
    **dict.fromkeys(["blend<float>", "blend<double>", "paste", "find_outside"], ("batch",)),
}


@functools.cache
def source(files: tuple[str, ...]) -> str:
    folder = resources.files(__package__) / "kernels"
    texts = [f'#line 1 "{name}.cu"\n{(folder / f"{name}.cu").read_text()}' for name in ("common", *files)]
    return "\n".join(["using i64 = long long;", *_constants(), *_records(), *texts])


def _constants() -> Iterator[str]:
    numbers = {name: code for code, name in enumerate(map(str.upper, DTYPE_NAMES))}
    for names, among in (
        (vars(steps), vars(steps)),
        (["KEEP", "FLIP_SIGN", "SCALE_FLOAT"], vars(records)),
        (["NOT_QUANTISED", "DITHER_1", "DITHER_2", "EXACT_ZERO", "RANDOM_COUNT"], vars(records)),
        (["QUICK_BITS", "TABLE_BYTES", "BLOCK_BYTES", "PAINTED_ROWS"], vars(jpeg_tasks)),
        (["STRIP", "LANES", "TILE_WIDTH", "TILE_HEIGHT", "THREADS", "SUMS"], globals()),
    ):
        numbers |= {name: among[name] for name in names if name.isupper()}
    for name, value in numbers.items():
        parts = (
            {f"{name}_{place}": one for place, one in enumerate(value)} if isinstance(value, tuple) else {name: value}
        )
        yield from (f"constexpr auto {key} = {one!r};" for key, one in parts.items())


def _records() -> Iterator[str]:
    for name, dtype in (("Region", records.REGION), ("RiceRegion", records.RICE_REGION), ("Tile", records.TILE)):
        yield f"{_struct(name, dtype)};"
    yield f"namespace jpeg {{ {_struct('Task', jpeg_tasks.TASK)}; }}"


def _struct(name: str, dtype: np.dtype[Any]) -> str:
    """A record of 8-byte numbers, arrays of those and further records, as a C++ type."""
    members = []
    for key in dtype.names or ():
        member = dtype[key]
        kind = _struct(key.capitalize(), member) if member.names else "double" if member.base.kind == "f" else "i64"
        members.append(f"{kind} {key}{''.join(f'[{length}]' for length in member.shape)};")
    return f"struct {name} {{ {' '.join(members)} }}"
