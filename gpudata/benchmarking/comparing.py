"""Two reports side by side, with the uncertainty of each ratio."""

import json
import math
import os
from pathlib import Path
from typing import Any

from gpudata.benchmarking.verdict import NEGLIGIBLE
from gpudata.loading.stats import Record

SCHEMA = 1

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)  # two-sided, by degrees of freedom from 1


def read_report(path: str | os.PathLike[str]) -> Record:
    """What `gpudata bench --json` wrote."""
    try:
        old: Record = json.loads(Path(path).read_bytes())
        if (schema := old["schema"]) == SCHEMA:
            compare(old, old)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is no report of `gpudata bench --json` ({type(error).__name__}: {error})") from None
    if schema != SCHEMA:
        raise ValueError(
            f"{path}: the report has schema {schema!r:.20}, and this gpudata reads {SCHEMA}. Upgrade gpudata"
        )
    return old


def compare(new: Record, old: Record) -> Record:
    """`margin` is half the 95% interval of a ratio. `differences` are those of the set-up."""
    now, then = _rates(new), _rates(old)
    settings, settings_then = _set_up(new), _set_up(old)
    return {
        "rates": [_ratio(name, now[name], then[name]) for name in now if name in then],
        "differences": {
            key: [settings_then.get(key), value] for key, value in settings.items() if settings_then.get(key) != value
        },
    }


def _rates(report: Record) -> dict[str, Record]:
    rates = {rung["name"]: rung for rung in report["rungs"] if rung["name"] != "synthetic"}
    return rates | ({"step": report["step"]["real"]} if report["step"] else {})


def _set_up(report: Record) -> dict[str, Any]:
    data = {key: (report["dataset"] or {}).get(key) for key in ("samples", "bytes")}
    set_up = {**report["loader"], **data, **report["hardware"], **report["versions"]}
    set_up["cold"] = bool(report["storage"] and report["storage"]["cold"])
    set_up["step_ms"] = (report["step"] or {}).get("ms")
    as_saved: dict[str, Any] = json.loads(json.dumps(set_up, default=str))
    return as_saved


def _ratio(name: str, now: Record, then: Record) -> Record:
    ratio = now["samples_per_s"] / then["samples_per_s"]
    freedom = min(len(now["windows"]), len(then["windows"]), len(_STUDENT_95) + 1) - 1
    margin = ratio * _STUDENT_95[freedom - 1] * math.hypot(now["error"], then["error"]) if freedom > 0 else None
    change = "unclear" if margin is None or abs(ratio - 1) < margin else "faster" if ratio > 1 else "slower"
    same = margin is not None and abs(ratio - 1) < NEGLIGIBLE and margin < 2 * NEGLIGIBLE
    return {
        "name": name,
        "old_samples_per_s": then["samples_per_s"],
        "samples_per_s": now["samples_per_s"],
        "ratio": ratio,
        "margin": margin,
        "change": "same" if same else change,
    }
