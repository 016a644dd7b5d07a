"""The arrays of npy and npz files: their scan, and the table that reads them."""

import functools
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, warn
from indexers.base.limits import EXPANDED_BYTES
from indexers.contract import Catalog, Options, Scan
from indexers.formats.archives.zips import ENCRYPTED, data_offset, directory_of
from indexers.formats.arrays.series import DEFLATE_GROWTH, MOST_BYTES, Form, Series, StoredArray, scan_of
from indexers.formats.arrays.table import ArrayTable
from indexers.formats.catalogs import check_shared_names, leave_out
from indexers.formats.npy.header import SAVE_AGAIN, NpyHeader, PickledError, read_header
from indexers.storage.files import File
from indexers.storage.spill import Spill

CHUNK_BYTES = 2**20


def scan_file(file: File) -> Scan:
    """The array of a npy file, or those of an archive's members."""
    if file.read(0, 2) == b"PK":
        return _scan_archive(file)
    header = read_header(functools.partial(file.read, 0), file.path, None)
    _check_length(header, file.size, file.path, None)
    form = _form("data", None, header, None)
    return scan_of([StoredArray(form, header.shape, header.nbytes, header.data_nbytes, 0, header.nbytes)])


def _form(name: str, place: str | None, header: NpyHeader, encoding: str | None) -> Form:
    return {"name": name, "place": place, "stored": header.description, "fortran": header.fortran, "encoding": encoding}


def _check_length(header: NpyHeader, found: int, path: str, place: str | None) -> None:
    if found < (expected := header.nbytes + header.data_nbytes):
        cause = f"cut short: expected {expected:,} bytes for shape {header.shape}, found {found:,}"
        raise DataError(cause, path=path, place=place, advice=SAVE_AGAIN)


def _scan_archive(file: File) -> Scan:
    members = {info.filename: info for info in directory_of(file) if info.filename.endswith(".npy")}
    entries, pickled = [], {}
    for filename, info in members.items():
        name = filename.removesuffix(".npy")
        try:
            entries.append(_scan_member(file, name, info))
        except PickledError as error:
            pickled[name] = error
    if not entries:
        advice = "Unpack it, and open what it holds."
        raise next(iter(pickled.values()), DataError("a zip archive with no npy array", path=file.path, advice=advice))
    return scan_of(entries, archive=True, pickled=list(pickled))


def _scan_member(file: File, name: str, info: zipfile.ZipInfo) -> StoredArray:
    place = f"member {name!r}"

    def refuse(cause: str, advice: str = SAVE_AGAIN) -> DataError:
        return DataError(cause, path=file.path, place=place, advice=advice)

    deflated = info.compress_type == zipfile.ZIP_DEFLATED
    if info.flag_bits & ENCRYPTED or not (deflated or info.compress_type == zipfile.ZIP_STORED):
        cause = "it is encrypted" if info.flag_bits & ENCRYPTED else f"zip method {info.compress_type} is not supported"
        raise refuse(cause, "Save it with numpy.savez or numpy.savez_compressed.")
    start, size = data_offset(file, info), info.compress_size
    if start is None:
        raise refuse("its zip header is damaged")
    if start + size > file.size:
        raise refuse(f"cut short: expected {start + size:,} bytes, found {file.size:,}")

    if not deflated:
        header = read_header(lambda nbytes: file.read(start, min(nbytes, size)), file.path, place)
        _check_length(header, size, file.path, place)
        form, skipped = _form(name, place, header, None), header.nbytes
        return StoredArray(form, header.shape, start + skipped, size - skipped, start, skipped, info.CRC)
    header = read_header(lambda nbytes: b"".join(_inflated(file, start, size, nbytes, place)), file.path, place)
    EXPANDED_BYTES.check(header.data_nbytes, path=file.path, place=place)
    _check_length(header, min(info.file_size, size * DEFLATE_GROWTH), file.path, place)
    return StoredArray(_form(name, place, header, "deflate"), header.shape, start, size, start, header.nbytes, info.CRC)


def table_of(catalog: Catalog, options: Options) -> ArrayTable:
    """A table with a feature for each name that the files give to an array."""
    rows = bool(options.given.get("rows"))
    by_name = [{form["name"]: form for form in layout["arrays"]} for layout in catalog.layouts]
    in_use = np.flatnonzero(np.bincount(catalog.layout_ids))
    names = dict.fromkeys(name for layout_id in in_use for name in by_name[layout_id])
    check_shared_names(catalog, len(names))
    series: dict[str, Series] = {
        name: _NpySeries(catalog, [forms.get(name) for forms in by_name], rows) for name in names
    }
    if pickled := {name for layout in catalog.layouts for name in layout.get("pickled", ())} - series.keys():
        _warn_left_out(catalog, pickled, "they hold pickled Python objects")

    counts, damage = np.ones(len(catalog.files), np.int64), list[DataError]()
    if rows:
        wanted = [name for name in series if name in options.wanted]
        counts, damage = _count_rows(series, wanted, options.skip_bad)
        unlike = {name: (one.counts != counts) & one.present & (counts > 0) for name, one in series.items()}
        odd = [name for name in series if unlike[name].any()]
        if len(odd) == len(series) or set(wanted) & set(odd):
            number = int(np.argmax(np.any([unlike[name] for name in wanted or series], axis=0)))
            found = ", ".join(f"{name}: {max(series[name].counts[number], 0):,}" for name in wanted or series)
            cause = f"the members do not have equal numbers of rows ({found:.200})"
            advice = "Choose members of one length with fields=, or leave out rows=True."
            raise DataError(cause, path=catalog.files.paths[number], advice=advice)
        if odd and not wanted:
            reason = "they do not have as many rows as the largest member (fields= can choose them)"
            _warn_left_out(catalog, odd, reason)
        series = {name: one for name, one in series.items() if name not in odd}
    archives = any(layout.get("archive") for layout in catalog.layouts)
    result = ArrayTable(catalog.files, series, counts, may_be_image=not archives)
    result.damage = damage
    result.passed_over = [*sorted(pickled), *(name for name in names if name not in series)]
    return result


def _count_rows(named: dict[str, Series], wanted: Sequence[str], skip_bad: bool) -> tuple[Array, list[DataError]]:
    """Each file's count of rows, and the errors of the files that have none.

    The count is that of the file's largest array, among those that are wanted if it has any.
    """
    series = list(named.values())
    sizes = [
        np.where(one.counts >= 0, one.counts * one.sample_nbytes + 2 * MOST_BYTES * (name in wanted), -1) - ~one.present
        for name, one in named.items()
    ]
    largest = np.argmax(sizes, axis=0)
    counts = np.array([one.counts for one in series])[largest, np.arange(len(largest))]
    why = "the array has no axes, so no rows", "Leave out rows=True, or this file."
    problems = {at: series[largest[at]].error(at, None, *why) for at in np.flatnonzero(counts < 0).tolist()}
    return counts, leave_out(problems, counts, skip_bad)


def _warn_left_out(catalog: Catalog, names: Iterable[str], reason: str) -> None:
    warn(f"{catalog.files.paths[0]}: members left out because {reason}: {', '.join(sorted(names))}")


class _NpySeries(Series):
    """A series of npy arrays. To read rows of a deflated one, it is first expanded into a temporary file."""

    def __init__(self, catalog: Catalog, forms: Sequence[Form | None], rows: bool) -> None:
        super().__init__(catalog, forms, rows)
        self._spill = Spill()

    def fetch(self, number: int, slot: int) -> tuple[Array, int]:
        entry, data = self.entries[number], np.empty(self.sample_nbytes[number], np.uint8)
        nbytes = len(data)
        with self.files.open(number) as file:
            if self.plain[number]:
                self._read_sample(file, int(entry["offset"]), number, slot, data)
            elif self.rows:
                self._read_sample(*self._spill.locate(number, lambda: self._inflate(file, number)), number, slot, data)
            else:
                done, nbytes = 0, int(entry["nbytes"])
                for chunk in self._inflate(file, number):
                    data[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    done += len(chunk)
        form_id = self.form_ids[number]
        order: Literal["C", "F"] = "F" if self.fortran[number] else "C"
        array: Array = np.ndarray(self.shape(number), self.stored_dtypes[form_id], data, order=order)
        return array.astype(self.dtypes[form_id], copy=False), nbytes

    def _read_sample(self, file: File, offset: int, number: int, slot: int, out: Array) -> None:
        if not (self.rows and self.fortran[number] and len(out)):
            file.read_into(offset + slot * len(out), out)
            return
        # In Fortran order the first axis varies fastest, so a row's values lie far apart.
        size, count = int(self.itemsizes[number]), int(self.counts[number])
        values = out.reshape(-1, size)
        at_once = CHUNK_BYTES // (count * size) if count * size <= 4096 else 1
        strip = np.empty((min(at_once, len(values)), count if at_once > 1 else 1, size), np.uint8)
        for first in range(0, len(values), at_once):
            part = strip[: len(values) - first]
            span = part.reshape(-1)[: ((len(part) - 1) * count + 1) * size]
            file.read_into(offset + (first * count + slot) * size, span)
            values[first : first + at_once] = part[:, 0]

    def _inflate(self, file: File, number: int) -> Iterator[bytes]:
        """The array's bytes, in chunks. After the last, its length and CRC are checked."""
        entry, found, crc = self.entries[number], 0, 0
        first = int(entry["header_nbytes"])
        end = first + int(self.counts[number]) * int(self.sample_nbytes[number])
        for chunk in _inflated(file, int(entry["offset"]), int(entry["nbytes"]), end + CHUNK_BYTES, self.place(number)):
            yield chunk[max(first - found, 0) : max(end - found, 0)]
            found, crc = found + len(chunk), zlib.crc32(chunk, crc)
        if found < end:
            raise self.error(number, None, f"cut short: expected {end:,} bytes, found {found:,}", SAVE_AGAIN)
        self._compare(number, crc)

    def check_sum(self, number: int) -> None:
        entry = self.entries[number]
        with self.files.open(number) as file:
            if not self.plain[number]:
                for _ in self._inflate(file, number):
                    pass
                return
            crc, end = 0, int(entry["offset"] + entry["nbytes"])
            for offset in range(entry["header_offset"], end, CHUNK_BYTES):
                crc = zlib.crc32(file.read(offset, min(CHUNK_BYTES, end - offset)), crc)
        self._compare(number, crc)

    def _compare(self, number: int, crc: int) -> None:
        if crc != (expected := self.entries["checksum"][number]):
            cause = f"the data is damaged: its CRC is {crc:08x}, but the archive says {expected:08x}"
            raise self.error(number, None, cause, SAVE_AGAIN)


def _inflated(file: File, offset: int, nbytes: int, most: int, place: str | None) -> Iterator[bytes]:
    """The first `most` bytes of a deflate stream, or all that it has, in chunks."""
    stream, end = zlib.decompressobj(-zlib.MAX_WBITS), offset + nbytes
    while most > 0 and not stream.eof:
        if not (source := stream.unconsumed_tail):
            source = file.read(offset, min(end - offset, most + 1024, CHUNK_BYTES))
            offset += len(source)
        try:
            chunk = stream.decompress(source, min(most, CHUNK_BYTES))
        except zlib.error as error:
            cause = f"its compressed data is damaged ({error})"
            raise DataError(cause, path=file.path, place=place, advice=SAVE_AGAIN) from None
        if not chunk and not source:
            return
        most -= len(chunk)
        yield chunk
