"""The columns of a pandas DataFrame, with the values that the same table has in a file."""

import sys
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.gaps import with_gaps
from indexers.formats.columnar.rows import distinct_names


def is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def columns_of(frame: Any) -> dict[str, Array | list[Any]]:
    """Each column by its name as text, after the levels of the index that have names of their own."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [*(frame.index.get_level_values(name).to_series() for name in levels), *(one for _, one in frame.items())]
    names = ("/".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in (*levels, *frame.columns))
    return dict(zip(distinct_names(names), map(_values, series), strict=True))


def _values(series: Any) -> Array | list[Any]:
    """Whatever pandas takes for missing is a gap or None, and times with a zone are in UTC."""
    if hasattr(series.dtype, "categories"):
        return _values(series.astype(object))
    if getattr(series.dtype, "tz", None) is not None:
        series = series.dt.tz_convert(None)
    missing, dtype = series.isna().to_numpy(), getattr(series.dtype, "numpy_dtype", series.dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind in "OU":
        return [None if lacks else value for value, lacks in zip(series.tolist(), missing.tolist(), strict=True)]
    is_numpy = isinstance(series.dtype, np.dtype)
    return with_gaps(
        series.to_numpy() if is_numpy else series.to_numpy(dtype, na_value=np.zeros((), dtype)[()]), missing
    )
