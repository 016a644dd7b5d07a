"""The grid that tiles lie on, and putting an output for each tile together into whole images."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.columns import Sample
from gpudata.datasets.excerpts import Excerpts, follow_header
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.headers import Headers
from gpudata.datasets.selection import Selection
from gpudata.datasets.streams import Drawn, Item, Stream
from gpudata.fields import Field, Image
from gpudata.runtime.tensors import to_numpy
from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.codecs import wcs
from indexers.contract import holds_pixels

_IN_ORDER = 'Give an output for every tile, from a loader that neither shards nor skips, and has no last_batch="drop".'


class Grid:
    """Tiles of `size`, `steps` apart, over images of `sizes`. They are numbered image by image, and row by row."""

    def __init__(self, sizes: Array, size: Array, steps: Array) -> None:
        self.sizes, self.size, self.steps = sizes, size, steps
        self._lasts = np.maximum(sizes - size, 0)
        self._counts = -(-self._lasts // steps) + 1
        self._firsts = np.append(0, self._counts.prod(axis=1).cumsum())

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def images(self, indices: int | Array) -> Any:
        return self._firsts.searchsorted(indices, "right") - 1

    def tiles(self, image: int) -> range:
        return range(*self._firsts[image : image + 2].tolist())

    def corners(self, indices: Array) -> Array:
        images = self.images(indices)
        places, rest = np.empty((len(indices), len(self.size)), np.int64), indices - self._firsts[images]
        for axis in reversed(range(len(self.size))):
            rest, places[:, axis] = np.divmod(rest, self._counts[images, axis])
        corners: Array = np.minimum(places * self.steps, self._lasts[images])
        return corners

    def starts(self, image: int) -> list[Array]:
        """Where the tiles of one image begin along each axis."""
        along = zip(self._counts[image], self.steps, self._lasts[image], strict=True)
        return [np.minimum(np.arange(count) * step, last) for count, step, last in along]


class Stitched(Stream):
    """Whole images from batches of outputs. Only the image that is being filled is held."""

    repeatable = False

    def __init__(
        self,
        tiles: Excerpts,
        of: str,
        grid: Grid,
        outputs: Iterable[Any],
        layout: str | None,
        watch: Callable[[], Callable[[slice, bool], None]],
    ) -> None:
        self._tiles, self._source, self._of, self._grid = tiles, tiles.base, of, grid
        self._outputs, self._layout, self._watch, self._is_spent = outputs, layout, watch, False
        self._begun: list[Iterator[Item]] = []

    @cached_property
    def first_items(self) -> list[Item]:  # type: ignore[override]
        run = self._run()
        first = next(run)
        self._begun = [chain(iter([first]), run)]
        return [first]

    def __iter__(self) -> Iterator[Sample]:
        return (item.content for item in self.items())  # nothing else has these arrays, so they need no copy

    def children(self) -> Sequence[Samples]:
        return [self._tiles]

    def identity(self) -> str:
        return fingerprint("stitched", self._tiles)

    def items(self) -> Iterator[Item]:
        if not self._begun:
            return self._run()
        del self.first_items  # or the first image would be held to the end
        return self._begun.pop()

    def view(self, items: Sequence[Item]) -> Samples:
        image, sides = items[0].content["data"], "DHW"[-len(self._grid.size) :]
        axes = sides.rjust(image.ndim, "C")
        if image.ndim > len(sides) and not self._source.fields[self._of].channels_first:
            axes = f"{sides}C".rjust(image.ndim, "T")
        shape = tuple(None if letter in sides else length for letter, length in zip(axes, image.shape, strict=True))
        return Selection(Drawn(items, {"data": Field("value", image.dtype, shape)}), {"data": Image(axes=axes)})

    def _run(self) -> Iterator[Item]:
        if self._is_spent:
            raise ValueError("these outputs are used up. Stitch new ones, or pass a list to go through them again")
        self._is_spent = isinstance(self._outputs, Iterator)
        outputs, headers = self._each_output(), Headers(self._source, [self._of])
        return (self._item(number, outputs, headers) for number in range(len(self._grid.sizes)))

    def _each_output(self) -> Iterator[Array]:
        """The output of each tile, with its sides last. A last batch may be padded."""
        done, total, check_order = 0, len(self._grid), self._watch()
        for batch in map(_on_host, self._outputs):
            if not done:
                shape, dtype, is_last = batch.shape, batch.dtype, self._has_channels_last(batch.shape[1:])
                sides = (shape[:-1] if is_last else shape)[-len(self._grid.size) :]
            check_order(slice(done, done + len(batch)), np.array_equal(sides, self._grid.size))
            if (batch.shape[1:], batch.dtype) != (shape[1:], dtype):
                cause = f"from tile {done:,} on the outputs are {batch.dtype} {batch.shape[1:]}, unlike the first"
                raise DataError(cause, advice=f"Make all {dtype} {shape[1:]}.")
            if done >= total or (done + len(batch) > total and len(batch) != shape[0]):
                raise DataError(f"there are more outputs than the {total:,} tiles", advice="Give one for each tile.")
            yield from (np.moveaxis(batch, -1, -1 - len(self._grid.size)) if is_last else batch)[: total - done]
            done += len(batch)
        if done < total:
            cause = f"the outputs end after {done:,} of {total:,} tiles"
            raise self._tiles.origin(done, self._of, Reading()).error(cause, _IN_ORDER)

    def _has_channels_last(self, shape: tuple[int, ...]) -> bool:
        """Whether an output's last axis is channels. Its sides are the axes that look most like a tile's."""
        size, field = self._grid.size, self._tiles.fields[self._of]
        tile = "x".join(map(str, size))
        if len(shape) < len(size):
            raise ValueError(f"an output of the shape {shape} is not an image of a {tile} tile. Give whole batches")
        if len(shape) == len(size) or self._layout is not None:
            return len(shape) > len(size) and self._layout == "NHWC"
        if shape == field.shape:
            return not field.channels_first
        scales = (np.array(shape[-len(size) :]) / size, np.array(shape[-len(size) - 1 : -1]) / size)
        first, last = ([bool((own == 1).all()), not np.ptp(own), bool(own[-1] == own[-2])] for own in scales)
        if first == last:
            raise ValueError(
                f"an output of the shape {shape} does not show which axes are those of a {tile} tile. "
                'Say where its channels are, with layout="NCHW" or "NHWC"'
            )
        return last > first

    def _item(self, number: int, outputs: Iterator[Array], headers: Headers) -> Item:
        from gpudata.datasets.blending import fill_in  # with numba

        grid, field, first = self._grid, self._source.fields[self._of], next(outputs)
        channels, size = first.shape[: -len(grid.size)], np.array(first.shape[-len(grid.size) :])
        starts, whole = [], []
        for own, length, new, old in zip(grid.starts(number), grid.sizes[number], size, grid.size, strict=True):
            if (np.append(own, length) * new % old).any():
                raise self._source.origin(number, self._of, Reading()).error(
                    f"tiles of {old} have outputs of {new}, so that some would begin or end within a pixel",
                    f"Make the image's size and the overlap multiples of {old // math.gcd(old, new)}.",
                )
            whole.append(int(length * new // old))
            starts.append(own * new // old)
        image = np.empty((*channels, *whole), first.dtype)
        fill_in(image, starts, chain([first], outputs))
        if number == len(grid.sizes) - 1:
            next(outputs, None)  # too many are an error before the last image counts as whole
        if channels[-1:] == (1,) and len(channels) > len(field.shape or ()) - len(whole):
            image = image.reshape(*channels[:-1], *whole)  # a layout or a model has added that axis
        elif channels and not field.channels_first:
            image = np.ascontiguousarray(np.moveaxis(image, -1 - len(whole), -1))
        index = np.array([number])
        places, cards = self._source.places(index), headers.read(index, Reading()).get(self._of)
        has_other_channels = math.prod(channels) != math.prod(field.channel_shape)
        if cards:
            cards[0].remove(wcs.STATISTICS)
        if cards and cards[0].entries and has_other_channels:  # a model's classes are not the source's frequencies
            wcs.keep_axes(cards[0], len(size))
        header = follow_header(cards[0], field, np.zeros_like(size), grid.size / size, image.shape) if cards else ""
        return Item(number, {"data": image}, places.paths[0] if places.whole_files else "", header)


def _on_host(batch: Any) -> Array:
    """A batch as a NumPy array. Half floats become float32, since blending would round them again and again."""
    if "bfloat16" in str(getattr(batch, "dtype", "")) and hasattr(batch, "detach"):
        batch = batch.float()
    array = np.asarray(None if isinstance(batch, tuple) else to_numpy(batch))  # a tuple is several heads' outputs
    if not array.ndim or not holds_pixels(array.dtype):
        raise TypeError(f'stitch takes batches of numbers, as in model(batch["data"]), not {batch!r:.60}')
    return array.astype(np.float32 if "float16" in array.dtype.name else array.dtype.newbyteorder("="), copy=False)
