"""The pictures that show one sample: its images with their boxes, and its masks."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from gpudata import text
from gpudata.inspecting.colouring import Colour, Scale, class_colour, painted, painted_mask
from gpudata.inspecting.moments import Moments
from gpudata.inspecting.overview import Overview
from gpudata.inspecting.showing import Shown, Stage, figure, in_words, kind_of, value_range
from gpudata.inspecting.tapping import planes
from gpudata.ops.base import Op, Trait, traits_of
from indexers.arena import Array

_MOST_PLANES, _MOST_CLASSES = 4, 8
_BYTES = Scale(0, 255)


@dataclass(frozen=True)
class Box:
    edges: tuple[float, ...]  # x0, y0, x1, y1 in the tile's pixels
    label: str
    colour: Colour


@dataclass(frozen=True)
class Tile:
    """picture: None for an image that is missing. scale, classes: what its colours mean, where that needs saying."""

    name: str
    picture: Image.Image | None
    caption: Sequence[str]
    scale: Scale | None = None
    classes: Sequence[tuple[str, Colour]] = ()
    boxes: Sequence[Box] = ()


def tiles_of(shown: Shown, ops: Sequence[Op]) -> tuple[list[Tile], list[Tile]]:
    """Before and after the ops."""
    before = _tiles(shown.before, shown.before, (), ())
    return before, [] if shown.after is None else _tiles(shown.after, shown.before, ops, before)


def _tiles(stage: Stage, stored: Stage, ops: Sequence[Op], earlier: Sequence[Tile]) -> list[Tile]:
    tiles: list[Tile] = []
    for name in sorted(stage.fields, key=lambda name: stage.fields[name].kind == "mask"):
        field, value = stage.fields[name], stage.values.get(name)
        if field.has_pixels and value is None:
            tiles.append(Tile(name, None, [name, "missing"]))
        elif field.kind == "image":
            # A crop of one polarity is still signed, and brightness is not made so by subtracting its mean.
            signs = [tile.scale.signed for tile in earlier if tile.name == name and tile.scale]
            signed = any(signs) if signs and Trait.USERS_CODE not in traits_of(ops) else None
            tiles += _image_tiles(name, stage, _as_bytes(name, stage, stored, ops), signed)
        elif field.kind == "mask":
            images = [tile for tile in tiles if stage.fields[tile.name].kind == "image"]
            under = next((tile for tile in images if name == f"{tile.name}_valid"), next(iter(images), None))
            tiles += _mask_tiles(name, stage, under.picture if under else None)
    return tiles


def _as_bytes(name: str, stage: Stage, stored: Stage, ops: Sequence[Op]) -> Array | None:
    """An 8-bit picture's planes from 0 to 255, with any Normalize undone. None for all else."""
    values = _planes(stage, name)
    if values.dtype == np.uint8:
        return values
    if getattr(stored.values.get(name), "dtype", None) != np.uint8:
        return None
    for op in reversed([op for op in ops if name in (op.names or [name])]):
        if (before := op.in_stored_units(values)) is None:
            return None
        values = before
    return values


def _image_tiles(name: str, stage: Stage, as_bytes: Array | None, signed: bool | None) -> Iterator[Tile]:
    field, value = stage.fields[name], stage.values[name]
    values = _planes(stage, name)
    coloured = values.shape[1] in (3, 4) and (field.encoded or (as_bytes is not None and field.axes is not None))
    coloured |= values.shape[1] == 3 and field.axes == "HWC"
    for words, part in _parts(values.shape, coloured):
        if as_bytes is not None and (coloured or as_bytes[part].max() > _MOST_CLASSES):  # a few levels would be black
            picture, scale = painted(as_bytes[part], _BYTES), None
        else:
            scale = Scale.fitted(values[part], False if coloured else signed)
            picture = painted(values[part], scale)
        caption = [name + words, f"{kind_of(value)}, {_range(stage, name, part)}"]
        size = value.size if isinstance(value, Overview) else values.shape[2:]
        yield Tile(name, picture, caption, scale, boxes=list(_boxes(name, stage, picture.size, size)))


def _mask_tiles(name: str, stage: Stage, under: Image.Image | None) -> Iterator[Tile]:
    values = _planes(stage, name)
    for words, part in _parts(values.shape, coloured=False):
        found = np.unique(values[part]).tolist()
        is_thinned = isinstance(stage.values[name], Overview)  # and so may lack some of its values
        held = _range(stage, name, part) if is_thinned else text.count(len(found), "value")
        caption = [name + words, f"{kind_of(stage.values[name])}, {held}"]
        classes = [(figure(value), class_colour(value)) for value in found if value][:_MOST_CLASSES]
        yield Tile(name, painted_mask(values[part][0], under), caption, classes=classes)


def _parts(shape: tuple[int, ...], coloured: bool) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Up to a few frames or channels, evenly spread: what to call each, and where it is among the planes."""
    frames, channels = shape[0], 1 if coloured else shape[1]
    for number in np.linspace(0, frames * channels - 1, min(frames * channels, _MOST_PLANES)).astype(int).tolist():
        frame, channel = divmod(number, channels)
        words = f", frame {frame} of {frames}" * (frames > 1) + f", channel {channel} of {channels}" * (channels > 1)
        yield words, (frame, slice(3) if coloured else slice(channel, channel + 1))


def _planes(stage: Stage, name: str) -> Array:
    value = stage.values[name]
    return value.small if isinstance(value, Overview) else planes(value, stage.fields[name])


def _range(stage: Stage, name: str, part: tuple[int, slice]) -> str:
    if isinstance(value := stage.values[name], Overview):
        return value_range(value.moments[part[0]].pooled(part[1]))
    return value_range(Moments.of(_planes(stage, name)[part].reshape(1, -1)))


def _boxes(image: str, stage: Stage, size: tuple[int, int], shape: tuple[int, ...]) -> Iterator[Box]:
    first = next(name for name, field in stage.fields.items() if field.kind == "image")
    zoom = np.tile(np.divide(size, shape[::-1]), 2)
    for name, field in stage.fields.items():
        if field.kind == "boxes" and (field.of or first) == image and stage.values[name] is not None:
            labels = {label: stage.values.get(label) for label in field.labels}
            for number, edges in enumerate(stage.values[name]):
                words = " ".join(_label(entries, number, stage, label) for label, entries in labels.items())
                box = Box(tuple((edges * zoom).tolist()), words, class_colour(1))
                yield replace(box, colour=class_colour(zlib.crc32(words.encode()))) if words else box


def _label(entries: Any, number: int, stage: Stage, name: str) -> str:
    entries = [] if entries is None else np.atleast_1d(entries)
    return in_words(entries[number], stage.fields[name]).strip("'") if number < len(entries) else "?"
