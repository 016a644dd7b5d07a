"""Compiled loops that read uncompressed regions, and convert stored values as `indexers.codecs.records` describes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.base.arena import ALIGNMENT, Array, Bytes
from indexers.base.intrinsics import array_at, element_pointer
from indexers.base.jit import inline, intrinsic, routine
from indexers.codecs.records import CONVERSION, FLIP_SIGN, KEEP, SCALE_FLOAT, SCALE_INTEGER, STREAM_BYTES, STRIP_BYTES
from indexers.contract import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.storage.syscalls import acquire, address_in, fill, release

_LANES = 16
_BLOCK = 64  # bytes: a cache line

Step = Callable[[Any, Any, Callable[[str], Any]], Any]

# A call to pread costs about as much as copying this many bytes, so a smaller gap between rows is read with them.
_WIDEST_GAP_READ = 12 * 1024


def _like(model: Any, element: Any) -> Any:
    """The type of one `element`, or of as many as `model` has."""
    return ir.VectorType(element, model.type.count) if isinstance(model.type, ir.VectorType) else element


def _spread(builder: Any, value: Any, model: Any) -> Any:
    if not isinstance(model.type, ir.VectorType):
        return value
    lanes, index = model.type.count, ir.IntType(32)
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, index(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, lanes), None))


def _reversed(builder: Any, words: Any, bits: int) -> Any:
    if bits == 8:
        return words
    lanes = f"v{words.type.count}" if isinstance(words.type, ir.VectorType) else ""
    signature = ir.FunctionType(words.type, [words.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.bswap.{lanes}i{bits}"), [words]
    )


def _loop(bits: int, out_bits: int, step: Step) -> Callable[..., Any]:
    """An intrinsic that applies `step(builder, words, field)` to `count` values. It takes the arguments of `convert`.

    It is written in vectors, since LLVM would not vectorise work in place, and since that compiles much faster.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        record, count, word = signature.args[5], args[4], args[4].type

        @functools.cache
        def field(name: str) -> Any:
            kind = context.get_value_type(record.typeof(name))
            return builder.load(cgutils.get_record_member(builder, args[5], record.offset(name), kind))

        def pointer(at: int, index: Any, size: int, lanes: int) -> Any:
            byte = builder.add(args[at + 1], builder.mul(index, word(size)))
            return element_pointer(context, builder, signature.args[at], args[at], byte, lanes * size)

        for name, _ in CONVERSION:  # before the loops, whose stores might alias them
            field(name)
        swap = builder.icmp_signed("!=", field("swap"), word(0))
        whole = builder.and_(count, word(-_LANES))
        for lanes, first, stop in ((_LANES, word(0), whole), (1, whole, count)):
            with cgutils.for_range_slice(builder, first, stop, word(lanes)) as (index, _):
                kind = ir.VectorType(ir.IntType(bits), lanes) if lanes > 1 else ir.IntType(bits)
                words = builder.load(builder.bitcast(pointer(0, index, bits // 8, lanes), kind.as_pointer()), align=1)
                values = step(builder, builder.select(swap, _reversed(builder, words, bits), words), field)
                target = builder.bitcast(pointer(2, index, out_bits // 8, lanes), values.type.as_pointer())
                _store(builder, values, target, args[6] if lanes * out_bits >= 512 else None)
        return context.get_dummy_value()

    def define(_typing: Any, source: Any, _at: Any, out: Any, _to: Any, _count: Any, record: Any, _stream: Any) -> Any:
        return types.none(source, types.int64, out, types.int64, types.int64, record, types.boolean), build

    return intrinsic(define)


def _store(builder: Any, values: Any, target: Any, stream: Any) -> None:
    """Emit a store, around the cache if `stream` is set and the values fill whole cache lines."""
    if stream is None:
        builder.store(values, target, align=1)
        return
    word = ir.IntType(64)
    aligned = builder.icmp_signed("==", builder.and_(builder.ptrtoint(target, word), word(63)), word(0))
    with builder.if_else(builder.and_(stream, aligned)) as (streamed, cached):
        with streamed:
            store = builder.store(values, target, align=64)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
            # An empty instruction keeps LLVM from merging the two stores into a plain one.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        with cached:
            builder.store(values, target, align=1)


@intrinsic
def _finish_streaming(_typing: Any) -> Any:
    """Wait for streamed stores, which are not ordered with others, so that no thread misses them."""

    def build(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), build


@intrinsic
def copy(_typing: Any, source: Any, _start: Any, out: Any, _out_start: Any, _nbytes: Any) -> Any:
    """Copy `nbytes` from `source[start:]` to `out[out_start:]`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        origin, target = (
            element_pointer(context, builder, signature.args[at], args[at], args[at + 1]) for at in (0, 2)
        )
        cgutils.raw_memcpy(builder, target, origin, args[4], 1)
        return context.get_dummy_value()

    return types.none(source, types.int64, out, types.int64, types.int64), build


@intrinsic
def _move_blocks(
    _typing: Any, source: Any, _at: Any, out: Any, _to: Any, _nbytes: Any, _size: Any, _stream: Any
) -> Any:
    """`copy` whole blocks. With a `size` other than 0, values of so many bytes go last first."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, block = args[4].type, ir.VectorType(ir.IntType(8), _BLOCK)

        def pointer(at: int, index: Any) -> Any:
            first = element_pointer(
                context, builder, signature.args[at], args[at], builder.add(args[at + 1], index), _BLOCK
            )
            return builder.bitcast(first, block.as_pointer())

        for size in (0, 1, 2, 4, 8):
            order = np.arange(_BLOCK).reshape(-1, size or _BLOCK)[::-1].ravel().tolist()
            with (
                builder.if_then(builder.icmp_signed("==", args[5], word(size))),
                cgutils.for_range_slice(builder, word(0), args[4], word(_BLOCK)) as (index, _),
            ):
                opposite = builder.sub(builder.sub(args[4], word(_BLOCK)), index)
                values = builder.load(pointer(0, opposite if size else index), align=1)
                values = builder.shuffle_vector(values, values, ir.VectorType(ir.IntType(32), _BLOCK)(order))
                _store(builder, values, pointer(2, index), args[6])
        return context.get_dummy_value()

    return types.none(source, types.int64, out, types.int64, types.int64, types.int64, types.boolean), build


def _copying(bits: int) -> Callable[..., Any]:
    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        word = ir.IntType(bits)
        flip = builder.icmp_signed("==", field("conversion"), ir.IntType(64)(FLIP_SIGN))
        return builder.xor(words, _spread(builder, builder.select(flip, word(1 << bits - 1), word(0)), words))

    return _loop(bits, bits, step)


def _scaled(builder: Any, values: Any, real: Any, field: Callable[[str], Any]) -> Any:
    scale, zero = (_spread(builder, builder.fptrunc(field(name), real), values) for name in ("scale", "zero"))
    return builder.fadd(builder.fmul(values, scale), zero)


def _scaling_floats(bits: int) -> Callable[..., Any]:
    real = ir.FloatType() if bits == 32 else ir.DoubleType()

    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        return _scaled(builder, builder.bitcast(words, _like(words, real)), real, field)

    return _loop(bits, bits, step)


def _scaling_integers(bits: int) -> Callable[..., Any]:
    real = ir.FloatType() if bits <= 16 else ir.DoubleType()

    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        reals = _like(words, real)
        values = _scaled(builder, (builder.uitofp if bits == 8 else builder.sitofp)(words, reals), real, field)
        if bits == 64:
            unscaled = builder.fcmp_ordered("==", field("scale"), real(1))
            unsigned = builder.and_(unscaled, builder.fcmp_ordered("==", field("zero"), real(2.0**63)))
            flipped = builder.xor(words, _spread(builder, ir.IntType(64)(1 << 63), words))
            values = builder.select(unsigned, builder.uitofp(flipped, reals), values)
        blank = _spread(builder, builder.trunc(field("blank"), ir.IntType(bits)), words)
        nan = _spread(builder, real(np.nan), words)
        blanked = builder.select(builder.icmp_signed("==", words, blank), nan, values)
        return builder.select(builder.icmp_signed("!=", field("has_blank"), ir.IntType(64)(0)), blanked, values)

    return _loop(bits, 32 if bits <= 16 else 64, step)


def _for_any_size(make_loop: Callable[[int], Callable[..., Any]]) -> Callable[..., None]:
    of_one, of_two, of_four, of_eight = map(make_loop, (8, 16, 32, 64))

    @inline
    def loop(source: Bytes, start: int, out: Bytes, out_start: int, count: int, record: Any, stream: bool) -> None:
        if record.itemsize == 1:
            of_one(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 2:
            of_two(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 4:
            of_four(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 8:
            of_eight(source, start, out, out_start, count, record, stream)

    return loop


_copy_values, _scale_integers = _for_any_size(_copying), _for_any_size(_scaling_integers)
_scale_float32, _scale_float64 = map(_scaling_floats, (32, 64))


@inline
def delivered_itemsize(record: Any) -> Any:
    if record.conversion == SCALE_INTEGER:
        return 4 if record.itemsize <= 2 else 8
    return record.itemsize


@routine
def convert(source: Bytes, start: int, out: Bytes, out_start: int, count: int, record: Any, stream: bool) -> None:
    """Convert `count` values as a record with the CONVERSION fields says. In place, if their size stays the same."""
    size = record.itemsize
    if (start + count * size > len(source)) | (out_start + count * delivered_itemsize(record) > len(out)):
        raise ValueError("the values do not fit their arrays")
    if record.conversion == SCALE_INTEGER:
        _scale_integers(source, start, out, out_start, count, record, stream)
    elif record.conversion != SCALE_FLOAT:
        _copy_values(source, start, out, out_start, count, record, stream)
    elif size == 4:
        _scale_float32(source, start, out, out_start, count, record, stream)
    elif size == 8:
        _scale_float64(source, start, out, out_start, count, record, stream)
    if stream:
        _finish_streaming()


@inline
def checked_region(regions: Array, k: int, height: int, width: int) -> tuple[Any, Any, Any, Any]:
    top, left, rows, columns = regions[k, 0], regions[k, 1], regions[k, 2], regions[k, 3]
    if (top < 0) | (left < 0) | (rows < 1) | (columns < 1) | (rows > height - top) | (columns > width - left):
        raise ValueError("a region is empty or outside its image")
    return top, left, rows, columns


@routine
def lay_out(images: Array, regions: Array, table: Array) -> int:
    """Fill in the sizes, offsets and strides of a table of REGION, and give the bytes that it needs."""
    nbytes = 0
    for k in range(len(images)):
        image, region = images[k], table[k]
        _, _, height, width = checked_region(regions, k, image.height, image.width)
        pixel = image.channels if image.interleaved else 1
        region.height, region.width, region.offset = height, width, nbytes
        region.row_stride = pixel if image.transposed else pixel * width
        region.column_stride = pixel * height if image.transposed else pixel
        region.channel_stride = 1 if image.interleaved else height * width
        nbytes += (height * width * image.channels * image.itemsize + ALIGNMENT - 1) & -ALIGNMENT
    return nbytes


@routine
def read_regions(
    handles: Array,
    names: Bytes,
    images: Array,
    regions: Array,
    flips: Array,
    out: Bytes,
    starts: Array,
    itemsize: int,
    strips: Bytes,
) -> int:
    """Read each region to `out[starts[k]:]`, converted to values of `itemsize`, or as stored if that is 0.

    A region that `flips` marks along (y, x) must be stored a channel at a time, in rows that fit into a strip.
    """
    total, strip, spare = 0, strips[:STRIP_BYTES], strips[STRIP_BYTES:]
    stream = (itemsize != 0) & (len(out) >= STREAM_BYTES)
    for k in range(len(images)):
        image, upside_down, mirrored = images[k], flips[k, 0], flips[k, 1]
        flipped = upside_down | mirrored
        first, planes, plane_stride, lines, stride, run = _runs(image, regions, k, flipped)
        size, room = image.itemsize, len(strip) // image.itemsize
        converting = (itemsize != 0) & ((image.swap != 0) | (image.conversion != KEEP))
        out_size = itemsize if converting else size
        together = max(room // stride, 1) if (stride - run) * size <= _WIDEST_GAP_READ else 1

        descriptor, succeeded = acquire(handles, k, names), True
        for plane in range(planes):
            line = 0
            while (line < lines) & succeeded:
                offset = image.offset + (first + plane * plane_stride + line * stride) * size
                count = _least(lines - line, together)
                at = starts[k] + (plane * lines + (lines - line - count if upside_down else line)) * run * out_size
                nbytes = ((count - 1) * stride + run) * size
                in_place = (stride == run) & (not converting)  # the kernel's copy is the quickest way in
                if (count > 1) & (not converting) & (not in_place) & (run * size % _BLOCK == 0):
                    succeeded &= fill(descriptor, offset, strip, 0, nbytes)
                    _pick_lines(strip, stride * size, out[at:], count, run * size, upside_down, size * mirrored, stream)
                elif flipped | (count > 1):
                    source, start = (out, at) if in_place else (strip, 0)
                    succeeded &= fill(descriptor, offset, source, start, nbytes)
                    for index in range(count):
                        to = (count - 1 - index if upside_down else index) * run * size
                        if mirrored:
                            _mirror(source, start + index * stride * size, spare, to, run, size)
                        else:
                            copy(source, start + index * stride * size, spare, to, run * size)
                    if (itemsize != 0) & (not in_place):
                        convert(spare, 0, out, at, count * run, image, stream)
                    else:
                        copy(spare, 0, out, at, count * run * size)
                elif converting:
                    for done in range(0, run, room):
                        values = _least(run - done, room)
                        succeeded &= fill(descriptor, offset + done * size, strip, 0, values * size)
                        convert(strip, 0, out, at + done * out_size, values, image, stream)
                else:
                    succeeded &= fill(descriptor, offset, out, at, nbytes)
                line, total = line + count, total + nbytes
        release(handles, k, names, descriptor, succeeded)
    return total


@routine
def _pick_lines(
    strip: Bytes, stride: int, out: Bytes, count: int, nbytes: int, upside_down: bool, mirrored_size: int, stream: bool
) -> None:
    """Copy lines of whole blocks straight from a strip to their places."""
    if ((count - 1) * stride + nbytes > len(strip)) | (count * nbytes > len(out)):
        raise ValueError("the values do not fit their arrays")
    for index in range(count):
        to = (count - 1 - index if upside_down else index) * nbytes
        _move_blocks(strip, index * stride, out, to, nbytes, mirrored_size, stream)
    if stream:
        _finish_streaming()


@inline
def _mirror_words(source: Array, out: Array) -> None:
    last = len(source) - 1
    for i in range(len(source)):
        out[i] = source[np.uint64(last - i)]


@routine
def _mirror(source: Bytes, start: int, out: Bytes, out_start: int, count: int, size: int) -> None:
    """Copy `count` values of `size` bytes, last first."""
    if (start + count * size > len(source)) | (out_start + count * size > len(out)):
        raise ValueError("the values do not fit their arrays")
    origin, target = address_in(source) + start, address_in(out) + out_start
    if size == 4:
        _mirror_words(array_at(origin, count, np.uint32), array_at(target, count, np.uint32))
    elif size == 2:
        _mirror_words(array_at(origin, count, np.uint16), array_at(target, count, np.uint16))
    elif size == 8:
        _mirror_words(array_at(origin, count, np.uint64), array_at(target, count, np.uint64))
    else:
        _mirror_words(array_at(origin, count, np.uint8), array_at(target, count, np.uint8))


@inline
def _runs(image: Any, regions: Array, k: int, keep_lines: bool) -> tuple[Any, ...]:
    """Where a region lies in its image, counted in values.

    That is its start, its count of planes and their stride, its count of lines and their stride, and a line's length.
    Lines and planes that touch are joined, unless `keep_lines` is set.
    """
    top, left, lines, run = checked_region(regions, k, image.height, image.width)
    all_lines, stride = image.height, image.width
    if image.transposed:
        top, left, lines, run, all_lines, stride = left, top, run, lines, stride, all_lines
    planes, pixel = (1, image.channels) if image.interleaved else (image.channels, 1)
    first, plane_stride = (top * stride + left) * pixel, all_lines * stride * pixel
    run, stride = run * pixel, stride * pixel
    if (run == stride) & (not keep_lines):
        run, stride, lines = run * lines, run * lines, 1
    if (run == plane_stride) & (not keep_lines):
        run, stride, plane_stride, planes = run * planes, run * planes, run * planes, 1
    return first, planes, plane_stride, lines, stride, run


@inline
def _least(one: int, other: int) -> Any:
    return one if one < other else other


@routine
def convert_regions(table: Array, data: Bytes, out: Bytes, growth: int, rasters: Array) -> None:
    """Convert each region to `growth` times its offset in `out`, which may be `data` if that is 1."""
    for k in range(len(table)):
        region = table[k]
        if (region.swap != 0) | (region.conversion != KEEP) | (growth != 1):
            count = region.height * region.width * region.channels
            stream = (growth != 1) & (count * region.itemsize * growth >= STREAM_BYTES)
            convert(data, region.offset, out, region.offset * growth, count, region, stream)
        rasters[k, ADDRESS], rasters[k, ROW_STRIDE] = address_in(out) + region.offset * growth, region.row_stride
        rasters[k, COLUMN_STRIDE], rasters[k, CHANNEL_STRIDE] = region.column_stride, region.channel_stride
