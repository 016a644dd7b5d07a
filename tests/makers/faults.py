"""Small datasets of COUNT samples with one everyday fault each. Sample n is filled with the value 10 * n."""

import gzip
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tests.makers.decoding import encode
from tests.makers.fits import compressed, plain, tile_spans
from tests.makers.tfrecord import example, record

COUNT, BAD = 12, 6  # in three shards, the bad sample is record 2 of the second
HTML = b"<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


@dataclass(frozen=True)
class Fault:
    """files: sound contents by name. content: what stands in the place of the bad one. cause: a pattern."""

    files: dict[str, bytes]
    content: bytes
    place: str | None
    cause: str
    lost: Sequence[int] = (BAD,)

    @property
    def name(self):
        return list(self.files)[BAD * len(self.files) // COUNT]

    def write(self, folder):
        return write(folder, self.files | {self.name: self.content}) / self.name


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def numbers_in(batch):
    """Which samples these are."""
    values = next(batch[name] for name in ("image", "data") if name in batch)
    return [round(float(sample.mean()) / 10) for sample in values]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 16]) + content[at + 1 :]


def pixels(number, dtype=np.uint8, shape=(16, 16)):
    return (10 * number + np.indices(shape).sum(0) % 3).astype(dtype)


def jpeg(number):
    return encode(pixels(number), "JPEG")


def npy(array, save=np.save):
    save(out := io.BytesIO(), array)
    return out.getvalue()


def npz(array):
    return npy(array, lambda out, array: np.savez(out, data=array))


def files_of(suffix, make):
    return {f"{number:02}{suffix}": make(number) for number in range(COUNT)}


def records():
    return [record(example({"image": jpeg(number), "label": number})) for number in range(COUNT)]


def shards():
    return {f"train-{shard}-of-3": b"".join(records()[4 * shard : 4 * shard + 4]) for shard in range(3)}


def in_shard(bad_record, cause):
    framed = records()
    return Fault(shards(), b"".join([*framed[4:BAD], bad_record, framed[BAD + 1]]), "record 2", cause)


def in_file(suffix, make, harm, place, cause):
    return Fault(files_of(suffix, make), harm(make(BAD)), place, cause)


def _cut_shard():
    whole = shards()["train-1-of-3"]
    return Fault(
        shards(), whole[:-9], "record 3", f"expected at least {len(whole):,} bytes, found {len(whole) - 9:,}", [7]
    )


def _cut_gzip():
    files = {f"{name}.gz": gzip.compress(shard, 0) for name, shard in shards().items()}
    return Fault(files, files["train-1-of-3.gz"][:-30], None, "stream is cut", [7])


def _deep_first_picture():
    deep, framed = record(example({"image": encode(pixels(0, np.uint16), "PNG"), "label": 0})), records()
    return Fault({"train": b""}, b"".join([deep, *framed[1:]]), "record 0", "uint16 .* others are uint8 with 3", [0])


def _zeroed_tile(content):
    offset, nbytes = tile_spans(content)[0][5]
    return content[:offset] + bytes(nbytes) + content[offset + nbytes :]


def _array(number):
    return npy(pixels(number))


def _colours(number, channels=3):
    return npy(pixels(number, shape=(16, 16, channels)))


def _fits(number):
    return plain(pixels(number))


def _rice(number):
    return compressed(pixels(number, np.int16))


def _png(number):
    return encode(pixels(number), "PNG")


FAULTS = {
    "cut shard": _cut_shard,
    "cut gzip shard": _cut_gzip,
    "bit in a payload": lambda: in_shard(flipped(records()[BAD], 60), "payload fails its checksum"),
    "bit in a length": lambda: in_shard(flipped(records()[BAD], 1), "length .* fails its checksum"),
    "length of zeros": lambda: in_shard(bytes(12) + records()[BAD][12:], "length .* fails its checksum"),
    "bit in the first length": lambda: Fault(shards(), flipped(shards()["train-1-of-3"], 0), "record 0", "length", [4]),
    "no Example": lambda: in_shard(record(b"\xff\xff"), "not an Example"),
    "HTML page": lambda: Fault(shards(), HTML, None, "HTML page", range(4, 8)),
    "LFS pointer": lambda: Fault(shards(), LFS, None, "Git LFS pointer", range(4, 8)),
    "missing label": lambda: in_shard(record(example({"image": jpeg(BAD)})), "'label' is missing"),
    "missing picture": lambda: in_shard(record(example({"label": BAD})), "picture is missing"),
    "label of floats": lambda: in_shard(record(example({"image": jpeg(BAD), "label": 0.5})), "floats, not integers"),
    "cut JPEG in a record": lambda: in_shard(record(example({"image": jpeg(BAD)[:-9], "label": BAD})), "truncated"),
    "deep first picture": _deep_first_picture,
    "cut JPEG": lambda: in_file(".jpg", jpeg, lambda data: data[:-9], None, "truncated"),
    "empty JPEG": lambda: in_file(".jpg", jpeg, lambda _: b"", None, "empty"),
    "bit in a PNG": lambda: in_file(".png", _png, lambda data: flipped(data, 50), None, "checksum"),
    "cut npy": lambda: in_file(".npy", _array, lambda data: data[:-9], None, "expected 384 bytes .* found 375"),
    "other dtype": lambda: in_file(
        ".npy", _array, lambda _: npy(pixels(BAD, "f8")), None, "float64, but most are uint8"
    ),
    "other axes": lambda: in_file(
        ".npy", _array, lambda _: npy(pixels(BAD, shape=(3, 16, 16))), None, r"\(3, 16, 16\)"
    ),
    "other channels": lambda: in_file(
        ".npy", _colours, lambda _: _colours(BAD, 4), None, "4 channels, but most have 3"
    ),
    "pickle": lambda: in_file(".npy", _array, lambda _: npy(np.array([{}])), None, "pickled"),
    "bit in an npz": lambda: in_file(
        ".npz", lambda n: npz(pixels(n)), lambda d: flipped(d, 300), "member 'data'", "CRC"
    ),
    "cut FITS": lambda: in_file(".fits", _fits, lambda data: data[:3000], "HDU 0", "expected 3,136 bytes, found 3,000"),
    "no END": lambda: in_file(".fits", _fits, lambda data: data.replace(b"END ", b"    "), "HDU 0", "END"),
    "Rice tile": lambda: in_file(".fits", _rice, _zeroed_tile, "HDU 1, tile 5", "damaged"),
}
# These can be read, but not batched with the others.
MISFITS = {
    "other shape": lambda: in_file(".npy", _array, lambda _: npy(pixels(BAD, shape=(9, 16))), None, r"\(9, 16\)"),
}
SOUND = {
    "tfrecord": shards,
    "npy": lambda: files_of(".npy", _array),
    "fits": lambda: files_of(".fits", _fits),
    "rice": lambda: files_of(".fits", _rice),
    "jpeg": lambda: files_of(".jpg", jpeg),
}
