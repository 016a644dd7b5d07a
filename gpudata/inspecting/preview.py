"""The sheet of `gpudata inspect --preview`: a card for each sample, with its pictures before and after the ops."""

import colorsys
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpudata import text
from gpudata.inspecting.overview import Moments, Overview
from gpudata.inspecting.samples import Shown, Stage, figure, in_words, kind_of, middle_planes, planes, value_range
from gpudata.ops.base import Op, Trait, traits_of
from indexers.base.arena import Array

Colour = tuple[int, int, int]

SIDE = 256  # of the square that a picture is fitted into
NAN_COLOUR = (250, 200, 0)  # on neither scale

_GREYS = ((0, 0, 0), (255, 255, 255))
_BLUE_TO_RED = ((8, 48, 120), (70, 140, 205), (247, 247, 247), (225, 100, 75), (125, 0, 25))
_TAILS = (0.2, 99.8)  # percentiles, so that a few hot pixels do not set the scale
_SIGNED_SHARE = 0.1  # of the stronger sign's reach, which the weaker must have; noise around a dark level has less
_MOST_VALUES = 2**18  # to take percentiles of
_GOLDEN = 0.61803398875
_MASK_OPACITY = 0.65
_IGNORED = (-1, 255)  # what masks use for "no class"

_MOST_PLANES, _MOST_CLASSES = 4, 8

_PAPER, _CARD, _EDGE, _INK, _FAINT = (236, 238, 241), (255, 255, 255), (200, 204, 210), (20, 24, 30), (95, 103, 115)
_GAP, _LINE, _ARROW, _BAR = 10, 17, 30, 8
_WIDTH, _MOST_ACROSS = 1760, 6
_LONGEST_VALUE = 24  # letters: longer values would crowd out the rest

# From planes of numbers to small pictures.


@dataclass(frozen=True)
class Scale:
    """Values from `low` to `high` as greys, or if they are signed from blue over white at zero to red."""

    low: float
    high: float
    signed: bool = False

    @classmethod
    def fitted(cls, values: Array, signed: bool | None = None) -> "Scale":
        """A scale that suits these values. With `signed=None`, they also decide whether it is signed."""
        finite = values[np.isfinite(values)]
        if not finite.size:
            return cls(0, 1)
        some = finite[:: finite.size // _MOST_VALUES | 1].astype(np.float64)
        low, high = np.percentile(some, _TAILS).tolist()
        if low == high:  # sparse, or constant
            low, high = float(finite.min()), float(finite.max())
        reach = max(-low, high)
        if low < 0 and (min(-low, high) >= _SIGNED_SHARE * reach if signed is None else signed):
            return cls(-reach, reach, True)
        return cls(low, high) if low < high else cls(min(low, 0), max(high, 0) if high else 1)

    def levels(self, values: Array) -> Array:
        """The values as levels from 0 to 255, with NaN at 0."""
        with np.errstate(over="ignore", invalid="ignore"):
            shares = (values.astype(np.result_type(values.dtype, np.float32)) - self.low) / (self.high - self.low)
        levels: Array = (np.nan_to_num(shares.clip(0, 1)) * 255 + 0.5).astype(np.uint8)
        return levels

    def colours(self) -> Array:
        """The colour of each level, as uint8 (256, 3)."""
        stops = np.array(_BLUE_TO_RED if self.signed else _GREYS)
        places = np.linspace(0, 255, len(stops))
        return np.column_stack([np.interp(range(256), places, part) for part in stops.T]).round().astype(np.uint8)


def fitted_size(height: int, width: int) -> tuple[int, int]:
    """The size at which a picture is drawn, as Pillow's (width, height)."""
    zoom = SIDE / max(height, width)
    return max(round(width * zoom), 1), max(round(height * zoom), 1)


def painted(channels: Array, scale: Scale) -> Image.Image:
    """One plane in the scale's colours, or three as red, green and blue. Even a single NaN shows."""
    size = fitted_size(*channels.shape[1:])
    way = Image.Resampling.NEAREST if max(channels.shape[1:]) <= SIDE else Image.Resampling.BOX
    levels = np.dstack([np.asarray(Image.fromarray(scale.levels(plane)).resize(size, way)) for plane in channels])
    pixels = scale.colours()[levels[..., 0]] if len(channels) == 1 else levels
    if channels.dtype.kind not in "biu" and (gaps := np.isnan(channels).any(0)).any():
        pixels[np.asarray(Image.fromarray(gaps.astype(np.float32)).resize(size, way)) > 0] = NAN_COLOUR
    return Image.fromarray(pixels)


def painted_mask(plane: Array, under: Image.Image | None) -> Image.Image:
    """Each class in its colour, over a grey copy of the picture where that has the same outline. Class 0 is clear."""
    width, height = size = fitted_size(*plane.shape)
    rows, columns = (
        ((np.arange(n) + 0.5) * old / n).astype(int) for n, old in zip(size[::-1], plane.shape, strict=True)
    )
    small = plane[rows[:, np.newaxis], columns]
    values, places = np.unique(small, return_inverse=True)
    colours = np.array([class_colour(value) for value in values.tolist()])[places.reshape(height, width)]
    if under is None or np.abs(np.subtract(under.size, size)).max() > 2:
        grey, opacity = np.zeros((height, width)), 1.0
    else:
        grey, opacity = 0.7 * np.asarray(under.convert("L").resize(size)), _MASK_OPACITY
    weights = opacity * (small != 0)[..., np.newaxis]
    return Image.fromarray((weights * colours + (1 - weights) * grey[..., np.newaxis]).astype(np.uint8))


def class_colour(value: float) -> Colour:
    """The colour of a class. Neighbouring numbers get distant hues."""
    if not np.isfinite(value):
        return NAN_COLOUR
    if value in _IGNORED:
        return 225, 225, 225
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.73 + value * _GOLDEN) % 1, 0.75, 1))
    return red, green, blue


# The pictures that show one sample: its images with their boxes, and its masks.


_BYTES = Scale(0, 255)


@dataclass(frozen=True)
class Box:
    edges: tuple[float, ...]  # x0, y0, x1, y1 in the tile's pixels
    label: str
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


def tiles_of(shown: Shown, ops: Sequence[Op]) -> tuple[list[Tile], list[Tile]]:
    """The tiles of a sample before the ops, and those after them."""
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
        yield Tile(name, picture, caption, scale, boxes=list(_boxes(name, stage, picture.size, size)))


def _mask_tiles(name: str, stage: Stage, under: Image.Image | None) -> Iterator[Tile]:
    values = _planes(stage, name)
    for words, part in _parts(values.shape, coloured=False):
        found = np.unique(values[part]).tolist()
        is_thinned = isinstance(stage.values[name], Overview)  # and so may lack some of its values
        held = _range(stage, name, part) if is_thinned else text.count(len(found), "value")
        caption = [_titled(name, stage) + words, f"{kind_of(stage.values[name])}, {held}"]
        classes = [(figure(value), class_colour(value)) for value in found if value][:_MOST_CLASSES]
        yield Tile(name, painted_mask(values[part][0], under), caption, classes=classes)


def _parts(shape: tuple[int, ...], coloured: bool) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Up to a few frames or channels, evenly spread: what to call each, and where it is among the planes."""
    frames, channels = shape[0], 1 if coloured else shape[1]
    for number in np.linspace(0, frames * channels - 1, min(frames * channels, _MOST_PLANES)).astype(int).tolist():
        frame, channel = divmod(number, channels)
        words = (f", frame {frame} of {frames}" if frames > 1 else "") + (
            f", channel {channel} of {channels}" if channels > 1 else ""
        )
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


# The sheet of `gpudata inspect --preview`: a card for each sample, with its tiles before and after the ops.


def sheet(shown: Sequence[Shown], ops: Sequence[Op], title: str) -> Image.Image:
    if not shown:
        raise ValueError("there is no sample to draw")
    if not any(field.has_pixels for one in shown for field in (one.after or one.before).fields.values()):
        raise ValueError("there is no image to draw. Declare one, as in --field 'x=Image()' or with gd.Image")
    cards = [_card(one, ops) for one in shown]
    rows = [_side_by_side(row, _PAPER) for row in _rows(cards)]
    width = max(row.width for row in rows)
    heading = [_text(title, width, _INK, _PAPER), *(_text(repr(op), width, _FAINT, _PAPER) for op in ops)]
    return _stacked([_stacked(heading, _PAPER, gap=0), *rows], _PAPER, margin=_GAP)


def _rows(cards: list[Image.Image]) -> list[list[Image.Image]]:
    """The tiles in as few rows as the width allows, equally full."""
    count = -(-len(cards) // max(_WIDTH // (max(card.width for card in cards) + _GAP), 1))
    across = -(-len(cards) // count)
    return [cards[first : first + across] for first in range(0, len(cards), across)]


def _card(shown: Shown, ops: Sequence[Op]) -> Image.Image:
    before, after = tiles_of(shown, ops)
    body = _stage(before, shown.before)
    if shown.after is not None and len(before + after) > _MOST_ACROSS:
        body = _stacked([body, _text("After the ops:", SIDE, _INK), _stage(after, shown.after)], _CARD)
    elif shown.after is not None:
        body = _side_by_side([body, _arrow(), _stage(after, shown.after)], _CARD)
    path, place = shown.origin
    title = ", ".join(filter(None, (f"#{shown.index}  {os.path.basename(path or '')}", place)))
    return _stacked([_text(title, body.width, _INK), body], _CARD, gap=4, margin=_GAP)


def _stage(tiles: list[Tile], stage: Stage) -> Image.Image:
    """The tiles, over a line with the sample's short values, labels first."""
    height = max((tile.picture.height for tile in tiles if tile.picture), default=_LINE)
    drawn = [_tile(tile, height) for tile in tiles] or [_text("no image", SIDE, _FAINT)]
    rows = [_side_by_side(drawn[at : at + _MOST_ACROSS], _CARD) for at in range(0, len(drawn), _MOST_ACROSS)]
    on_boxes = {label for field in stage.fields.values() for label in field.labels}
    names = [name for name, field in stage.fields.items() if field.kind == "value" and name not in on_boxes]
    words = {name: in_words(stage.values[name], stage.fields[name]) for name in names}
    words = {name: value for name, value in words.items() if "label" in name or len(value) <= _LONGEST_VALUE}
    line = "   ".join(f"{name}: {words[name]}" for name in sorted(words, key=lambda name: "label" not in name))
    return _stacked(rows + ([_text(line, rows[0].width, _INK, from_end=True)] if line else []), _CARD, gap=2)


def _tile(tile: Tile, height: int) -> Image.Image:
    frame = Image.new("RGB", (SIDE, height), _CARD)
    if tile.picture is not None:
        frame.paste(_with_boxes(tile.picture, tile))
    legend = [_bar(tile.scale)] if tile.scale else [_swatches(tile.classes)] if tile.classes else []
    return _stacked([frame, *(_text(line, SIDE, _FAINT) for line in tile.caption), *legend], _CARD, gap=1)


def _with_boxes(picture: Image.Image, tile: Tile) -> Image.Image:
    picture = picture.copy()
    pen, limits = ImageDraw.Draw(picture), np.tile(picture.size, 2) - 1
    if tile.scale:  # zero may be as white as the card
        pen.rectangle((0, 0, picture.width - 1, picture.height - 1), outline=_EDGE)
    taken = np.zeros((picture.height + _LINE, picture.width), bool)
    for box in tile.boxes:
        left, top, right, bottom = np.nan_to_num(box.edges).clip(0, limits).round().astype(int).tolist()
        pen.rectangle((left, top, right, bottom), outline=box.colour, width=2)
        if box.label:
            tag = _tag(box.label, box.colour)
            left, tops = max(min(left, picture.width - tag.width), 0), range(max(top - _LINE, 0), bottom + 1, _LINE)
            top = next((at for at in tops if not taken[at : at + _LINE, left : left + tag.width].any()), tops[0])
            taken[top : top + _LINE, left : left + tag.width] = True
            picture.paste(tag, (left, top))
    return picture


def _tag(words: str, colour: Colour) -> Image.Image:
    words = f" {_fitted(words, SIDE // 2)} "
    return _text(words, int(_font().getlength(words)) + 1, _INK, colour)


def _bar(scale: Scale) -> Image.Image:
    bar = Image.new("RGB", (SIDE, _LINE + 2), _CARD)
    pen, low, high = ImageDraw.Draw(bar), figure(scale.low), figure(scale.high)
    left, right = int(_font().getlength(low)) + 5, SIDE - int(_font().getlength(high)) - 5
    bar.paste(Image.fromarray(scale.colours()[np.newaxis]).resize((right - left, _BAR)), (left, 7))
    pen.rectangle((left, 6, right - 1, 7 + _BAR), outline=_EDGE)
    pen.text((0, 3), low, _FAINT, _font())
    pen.text((right + 4, 3), high, _FAINT, _font())
    return bar


def _swatches(classes: Sequence[tuple[str, Colour]]) -> Image.Image:
    tags = _side_by_side([_tag(value, colour) for value, colour in classes], _CARD, gap=2)
    return tags.crop((0, 0, min(tags.width, SIDE), _LINE))


def _arrow() -> Image.Image:
    arrow = Image.new("RGB", (_ARROW, 2 * _ARROW), _CARD)
    ImageDraw.Draw(arrow).polygon([(8, 36), (22, 47), (8, 58)], _FAINT)
    return arrow


def _text(line: str, width: int, ink: Colour, paper: Colour = _CARD, from_end: bool = False) -> Image.Image:
    strip = Image.new("RGB", (width, _LINE), paper)
    ImageDraw.Draw(strip).text((0, 1), _fitted(line, width, from_end), ink, _font())
    return strip


def _fitted(line: str, width: int, from_end: bool = False) -> str:
    """One line of plain letters, shortened in its middle. Pillow's own font has few beyond ASCII."""
    line = text.shorten(line, width).encode("ascii", "backslashreplace").decode()
    short = line
    while len(short) > 4 and (length := _font().getlength(short)) > width:
        most = max(min(int(len(short) * width / length), len(short) - 1), 4)
        short = f"{line[: most - 2]}.." if from_end else text.shorten(line, most)
    return short


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)


def _side_by_side(parts: Sequence[Image.Image], paper: Colour, gap: int = _GAP) -> Image.Image:
    lefts = np.cumsum([0, *(part.width + gap for part in parts)]).tolist()
    whole = Image.new("RGB", (lefts[-1] - gap, max(part.height for part in parts)), paper)
    for part, left in zip(parts, lefts, strict=False):
        whole.paste(part, (left, 0))
    return whole


def _stacked(parts: Sequence[Image.Image], paper: Colour, gap: int = _GAP, margin: int = 0) -> Image.Image:
    tops = np.cumsum([margin, *(part.height + gap for part in parts)]).tolist()
    whole = Image.new("RGB", (max(part.width for part in parts) + 2 * margin, tops[-1] - gap + margin), paper)
    for part, top in zip(parts, tops, strict=False):
        whole.paste(part, (margin, top))
    return whole
