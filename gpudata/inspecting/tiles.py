"""The pictures that show one sample: its images with their boxes and keypoints, its masks, and each of its views."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from gpudata import text
from gpudata.inspecting.overview import Moments, Overview
from gpudata.inspecting.painting import Colour, Scale, class_colour, painted, painted_mask, painted_objects
from gpudata.inspecting.samples import Shown, Stage, in_words, kind_of, middle_planes, planes, value_range
from gpudata.ops.base import Op, Trait, traits_of
from indexers.base.arena import Array

_MOST_PLANES, _MOST_CLASSES = 4, 8
_BYTES = Scale(0, 255)
_UNPAIRED, _FIRST_OF_PAIR, _SECOND_OF_PAIR = (255, 255, 255), (0, 230, 255), (255, 130, 0)


@dataclass(frozen=True)
class Box:
    edges: tuple[float, ...]  # x0, y0, x1, y1 in the tile's pixels
    label: str
    colour: Colour


@dataclass(frozen=True)
class Point:
    """A keypoint, in the tile's pixels. The two sides of a body have a colour each, so that a wrong flip shows."""

    x: float
    y: float
    colour: Colour


@dataclass(frozen=True)
class Tile:
    """One picture of a card, with its caption.

    picture: None for an image that is missing. scale, classes: what its colours mean, where that needs saying.
    """

    name: str
    picture: Image.Image | None
    caption: Sequence[str]
    scale: Scale | None = None
    classes: Sequence[tuple[str, Colour]] = ()
    boxes: Sequence[Box] = ()
    points: Sequence[Point] = ()


def tiles_of(shown: Shown, ops: Sequence[Op]) -> tuple[list[Tile], list[Tile]]:
    """The tiles of a sample before the ops, and those after them."""
    stored = shown.before
    before = _tiles(stored, stored, (), ())
    if shown.after is None:
        return before, []
    views, after = view_names(shown.after, ops), []
    for name in views:
        for number in range(count := len(shown.after.values[name])):
            for tile in _tiles(_view(shown.after, stored, name, number), stored, ops, before):
                title = f"{tile.caption[0]}, view {number} of {count}"
                after.append(replace(tile, caption=[title, *tile.caption[1:]]))
    return before, after + _tiles(without_views(shown.after, ops), stored, ops, before)


def view_names(stage: Stage, ops: Sequence[Op]) -> list[str]:
    """The fields whose first axis has the views of a picture."""
    made = {name for op in ops for name in op.view_ops}
    whole = (name for name, value in stage.values.items() if not isinstance(value, Overview))
    return [name for name in whole if name in made and stage.fields[name].frames]


def without_views(stage: Stage, ops: Sequence[Op]) -> Stage:
    """What a sample has besides its views, and the fields that follow into those."""
    views = view_names(stage, ops)
    names = [name for name in stage.fields if not any(f"{name}/".startswith(f"{view}/") for view in views)]
    return Stage({name: stage.values[name] for name in names}, {name: stage.fields[name] for name in names})


def _view(stage: Stage, stored: Stage, name: str, number: int) -> Stage:
    """One view as a sample of its own. Its boxes and labels come as padded values, so they get their fields back."""
    values, fields = {}, {}
    for own, field in stage.fields.items():
        if field.has_pixels and f"{own}/".startswith(f"{name}/") and not isinstance(stage.values[own], Overview):
            values[own] = stage.values[own][number]
            fields[own] = replace(field, frames=None, shape=(field.shape or ())[1:])
    for boxes, field in stored.fields.items():
        if (counts := stage.values.get(f"{name}/{boxes}_count")) is not None:
            labels = [label for label in field.labels if f"{name}/{label}" in stage.values]
            for inner in (boxes, *labels):
                values[f"{name}/{inner}"] = stage.values[f"{name}/{inner}"][number][: counts[number]]
                fields[f"{name}/{inner}"] = stored.fields[inner]
            fields[f"{name}/{boxes}"] = replace(field, of=name, labels=tuple(f"{name}/{label}" for label in labels))
    return Stage(values, fields)


def _tiles(stage: Stage, stored: Stage, ops: Sequence[Op], earlier: Sequence[Tile]) -> list[Tile]:
    tiles: list[Tile] = []
    for name in sorted(stage.fields, key=lambda name: stage.fields[name].kind == "mask"):
        field, value = stage.fields[name], stage.values.get(name)
        if field.has_pixels and value is None:
            tiles.append(Tile(name, None, [name, "missing"]))
        elif field.kind == "image":
            # A crop of one polarity is still signed, and brightness is not made so by subtracting its mean.
            source, makers = _history(name, stored, ops)
            signs = [tile.scale.signed for tile in earlier if tile.name == source and tile.scale]
            signed = any(signs) if signs and Trait.USERS_CODE not in traits_of(ops) else None
            tiles += _image_tiles(
                name, stage, _as_bytes(_planes(stage, name), stored.values.get(source), makers), signed
            )
        elif field.kind == "mask":
            images = [tile for tile in tiles if stage.fields[tile.name].kind == "image"]
            under = next((tile for tile in images if name == f"{tile.name}_valid"), next(iter(images), None))
            draw = _object_tiles if field.has_instances else _mask_tiles
            tiles += draw(name, stage, under.picture if under else None)
    return tiles


def _history(name: str, stored: Stage, ops: Sequence[Op]) -> tuple[str, list[Op]]:
    """The stored field that an image comes from, and the ops that it has been through."""
    makers: list[Op] = []
    for op in reversed(ops):
        if name in op.view_ops:
            makers[:0] = op.view_ops[name]
            images = (other for other, field in stored.fields.items() if field.kind == "image")
            name = getattr(op, "of", None) or next(images, name)
        elif name in (op.names or [name]):
            makers.insert(0, op)
    return name, makers


def _as_bytes(values: Array, source: Any, makers: Sequence[Op]) -> Array | None:
    """An 8-bit picture's planes from 0 to 255, with any Normalize undone. None for all else."""
    if values.dtype == np.uint8:
        return values
    if getattr(source, "dtype", None) != np.uint8:
        return None
    for op in reversed(makers):
        if (before := op.in_stored_units(values)) is None:
            return None
        values = before
    return values


def _image_tiles(name: str, stage: Stage, as_bytes: Array | None, signed: bool | None) -> Iterator[Tile]:
    field, value = stage.fields[name], stage.values[name]
    values = _planes(stage, name)
    # A picture's file gives a fourth channel where it is a band, such as near infrared. An array's is taken for alpha.
    is_array_of_bytes = as_bytes is not None and field.axes is not None and not field.encoded
    coloured = values.shape[1] in (3, 4) if is_array_of_bytes else values.shape[1] == 3 and not field.channels_first
    coloured |= values.shape[1] == 3 and field.encoded
    for words, part in _parts(values.shape, coloured):
        if as_bytes is not None and (coloured or as_bytes[part].max() > _MOST_CLASSES):  # a few levels would be black
            picture, scale = painted(as_bytes[part], _BYTES), None
        else:
            scale = Scale.fitted(values[part], False if coloured else signed)
            picture = painted(values[part], scale)
        caption = [_titled(name, stage) + words, f"{kind_of(value)}, {_range(stage, name, part)}"]
        size = value.size if isinstance(value, Overview) else values.shape[2:]
        zoom = np.divide(picture.size, size[::-1])
        boxes, points = list(_boxes(name, stage, zoom)), list(_points(name, stage, zoom))
        yield Tile(name, picture, caption, scale, boxes=boxes, points=points)


def _object_tiles(name: str, stage: Stage, under: Image.Image | None) -> Iterator[Tile]:
    masks = stage.values[name]
    boxes = next((boxes for boxes, field in stage.fields.items() if name in field.labels), None)
    colours = [_colour(_words(boxes, number, stage)) if boxes else class_colour(number) for number in range(len(masks))]
    caption = [name, f"{kind_of(masks)}, {text.count(len(masks), 'object')}"]
    yield Tile(name, painted_objects(masks, colours, under) if all(masks.shape[1:]) else None, caption)


def _mask_tiles(name: str, stage: Stage, under: Image.Image | None) -> Iterator[Tile]:
    values = _planes(stage, name)
    for words, part in _parts(values.shape, coloured=False):
        found = np.unique(values[part]).tolist()
        is_thinned = isinstance(stage.values[name], Overview)  # and so may lack some of its values
        held = _range(stage, name, part) if is_thinned else text.count(len(found), "value")
        caption = [_titled(name, stage) + words, f"{kind_of(stage.values[name])}, {held}"]
        classes = [(text.figure(value), class_colour(value)) for value in found if value][:_MOST_CLASSES]
        yield Tile(name, painted_mask(values[part][0], under), caption, classes=classes)


def _parts(shape: tuple[int, ...], coloured: bool) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Up to a few frames or channels, evenly spread: what to call each, and where it is among the planes."""
    frames, channels = shape[0], 1 if coloured else shape[1]
    for number in np.linspace(0, frames * channels - 1, min(frames * channels, _MOST_PLANES)).astype(int).tolist():
        frame, channel = divmod(number, channels)
        words = f", frame {frame} of {frames}" if frames > 1 else ""
        words += f", channel {channel} of {channels}" if channels > 1 else ""
        yield words, (frame, slice(3) if coloured else slice(channel, channel + 1))


def _titled(name: str, stage: Stage) -> str:
    axes = stage.fields[name].stored_axes
    depth = axes.lengths(stage.values[name].shape)[2]
    return f"{name}, plane {depth // 2} of {depth}" if axes.depth else name


def _planes(stage: Stage, name: str) -> Array:
    value = stage.values[name]
    return value.small if isinstance(value, Overview) else middle_planes(value, stage.fields[name])


def _range(stage: Stage, name: str, part: tuple[int, slice]) -> str:
    if isinstance(value := stage.values[name], Overview):
        return value_range(value.moments[part[0]].pooled(part[1]))
    return value_range(Moments.of(planes(value, stage.fields[name])[part].reshape(1, -1)))


def _boxes_on(image: str, stage: Stage) -> list[str]:
    first = next(name for name, field in stage.fields.items() if field.kind == "image")
    names = [name for name, field in stage.fields.items() if field.kind == "boxes" and (field.of or first) == image]
    return [name for name in names if stage.values[name] is not None]


def _labels_of(boxes: str, stage: Stage, kind: str) -> list[str]:
    return [label for label in stage.fields[boxes].labels if label in stage.fields and stage.fields[label].kind == kind]


def _boxes(image: str, stage: Stage, zoom: Array) -> Iterator[Box]:
    for name in _boxes_on(image, stage):
        for number, edges in enumerate(stage.values[name]):
            words = _words(name, number, stage)
            yield Box(tuple((edges * np.tile(zoom, 2)).tolist()), words, _colour(words))


def _words(boxes: str, number: int, stage: Stage) -> str:
    """What a box is called: by its class if that has a name, and else by all its labels."""
    labels = _labels_of(boxes, stage, "value")
    labels = [label for label in labels if stage.fields[label].classes] or labels
    return " ".join(_label(stage.values.get(label), number, stage, label) for label in labels)


def _colour(words: str) -> Colour:
    return class_colour(zlib.crc32(words.encode()) if words else 1)


def _points(image: str, stage: Stage, zoom: Array) -> Iterator[Point]:
    for name in (label for boxes in _boxes_on(image, stage) for label in _labels_of(boxes, stage, "keypoints")):
        colours: dict[int, Colour] = {}
        for first, second in stage.fields[name].flip_pairs:
            colours |= {first: _FIRST_OF_PAIR, second: _SECOND_OF_PAIR}
        for points in stage.values[name]:
            for number, (x, y, *visibility) in enumerate(points.tolist()):
                if all(visibility) and np.isfinite([x, y]).all():
                    yield Point(x * zoom[0], y * zoom[1], colours.get(number, _UNPAIRED))


def _label(entries: Any, number: int, stage: Stage, name: str) -> str:
    entries = [] if entries is None else np.atleast_1d(entries)
    return in_words(entries[number], stage.fields[name]).strip("'") if number < len(entries) else "?"
