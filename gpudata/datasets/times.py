"""When samples were taken, from a header keyword, a field or the file name. Times are datetime64[us] in UTC."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.scalars import HEADER, scalars, value_name
from indexers.arena import Array
from indexers.errors import DataError

Duration = str | float | datetime.timedelta | np.timedelta64
Moment = str | datetime.date | np.datetime64

KEYWORDS = ("T_OBS", "DATE-OBS", "DATE_OBS", "DATE-AVG", "DATE-BEG", "T_REC")
NAME_THE_TIME = 'Say where the time is with time=: a header keyword, a field, or "name" for the file name.'

_TIME = np.dtype("datetime64[us]")
_SECOND = 10**6
_MJD_OF_1970, _ORDINAL_OF_1970 = 40587, 719163
_UNIT_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h|d)\s*")
_SECONDS_TO_TAI = {"TAI": 0, "TT": -32.184, "GPS": 19}
_MONTH = re.compile(r"((?:19|20)\d\d)(?:[-./](0[1-9]|1[0-2]))?")
_DATE_AND_TIME = re.compile(
    r"""(?<!\d) (?P<year>(?:19|20)\d\d) (?P<dash>[-._/]?) (?P<month>0[1-9]|1[0-2]) (?P=dash) (?P<day>[0-3]\d)
    (?: [-T_.\ ]? (?P<hour>[01]\d|2[0-3]) (?P<colon>[-:_.]?) (?P<minute>[0-5]\d)
        (?: (?P=colon) (?P<second> (?<=:)[0-6]\d\.\d+ | [0-6]\d ) )?  # in "000300.193.fits", 193 is no fraction
    )? (?!\d|T\d)
    (?: [_\ ]? (?P<scale>TAI|UTC|Z)(?![a-z]) | (?P<offset>[-+]\d\d:\d\d) )?""",
    re.VERBOSE | re.IGNORECASE,
)


def as_duration(value: Duration, option: str) -> np.timedelta64:
    """From "90s", "12h" or "1h30m", a timedelta, or a number of seconds."""
    seconds = float("nan")
    if isinstance(value, str):
        if value and not _SPAN.sub("", value):
            seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _SPAN.findall(value))
    elif isinstance(value, datetime.timedelta | np.timedelta64):
        seconds = float(np.timedelta64(value) / np.timedelta64(1, "s"))
    else:
        seconds = float(value)
    if not seconds >= 0:
        raise ValueError(f'{option} must be a span such as "90s", "12h" or "2d", a timedelta or seconds, not {value!r}')
    return np.timedelta64(round(min(seconds * _SECOND, 2**61)), "us")


def as_moment(value: Moment, option: str) -> np.datetime64:
    moment: np.datetime64 = _as_times([value])[0]
    if np.isnat(moment) or isinstance(value, int | float):
        raise ValueError(f'{option} takes times such as "2014-01-01" or "2014-01-01T12:00:00", not {value!r}')
    return moment


def comparable(left: str, right: str) -> tuple[Any, Any] | None:
    """Two spelled times as numbers, or None unless both are times. One that names no scale is on the other's.

    Beside a whole date, a year or a month stands for its first day.
    """
    if not (is_time(left) or is_time(right)):
        return None
    texts = [f"{part[1]}-{part[2] or '01'}-01" if (part := _MONTH.fullmatch(text)) else text for text in (left, right)]
    if not all(map(is_time, texts)):
        return None
    (first, first_scale), (second, second_scale) = map(_microseconds, texts)
    if first_scale and second_scale and first_scale != second_scale:
        first, second = _as_times(texts).tolist()
    return first, second


def is_time(text: str) -> bool:
    """Bare digits might be any identifier."""
    found = _DATE_AND_TIME.fullmatch(text.strip())
    return found is not None and not text.strip().isdigit() and _spelled(found)[0] is not None


def times_of(dataset: Dataset, source: str | None) -> Array:
    """Each sample's time, or NaT. By default from the first of KEYWORDS that its header has, else from its name."""
    indices = np.arange(len(dataset))
    if source not in (None, "name"):
        return _stored_times(dataset, [_time_field(dataset, source)], indices)
    times = np.full(len(indices), "NaT", _TIME)
    places = dataset.places(indices)
    if source is None and not places.whole_files:  # a file's one time is not that of its many samples
        return times
    if source is None:
        times = _stored_times(dataset, [HEADER + keyword for keyword in KEYWORDS], indices)
    unknown = np.isnat(times)
    times[unknown] = _as_times([path.rpartition("/")[2] for path in places.paths[unknown]])
    return times


def require_times(dataset: Dataset, times: Array) -> None:
    if (unknown := np.flatnonzero(np.isnat(times))).size:
        raise no_time(dataset, unknown)


def no_time(dataset: Dataset, indices: Array) -> DataError:
    more = f", nor for {len(indices) - 1:,} more" if len(indices) > 1 else ""
    origin = dataset.origin(int(indices[0]), None, Reading())
    return origin.error(f"no time was found for this sample{more}", NAME_THE_TIME)


def _time_field(dataset: Dataset, source: str) -> str:
    name, field = value_name(dataset, source)
    if field.kind != "value":
        raise ValueError(f"time={source!r} names {field}, which holds no time")
    return name


def _stored_times(dataset: Dataset, names: Sequence[str], indices: Array) -> Array:
    """From the first of `names` that holds a time, sample by sample."""
    times = np.full(len(indices), "NaT", _TIME)
    for name in names:
        unknown = np.flatnonzero(np.isnat(times))
        if not unknown.size or dataset.field(name) is None:
            continue
        times[unknown] = _times_in(dataset, name, indices[unknown])
    return times


def _times_in(dataset: Dataset, name: str, indices: Array) -> Array:
    prefix, in_header, keyword = name.rpartition(HEADER)

    def column(name: str) -> list[Any]:
        return scalars(dataset, [name], indices)[name]

    values = column(name)
    if not in_header:
        return _as_times(values)
    if keyword.startswith("MJD"):
        values = [(value - _MJD_OF_1970) * 86400 if isinstance(value, int | float) else None for value in values]
    elif keyword.startswith("DATE") and any(map(_is_date_alone, values)):  # old files keep the time of day apart
        clocks = column(prefix + HEADER + keyword.replace("DATE", "TIME"))
        values = [
            f"{value}T{clock.strip()}" if _is_date_alone(value) and isinstance(clock, str) else value
            for value, clock in zip(values, clocks, strict=True)
        ]
    if all(value is None or str(value).endswith(("TAI", "UTC", "Z")) for value in values):
        return _as_times(values)
    return _as_times(values, column(f"{prefix}{HEADER}TIMESYS"))


def _is_date_alone(value: Any) -> bool:
    return isinstance(value, str) and len(value) == len("2011-03-26")


def _as_times(values: Sequence[Any], scales: Sequence[Any] | None = None) -> Array:
    """Text, seconds since 1970 or datetimes, on the scale that the text or else `scales` names; by default UTC."""
    microseconds, on_tai = [], []
    nat = np.iinfo(np.int64).min
    for value, default_scale in zip(values, scales or [None] * len(values), strict=True):
        count, scale = _microseconds(value)
        shift = None if count is None else _SECONDS_TO_TAI.get(scale or default_scale)
        microseconds.append(nat if count is None else count + round((shift or 0) * _SECOND))
        on_tai.append(shift is not None)
    times, tai = np.array(microseconds, np.int64).view(_TIME), np.array(on_tai, bool)
    if tai.any():
        times[tai] = _tai_to_utc(times[tai])
    return times


def _microseconds(value: Any) -> tuple[int | None, str | None]:
    """Since 1970 on a calendar without leap seconds, and the scale if the value names one."""
    if isinstance(value, str):
        found = _DATE_AND_TIME.search(value)
        return (None, None) if found is None else _spelled(found)
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return round(value.timestamp() * _SECOND), "UTC"
    if isinstance(value, datetime.date | np.datetime64):
        return int(np.array(value, _TIME).view(np.int64)), "UTC"
    if isinstance(value, int | float | np.floating) and abs(float(value)) < 2**61 / _SECOND:
        return round(float(value) * _SECOND), None
    return None, None


def _spelled(found: re.Match[str]) -> tuple[int | None, str | None]:
    year, _, month, day, hour, _, minute, second, scale, offset = found.groups()
    try:
        days = datetime.date(int(year), int(month), int(day)).toordinal() - _ORDINAL_OF_1970
    except ValueError:
        return None, None
    minutes = days * 1440 + int(hour or 0) * 60 + int(minute or 0)
    if offset:
        minutes -= int(offset[:3]) * 60 + int(offset[0] + offset[4:])
    return minutes * 60 * _SECOND + round(float(second or 0) * _SECOND), "UTC" if offset else scale and scale.upper()


def _tai_to_utc(times: Array) -> Array:
    """By the table that ships in pyerfa. Astropy's own conversion may download a newer one."""
    import erfa

    table = erfa.leap_seconds.get()
    table = table[table["year"] >= 1972]  # before then UTC drifted, by under 10 s in all
    leads = table["tai_utc"].astype(np.int64).astype("timedelta64[s]")
    starts = ((table["year"] - 1970) * 12 + table["month"] - 1).astype("datetime64[M]") + leads
    utc: Array = times - leads[(starts.astype(_TIME).searchsorted(times, "right") - 1).clip(0)]
    return utc
