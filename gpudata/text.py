"""Numbers, tables and paragraphs for a terminal. Control characters are escaped."""

import textwrap
from collections.abc import Sequence

from indexers.base.errors import printable

WIDTH = 80


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Indented rows in columns. `align` has a "<" or ">" for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = ([f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)] for row in cells)
    return [("  " + "  ".join(row)).rstrip() for row in padded]


def wrap(text: str, first: str = "") -> list[str]:
    """A paragraph that hangs from `first`. Paths and flags stay whole."""
    wrapper = textwrap.TextWrapper(WIDTH, first, " " * len(first), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def shorten(text: str, most: int) -> str:
    """The text in at most this many letters, with dots in place of its middle."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}..{text[-(most - most // 2 - 1) :]}"


def count(amount: int, noun: str) -> str:
    """An amount with its noun, such as "1 class" or "1,200 classes"."""
    plural = f"{noun}es" if noun.endswith(("s", "ch", "x")) else f"{noun}s"
    return f"{amount:,} {noun if amount == 1 else plural}"


def number(value: float | None) -> str:
    """A number to three figures or so, with no exponent."""
    if value is None:
        return "-"
    if value >= 999_500:
        return f"{number(value / 1e6)}M" if value < 999.5e6 else f"{number(value / 1e9)}G"
    if value >= 0.1:
        return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
    return f"{float(f'{value:.2g}'):.6f}".rstrip("0").rstrip(".")


def figure(value: float) -> str:
    """A number to four figures or more, with an exponent only where it is needed."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def percent(share: float) -> str:
    """A share as a percentage, which is never 0% or 100% unless it is exactly that."""
    if 0 < share < 1e-4 or 0.999 < share < 1:
        return "<0.01%" if share < 0.5 else ">99.9%"
    return f"{number(100 * share)}%"


def size(nbytes: float) -> str:
    power = next((power for power in (4, 3, 2, 1) if nbytes >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{number(nbytes / 1000**power)} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{number(seconds / 3600)} h" if seconds >= 7200 else f"{number(seconds / 60)} min"
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(1000 * seconds)} ms"
