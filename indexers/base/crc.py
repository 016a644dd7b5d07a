"""The masked CRC32C of records and seek points, in compiled code: by the processor's instruction, else by table."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from indexers.base.arena import Bytes
from indexers.base.intrinsics import load_le64
from indexers.base.jit import inline, intrinsic, routine


def _after_zeros(crc: int, bits: int) -> int:
    """The register after it has taken in so many zero bits."""
    for _ in range(bits):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_ONES, _MASK_DELTA = 0xFFFFFFFF, 0xA282EAD8
_TABLE = np.array([_after_zeros(byte, 8) for byte in range(256)], np.int64)

# The instruction takes three cycles and can start every cycle, so three lanes of this many bytes run side by side.
LANE = 1024
_TOP_BIT_AFTER_LANE = _after_zeros(1 << 31, 8 * LANE)
_BITS_AFTER_LANE = np.array([_after_zeros(_TOP_BIT_AFTER_LANE, 31 - bit) for bit in range(32)], np.int64)


def instruction(triple: str, cpu: str, features: str) -> tuple[str, int] | None:
    """The LLVM intrinsic that takes in 8 bytes on a target, and the width of its register."""
    if triple.startswith("x86_64") and "+crc32" in features.split(","):
        return "llvm.x86.sse42.crc32.64.64", 64
    if triple.startswith(("aarch64", "arm64")) and ("+crc" in features.split(",") or cpu.startswith("apple-m")):
        return "llvm.aarch64.crc32cx", 32
    return None


# numba files its cache under the same three facts, so code never reaches a processor that lacks the instruction.
INSTRUCTION = instruction(*cpu_target.target_context.codegen().magic_tuple())


def emit_instruction(builder: Any, name: str, bits: int, crc: Any, word: Any) -> Any:
    register = ir.IntType(bits)
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(register, [register, word.type]), name)
    return builder.zext(builder.call(function, [builder.trunc(crc, register), word]), crc.type)


@intrinsic
def _step_by_instruction(_typing: Any, _crc: Any, _word: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        assert INSTRUCTION
        return emit_instruction(builder, *INSTRUCTION, *args)

    return types.int64(types.int64, types.uint64), build


@inline
def _step_by_table(crc: Any, word: Any) -> Any:
    for shift in range(0, 64, 8):
        crc = _TABLE[(crc ^ np.int64(word) >> shift) & 0xFF] ^ crc >> 8
    return crc


_step = _step_by_instruction if INSTRUCTION else _step_by_table


@inline
def _mask(crc: int) -> int:
    crc ^= _ONES
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ONES


@inline
def length_crc(data: Bytes, at: int) -> int:
    """The masked CRC of the 8 bytes at `at`."""
    return _mask(_step(np.int64(_ONES), load_le64(data, at)))


@inline
def _after_lane(crc: int) -> int:
    moved = 0
    for bit in range(32):
        moved ^= _BITS_AFTER_LANE[bit] & -(crc >> bit & 1)
    return moved


@routine
def masked_crc(data: Bytes, at: int, end: int) -> int:
    """The masked CRC of `data[at:end]`."""
    crc: Any = np.int64(_ONES)
    while end - at >= 3 * LANE:
        second: Any = np.int64(0)
        third = second
        for word in range(at, at + LANE, 8):
            crc = _step(crc, load_le64(data, word))
            second = _step(second, load_le64(data, word + LANE))
            third = _step(third, load_le64(data, word + 2 * LANE))
        crc = _after_lane(_after_lane(crc) ^ second) ^ third
        at += 3 * LANE
    while end - at >= 8:
        crc = _step(crc, load_le64(data, at))
        at += 8
    while at < end:
        crc = _TABLE[(crc ^ data[at]) & 0xFF] ^ crc >> 8
        at += 1
    return _mask(crc)
