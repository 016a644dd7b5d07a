"""Ops and declarations from their Python spelling. The text is parsed, and none of it is run."""

import ast
import importlib
import inspect
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

from gpudata.fields import Boxes, Declaration, Image, KeyPoints, Value
from gpudata.ops.base import LeftOut, Op, all_ops
from indexers.base.errors import suggestion

_DECLARATIONS = (Image, Boxes, KeyPoints, Value)
_CALL = re.compile(r"\s*(gd\.)?\w+\(")
_DTYPE = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
_CONSTANTS = {"nan": math.nan, "inf": math.inf, "true": True, "false": False, "none": None}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # in floats, so that no power takes long
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def parse_op(text: str, folder: Path | None = None) -> Op:
    """The op that a text such as "Resize(256)" spells.

    Arguments are numbers (with nan, inf and + - * / **), text in quotes, tuples, lists, dicts, declarations and other
    ops. A user's function is given as "module:function" or "file.py:function", and is looked for in `folder` first.
    """
    return cast(Op, _parse(text, (Op,), folder))


def parse_field(text: str) -> str | Declaration:
    """A declaration such as 'Mask("labels")', or else the name of a feature."""
    return cast(Declaration, _parse(text, _DECLARATIONS, None)) if _CALL.match(text) else text


def parse_fields(texts: Iterable[str]) -> dict[str, str | Declaration]:
    """Fields spelled NAME, NAME=FEATURE or NAME=Mask(...)."""
    fields: dict[str, str | Declaration] = {}
    for text in texts:
        name, _, feature = (part.strip() for part in text.partition("="))
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice")
        if not name or _CALL.match(name):
            raise ValueError(f"{text} needs a name: spell it NAME={text.removeprefix('=')}")
        fields[name] = parse_field(feature or name)
    return fields


def spell(op: Op) -> str:
    """The text that `parse_op` turns into this op, if its functions can be imported."""
    text = repr(op)
    for function in (one.function for one in all_ops([op]) if one.function):
        named = function if hasattr(function, "__qualname__") else type(function)
        text = text.replace(repr(function), repr(f"{named.__module__}:{named.__qualname__}"), 1)
    return text


def op_flags(ops: Iterable[Op]) -> list[str]:
    """The words of a command line that give these ops."""
    return [word for op in ops for word in ("--op", for_shell(spell(op)))]


def for_shell(spelling: str) -> str:
    """An op's spelling as one would type it: with 1/255, and with double quotes, since the shell's are single."""
    spelling = spelling.replace(f"scale={1 / 255!r}", "scale=1/255")
    return spelling if '"' in spelling or "\\" in spelling else spelling.replace("'", '"')


def op_kinds() -> dict[str, type]:
    """The classes of the ops that can be spelled, by name."""
    return {kind.__name__: kind for kind in _spellable([Op])}


def import_function(name: str, folder: Path | None = None) -> Any:
    """What "module:function" or "file.py:function" names. `folder` and the working folder are searched first."""
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise ValueError(f'a function is named as "module:function" or "file.py:function", not {name!r}')
    folders = [folder or Path.cwd(), Path.cwd()]
    if module_name.endswith(".py"):
        path = folders[0] / os.path.expanduser(module_name)
        folders, module_name = [path.parent], path.stem
    sys.path[:0] = [place for place in dict.fromkeys(map(str, folders)) if place not in sys.path]
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"there is no module {module_name!r} in {folders[0]} or among the installed ones") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            known = [known for known in dir(found) if not known.startswith("_")]
            raise ValueError(f"{module_name} has no {attribute!r}. {suggestion(part, known)}")
        found = getattr(found, part)
    return found


def _parse(text: str, kinds: tuple[type, ...], folder: Path | None) -> Any:
    try:
        return _call(ast.parse(text.strip(), mode="eval").body, kinds, folder)
    except (SyntaxError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        raise ValueError(f"cannot read {text!r:.200}: {cause}. Spell it as in Python, such as Resize(256)") from None
    except ArithmeticError as error:
        raise ValueError(f"cannot work out {text!r:.200}: {error}") from None


def _spellable(kinds: Iterable[type]) -> Iterator[type]:
    """These classes and those below them, as far as they are public ops or declarations."""
    for kind in kinds:
        is_ours = kind.__module__.startswith(("gpudata.ops.", "gpudata.fields"))
        if is_ours and kind is not LeftOut and not kind.__name__.startswith("_") and not inspect.isabstract(kind):
            yield kind
        yield from _spellable(kind.__subclasses__())


def _call(node: ast.expr, kinds: tuple[type, ...], folder: Path | None) -> Any:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    known = {kind.__name__: kind for kind in _spellable(kinds)}
    name = ast.unparse(call.func).removeprefix("gd.")
    if isinstance(node, ast.Tuple | ast.List):
        raise ValueError(f"{name} is several things: give each by itself")
    if name not in known:
        raise ValueError(f"there is no {'op' if Op in kinds else 'kind of field'} {name!r}. {suggestion(name, known)}")
    signature = inspect.signature(known[name])
    holds_ops = getattr(known[name], "children", Op.children) is not Op.children
    literal = partial(_literal, kinds=(Op,) if holds_ops else _DECLARATIONS, folder=folder)
    arguments = [literal(argument) for argument in call.args]
    keywords = {keyword.arg or "**": literal(keyword.value) for keyword in call.keywords}
    if unknown := keywords.keys() - signature.parameters.keys():
        wrong = min(unknown)
        raise ValueError(f"{name} has no argument {wrong!r}. {suggestion(wrong, signature.parameters)}")
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ValueError(f"{name}: {error}. It takes {', '.join(signature.parameters)}") from None
    if isinstance(function := bound.arguments.get("fn"), str):
        bound.arguments["fn"] = import_function(function, folder)
    return known[name](*bound.args, **bound.kwargs)


def _literal(node: ast.expr, kinds: tuple[type, ...] = (), folder: Path | None = None) -> Any:
    """An argument, in which calls give things of these `kinds`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Tuple(items) | ast.List(items):
            return tuple(_literal(item, kinds, folder) for item in items)
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            names = [_literal(key) for key in keys if key]
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"{twice[0]!r} is given twice")
            return {name: _literal(value, kinds, folder) for name, value in zip(names, values, strict=True)}
        case ast.Dict(keys) if bare := [key.id for key in keys if isinstance(key, ast.Name)]:
            raise ValueError(f'{bare[0]} is no value. If it is a name, put it in quotes: "{bare[0]}"')
        case ast.UnaryOp(sign, operand) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](_number(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](_number(left), _number(right))
        case ast.Name(name) | ast.Attribute(ast.Name("np" | "math"), name) if name.lower() in _CONSTANTS:
            return _CONSTANTS[name.lower()]
        case ast.Name(name) | ast.Attribute(ast.Name("np"), name) if _DTYPE.fullmatch(name):
            return name
        case ast.Name(name) | ast.Attribute(ast.Name("gd"), name) if Op in kinds and name[0].isupper():
            return _call(node, kinds, folder)
        case ast.Name(name):
            raise ValueError(f'{name} is no value. If it is text, put it in quotes: "{name}"')
        case ast.Attribute(module, name) if ast.unparse(module) not in ("gd", "np", "math"):
            spelling = f"{ast.unparse(module):.100}:{name}"
            raise ValueError(
                f'{ast.unparse(node):.200} is no plain value. If it is a function, name it as "{spelling}"'
            )
        case ast.Call(ast.Name() | ast.Attribute(ast.Name("gd"))) if kinds:
            return _call(node, kinds, folder)
    raise ValueError(f"{ast.unparse(node):.200} is no plain value: use numbers, text in quotes, tuples and dicts")


def _number(node: ast.expr) -> float:
    if not isinstance(value := _literal(node), int | float):
        raise ValueError(f"arithmetic is for numbers, and {ast.unparse(node):.200} is none")
    return value
