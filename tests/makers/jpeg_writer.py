"""A JPEG writer for what encoders do not offer: any sampling, any Huffman tables and any coefficients."""

import struct

import numpy as np

DC_SYMBOLS = list(range(12))
AC_SYMBOLS = [0, 0xF0, *(run << 4 | size for run in range(16) for size in range(1, 12))]
SAMPLINGS = [
    *([luma, (1, 1), (1, 1)] for luma in ((1, 1), (2, 1), (1, 2), (2, 2))),
    *([luma, chroma, chroma] for luma, chroma in (((2, 2), (1, 2)), ((2, 2), (2, 1)), ((1, 2), (1, 2)))),
    [(2, 2)],
]


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def random_code(symbols, rng, by_rank=False):
    """A table's counts and symbols, and each symbol's bits. `by_rank` gives short codes to small runs and sizes."""
    if by_rank:
        symbols = sorted(symbols, key=lambda symbol: (symbol >> 4) + 2 * (symbol & 15))
    lengths, room = [], 2**16 - 1
    for others in reversed(range(len(symbols))):
        length = int(rng.integers(2, 4) + len(lengths) // 2 if by_rank else rng.integers(1, 17))
        length = min(length, 16)
        while 2 ** (16 - length) > room - others:
            length += 1
        lengths.append(length)
        room -= 2 ** (16 - length)
    codes, start = {}, 0
    for length, symbol in sorted(zip(lengths, symbols, strict=True)):
        codes[symbol], start = f"{start:016b}"[:length], start + 2 ** (16 - length)
    return bytes([*(lengths.count(length) for length in range(1, 17)), *codes]), codes


def coded(codes, run, value):
    size = abs(value).bit_length()
    return codes[run << 4 | size] + (f"{value - (value < 0) & 2**size - 1:0{size}b}" if size else "")


def coded_block(dc_codes, ac_codes, difference, values):
    bits, run = coded(dc_codes, 0, difference), 0
    for value in values:
        if value:
            bits += ac_codes[0xF0] * (run // 16) + coded(ac_codes, run % 16, value)
        run = 0 if value else run + 1
    return bits + (ac_codes[0] if run else "")


def stuffed(bits):
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")


def written(height, width, sampling, seed=0, interval=0, largest=40, step=2, by_rank=False):
    """Random coefficients of up to `largest`. `sampling` has an (across, down) for each component."""
    rng, head, codes = np.random.default_rng(seed), b"\xff\xd8", []
    for c in range(len(sampling)):
        (dc_table, dc_codes), (ac_table, ac_codes) = random_code(DC_SYMBOLS, rng), random_code(AC_SYMBOLS, rng, by_rank)
        head += segment(0xC4, bytes([c + 1]) + dc_table + bytes([0x13 - c]) + ac_table)
        steps = rng.integers(1, step + 1, 64)
        head += segment(0xDB, bytes([0x10 * (c % 2) + c]) + steps.astype(">u2" if c % 2 else "u1").tobytes())
        codes.append((dc_codes, ac_codes))
    components = [bytes([c + 1, across << 4 | down, c]) for c, (across, down) in enumerate(sampling)]
    head += segment(0xC1, struct.pack(">BHHB", 8, height, width, len(sampling)) + b"".join(components))
    head += segment(0xDD, struct.pack(">H", interval))
    chosen = [bytes([c + 1, c + 1 << 4 | 3 - c]) for c in range(len(sampling))]
    head += segment(0xDA, bytes([len(sampling)]) + b"".join(chosen) + b"\0\x3f\0")

    sampling = sampling if len(sampling) > 1 else [(1, 1)]
    across, down = np.max(sampling, axis=0).tolist()
    scan, bits, predictors = b"", "", [0, 0, 0]
    for mcu in range(-(-height // (8 * down)) * -(-width // (8 * across))):
        if interval and mcu and mcu % interval == 0:
            scan += stuffed(bits) + b"\xff" * int(rng.integers(1, 3)) + bytes([0xD0 + (mcu // interval - 1) % 8])
            bits, predictors = "", [0, 0, 0]
        for c, (blocks_across, blocks_down) in enumerate(sampling):
            for _ in range(blocks_across * blocks_down):
                dc, kept = int(rng.integers(-400, 400)), rng.random(63) < rng.choice([0, 0.03, 0.3, 1])
                values = rng.integers(-largest, largest + 1, 63) * kept
                bits += coded_block(*codes[c], dc - predictors[c], values.tolist())
                predictors[c] = dc
    return head + scan + stuffed(bits) + b"\xff\xd9"
