"""Header values and header text, as the image has them: without what compressing it added."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.columns import Feature
from indexers.fits.header import CARD, Header, Value
from indexers.fits.series import FitsSeries

# A compressed image keeps its own cards under other names.
_RENAMED = re.compile(r"BITPIX|NAXIS\d*")
OF_THE_TABLE = re.compile(
    r"XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|TFIELDS|THEAP|T(TYPE|FORM|UNIT)\d+|CHECKSUM|DATASUM|"
    r"Z(IMAGE|CMPTYPE|BITPIX|NAXIS\d*|TILE\d+|NAME\d+|VAL\d+|MASKCMP|QUANTIZ|DITHER0|SIMPLE|TENSION|EXTEND|BLOCKED|"
    r"PCOUNT|GCOUNT|HECKSUM|DATASUM|BLANK|SCALE|ZERO)"
)


def _image_header(series: FitsSeries, number: int) -> Header:
    entry = series.entries[number]
    with series.files.open(number) as file:
        cards = file.read(int(entry["header_offset"]), int(entry["header_nbytes"]))
    return Header(cards, file.path, series.place(number))


def header_value(series: FitsSeries, number: int, keyword: str) -> Value:
    """From the image's header, else from the primary's."""
    if not series.present[number]:
        return None
    form = series.form(number)
    own_keyword = f"Z{keyword}" if form["encoding"] and _RENAMED.fullmatch(keyword) else keyword
    value = _image_header(series, number).get(own_keyword)
    if value is None and form["hdu"] > 0:
        with series.files.open(number) as file:
            return Header.read(file, 0, "HDU 0").get(keyword)
    return value


def header_text(series: FitsSeries, number: int) -> str:
    """Cards of 80 characters with END, as `astropy.io.fits.Header.fromstring` takes them."""
    header = _image_header(series, number)
    text = re.sub("[^ -~]", "?", header.cards.decode("latin-1").replace("\0", " "))
    cards = [text[at : at + CARD] for at in range(0, len(text), CARD)]
    form = series.form(number)
    if form["encoding"]:
        sizes = ["BITPIX", "NAXIS", *(f"NAXIS{axis + 1}" for axis in range(form["ndim"]))]
        values = {name: header.get(f"Z{name}") for name in sizes} | {"PCOUNT": 0, "GCOUNT": 1}
        if form["has_blank"] and header.get("BLANK") is None:
            values["BLANK"] = int(series.entries["blank"][number])
        own = [card for card in cards if not OF_THE_TABLE.fullmatch(card[:8].rstrip())]
        own = [card for card in own if not card.startswith("EXTNAME = 'COMPRESSED_IMAGE'")]
        cards = ["XTENSION= 'IMAGE   '", *(f"{name:8}= {value!s:>20}" for name, value in values.items()), *own]
    return "".join(card.ljust(CARD) for card in (*cards, "END"))


def as_column(values: Sequence[Value]) -> tuple[Feature, Array]:
    """A feature for one value a file, and the values: dense if they are all numbers, else as objects."""
    kinds = {type(value) for value in values if value is not None}
    dtype: np.dtype[Any] = np.dtype(object)
    if kinds == {bool}:
        dtype = np.dtype(bool)
    elif kinds == {int} and all(abs(value) < 2**63 for value in values if isinstance(value, int)):
        dtype = np.dtype(np.int64)
    elif kinds <= {int, float}:
        dtype = np.dtype(np.float64)
    if dtype.hasobject or None not in values:
        return Feature("value", dtype, ()), np.array(values, dtype)
    scalars = [None if value is None else np.array(value, dtype) for value in values]
    return Feature("value", dtype, ()), np.fromiter(scalars, object, len(scalars))
