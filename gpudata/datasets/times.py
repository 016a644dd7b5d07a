"""When samples were taken, from a header keyword, a field or the file name.

Times are datetime64 in UTC. Their unit is the microsecond, unless a field's times lie too close together for that.
"""

import datetime
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples, Trace
from gpudata.datasets.scalars import HEADER, scalars, value_name
from gpudata.datasets.selection import Selection
from indexers.base.arena import Array
from indexers.base.errors import DataError

Duration = str | float | datetime.timedelta | np.timedelta64
Moment = str | datetime.date | np.datetime64

_KEYWORDS = ("T_OBS", "DATE-OBS", "DATE_OBS", "DATE-AVG", "DATE-BEG", "T_REC")
_NAME_THE_TIME = 'Say where the time is with time=: a header keyword, a field, or "name" for the file name.'

_TIME = np.dtype("datetime64[us]")
_SECOND = 10**6
_MJD_OF_1970, _ORDINAL_OF_1970 = 40587, 719163
_DAY_COUNT = re.compile(r"(?<![a-z])(?P<modified>[bh]?m)?[bh]?jd(?:ate|obs|ref|start|end)?(?![a-z])", re.IGNORECASE)
_JD_OF_MJD_0 = 2400000.5
_TICKS_A_SECOND = {"us": 10**6, "ns": 10**9, "ps": 10**12, "fs": 10**15, "as": 10**18}
_MOST_TICKS, _LEAST_TICKS_A_STEP = 2**62 - 2**10, 1000  # so that the difference of two times fits in int64
_SECONDS_OF_1980, _SECONDS_OF_2100 = 315_532_800, 4_102_444_800
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ns|us|ms|s|min|m|h|d)\s*")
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


def times_of(dataset: Samples, source: str | None) -> Array:
    """Each sample's time, or NaT. `source` is a field, a keyword, "name" for file names, or None for `usual_times`."""
    indices = np.arange(len(dataset))
    if source is None:
        return usual_times(dataset, indices)
    if source != "name":
        return _times_in(dataset, _time_field(dataset, source), indices)
    places = dataset.places(indices)
    if places.times is not None and not places.whole_files:
        return places.times.copy()
    return _times_in_names(places.paths)


def usual_times(dataset: Samples, indices: Array) -> Array:
    """The times that an export has recorded, or else those in the usual keywords, the file's name or MJD-OBS."""
    places, times = dataset.places(indices), np.full(len(indices), "NaT", _TIME)
    if places.times is not None:
        return places.times.astype(_TIME)
    if not places.whole_files:  # a file's one time is not that of its many samples
        return times
    for keyword in (*_KEYWORDS, None, "MJD-OBS"):
        unknown = np.flatnonzero(np.isnat(times))
        if keyword is None:
            times[unknown] = _times_in_names(places.paths[unknown])
        elif unknown.size and dataset.field(HEADER + keyword) is not None:
            times[unknown] = _times_in(dataset, HEADER + keyword, indices[unknown])
    return times


def require_times(dataset: Samples, times: Array) -> None:
    if (unknown := np.flatnonzero(np.isnat(times))).size:
        raise no_time(dataset, unknown)


def no_time(dataset: Samples, indices: Array) -> DataError:
    """The error for samples that have no time."""
    more = f", nor for {len(indices) - 1:,} more" if len(indices) > 1 else ""
    origin = dataset.origin(int(indices[0]), None, Reading())
    return origin.error(f"no time was found for this sample{more}", _NAME_THE_TIME)


def as_seconds(value: Duration, option: str) -> float:
    """The length of a span such as "90s", "12h" or "1h30m", of a timedelta, or of a number of seconds."""
    seconds = float("nan")
    if isinstance(value, str):
        if value and not _SPAN.sub("", value):
            seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _SPAN.findall(value))
    elif isinstance(value, datetime.timedelta | np.timedelta64):
        seconds = float(np.timedelta64(value) / np.timedelta64(1, "s"))
    else:
        with suppress(TypeError):
            seconds = float(value)
    if not seconds >= 0:
        raise ValueError(f'{option} must be a span such as "90s", "12h" or "2d", a timedelta or seconds, not {value!r}')
    return seconds


def span_among(times: Array, seconds: float) -> np.timedelta64:
    """A span in the unit of some times."""
    unit: Any = np.datetime_data(times.dtype)[0]
    span: np.timedelta64 = np.timedelta64(round(min(seconds * _TICKS_A_SECOND[unit], _MOST_TICKS)), unit)
    return span


def seconds_in(spans: Array) -> Array:
    seconds: Array = spans.astype(np.int64) / _TICKS_A_SECOND[np.datetime_data(spans.dtype)[0]]
    return seconds


def in_one_unit(parts: Sequence[Array]) -> list[Array]:
    """Several arrays of times in the finest of their units that holds them all."""
    known = [times[~np.isnat(times)] for times in parts]
    largest = max(float(np.abs(seconds_in(times)).max(initial=0)) for times in known)
    units = {np.datetime_data(times.dtype)[0] for times in parts}
    fitting = [unit for unit, ticks in _TICKS_A_SECOND.items() if unit in units and largest * ticks < _MOST_TICKS]
    return [times.astype(f"datetime64[{fitting[-1] if fitting else 'us'}]") for times in parts]


def as_moment(value: Moment, option: str) -> np.datetime64:
    moment: np.datetime64 = _as_times([value])[0]
    if np.isnat(moment) or isinstance(value, int | float):
        raise ValueError(f'{option} takes times such as "2014-01-01" or "2014-01-01T12:00:00", not {value!r}')
    return moment


def comparable(left: str, right: str) -> tuple[Any, Any] | None:
    """Two texts as times that can be compared, or None unless both are times.

    One that names no time scale is on the other's. Beside a whole date, a year or a month stands for its first day.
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
    """Whether a text spells a date. Bare digits do not, since they might be any identifier."""
    return not text.strip().isdigit() and _is_date(text.strip())


def as_comparable(value: Any) -> np.datetime64 | None:
    """A datetime or the text of one as a datetime64, or None. A year or a month stands for its first day."""
    if isinstance(value, np.datetime64):
        return value
    if isinstance(value, datetime.date) or (isinstance(value, str) and _DATE_AND_TIME.fullmatch(value.strip())):
        moment: np.datetime64 = _as_times([value])[0]
        return None if np.isnat(moment) else moment
    if isinstance(value, str) and re.fullmatch(r"\d{4}([-./]\d\d)?|\d{4}-\d\d-\d\d([T ][\d:.]+)?", value):
        with suppress(ValueError):
            return np.datetime64(re.sub(r"^(\d{4})[./]", r"\1-", value))
    return None


def day_of_1970(stored_name: str) -> float | None:
    """The value that a field named like MJD-OBS or jd has on 1 January 1970. None for any other name."""
    found = _DAY_COUNT.search(stored_name.rpartition("/")[2])
    return None if found is None else _MJD_OF_1970 + (0 if found["modified"] else _JD_OF_MJD_0)


def _time_field(dataset: Samples, source: str) -> str:
    if not isinstance(source, str):
        raise TypeError(f'time= takes the name of one keyword or field, such as "DATE-OBS", not {source!r:.60}')
    name, field = value_name(dataset, source)
    if field.kind != "value":
        raise ValueError(f"time={source!r} names {field}, which holds no time")
    return name


def _times_in_names(paths: Array) -> Array:
    return _as_times([path.rpartition("/")[2] for path in paths])


def _times_in(dataset: Samples, name: str, indices: Array) -> Array:
    """The times in a field. What its values mean depends on what it is stored as, whatever it is called now."""
    values = scalars(dataset, [name], indices)[name]
    traces = list(dataset.trace(indices, name))
    found = [_stored_times([values[row] for row in trace.rows.tolist()], trace) for trace in traces]
    times, *found = in_one_unit([np.full(len(indices), "NaT", _TIME), *found])
    for trace, some in zip(traces, found, strict=True):
        times[trace.rows] = some
    return times


def _stored_times(values: list[Any], trace: Trace) -> Array:
    """The times that the values of a stored field mean, given its name and the header keywords beside it."""
    prefix, in_header, keyword = (trace.name or "").rpartition(HEADER)

    def beside(other: str) -> list[Any]:
        name = prefix + HEADER + other
        if not in_header or trace.dataset.field(name) is None:
            return [None] * len(values)
        return scalars(Selection(trace.dataset, [name]), [name], trace.indices)[name]

    if (day := day_of_1970(keyword)) is not None:
        values = [_days_as_seconds(value, day) for value in values]
    elif (counted := _counted_times(values, trace)) is not None:
        if _SECONDS_TO_TAI.keys().isdisjoint(beside("TIMESYS")):
            return counted
    elif keyword.startswith("DATE") and any(map(_is_date_alone, values)):  # old files keep the time of day apart
        values = [
            f"{value}T{clock.strip()}" if _is_date_alone(value) and isinstance(clock, str) else value
            for value, clock in zip(values, beside(keyword.replace("DATE", "TIME")), strict=True)
        ]
    if all(value is None or str(value).endswith(("TAI", "UTC", "Z")) for value in values):
        return _as_times(values)
    return _as_times(values, beside("TIMESYS"))


def _days_as_seconds(value: Any, day_of_1970: float) -> Any:
    with suppress(TypeError, ValueError):  # it is absent, or a date after all
        return (float(value) - day_of_1970) * 86400
    return value


def _counted_times(values: list[Any], trace: Trace) -> Array | None:
    """Numbers, datetime64 or timedelta64 as times in a unit that is fine enough. None for values of other kinds."""
    rows = [row for row, value in enumerate(values) if value is not None and value == value]  # nor NaN, nor NaT
    if not rows or not all(isinstance(values[row], int | float | np.number | np.datetime64) for row in rows):
        return None
    counts = np.array([values[row] for row in rows])
    if counts.dtype.kind in "mM":
        own = np.datetime_data(counts.dtype)[0]
        own = own if own in _TICKS_A_SECOND else "us"
        counts, ticks = counts.astype(f"{counts.dtype.kind}8[{own}]").astype(np.int64), _TICKS_A_SECOND[own]
    elif counts.dtype.kind in "iu" and all(_is_date(str(count)) for count in counts):
        return _as_times([str(value) for value in values])
    else:
        ticks = _ticks_a_second(counts)
    seconds = counts.astype(np.float64) / ticks
    plausible = np.abs(seconds) * _SECOND < _MOST_TICKS  # the rest are fill values
    if not plausible.any():
        raise trace.dataset.origin(int(trace.indices[rows[0]]), trace.name, Reading()).error(
            f"its time is {values[rows[0]]}, which is too large for seconds since 1970",
            'Declare its unit, as in gd.Value(dtype="datetime64[ns]").',
        )
    counts, largest = counts[plausible], np.abs(seconds[plausible]).max()
    steps = np.diff(np.unique(counts)) / ticks
    step = np.median(steps) if steps.size else math.inf
    fitting = [unit for unit, finer in _TICKS_A_SECOND.items() if largest * finer < _MOST_TICKS]
    unit = next((unit for unit in fitting if step * _TICKS_A_SECOND[unit] >= _LEAST_TICKS_A_STEP), fitting[-1])
    times = np.full(len(values), "NaT", f"datetime64[{unit}]")
    times[np.array(rows)[plausible]] = _rescaled(counts, ticks, _TICKS_A_SECOND[unit])
    return times


def _is_date(text: str) -> bool:
    found = _DATE_AND_TIME.fullmatch(text)
    return found is not None and _spelled(found)[0] is not None


def _ticks_a_second(counts: Array) -> int:
    """The unit of counts since 1970: seconds, unless only a smaller one puts them between 1980 and 2100."""
    least, most = float(counts.min()), float(counts.max())
    units = (10**3, 10**6, 10**9)
    return next((ticks for ticks in units if _SECONDS_OF_1980 <= least / ticks <= most / ticks < _SECONDS_OF_2100), 1)


def _rescaled(counts: Array, ticks: int, wanted: int) -> Array:
    if counts.dtype.kind == "f":
        return np.rint(counts.astype(np.float64) * (wanted / ticks)).astype(np.int64)
    return (
        counts.astype(np.int64) * (wanted // ticks) if wanted >= ticks else counts.astype(np.int64) // (ticks // wanted)
    )


def _is_date_alone(value: Any) -> bool:
    return isinstance(value, str) and len(value) == len("2011-03-26")


def _as_times(values: Sequence[Any], scales: Sequence[Any] | None = None) -> Array:
    """UTC times from text, seconds since 1970 or datetimes. Their scale is in the text, in `scales`, or UTC."""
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
    """The microseconds since 1970 on a calendar without leap seconds, and the scale if the value names one."""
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
    """What `_microseconds` gives for a match of `_DATE_AND_TIME`."""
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
    """TAI times as UTC, by the table that ships in pyerfa. Astropy's own conversion may download a newer one."""
    import erfa

    table = erfa.leap_seconds.get()
    table = table[table["year"] >= 1972]  # before then UTC drifted, by under 10 s in all
    leads = table["tai_utc"].astype(np.int64).astype("timedelta64[s]")
    starts = ((table["year"] - 1970) * 12 + table["month"] - 1).astype("datetime64[M]") + leads
    utc: Array = times - leads[(starts.astype(_TIME).searchsorted(times, "right") - 1).clip(0)]
    return utc
