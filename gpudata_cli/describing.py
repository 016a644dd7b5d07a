"""A dataset's description, as lines."""

from collections.abc import Mapping
from typing import Any

from gpudata_cli import console

_MOST_FIELDS = 40


def summary(described: Mapping[str, Any]) -> str:
    files = console.count(described["files"], f"{' and '.join(described['formats'])} file")
    samples = console.count(described["samples"], "sample")
    return f"{samples} in {files}, {console.size(described['bytes'])}" if described["files"] else samples


def field_table(described: Mapping[str, Any]) -> list[str]:
    fields = list(described["fields"].items())
    rows = [(name, field["kind"], field["dtype"], shape(field["shape"]), _remark(field)) for name, field in fields]
    lines = console.table([("field", "kind", "dtype", "shape", ""), *rows[:_MOST_FIELDS]], "<<<<<")
    return lines + [f"  and {len(rows) - _MOST_FIELDS:,} more, which --json lists"] * (len(rows) > _MOST_FIELDS)


def shape(lengths: Any) -> str:
    return "any" if lengths is None else "x".join("?" if n is None else str(n) for n in lengths) or "scalar"


def _remark(field: Mapping[str, Any]) -> str:
    return console.count(len(field["classes"]), "class") if field["classes"] else "encoded" * field["encoded"]
