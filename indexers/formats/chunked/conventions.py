"""What the attributes of the CF conventions make of stored values. Values and dtypes are those of xarray.

- `_FillValue` and `missing_value` name values that become NaN, so integers become floats.
- `scale_factor` and `add_offset` are applied in float32 if they are of that type, and else in float64.
- `_Unsigned` and `dtype` mark unsigned integers, booleans and time spans that were stored as something else.
- `units` such as "hours since 1900-01-01" give datetime64[ns] in UTC. Times in other calendars than the Gregorian, or
  in months or years, stay the numbers that are stored.

A *convention* is JSON that says which of these apply. It is empty where values are delivered as they are stored.
"""

import datetime
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from indexers.base.arena import Array

Convention = dict[str, Any]

ATTRIBUTES = (
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"),
    *("units", "calendar", "bounds", "dtype"),
)

_SECOND = 10**9
_UNITS = {"day": 86400 * _SECOND, "hour": 3600 * _SECOND, "minute": 60 * _SECOND, "second": _SECOND}
_UNITS |= {"millisecond": 10**6, "microsecond": 1000, "nanosecond": 1}
_UNITS |= {"d": _UNITS["day"], "h": _UNITS["hour"], "hr": _UNITS["hour"], "min": _UNITS["minute"], "sec": _SECOND}
_REFERENCE = re.compile(
    r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?))?)?"
    r"(?:[T ] *(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d{0,9}))?)?)?)?"
    r" *(?:Z|UTC|GMT|([+-]?)(\d\d?):?(\d\d)?)?"
)
_MIXED_CALENDARS = ("standard", "gregorian")  # which are Julian before the reform
_REFORM, _UNIX_EPOCH = datetime.date(1582, 10, 15), datetime.date(1970, 1, 1)
_MOST_SECONDS = 2**63 // _SECOND - 1


def convention_of(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> Convention:
    """What an array's attributes ask for. A ValueError if they cannot be followed."""
    if stored.kind not in "iuf":
        return {}
    found: Convention = {}
    dtype = stored.newbyteorder("=")
    missing = _numbers(attributes, "_FillValue")
    if kind := {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, str(attributes.get("_Unsigned")))):
        dtype = np.dtype(f"{kind}{dtype.itemsize}")
        found["view"], missing = dtype.str, missing.astype(dtype)
    gaps = [value for value in (*missing.tolist(), *_numbers(attributes, "missing_value").tolist()) if value == value]
    factors = {name: _numbers(attributes, name) for name in ("scale_factor", "add_offset") if name in attributes}
    if any(len(values) != 1 for values in factors.values()):
        raise ValueError("its scale_factor or add_offset is no single number")
    time = _time_of(attributes)
    if factors:
        found |= {name: [values.item(), values.dtype.str] for name, values in factors.items()}
        dtype = _scaled_dtype(dtype, [values.dtype for values in factors.values()], "add_offset" in factors)
    elif gaps and dtype.kind != "f" and not time:
        dtype = np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)
    found |= {"gaps": gaps} if gaps else {}
    found |= time or ({"delivered": "|b1"} if str(attributes.get("dtype")) == "bool" else {})
    return {"working": dtype.str, "delivered": dtype.str} | found if found else {}


def inherit_time_units(attributes: Mapping[str, dict[str, Any]]) -> None:
    """Give the arrays that hold the bounds of times those times' units. `attributes` goes by path."""
    for path, own in attributes.items():
        bounds = attributes.get(path[: path.rfind("/") + 1] + str(own.get("bounds")))
        if bounds is not None and " since " in str(own.get("units")):
            bounds |= {name: own[name] for name in ("units", "calendar") if name in own and name not in bounds}


def delivered(values: Array, convention: Convention) -> Array:
    """The values that stored ones stand for, in native byte order. The array that is given may be overwritten.

    A time that datetime64[ns] cannot hold is an OverflowError.
    """
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if not convention:
        return values
    values = values.view(convention.get("view", values.dtype)).astype(convention["working"], copy=False)
    is_gap = np.isin(values, convention["gaps"]) if "gaps" in convention else None
    if is_gap is not None:
        np.putmask(values, is_gap, np.nan if values.dtype.kind == "f" else 0)
    for name, operation in (("scale_factor", np.multiply), ("add_offset", np.add)):
        if name in convention:
            operation(values, np.array(*convention[name]), out=values)
    if "unit" in convention:
        values = _times(values, is_gap, convention)
    return values.astype(convention["delivered"], copy=False)


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """An attribute's numbers. Text counts as none."""
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _scaled_dtype(stored: np.dtype[Any], factors: list[np.dtype[Any]], has_offset: bool) -> np.dtype[Any]:
    is_single = all((dtype.kind, dtype.itemsize) == ("f", 4) for dtype in factors)
    needs_more = has_offset and (len(factors) == 1 or (stored.kind != "f" and stored.itemsize == 4))
    return np.dtype(np.float32 if is_single and not needs_more else np.float64)


def _time_of(attributes: Mapping[str, Any]) -> Convention:
    """The nanoseconds of a unit and of the epoch. It is empty for units and calendars that NumPy's times lack."""
    word, since, reference = str(attributes.get("units")).strip().partition(" since ")
    if (unit := _UNITS.get(word.strip().lower().removesuffix("s"))) is None:
        return {}
    if not since:
        span = re.fullmatch(r"timedelta64\[([mun]?s)\]", str(attributes.get("dtype")))
        return {"unit": unit, "epoch": 0, "delivered": f"<m8[{span[1]}]"} if span else {}
    calendar = str(attributes.get("calendar", "standard")).lower()
    if calendar in (*_MIXED_CALENDARS, "proleptic_gregorian") and (found := _REFERENCE.fullmatch(reference.strip())):
        with suppress(ValueError):
            return {"unit": unit, "epoch": _epoch(found, calendar in _MIXED_CALENDARS), "delivered": "<M8[ns]"}
    return {}


def _epoch(found: re.Match[str], may_be_julian: bool) -> int:
    """A reference time in nanoseconds since 1970."""
    date = datetime.date(*(int(number or 1) for number in found.groups()[:3]))
    days = (date - _UNIX_EPOCH).days
    if may_be_julian and date < _REFORM:
        century = (date.year - (date.month <= 2)) // 100
        days += century - century // 4 - 2
    hours, minutes, seconds, zone_hours, zone_minutes = (int(found[group] or 0) for group in (4, 5, 6, 9, 10))
    zone = (zone_hours * 60 + zone_minutes) * (-1 if found[8] == "-" else 1)
    seconds += ((days * 24 + hours) * 60 + minutes - zone) * 60
    return seconds * _SECOND + int((found[7] or "").ljust(9, "0"))


def _times(values: Array, is_gap: Array | None, convention: Convention) -> Array:
    """Counts of a unit as times. Seconds and nanoseconds are kept apart, since the epoch may lie far off."""
    unit, (epoch_seconds, epoch_ns) = convention["unit"], divmod(convention["epoch"], _SECOND)
    is_absent = np.isnan(values) if values.dtype.kind == "f" else values == -(2**63)
    is_absent = is_absent if is_gap is None else is_absent | is_gap
    values = np.where(is_absent, 0, values.astype(np.float64 if values.dtype.kind == "f" else np.int64))
    if (np.abs(values * (unit / _SECOND) + epoch_seconds)[~is_absent] >= _MOST_SECONDS).any():
        raise OverflowError("a time lies outside the years 1678 to 2261, or a span is longer than 292 years")
    if unit > _SECOND:
        values, unit = values * (unit // _SECOND), _SECOND
    units = np.full(values.shape, unit)
    while values.dtype.kind == "f" and (is_finer := (values % 1 != 0) & (units > 1)).any():
        values, units = np.where(is_finer, values * 1000, values), np.where(is_finer, units // 1000, units)
    seconds, rest = np.divmod(values.astype(np.int64), _SECOND // units)
    nanoseconds: Array = np.where(is_absent, -(2**63), (seconds + epoch_seconds) * _SECOND + rest * units + epoch_ns)
    return nanoseconds.view(f"{convention['delivered'][:3]}[ns]")
