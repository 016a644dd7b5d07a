"""What the commands print: results on stdout, and warnings, errors and progress on stderr.

Control characters are escaped, so that no text from a file can drive the terminal.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from indexers.base.errors import DataError, printable

SCHEMA = 1

_MOST_FIELDS = 40


def report(record: Mapping[str, Any], lines: Iterable[str]) -> None:
    """Print a command's result: the record under --json, and otherwise the lines."""
    if wants_json():
        click.echo(json.dumps({"schema": SCHEMA, **_plain(record)}, indent=2))
    else:
        click.echo("\n".join(map(_encodable, lines)))


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def warn(text: str) -> None:
    note(f"warning: {text}")


def fail(text: str, error: BaseException) -> None:
    for line in f"error: {text}".split("\n"):
        note(line)
    context = click.get_current_context(silent=True)
    if context and wants_json():
        parts = {part: getattr(error, part) for part in ("path", "place", "cause", "advice") if hasattr(error, part)}
        report({"error": {"message": text, **(parts if isinstance(error, DataError) else {})}}, ())


@contextmanager
def progress_bar(what: str, unit: str = "B") -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total), which draws a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _done, _total: None
        return
    from tqdm import tqdm

    with tqdm(desc=what, unit=unit, unit_scale=True, leave=False, delay=0.3) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


@contextmanager
def progress_bars(unit: str = "B") -> Iterator[Callable[[str, int, int], None]]:
    """A function of (stage, done, total), which draws one stage's bar after another's."""
    bars: dict[str, Callable[[int, int], None]] = {}
    with ExitStack() as stack:

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                stack.close()
                bars[stage] = stack.enter_context(progress_bar(stage, unit))
            bars[stage](done, total)

        yield advance


@contextmanager
def status(what: str) -> Iterator[Callable[..., None]]:
    """A function that says which part of a job has begun, if stderr is a terminal."""
    from tqdm import tqdm

    with tqdm(bar_format="{desc}", leave=False, disable=None) as line:
        yield lambda part, *_: line.set_description_str(printable(f"{what}: {part}"))


def _encodable(line: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(line).encode(encoding, "backslashreplace").decode(encoding)


def _plain(value: Any) -> Any:
    """A value as strict JSON allows it: NumPy's values become Python's, and NaN and infinity become None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if abs(value) < float("inf") else None
    return value if isinstance(value, str | int | None) else str(value)


def field_table(described: Mapping[str, Any]) -> list[str]:
    """The fields of a dataset's description, as lines."""
    from gpudata import text  # the library imports NumPy, which `gpudata --help` must not wait for

    rows = [("field", "kind", "dtype", "shape", "")]
    for name, field in list(described["fields"].items())[:_MOST_FIELDS]:
        remark = "encoded" if field["encoded"] else ""
        remark = text.count(len(field["classes"]), "class") if field["classes"] else remark
        rows.append((name, field["kind"], field["dtype"], shape(field["shape"]), remark))
    return text.table(rows, "<<<<<") + more_than(_MOST_FIELDS, described["fields"])


def more_than(most: int, things: Sized) -> list[str]:
    """The line that ends a list of which only `most` things were shown, if there are more."""
    return [f"  and {len(things) - most:,} more, which --json lists"] if len(things) > most else []


def rows_tip(described: Mapping[str, Any]) -> Iterator[str]:
    from gpudata.datasets.files import likely_rows

    if rows := likely_rows(described):
        yield f"Tip:   This is one sample with {rows:,} rows. If each row is a sample, add --rows."


def shape(lengths: Any) -> str:
    return "any" if lengths is None else "x".join("?" if n is None else str(n) for n in lengths) or "scalar"
