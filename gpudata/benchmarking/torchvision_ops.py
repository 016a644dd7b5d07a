"""Our ops for torchvision's transforms, of v1 and v2. Those are known by name, so torchvision is not imported."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

from gpudata.ops.base import Op, Trait, traits_of
from gpudata.ops.values import Cast, Normalize
from gpudata.recipes.spelling import op_kinds

_NO_WORK = ("PILToTensor", "ToImage", "ToPureTensor", "RGB", "Identity")
_TO_TENSOR = ("from_numpy", "as_tensor", "tensor")
_IN_PIXEL_UNITS = ("fill", "threshold")
_DIGITS = 10  # ColorJitter keeps 1 - 0.7 as 0.30000000000000004


class Translation:
    """The ops that do what some transforms do.

    torchvision divides 8-bit pixels by 255 in a step of its own. Our colour ops want them as they are stored, so the
    division is put off until a `Normalize` takes it over, or the ops end.

    white: 255 if the stored pixels have 8 bits, and else 1. can_run: whether a loader accepts these ops for the data.
    missing: the transforms that have no op, in words. is_sized: whether the ops give all images one size.
    """

    def __init__(self, transforms: Iterable[Any], white: int, can_run: Callable[[list[Op]], bool]) -> None:
        self.ops: list[Op] = []
        self.missing: list[str] = []
        self.is_sized = False
        self._white, self._can_run = white, can_run
        self._divisor, self._dtype = 1, ""  # what has been put off
        for transform in _flattened(transforms):
            self._add(transform)
        self._divide()
        if self._dtype and not (self._dtype == "float32" and Trait.NORMALISES in traits_of(self.ops)):
            self._try(f"the change to {self._dtype}", lambda: Cast(self._dtype))

    def _add(self, transform: Any) -> None:
        name = _torchvision_name(transform)
        if name in _NO_WORK or _is_plain_conversion(transform) or (name == "ToPILImage" and self._divisor == 1):
            return
        if name == "ToTensor":
            self._divisor, self._white = self._white, 1
        elif name in ("ToDtype", "ConvertImageDtype") and str(transform.dtype).startswith(("torch.float", "torch.bf")):
            self._dtype = str(transform.dtype).removeprefix("torch.")
            if getattr(transform, "scale", True):
                self._divisor, self._white = self._divisor * self._white, 1
        elif name in ("ToDtype", "ConvertImageDtype") and str(transform.dtype) == "torch.uint8" and self._white == 255:
            return
        elif name == "Normalize":
            self._normalize(transform)
        elif name == "ImageClassification":  # what `weights.transforms()` gives
            self._add_kind("Resize", size=_plain(transform.resize_size), interpolation=_plain(transform.interpolation))
            self._add_kind("CenterCrop", size=_plain(transform.crop_size))
            self._divisor, self._white = self._white, 1
            self._normalize(transform)
        else:
            if "RandomErasing" in words_for(transform):  # its noise is in the units of the tensor
                self._divide()
            if self._try(words_for(transform), lambda: self._op_for(transform)):
                size = _plain(getattr(transform, "size", None))
                self.is_sized |= name.endswith("Crop") or isinstance(size, tuple)

    def _add_kind(self, name: str, **arguments: Any) -> None:
        self.is_sized |= self._try(name, lambda: op_kinds()[name](**arguments)) and name.endswith("Crop")

    def _normalize(self, transform: Any) -> None:
        mean, std = (_rounded(_plain(numbers)) for numbers in (transform.mean, transform.std))
        if self._try("Normalize", lambda: Normalize(mean, std, 1 / self._divisor)):
            self._divisor = 1

    def _divide(self) -> None:
        if self._divisor != 1:
            self._try("the division by 255", lambda: Normalize(0, 1, 1 / self._divisor))
            self._divisor = 1

    def _try(self, words: str, make: Callable[[], Op]) -> bool:
        """Add an op, or note that it is missing if it cannot be made or does not fit those before it."""
        try:
            op = make()
        except (KeyError, TypeError, ValueError):
            self.missing.append(words)
            return False
        if fits := self._can_run([*self.ops, op]):
            self.ops.append(op)
        else:
            self.missing.append(words)
        return fits

    def _op_for(self, transform: Any) -> Op:
        """The op of the same name, with the same arguments. It raises if there is none, or they do not suit it."""
        name = _torchvision_name(transform)
        kind = op_kinds()[name]
        defaults = {one.name: one.default for one in inspect.signature(kind).parameters.values()}
        theirs = [key for key in inspect.signature(type(transform)).parameters if key in defaults]
        given = {key: _plain(getattr(transform, key)) for key in theirs if hasattr(transform, key)}
        arguments = {key: _rounded(value) for key, value in given.items() if value != defaults[key]}
        arguments.pop("antialias", None)  # Pillow, which resizes the pictures of a folder, pays no heed to it
        for key in arguments.keys() & _IN_PIXEL_UNITS:
            arguments[key] = _rounded(arguments[key], self._divisor)
        if name.endswith("Crop") and isinstance(size := arguments.get("size"), tuple) and size[0] == size[1]:
            arguments["size"] = size[0]
        if name == "RandomCrop" and "padding" in arguments and ".v2." in type(transform).__module__:
            left, right, top, bottom = arguments["padding"]  # it keeps them in another order than it takes them
            arguments["padding"] = left if left == right == top == bottom else (left, top, right, bottom)
        if name == "RandomErasing" and transform.value is None:  # so v2 keeps "random"
            arguments["value"] = "random"
        if "ops" in defaults:
            arguments["ops"] = [self._branch(one) for one in transform.transforms]
        if name == "RandomChoice" and len(set(transform.p or ())) == 1:
            del arguments["p"]
        if arguments.get("interpolation", "nearest") not in ("nearest", "nearest-exact", "bilinear", "bicubic"):
            self.missing.append(f"the {arguments.pop('interpolation')} interpolation of {name}")
        op: Op = kind(**arguments)
        return op

    def _branch(self, transform: Any) -> Op | list[Op]:
        ops = [self._op_for(one) for one in _flattened([transform])]
        return ops[0] if len(ops) == 1 else ops


def words_for(thing: Any) -> str:
    """The name of a function or of an object's class, with those of the transforms that it holds."""
    name = str(getattr(thing, "__name__", type(thing).__name__))
    if _torchvision_name(thing) and hasattr(thing, "transforms"):
        return f"{name}({', '.join(map(words_for, thing.transforms))})"
    return name


def _torchvision_name(transform: Any) -> str:
    """The name of its class, or "" if that is not torchvision's own. A subclass may do anything."""
    return type(transform).__name__ if type(transform).__module__.startswith("torchvision.") else ""


def _is_plain_conversion(transform: Any) -> bool:
    return words_for(transform) in _TO_TENSOR and getattr(transform, "__module__", None) == "torch"


def _flattened(transforms: Iterable[Any]) -> Iterator[Any]:
    for transform in transforms:
        if _torchvision_name(transform) == "Compose":
            yield from _flattened(transform.transforms)
        elif type(transform).__name__ == "Sequential" and type(transform).__module__.startswith("torch."):
            yield from _flattened(transform)
        elif transform is not None:
            yield transform


def _plain(value: Any) -> Any:
    """An argument as Python's numbers, texts and tuples. v2 keeps a single number as a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return _plain(value[0]) if len(value) == 1 else tuple(map(_plain, value))
    return value.value if isinstance(value, Enum) else value


def _rounded(value: Any, factor: int = 1) -> Any:
    """Numbers times a factor, as they would be typed."""
    if isinstance(value, tuple):
        return tuple(_rounded(one, factor) for one in value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    number = float(f"{value * factor:.{_DIGITS}g}")
    return int(number) if number.is_integer() else number
