"""A dataset's description, as lines."""

from collections.abc import Mapping
from typing import Any

from gpudata import text

_MOST_FIELDS = 40


def field_table(described: Mapping[str, Any]) -> list[str]:
    fields = list(described["fields"].items())
    rows = [(name, field["kind"], field["dtype"], shape(field["shape"]), _remark(field)) for name, field in fields]
    lines = text.table([("field", "kind", "dtype", "shape", ""), *rows[:_MOST_FIELDS]], "<<<<<")
    return lines + [f"  and {len(rows) - _MOST_FIELDS:,} more, which --json lists"] * (len(rows) > _MOST_FIELDS)


def shape(lengths: Any) -> str:
    return "any" if lengths is None else "x".join("?" if n is None else str(n) for n in lengths) or "scalar"


def _remark(field: Mapping[str, Any]) -> str:
    return text.count(len(field["classes"]), "class") if field["classes"] else "encoded" * field["encoded"]
