"""`gd.tiles`: each image or volume as a grid of tiles, which a model can take one batch at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.columns import Columns, HeldRegions, cropped, depths_of
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.excerpts import Excerpts, fill_option, fills_of, holds, image_sizes, lengths, with_all_planes
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.stitching import Grid, Stitched
from gpudata.datasets.streams import Stream
from indexers.base.arena import Arena, Array
from indexers.base.errors import suggestion
from indexers.base.limits import PIXELS
from indexers.contract import Pixels, Rasters, Stored
from indexers.formats.catalogs import groups

_NEAR = 32  # batches; threads make them side by side, so those of one pass may come this far out of order


def tiles(
    dataset: Dataset,
    size: int | Sequence[int],
    *,
    overlap: int | Sequence[int] = 0,
    of: str | None = None,
    fill: float = 0,
    mask_fill: float = 0,
) -> "Tiles":
    """A dataset of tiles of one size that cover each image or volume, row by row. Its `stitch` joins outputs up again.

    The last tile of a row or column ends at the image's edge, so it may overlap by more. A tile has the other fields of
    its image, which may not be boxes or masks of objects. A split keeps the tiles of an image together.

    When tiles are read in order, each image is decoded once, and stays in memory until the next is reached. Shuffled
    tiles are read as crops, and so are those of an image that is larger than GPUDATA_MAX_PIXELS.

    size, overlap: in pixels, as one number or one for each side. Two on a volume give tiles with all its planes.
    of: the image that those are measured in; by default the first. Other images are cut at the same places, also if
        their resolution differs.
    fill, mask_fill: the value past the edge of an image that is smaller than a tile, and of such a mask.
    """
    sizes = image_sizes(dataset, "gd.tiles")
    of = next(iter(sizes)) if of is None else of
    if of not in sizes:
        raise ValueError(f"of={of!r} names no image. {suggestion(of, sizes)}")
    sides = sizes[of].shape[1]
    own = lengths(size, sides, "size", 1)
    overlaps = lengths(overlap, len(own), "overlap", 0)
    own, overlaps = with_all_planes(own, of, sizes[of]), np.pad(overlaps, (sides - len(overlaps), 0))
    if (overlaps >= own).any():
        raise ValueError(f"overlap must be less than the size, which {overlap!r} is not for {size!r}")
    grid, fills = Grid(sizes[of], own, own - overlaps), fills_of(dataset, fill, mask_fill)
    for name, found in sizes.items():
        _check_ratio(dataset, name, found, of, grid)
        if not holds((field := dataset.fields[name]).dtype, fills[name]) and (grid.sizes < own).any():
            raise ValueError(f"{name!r} is {field}, which cannot hold {fill_option(field)}={fills[name]}")
    return Tiles(dataset, of, grid, {name: found[0] for name, found in sizes.items()}, fills)


def _check_ratio(dataset: Dataset, name: str, sizes: Array, of: str, grid: Grid) -> None:
    """Raise unless a field's size is a fixed multiple of the grid's, and each tile begins and ends at its pixels."""
    if (sides := sizes.shape[1]) > len(grid.size):
        raise ValueError(f"{name!r} is a volume and {of!r} is not. Measure the tiles in the volume: of={name!r}")
    measured = grid.sizes[:, -sides:]
    if (odd := np.flatnonzero((sizes * measured[0] != measured * sizes[0]).any(axis=1))).size:
        found, other = ("x".join(map(str, some[odd[0]])) for some in (sizes, measured))
        raise dataset.origin(int(odd[0]), name, Reading()).error(
            f"{name!r} is {found} and {of!r} is {other}, which is not their ratio in the first sample",
            "Leave the sample out, or make tiles of each image apart.",
        )
    units = measured[0] // np.gcd(measured[0], sizes[0])
    if (grid.size[-sides:] % units).any() or (grid.steps[-sides:] % units).any():
        raise ValueError(f"{name!r} is coarser than {of!r}, so size and overlap must be multiples of {units.max()}")


class Tiles(Excerpts):
    """The dataset that `gd.tiles` returns. `stitch` puts a model's outputs for its tiles together."""

    def __init__(
        self, base: Dataset, of: str, grid: Grid, first_sizes: Mapping[str, Array], fills: Mapping[str, float]
    ) -> None:
        self._of, self._grid, self._first_sizes, self._visits = of, grid, first_sizes, _Visits(base, grid)
        super().__init__(base, {name: self._scaled(name, grid.size) for name in first_sizes}, fills)

    def __len__(self) -> int:
        return len(self._grid)

    def stitch(self, outputs: Iterable[Any], *, layout: str | None = None) -> Stream:
        """A stream of whole images, in the field "data", made from an output for each tile.

        One image is held at a time. Floats are blended where tiles overlap, and a tile weighs most in its middle.
        Where tiles agree the value is exact, NaN included. Half floats become float32. Integers may be classes, so
        each comes from the tile whose middle is nearest.

        An image keeps the name and header of its source, with the WCS rescaled to the outputs. Its channels lie where
        the source has its own. If their count differs, the WCS loses the axes that described them, such as frequency.

        outputs: batches of NumPy, CuPy, torch, JAX or TensorFlow, or one array with all tiles. They must be in order,
            so the loader may not shuffle, shard, crop, or flip or turn at random. They may have any channels, and be
            larger or smaller than tiles unless the loader pads. A stream made from a generator can be used once.
        layout: "NCHW" or "NHWC", where the outputs' shape leaves in doubt which axis has the channels.
        """
        if layout not in (None, "NCHW", "NHWC"):
            raise ValueError(f'layout must be "NCHW" or "NHWC", not {layout!r}')
        batches = [outputs] if hasattr(outputs, "shape") else outputs
        return Stitched(self, self._of, self._grid, batches, layout, self._visits.watch)

    def identity(self) -> str:
        return fingerprint("tiles", self.base, self._of, self._grid.size, self._grid.steps, self._fills)

    def _in_base(self, indices: int | Array) -> Any:
        return self._grid.images(indices)

    def _corners(self, name: str, indices: Array) -> Array:
        return self._scaled(name, self._grid.corners(indices))

    def _scaled(self, name: str, lengths: Array) -> Array:
        """Lengths in the pixels of the grid, converted to those of an image field."""
        own = self._first_sizes[name]
        scaled: Array = lengths[..., -len(own) :] * own // self._grid.sizes[0, -len(own) :]
        return scaled

    def _read_base(self, indices: Array, owners: Array, names: Sequence[str], reading: Reading) -> Columns:
        columns = self.base.read(owners, names, reading)
        kept = None
        if self._sizes.keys() & names:
            kept = self._visits.samples(indices, owners.tolist(), reading)
        return {
            name: _KeptPixels(column, name, kept) if kept and self._is_kept(name, column, len(kept)) else column
            for name, column in columns.items()
        }

    def _is_kept(self, name: str, column: Any, count: int) -> bool:
        """Whether a column of `count` samples has images that are small enough to be decoded whole.

        Any picture that cannot be read in parts is within the limit, so a larger image can be read tile by tile.
        """
        if not isinstance(column, Pixels):
            return False
        planes = 1 if self.base.fields[name].encoded else column.channels
        return int(column.sizes.prod(axis=1).sum()) * planes <= count * PIXELS.value


class _KeptSample:
    """The images of one sample, each decoded whole when it is first asked for."""

    def __init__(self, dataset: Samples, index: int) -> None:
        self._dataset, self._index, self._lock = dataset, index, threading.Lock()
        self._rasters: dict[str, Rasters] = {}

    def rasters(self, name: str) -> tuple[Rasters, int]:
        """A field's rows, and the bytes that this call has read for them."""
        with self._lock:
            if name in self._rasters:
                return self._rasters[name], 0
            reading = Reading()
            pixels = self._dataset.read(np.array([self._index]), [name], reading)[name]
            regions = np.hstack((np.zeros_like(pixels.sizes), pixels.sizes))
            table, memory = np.empty_like(regions), [reading.arena]
            for stored in pixels.read(np.arange(len(regions)), regions, reading.arena):
                decoded = stored.decode(reading.arena)
                table[stored.picks], memory = decoded.table, [*memory, decoded.memory]
                reading.nbytes += stored.nbytes
            self._rasters[name] = Rasters(table, memory)
            return self._rasters[name], reading.nbytes


class _KeptPixels(Pixels):
    """A column that stands in for an unread one, and takes its regions from whole decoded images."""

    def __init__(self, column: Pixels, name: str, samples: Sequence[_KeptSample]) -> None:
        self.dtype, self.channels, self.sizes, self.depths = column.dtype, column.channels, column.sizes, column.depths
        self._name, self._samples = name, samples
        self._firsts = np.append(0, depths_of(column).reshape(len(samples), -1).sum(axis=1).cumsum())

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        found: list[Stored] = []
        for number, picks in groups(self._firsts.searchsorted(rows, "right") - 1):
            whole, nbytes = self._samples[number].rasters(self._name)
            table = cropped(whole.table[rows[picks] - self._firsts[number]], regions[picks], self.dtype.itemsize)
            found.append(HeldRegions(picks, Rasters(table, whole.memory), nbytes))
        return found


class _Visits:
    """A record of the order in which tiles are read, and the images that are kept for tiles that come in order."""

    def __init__(self, dataset: Samples, grid: Grid) -> None:
        self._dataset, self._grid, self._lock = dataset, grid, threading.Lock()
        self._kept: dict[int, tuple[_KeptSample, set[int]]] = {}  # with the tiles that are still to come
        self._last, self._runs, self._jumps = -_NEAR - 1, 0, 0  # reads that were surely in order, and surely not
        self._reads, self._was_read = 0, np.zeros(len(grid), bool)
        self._moved_by: str | None = None  # of the last pass in order
        self._padded_by: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Visits, (self._dataset, self._grid)

    def samples(self, indices: Array, owners: list[int], reading: Reading) -> list[_KeptSample] | None:
        """Note a read, and return the kept sample of each owner. None for tiles out of order, which are crops."""
        steps, first = np.diff(indices), int(indices[0])
        is_run = bool((steps == 1).all())
        with self._lock:
            in_order = is_run and (len(indices) > 1 or 0 < first - self._last <= _NEAR)
            if in_order or (is_run and not (reading.moved_by or reading.padded_by)):
                self._moved_by, self._padded_by = reading.moved_by, reading.padded_by
            if len(indices) > 1:
                onward = steps[indices[:-1] < len(self._grid) - 1]  # padding may follow the last tile
                self._runs += bool((onward == 1).all())
                self._jumps += bool((onward < 0).any())
            else:
                self._runs += first == 0
                self._jumps += _NEAR < first < self._last - _NEAR
            self._last, self._reads, self._was_read[indices] = first, self._reads + 1, True
            if not in_order and not self._kept.keys() >= set(owners):
                return None
            for owner, (_, to_come) in list(self._kept.items()):
                own = self._grid.tiles(owner)
                distance = max(own.start - first, first - own.stop)
                if owner not in owners and (not to_come or distance > _NEAR * len(indices)):
                    del self._kept[owner]
            for owner in owners:
                if owner not in self._kept:
                    self._kept[owner] = _KeptSample(self._dataset, owner), set(self._grid.tiles(owner))
                self._kept[owner][1].difference_update(indices.tolist())
            return [self._kept[owner][0] for owner in owners]

    def watch(self) -> Callable[[slice, bool], None]:
        """A check for `stitch`, which raises if the reads from now on show tiles shuffled, left out or moved.

        It takes the numbers of some tiles, and whether their outputs have the size of a tile.
        """
        reads, runs, jumps = self._reads, self._runs, self._jumps

        def check(numbers: slice, have_tile_size: bool) -> None:
            if self._runs == runs and self._jumps > (jumps if runs else 0):
                raise ValueError("stitch takes the tiles in order, but these were shuffled. Leave out shuffle=True")
            if self._reads > reads and not self._was_read[numbers].all():
                raise ValueError(
                    "stitch takes every tile in order, but some were passed over. Load them without shard= or "
                    "shuffle=True. To share the work, give each rank the tiles of other images"
                )
            if self._moved_by:
                raise ValueError(
                    f"stitch puts each output where its tile was cut, but {self._moved_by} moves or crops the tiles. "
                    "Leave it out of the loader that predicts"
                )
            if self._padded_by and not have_tile_size:
                raise ValueError(
                    f"{self._padded_by} adds a margin to the tiles, and the outputs do not have a tile's size. "
                    "Cut the margin off the outputs, or leave that op out of the loader that predicts"
                )

        return check
