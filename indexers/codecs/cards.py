"""FITS headers, read and edited. They go with images into exports of any format.

A card is parsed only when it is asked for, so that odd ones do no harm.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.limits import HEADER_BYTES
from indexers.contract import TEXT, Feature
from indexers.storage.files import File

CARD, BLOCK = 80, 2880
COPY_AGAIN = "Copy or download the file again."
OF_THE_STORAGE = r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|[PG]COUNT|GROUPS|BSCALE|BZERO|BLANK|CHECKSUM|DATASUM|INHERIT"

Value = str | bool | int | float | None

_STRING = re.compile(r"\s*'((?:[^']|'')*)")
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_REAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([DE][+-]?\d+)?|NAN|INF(INITY)?)", re.ASCII)
_TEXT_BYTES = bytes(range(32, 127))


def padded(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK


def _find_aligned(text: bytes, word: bytes, step: int, start: int = 0) -> Iterator[int]:
    while (at := text.find(word, start)) >= 0:
        if at % step == 0:
            yield at
        start = at - at % step + step


class Header:
    """A header that is only read. `cards` are its bytes before END, and `path` and `place` are for errors."""

    def __init__(self, cards: bytes, path: str, place: str | None) -> None:
        self.cards, self.path, self.place = cards, path, place
        self._keywords = (
            np.frombuffer(cards, np.uint8, len(cards) // CARD * CARD).reshape(-1, CARD)[:, :8].tobytes().upper()
        )

    @classmethod
    def read(cls, file: File, offset: int, place: str) -> "Header":
        """The header that starts at an offset of a file. A DataError is raised if it has no END card."""
        text = b""
        while more := file.read(offset + len(text), max(len(text), 4 * BLOCK)):
            text += more
            ends = _find_aligned(text, b"END", CARD, len(text) - len(more))
            end = next((at for at in ends if text[at + 3 : at + 4] in b" \0="), None)
            if any(text.startswith(b"XTENSION=", at) for at in range(BLOCK, len(text) if end is None else end, BLOCK)):
                break
            if end is not None:
                HEADER_BYTES.check(end, path=file.path, place=place)
                return cls(text[:end], file.path, place)
            if len(text[-BLOCK:].translate(None, _TEXT_BYTES)) > BLOCK // 4:  # these are pixels already
                break
            HEADER_BYTES.check(len(text), path=file.path, place=place)
        cause = "the header has no END card" + ("" if more else f": the file ends {len(text):,} bytes after its start")
        raise DataError(cause, path=file.path, place=place, advice=COPY_AGAIN)

    def error(self, cause: str, advice: str = COPY_AGAIN) -> DataError:
        return DataError(cause, path=self.path, place=self.place, advice=advice)

    def get(self, keyword: str, default: Value = None) -> Value:
        """The value of the first card that has this upper-case keyword and a value."""
        return next((value for value in self.values(keyword) if value is not None), default)

    def values(self, keyword: str) -> Iterator[Value]:
        word = keyword.encode("latin-1", "replace")
        for prefix in (word[:8], b"HIERARCH"):
            for place in _find_aligned(self._keywords, prefix, 8) if prefix in self._keywords else ():
                at = place // 8 * CARD
                name, equals, _ = self.cards[at : at + CARD].upper().partition(b"=")
                if equals and name.removeprefix(b"HIERARCH ").strip() == word:
                    yield self._value(at + len(name) + 1, at + CARD)

    def _value(self, start: int, end: int) -> Value:
        text = self.cards[start:end].decode("latin-1").replace("\0", " ")
        if quoted := _STRING.match(text):
            parts = [quoted[1].rstrip()]
            while parts[-1].endswith("&") and self.cards.startswith(b"CONTINUE", end):
                if not (quoted := _STRING.match(self.cards[end + 8 : end + CARD].decode("latin-1"))):
                    break
                parts[-1:], end = (parts[-1][:-1], quoted[1].rstrip()), end + CARD
            return "".join(parts).replace("''", "'").rstrip()
        text = text.partition("/")[0].strip()
        if text in ("T", "F"):
            return text == "T"
        compact = text.replace(" ", "").upper()
        if _INTEGER.fullmatch(compact):
            return int(compact)
        return float(compact.replace("D", "E")) if _REAL.fullmatch(compact) else text or None

    def integer(self, keyword: str, default: int | None = None, least: int = 0, most: int = 2**56) -> int:
        value = self.get(keyword, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self._unfit(keyword, value)
        return value

    def real(self, keyword: str, default: float) -> float:
        value = self.get(keyword, default)
        if not isinstance(value, int | float):
            raise self._unfit(keyword, value)
        return float(value)

    def text(self, keyword: str, default: str = "") -> str:
        return str(self.get(keyword, default)).strip().upper()

    def _unfit(self, keyword: str, value: Value) -> DataError:
        return self.error(f"the header has no {keyword}" if value is None else f"{keyword} cannot be {value!r}")

    def bitpix(self, keyword: str) -> int:
        if (value := self.integer(keyword, least=-64)) not in (8, 16, 32, 64, -32, -64):
            raise self._unfit(keyword, value)
        return value

    def shape(self, keyword: str) -> list[int]:
        """The lengths under NAXIS or ZNAXIS, in NumPy's order."""
        return [self.integer(f"{keyword}{axis}") for axis in range(self.integer(keyword, most=999), 0, -1)]


class Cards:
    """A header that can be edited. Cards that are not touched stay as they are, however odd.

    Each entry is a card with the CONTINUE cards that follow it.
    """

    def __init__(self, text: str = "") -> None:
        self.entries: list[str] = []
        for at in range(0, len(text), CARD):
            card = text[at : at + CARD].ljust(CARD)
            if card.startswith("END     "):
                break
            if card.startswith("CONTINUE") and self.entries:
                self.entries[-1] += card
            else:
                self.entries.append(card)

    def __str__(self) -> str:
        return "".join(self.entries) + "END".ljust(CARD)

    def get(self, keyword: str) -> Value:
        return Header("".join(self.entries).encode(), "", None).get(keyword)

    def number(self, keyword: str, default: float) -> float:
        """A keyword's value as a float. A ValueError is raised if the card holds something else."""
        value = self.get(keyword)
        return default if value is None else float(value)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for entry in self.entries if (match := re.fullmatch(pattern, _keyword(entry)))]

    def remove(self, pattern: str) -> None:
        compiled = re.compile(pattern)
        self.entries = [entry for entry in self.entries if not compiled.fullmatch(_keyword(entry))]

    def set(self, keyword: str, value: str | bool | int | float) -> None:
        """Give a keyword a value, in the place of its card and with its comment, or else at the end."""
        places = [place for place, entry in enumerate(self.entries) if _keyword(entry) == keyword]
        for place in places:
            comment = self.entries[place][:CARD].rpartition("'")[2].partition("/")[2].strip()
            self.entries[place] = _card(keyword, value, comment)
        if not places:
            self.entries.append(_card(keyword, value, ""))

    def inherit(self, entries: Iterable[str]) -> None:
        """Add the cards whose keywords are not here yet, and all commentary."""
        present = {_keyword(entry) for entry in self.entries} - {"COMMENT", "HISTORY"}
        self.entries += [entry for entry in entries if entry.strip() and _keyword(entry) not in present]


def _keyword(entry: str) -> str:
    return (entry.partition("=")[0] if entry.startswith("HIERARCH") else entry[:8]).rstrip().upper()


def _card(keyword: str, value: str | bool | int | float, comment: str) -> str:
    if isinstance(value, str):
        text = f"'{value:8}'".ljust(20)
    else:
        text = ("FT"[value] if isinstance(value, bool) else repr(value).upper()).rjust(20)
    return f"{keyword:8}= {text}{f' / {comment}' if comment else ''}"[:CARD].ljust(CARD)


def described(cards: Cards, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Cards:
    """A primary header for an array of this dtype and shape, followed by the `own_entries` of `cards`."""
    header, bits = Cards(), 8 * dtype.itemsize
    header.set("SIMPLE", True)
    header.set("BITPIX", -bits if dtype.kind == "f" else bits)
    header.set("NAXIS", len(shape))
    for axis, length in enumerate(reversed(shape), 1):
        header.set(f"NAXIS{axis}", length)
    add_scaling(header, dtype)
    header.entries += own_entries(cards)
    return header


def own_entries(cards: Cards) -> list[str]:
    """The entries that describe the image itself, without those that say how it was stored."""
    own = Cards(str(cards))
    own.remove(OF_THE_STORAGE)
    return own.entries


def zero_of(dtype: np.dtype[Any]) -> int:
    """The BZERO of a dtype. FITS has unsigned bytes and signed wider integers, and inverts the top bit of others."""
    return -128 if dtype == np.int8 else 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" and dtype != np.uint8 else 0


def add_scaling(header: Cards, dtype: np.dtype[Any]) -> None:
    if zero_of(dtype):
        header.set("BSCALE", 1)
        header.set("BZERO", zero_of(dtype))


def as_column(values: Sequence[Value]) -> tuple[Feature, Array]:
    """The feature and the column for a keyword's values. The column is dense if all are numbers, else of objects."""
    kinds = {type(value) for value in values if value is not None}
    dtype: np.dtype[Any] = TEXT if kinds == {str} else np.dtype(object)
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
