"""Make the workloads' data, about 5 GB in all. What is there already is used as it is."""

import io
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray
from PIL import Image

from benchmarks import workloads as w
from indexers.formats.tfrecord.writing import encode_example, frame

_PICTURE_SHARDS, _SCALE_SHARDS = 8, 10
_PARQUET_ROWS, _MOST_LINKS = 4000, 50_000
_MOSAIC_TILE = (375, 500)
_TRIPLES, _PLAIN_FITS, _RICE_FITS = 300, 200, 8
_VOLUMES = 12


def make(names: Iterable[str], data: Path, photos: Path | None) -> None:
    missing = [name for name in dict.fromkeys(names) if not (data / name).exists()]
    makers = dict(MAKERS)
    if FROM_PHOTOS.keys() & missing:
        makers |= {name: partial(maker, _photos_in(photos)) for name, maker in FROM_PHOTOS.items()}
    for name in missing:
        print(f"Making {data / name}", file=sys.stderr)
        target, unfinished = data / name, data / ".unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        makers[name](unfinished / target.name)
        target.parent.mkdir(exist_ok=True)
        (unfinished / target.name).rename(target)
        unfinished.rmdir()


def _record(encoded: bytes, label: int) -> bytes:
    return frame(encode_example({w.PICTURE: encoded, w.LABEL: np.array(label)}))


def _photos_in(photos: Path | None) -> list[bytes]:
    paths = w.photographs(photos) if photos else []
    if len(paths) < w.PICTURE_BATCH:
        raise ValueError(f"give --photos a folder of at least {w.PICTURE_BATCH} JPEG photographs, such as ImageNet's")
    return [path.read_bytes() for path in paths]


def _records(photos: list[bytes]) -> list[bytes]:
    return [_record(photo, label) for label, photo in enumerate(photos)]


def _write_cycled(records: list[bytes], count: int, path: Path) -> None:
    with path.open("wb", buffering=2**20) as file:
        file.writelines(islice(cycle(records), count))


def _shard_picks(photos: list[bytes], count: int) -> list[NDArray[np.int64]]:
    """The photographs of each shard, by their numbers, for `count` samples in all."""
    return np.array_split(np.random.default_rng(0).permutation(count) % len(photos), _PICTURE_SHARDS)


def _picture_shards(photos: list[bytes], folder: Path) -> None:
    """Every photograph twice, and beside each shard the index that DALI needs."""
    folder.mkdir()
    records = _records(photos)
    for number, picks in enumerate(_shard_picks(photos, 2 * len(photos))):
        with (
            (folder / f"train-{number}.tfrecord").open("wb") as shard,
            (folder / f"train-{number}.idx").open("w") as idx,
        ):
            for pick in picks:
                print(shard.tell(), shard.write(records[pick]), file=idx)


def _write_tar(samples: Iterable[tuple[bytes, int]], path: Path) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, (picture, label) in enumerate(samples):
            for suffix, data in ("cls", b"%d" % label), ("jpg", picture):
                info = tarfile.TarInfo(f"{path.stem}_{number:06}.{suffix}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


def _picture_tars(photos: list[bytes], folder: Path) -> None:
    """The samples of `_picture_shards`, as WebDataset."""
    folder.mkdir()
    for number, picks in enumerate(_shard_picks(photos, 2 * len(photos))):
        _write_tar(((photos[pick], pick) for pick in picks), folder / f"train-{number}.tar")


def _many_members(path: Path) -> None:
    Image.fromarray(np.random.default_rng(5).integers(0, 256, (32, 32, 3), np.uint8)).save(out := io.BytesIO(), "JPEG")
    _write_tar(((out.getvalue(), number % 1000) for number in range(w.MEMBERS // 2)), path)


def _large_picture_shards(photos: list[bytes], folder: Path) -> None:
    """Mosaics of the photographs, saved as a phone's camera would. Enlargements would have too little detail."""
    pictures = [Image.open(io.BytesIO(photo)).convert("RGB").resize(_MOSAIC_TILE[::-1]) for photo in photos]
    tiles, rng, mosaics = np.stack(list(map(np.asarray, pictures))), np.random.default_rng(4), []
    for _ in range(w.PICTURE_BATCH):
        grid = tiles[rng.integers(len(tiles), size=np.floor_divide(w.LARGE_SIZE, _MOSAIC_TILE))]
        mosaic = Image.fromarray(grid.swapaxes(1, 2).reshape(*w.LARGE_SIZE, 3))
        mosaic.save(out := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        mosaics.append(out.getvalue())
    _picture_shards(mosaics, folder)


def _large_records(photos: list[bytes], path: Path) -> None:
    records = _records(photos)
    _write_cycled(records, round(1e9 * len(records) / sum(map(len, records))), path)


def _small_records(count: int, path: Path) -> None:
    rng = np.random.default_rng(1)
    _write_cycled([_record(rng.bytes(44), label) for label in range(1000)], count, path)


def _small_shards(count: int, folder: Path) -> None:
    folder.mkdir()
    for number in range(_SCALE_SHARDS):
        _small_records(count // _SCALE_SHARDS, folder / f"{number}.tfrecord")


def _npy_parts(folder: Path) -> None:
    rng = np.random.default_rng(2)
    for part in w.PARTS:
        (folder / part).mkdir(parents=True)
        for number in range(_TRIPLES):
            np.save(folder / part / f"{number:04}.npy", rng.random((w.PART_SIDE, w.PART_SIDE), np.float32))


def _volumes(folder: Path) -> None:
    rng, shape = np.random.default_rng(9), (1, *[w.VOLUME_SIDE] * 3)
    for part in w.VOLUME_PARTS:
        (folder / part).mkdir(parents=True)
    for number in range(_VOLUMES):
        np.save(folder / "image" / f"{number:04}.npy", rng.random(shape, np.float32))
        np.save(folder / "mask" / f"{number:04}.npy", rng.integers(0, 3, shape, np.uint8))


def _chunked(folder: Path) -> None:
    """Smooth fields with noise, compressed as netCDF4 and zarr do it by default."""
    import h5py
    import zarr

    folder.mkdir()
    time, y, x = np.ogrid[tuple(map(slice, w.CHUNKED_SHAPE))]
    fields = (280 + 20 * np.sin(x / 90 + time) * np.cos(y / 70)).astype(np.float32)
    fields += np.random.default_rng(5).standard_normal(w.CHUNKED_SHAPE, np.float32)
    with h5py.File(folder.parent / w.CHUNKED["hdf5"], "w") as file:
        file.create_dataset("x", data=fields, chunks=w.CHUNK_SHAPE, compression="gzip", shuffle=True)
    zarr.open_group(folder.parent / w.CHUNKED["zarr"], mode="w").create_array("x", data=fields, chunks=w.CHUNK_SHAPE)


def _parquet_shards(photos: list[bytes], folder: Path) -> None:
    """The photographs as `datasets` stores them, in pyarrow's default compression. They outgrow the cache of rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    note = {"huggingface": '{"info": {"features": {"image": {"_type": "Image"}}}}'}
    for number, labels in enumerate(_shard_picks(photos, _PARQUET_ROWS)):
        images = [{"bytes": photos[label], "path": f"{label}.JPEG"} for label in labels]
        table = pa.table({"image": images, "label": labels}, metadata=note)
        pq.write_table(table, folder / f"train-{number}.parquet", w.ROWS_A_GROUP)


def _labelled_pictures(folder: Path) -> None:
    """Links to a tiny picture, and a table of their labels."""
    (folder / "pictures").mkdir(parents=True)
    for first in range(0, w.JOINED, _MOST_LINKS):
        Image.new("RGB", (8, 8)).save(original := folder / "pictures" / f"{first:08}.jpg")
        for number in range(first + 1, min(first + _MOST_LINKS, w.JOINED)):
            original.with_stem(f"{number:08}").hardlink_to(original)
    _write_labels(w.JOINED, folder)


def _tables(folder: Path) -> None:
    folder.mkdir()
    for count in w.JOINED_NAMES:
        _write_labels(count, folder)


def _write_labels(count: int, folder: Path) -> None:
    """A CSV file with a row for each of so many pictures, in another order than theirs."""
    order = np.random.default_rng(0).permutation(count).tolist()
    rows = (f"{number:08},breed {number % 120},{number % 997 / 10}\n" for number in order)
    (folder / f"{count}.csv").write_text("id,breed,mass\n" + "".join(rows))


def _fits_files(count: int, make_hdu: Callable[[np.random.Generator, int], fits.ImageHDU], folder: Path) -> None:
    folder.mkdir()
    rng = np.random.default_rng(3)
    for number in range(count):
        make_hdu(rng, w.FITS_SETS[folder.name].side).writeto(folder / f"{number:04}.fits")


def _floats(rng: np.random.Generator, side: int) -> fits.PrimaryHDU:
    return fits.PrimaryHDU(rng.random((side, side), np.float32))


def _scaled_integers(rng: np.random.Generator, side: int) -> fits.PrimaryHDU:
    hdu = fits.PrimaryHDU(rng.integers(-30_000, 30_000, (side, side), np.int16))
    hdu.header.update(BSCALE=0.25, BZERO=1000.0)
    return hdu


def _sun(rng: np.random.Generator, side: int) -> fits.CompImageHDU:
    """A disc that darkens to its limb, a corona and photon noise, in a tile for each row."""
    offsets = np.arange(side) - side // 2
    radius = np.hypot(offsets[:, None], offsets) / 1600
    disc, corona = 1500 + 2500 * np.sqrt(np.maximum(1 - radius**2, 0)), 100 + 1500 * np.exp(6 * (1 - radius))
    light = np.where(radius < 1, disc, corona)
    counts = np.rint(rng.normal(light, 1.15 * np.sqrt(light))).astype(np.int32)
    return fits.CompImageHDU(counts, compression_type="RICE_1", tile_shape=(1, side))


FROM_PHOTOS: dict[str, Callable[[list[bytes], Path], None]] = {
    "imagenet": _picture_shards,
    "webdataset": _picture_tars,
    f"{w.LARGE}/imagenet": _large_picture_shards,
    w.PARQUET: _parquet_shards,
    w.LARGE_RECORDS: _large_records,
}
MAKERS: dict[str, Callable[[Path], None]] = {
    w.SMALL_RECORDS: partial(_small_records, 2_000_000),
    w.MILLION: partial(_small_shards, 1_000_000),
    w.TEN_MILLION: partial(_small_shards, 10_000_000),
    w.TAR_OF_MEMBERS: _many_members,
    "npy": _npy_parts,
    "volumes": _volumes,
    "chunked": _chunked,
    w.LABELLED: _labelled_pictures,
    w.TABLES: _tables,
    "fits_f32": partial(_fits_files, _PLAIN_FITS, _floats),
    "fits_i16": partial(_fits_files, _PLAIN_FITS, _scaled_integers),
    "fits_rice": partial(_fits_files, _RICE_FITS, _sun),
}
