"""What the cells of a column mean: whole numbers, floats, truth values, dates or text.

Numbers may have either decimal mark, and marks between thousands. Those with a leading zero or too many digits are
text, so that an id keeps its spelling. Dates become text in ISO 8601, and where dots divide them the day comes first.
Among numbers and dates, words such as "NA", "null" and "-" are empty cells.

All cells decide together, and nothing is guessed: a column that can be read in two ways is `Ambiguous`.
"""

import datetime
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from indexers.contract import TEXT

POINT, COMMA = ".", ","

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "?", "\\n", "nat", "\u2013", "\u2014"}
_TRUTHS = {"true": True, "false": False}
_SIGN, _SPACES = "[-+\u2212]?", "'\u2019\xa0\u202f\u2009"
_INTEGER = re.compile(rf"{_SIGN}(?:0|[1-9]\d{{0,19}})", re.ASCII)
_IDENTIFIER = re.compile(r"0\d+|\d{16,}", re.ASCII)  # a number would lose its zeros, or a float its last digits
_NUMBERS = {
    mark: re.compile(
        rf"{_SIGN}(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|[1-9]\d{{0,2}}(?: \d{{3}})+(?=[{mark}]))"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d{{1,3}})?|nan|inf|infinity)",
        re.ASCII | re.IGNORECASE,
    )
    for mark, group in ((POINT, COMMA), (COMMA, POINT))
}
_PLAIN = {
    mark: str.maketrans({mark: ".", "\u2212": "-"} | dict.fromkeys(f"{group}{_SPACES} "))
    for mark, group in ((POINT, COMMA), (COMMA, POINT))
}

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {word: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for word in (name, name[:3], name[:4])}
_CLOCK = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,6})0*)?)?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT|(?P<east>[-+]\d\d):?(?P<east_minutes>\d\d)?)?)?"
)
_DATES = [
    re.compile(date + _CLOCK, re.ASCII | re.IGNORECASE)
    for date in (
        r"(?P<year>[12]\d{3})(?P<dash>[-/.])(?P<month>\d\d?)(?P=dash)(?P<day>\d\d?)",
        r"(?P<day>\d\d?)(?P<dash>[-/.])(?P<month>\d\d?)(?P=dash)(?P<year>[12]\d{3}|(?<=/)\d\d)",
        r"(?:[a-z]+,? )?(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>[a-z]+)\.?[- ,]+(?P<year>(?:[12]\d)?\d\d)",
        r"(?:[a-z]+,? )?(?P<month>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>[12]\d{3})",
    )
]
_EITHER_ORDER = _DATES[1]

Meanings = tuple[np.dtype[Any], dict[str, Any]]  # the value of each cell that is not blank


class Ambiguous(Exception):
    """A column can be read in two ways, as one of its cells shows."""

    def __init__(self, cell: str, readings: str, advice: str) -> None:
        super().__init__(cell, readings, advice)
        self.cell, self.readings, self.advice = cell, readings, advice


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def filled(cells: Iterable[str]) -> list[str]:
    """The distinct cells, in order, without those that stand for no value among numbers."""
    return [cell for cell in dict.fromkeys(cells) if len(cell) > 4 or cell.lower() not in _BLANKS]


def decimal_marks(cells: Collection[str]) -> set[str]:
    """The decimal marks with which all these cells are numbers. Whole numbers go with both."""
    if all(map(_INTEGER.fullmatch, cells)):
        return {POINT, COMMA}
    if any(map(_IDENTIFIER.fullmatch, cells)):
        return set()
    return {mark for mark, pattern in _NUMBERS.items() if all(map(pattern.fullmatch, cells))}


def numbers(cells: Collection[str], marks: set[str]) -> Meanings | None:
    """The cells as numbers with one of these decimal marks, or None if they are too long for any dtype."""
    if len(marks) > 1 and (cell := next((one for one in cells if not marks.isdisjoint(one)), None)):
        readings = " or ".join(f"{float(cell.translate(_PLAIN[mark])):.15g}" for mark in (POINT, COMMA))
        raise Ambiguous(cell, readings, "Write the numbers with a decimal point and no marks between thousands")
    plain = "\n".join(cells).translate(_PLAIN[min(marks)]).split("\n")
    if not all(map(_INTEGER.fullmatch, plain)):
        return np.dtype(np.float64), dict(zip(cells, map(float, plain), strict=True))
    values = dict(zip(cells, map(int, plain), strict=True))
    least, most = min(values.values()), max(values.values())
    dtypes = (np.dtype(one) for one in (np.int64, np.uint64) if np.iinfo(one).min <= least <= most <= np.iinfo(one).max)
    return next(((dtype, values) for dtype in dtypes), None)


def truths(cells: Collection[str]) -> Meanings | None:
    if not all(cell.lower() in _TRUTHS for cell in cells):
        return None
    return np.dtype(bool), {cell: _TRUTHS[cell.lower()] for cell in cells}


def dates(cells: Collection[str]) -> Meanings | None:
    """The cells as ISO 8601 text, in UTC where they name a zone, if they all are dates."""
    found = []
    for cell in cells:
        if not (match := next(filter(None, (pattern.fullmatch(cell) for pattern in _DATES)), None)):
            return None
        found.append(match)
    readings = [_moments(found, month_first=False)]
    if any(match.re is _EITHER_ORDER and match["dash"] != "." for match in found):  # dots put the day first
        readings.append(_moments(found, month_first=True))
    if not (possible := list(filter(None, readings))):
        return None
    for cell, one, other in zip(cells, possible[0], possible[-1], strict=True):
        if one != other:
            raise Ambiguous(cell, f"{one:%d %B} or {other:%d %B}", f"Write the dates as {one:%Y-%m-%d}")
    has_clock = any(moment.time() != datetime.time() for moment in possible[0])
    texts = (moment.isoformat() if has_clock else moment.date().isoformat() for moment in possible[0])
    return TEXT, dict(zip(cells, texts, strict=True))


def _moments(found: list[re.Match[str]], month_first: bool) -> list[datetime.datetime] | None:
    try:
        return [_moment(match, month_first and match.re is _EITHER_ORDER) for match in found]
    except (ValueError, KeyError):
        return None


def _moment(match: re.Match[str], swapped: bool) -> datetime.datetime:
    year, month, day, hour, minute, second, part, half, east, east_minutes = match.group(
        "year", "month", "day", "hour", "minute", "second", "part", "half", "east", "east_minutes"
    )
    month, day = (day, month) if swapped else (month, day)
    moment = datetime.datetime(
        int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100,  # as POSIX has it
        int(month) if month.isdigit() else _MONTHS[month.lower()],
        int(day),
        int(hour or 0) if not half else int(hour) % 12 + 12 * (half.upper() == "PM"),
        int(minute or 0),
        int(second or 0),
        int((part or "").ljust(6, "0")),
    )
    if not east:
        return moment
    return moment - datetime.timedelta(hours=int(east), minutes=int(east[0] + (east_minutes or "0")))
