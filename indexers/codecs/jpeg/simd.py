"""LLVM's portable vectors with Python's operators, for writing intrinsics. They compile for any CPU."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from indexers.base.intrinsics import element_pointer


@dataclass(frozen=True)
class Vector:
    """A vector of signed integers. An operator emits one instruction, and takes a vector or a constant."""

    builder: Any
    value: Any

    def __len__(self) -> int:
        return int(self.value.type.count)

    def __add__(self, other: "Vector | int") -> "Vector":
        return self._emit(self.builder.add, other)

    def __sub__(self, other: "Vector | int") -> "Vector":
        return self._emit(self.builder.sub, other)

    def __mul__(self, other: "Vector | int") -> "Vector":
        return self._emit(self.builder.mul, other)

    def __or__(self, other: "Vector | int") -> "Vector":
        return self._emit(self.builder.or_, other)

    def __lshift__(self, other: int) -> "Vector":
        return self._emit(self.builder.shl, other)

    def __rshift__(self, other: int) -> "Vector":
        return self._emit(self.builder.ashr, other)

    def weighed(self, first: int, second: int) -> "Vector":
        """The sum of each two neighbours times these weights, in integers twice as wide."""
        wide = self.resized(2 * self.value.type.element.width)
        products = wide * Vector(self.builder, wide.value.type([first, second] * (len(self) // 2)))
        return products.picked(range(0, len(self), 2)) + products.picked(range(1, len(self), 2))

    def clipped(self, low: int, high: int) -> "Vector":
        value = self.value
        for test, bound in ((">", self._operand(low)), ("<", self._operand(high))):
            value = self.builder.select(self.builder.icmp_signed(test, value, bound), value, bound)
        return Vector(self.builder, value)

    def resized(self, bits: int, signed: bool = True) -> "Vector":
        """The same values in wider or narrower integers."""
        widen = self.builder.sext if signed else self.builder.zext
        cast = widen if bits > self.value.type.element.width else self.builder.trunc
        return Vector(self.builder, cast(self.value, ir.VectorType(ir.IntType(bits), len(self))))

    def viewed(self, bits: int) -> "Vector":
        """The same bytes as integers of another width."""
        count = len(self) * self.value.type.element.width // bits
        return Vector(self.builder, self.builder.bitcast(self.value, ir.VectorType(ir.IntType(bits), count)))

    def picked(self, places: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """The values at some places. Those of `other` are numbered after this vector's own."""
        chosen = list(places)
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(chosen)), chosen)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def joined(self, other: "Vector") -> "Vector":
        return self.picked(range(2 * len(self)), other)

    def packed(self, other: "Vector", bits: int = 16, parity: int = 0) -> "Vector":
        """Every other value of `bits` bits, from each 16 bytes of the two vectors in turn, as x86 packs them."""
        first, group = self.viewed(bits), 128 // bits
        starts = [side + start for start in range(0, len(first), group) for side in (0, len(first))]
        return first.picked([start + k for start in starts for k in range(parity, group, 2)], other.viewed(bits))

    def unpacked(self, other: "Vector") -> list["Vector"]:
        """The 16-bit values of both in pairs, as two vectors that `packed` puts in order again."""
        places = [start + k + side for start in range(0, len(self), 8) for k in range(4) for side in (0, len(self))]
        return [self.picked((half + place for place in places), other) for half in (0, 4)]

    def where(self, test: str, bound: int) -> Any:
        """An int64 with a bit for each value that passes a test such as "==", when both are taken as unsigned."""
        passed = self.builder.icmp_unsigned(test, self.value, self._operand(bound))
        return self.builder.zext(self.builder.bitcast(passed, ir.IntType(len(self))), ir.IntType(64))

    def _emit(self, instruction: Any, other: "Vector | int") -> "Vector":
        return Vector(self.builder, instruction(self.value, self._operand(other)))

    def _operand(self, other: "Vector | int") -> Any:
        return other.value if isinstance(other, Vector) else ir.Constant(self.value.type, [other] * len(self))


@dataclass(frozen=True)
class Memory:
    """A contiguous 1-D array among an intrinsic's arguments. Loads and stores honour NUMBA_BOUNDSCHECK."""

    context: Any
    builder: Any
    array_type: Any
    array: Any

    def load(self, index: Any, count: int, offset: int = 0) -> Vector:
        pointer = self._pointer(self.builder.add(index, index.type(offset)), count)
        return Vector(self.builder, self.builder.load(pointer, align=1))

    def store(self, index: Any, vector: Vector) -> None:
        self.builder.store(vector.value, self._pointer(index, len(vector)), align=1)

    def _pointer(self, index: Any, count: int) -> Any:
        pointer = element_pointer(self.context, self.builder, self.array_type, self.array, index, count)
        vector_type = ir.VectorType(ir.IntType(self.array_type.dtype.bitwidth), count)
        return self.builder.bitcast(pointer, vector_type.as_pointer())


def repeated(builder: Any, scalar: Any, count: int) -> Vector:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, ir.IntType(32)(0))
    return Vector(builder, single).picked([0] * count)
