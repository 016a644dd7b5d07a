"""`Dataset.where`: the samples whose single values meet a condition.

A condition is one of a few Python expressions. It is turned into functions node by node, and never run as code.
None stands for an absent value, and for whatever cannot be known because of one, as NULL does in SQL.
"""

import ast
import datetime
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.scalars import HEADER, scalar_chunks, value_name
from gpudata.datasets.times import as_comparable, as_seconds, comparable, day_of_1970, is_time
from indexers.base.arena import Array
from indexers.base.errors import suggestion, warn


class _Operand(NamedTuple):
    """A field in a condition. `day_of_1970` is for one that counts days, such as an MJD."""

    name: str
    classes: Sequence[str] | None
    day_of_1970: float | None


_Evaluate = Callable[[Mapping[str, Any]], Any]
_Resolve = Callable[[str], _Operand]

_LONGEST = 100_000
_DEEPEST = 200
_STRING_OR_QUOTED_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_SPELLED_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|0x[0-9a-f]+)\s*", re.IGNORECASE)
_QUOTED = "_quoted_"
_MOMENTS, _SPANS = (np.datetime64, datetime.date), (np.timedelta64, datetime.timedelta)


def indices_where(dataset: Samples, text: str) -> Array:
    """The indices of the samples that meet a condition."""
    if not isinstance(text, str):
        raise TypeError('where takes a condition as text, such as "QUALITY == 0". For booleans, use ds[booleans]')
    dataset.check_fixed()
    condition = _Condition(text, partial(_resolve, dataset))
    kept: list[bool] = []
    for chunk in scalar_chunks(dataset, condition.names, np.arange(len(dataset))):
        for row in zip(*chunk.values(), strict=True):
            values = dict(zip(chunk, row, strict=True))
            try:
                if any(isinstance(value, list | np.ndarray) for value in row):
                    raise TypeError("a field has several values")
                kept.append(bool(condition.evaluate(values)))
            except TypeError as error:
                found = ", ".join(f"{name} is {value!r:.80}" for name, value in values.items())
                origin = dataset.origin(len(kept), condition.names[0], Reading())
                cause = f"cannot test {text!r:.200} where {found}: {error}"
                raise origin.error(cause, "Change the condition, or rule such samples out at its start.") from None
    if kept and not any(kept):
        last = ", ".join(f"{name} is {value!r:.80}" for name, value in values.items())
        warn(f"no sample meets {text!r:.200}. In the last, {last}.")
    return np.flatnonzero(kept)


def _resolve(dataset: Samples, written: str) -> _Operand:
    name, field = value_name(dataset, written)
    if field.kind != "value" or any(length not in (1, None) for length in field.shape or ()):
        cure = ". Filter the frames, then make windows of them" if dataset.places(np.arange(0)).windows else ""
        raise ValueError(f"a condition takes single values, but {written!r} is {field}{cure}")
    if name.startswith(HEADER):
        parts = dict.fromkeys(other.partition(f"/{HEADER}")[0] for other in dataset.unlisted() if f"/{HEADER}" in other)
        rivals = [part for part in parts if dataset.field(f"{part}/{name}") is not None]
        if len(rivals) > 1:
            keyword = name.removeprefix(HEADER)
            spelled = keyword if keyword.isidentifier() else f"`{keyword}`"
            choices = " or ".join(f"{part}.{spelled}" for part in rivals)
            raise ValueError(f"several parts of the join have the keyword {keyword}. Write {choices}")
    stored = next(dataset.trace(np.arange(min(len(dataset), 1)), name), None)
    day = day_of_1970(stored.name or "") if stored and field.dtype.kind in "iuf" else None
    return _Operand(name, field.classes, day)


def _as_times(left: Any, right: Any) -> tuple[Any, Any]:
    """Two operands, with text as a time beside a datetime, and as a span beside a timedelta."""
    if isinstance(left, _MOMENTS) or isinstance(right, _MOMENTS):
        moments = as_comparable(left), as_comparable(right)
        if moments[0] is None or moments[1] is None:
            raise TypeError(f"only one of {left!r:.40} and {right!r:.40} is a time such as '2014-01-01T12:00'")
        return moments
    if (isinstance(left, _SPANS) and isinstance(right, str)) or (isinstance(right, _SPANS) and isinstance(left, str)):
        return _seconds(left), _seconds(right)
    return left, right


def _seconds(span: Any) -> float:
    if isinstance(span, str):
        return as_seconds(span, "the text beside a timedelta")
    return float(np.timedelta64(span) / np.timedelta64(1, "s"))


def _equal(left: Any, right: Any) -> bool:
    left, right = _as_times(left, right)
    if isinstance(left, str) != isinstance(right, str):
        text, number = (left, right) if isinstance(left, str) else (right, left)
        if _SPELLED_NUMBER.fullmatch(text):  # they look comparable, and would differ in silence
            raise TypeError(f"the text {text!r} is compared with the number {number}")
    elif isinstance(left, str):
        left, right = comparable(left, right) or (left, right)
    return bool(left == right)


def _in_order(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A comparison that takes spelled times for times. As text, HMI's 2011.02.13 would come after 2011-02-15."""

    def compare(left: Any, right: Any) -> Any:
        if isinstance(left, str) and isinstance(right, str):
            if times := comparable(left, right):
                return test(*times)
            if is_time(left) or is_time(right):
                raise TypeError(f"only one of {left!r:.40} and {right!r:.40} is a time such as '2014-01-01T12:00'")
        return test(*_as_times(left, right))

    return compare


def _within(value: Any, choices: Any) -> bool:
    return any(_equal(value, choice) for choice in choices) if isinstance(choices, tuple) else value in choices


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, str | tuple):
                raise TypeError(f"{operand!r} is not a number")
        try:
            return function(*operands)
        except (ArithmeticError, ValueError):
            return None

    return apply


def _shift_left(number: int, bits: int) -> int:
    if bits > 64:
        raise TypeError(f"a shift by {bits} bits is over the limit of 64")
    return number << bits


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: _equal,
    ast.NotEq: lambda left, right: not _equal(left, right),
    ast.Lt: _in_order(operator.lt),
    ast.LtE: _in_order(operator.le),
    ast.Gt: _in_order(operator.gt),
    ast.GtE: _in_order(operator.ge),
    ast.In: _within,
    ast.NotIn: lambda value, choices: not _within(value, choices),
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # a power of integers can take forever
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda value: not value if isinstance(value, bool | np.bool_) else ~value,
}


class _Condition:
    """A parsed condition. `evaluate` takes the values of the fields in `names`, with a TypeError for unfit ones."""

    def __init__(self, text: str, resolve: _Resolve) -> None:
        self.names: list[str] = []
        self._text, self._resolve = text, resolve
        self._quoted: list[str] = []
        if "#" in _STRING_OR_QUOTED_NAME.sub("", text):  # a comment would swallow the lines after it
            raise self._refusal("it has a comment")
        if len(text) > _LONGEST:
            raise ValueError(f"the condition is over {_LONGEST:,} characters long. Choose samples with ds[indices]")
        try:
            tree = ast.parse(_spaced(_STRING_OR_QUOTED_NAME.sub(self._stand_in, text)).strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            slashed = re.search(r"(?<![`\w/])[A-Za-z_]\w*(/\w+)+", text)
            cure = f" (is `{slashed[0]}`, with the backticks, the name?)" if slashed else ""
            if re.search(r"(?<![=!<>])=(?!=)", _STRING_OR_QUOTED_NAME.sub("", text)):
                cure = " (write == for equality)"
            raise self._refusal(f"it is not an expression{cure}") from None
        self.evaluate = self._compile(tree.body, 0)
        if not self.names:
            raise self._refusal("it names no field")

    def _stand_in(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        self._quoted.append(found[2])
        return f" {_QUOTED}{len(self._quoted) - 1} "

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"cannot use the condition {self._text!r:.200}: {reason}. It may hold names (in backticks where they have "
            "other signs, as in `DATE-OBS`), numbers, strings, comparisons such as ==, arithmetic, abs(), and, or, not"
        )

    def _compile(self, node: ast.expr, depth: int) -> _Evaluate:
        if depth > _DEEPEST:
            raise self._refusal("it is nested too deeply")

        def inner(*nodes: ast.expr) -> list[_Evaluate]:
            return [self._compile(one, depth + 1) for one in nodes]

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return lambda _: value
            case ast.Name() | ast.Attribute():
                name = self._field(node).name
                return lambda values: value if (value := values[name]) == value else None  # NaN is absent too
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return _of_known(lambda *values: values, inner(*items))
            case ast.BoolOp(op=ast.And() | ast.Or() as op, values=operands):
                return _until(isinstance(op, ast.Or), inner(*operands))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _of_known(operator.not_, inner(operand))
            case ast.UnaryOp(op=sign, operand=operand):
                return _of_known(_on_numbers(_ARITHMETIC[type(sign)]), inner(operand))
            case ast.BinOp(op=binary, left=left, right=right) if type(binary) in _ARITHMETIC:
                return _of_known(_on_numbers(_ARITHMETIC[type(binary)]), inner(left, right))
            case ast.Call(func=ast.Name(id="abs"), args=[operand], keywords=[]):
                return _of_known(_on_numbers(abs), inner(operand))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as test], left=left, comparators=[ast.Constant(value=None)]):
                (evaluate,), absent = inner(left), isinstance(test, ast.Is)
                return lambda values: (evaluate(values) is None) == absent
            case ast.Compare(comparators=[*middle, _]) if any(map(_joins_bits, middle)):
                raise self._refusal("& and | work on bits, before any comparison. Join conditions with and, or")
            case ast.Compare(ops=ops, left=left, comparators=others) if all(type(op) in _COMPARISONS for op in ops):
                links = [
                    _of_known(_COMPARISONS[type(op)], inner(self._as_number(a, b), self._as_number(b, a)))
                    for op, a, b in zip(ops, [left, *others], others, strict=False)
                ]
                return links[0] if len(links) == 1 else _until(False, links)
            case ast.Constant(value=None):
                raise self._refusal('an absent value is tested with "is None" or "is not None"')
        raise self._refusal(f"{ast.unparse(node)} is not allowed")

    def _field(self, node: ast.expr) -> _Operand:
        """The field that a name stands for. Dots are slashes: hmi.QUALITY is "hmi/QUALITY"."""
        words = []
        while isinstance(node, ast.Attribute):
            words.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            raise self._refusal(f"{ast.unparse(node)} has no fields")
        quoted = {f"{_QUOTED}{number}": name for number, name in enumerate(self._quoted)}
        operand = self._resolve("/".join(quoted.get(word, word) for word in (node.id, *reversed(words))))
        if operand.name not in self.names:
            self.names.append(operand.name)
        return operand

    def _as_number(self, node: ast.expr, other: ast.expr) -> ast.expr:
        """An operand, as a number if it is a class's name beside a label, or a time beside a count of days."""
        if not isinstance(other, ast.Name | ast.Attribute):
            return node
        _, classes, day_of_1970 = self._field(other)
        match node:
            case ast.Constant(value=str() as name) if classes:
                if name not in classes:
                    raise ValueError(f"there is no class {name!r}. {suggestion(name, classes)}")
                return ast.Constant(classes.index(name))
            case ast.Constant(value=str() as text) if day_of_1970 and (moment := as_comparable(text)) is not None:
                since_1970 = moment.astype("datetime64[us]") - np.datetime64("1970-01-01")
                return ast.Constant(day_of_1970 + float(since_1970 / np.timedelta64(1, "D")))
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return ast.Tuple([self._as_number(item, other) for item in items])
        return node


def _spaced(text: str) -> str:
    """The text with plain spaces in place of line ends and, outside strings, of any other white space."""
    return re.sub(rf"{_STRING_OR_QUOTED_NAME.pattern}|\s", lambda found: found[1] or " ", text.replace("\n", " "))


def _joins_bits(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _of_known(function: Callable[..., Any], operands: Sequence[_Evaluate]) -> _Evaluate:
    """The function of some operands, or None where any of them is."""

    def evaluate(values: Mapping[str, Any]) -> Any:
        found = []
        for operand in operands:
            if (value := operand(values)) is None:
                return None
            found.append(value)
        return function(*found)

    return evaluate


def _until(decisive: bool, operands: Sequence[_Evaluate]) -> _Evaluate:
    """The `or` of some operands if `decisive` is True, and else their `and`. None if unknown ones decide it."""

    def evaluate(values: Mapping[str, Any]) -> bool | None:
        result: bool | None = not decisive
        for operand in operands:
            if (value := operand(values)) is None:
                result = None
            elif bool(value) == decisive:
                return decisive
        return result

    return evaluate
