"""The sheet of `gpudata inspect --preview`: a card for each sample, with its pictures before and after the ops."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpudata import text
from gpudata.inspecting.painting import SIDE, Colour, Scale
from gpudata.inspecting.samples import Shown, Stage, in_words
from gpudata.inspecting.tiles import Tile, tiles_of, without_views
from gpudata.ops.base import Op
from gpudata.text import figure

_PAPER, _CARD, _EDGE, _INK, _FAINT = (236, 238, 241), (255, 255, 255), (200, 204, 210), (20, 24, 30), (95, 103, 115)
_GAP, _LINE, _ARROW, _BAR, _DOT = 10, 17, 30, 8, 3
_WIDTH, _MOST_ACROSS = 1760, 6
_LONGEST_VALUE = 24  # letters: longer values would crowd out the rest


def sheet(shown: Sequence[Shown], ops: Sequence[Op], title: str) -> Image.Image:
    """The whole preview.

    8-bit pictures are drawn as they are, with any `Normalize` undone, and the caption gives the true range. Other
    values get a `Scale` of their own on each tile. Masks lie over their image, and boxes are outlined with their
    labels. Of channels and frames, four at most are drawn. Row 0 is at the top, for FITS too.
    """
    if not shown:
        raise ValueError("there is no sample to draw")
    if not any(field.kind in ("image", "mask") for one in shown for field in (one.after or one.before).fields.values()):
        raise ValueError("there is no image to draw. Declare one, as in --field 'x=Image()' or with gd.Image")
    cards = [_card(one, ops) for one in shown]
    rows = [_side_by_side(row, _PAPER) for row in _rows(cards)]
    width = max(row.width for row in rows)
    heading = [_text(title, width, _INK, _PAPER), *(_text(repr(op), width, _FAINT, _PAPER) for op in ops)]
    return _stacked([_stacked(heading, _PAPER, gap=0), *rows], _PAPER, margin=_GAP)


def _rows(cards: list[Image.Image]) -> list[list[Image.Image]]:
    """The cards in as few rows as the width allows, equally full."""
    count = -(-len(cards) // max(_WIDTH // (max(card.width for card in cards) + _GAP), 1))
    across = -(-len(cards) // count)
    return [cards[first : first + across] for first in range(0, len(cards), across)]


def _card(shown: Shown, ops: Sequence[Op]) -> Image.Image:
    before, after = tiles_of(shown, ops)
    body = _stage(before, shown.before)
    if shown.after is not None:
        changed = _stage(after, without_views(shown.after, ops))
        if len(before + after) > _MOST_ACROSS:
            body = _stacked([body, _text("After the ops:", SIDE, _INK), changed], _CARD)
        else:
            body = _side_by_side([body, _arrow(), changed], _CARD)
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
        frame.paste(_with_objects(tile.picture, tile))
    legend = [_bar(tile.scale)] if tile.scale else [_swatches(tile.classes)] if tile.classes else []
    return _stacked([frame, *(_text(line, SIDE, _FAINT) for line in tile.caption), *legend], _CARD, gap=1)


def _with_objects(picture: Image.Image, tile: Tile) -> Image.Image:
    picture = picture.copy()
    pen, limits = ImageDraw.Draw(picture), np.tile(picture.size, 2) - 1
    if tile.scale:  # zero may be as white as the card
        pen.rectangle((0, 0, picture.width - 1, picture.height - 1), outline=_EDGE)
    taken = np.zeros((picture.height + _LINE, picture.width), bool)
    edges = [np.nan_to_num(box.edges).clip(0, limits).round().astype(int).tolist() for box in tile.boxes]
    for box, own in zip(tile.boxes, edges, strict=True):
        pen.rectangle(own, outline=box.colour, width=2)
    for box, (left, top, _, bottom) in zip(tile.boxes, edges, strict=True):
        if box.label:
            tag = _tag(box.label, box.colour)
            left, tops = max(min(left, picture.width - tag.width), 0), range(max(top - _LINE, 0), bottom + 1, _LINE)
            top = next((at for at in tops if not taken[at : at + _LINE, left : left + tag.width].any()), tops[0])
            taken[top : top + _LINE, left : left + tag.width] = True
            picture.paste(tag, (left, top))
    for point in tile.points:
        pen.ellipse((point.x - _DOT, point.y - _DOT, point.x + _DOT, point.y + _DOT), point.colour, _INK)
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
