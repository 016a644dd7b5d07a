"""Reading the arrays of npy and npz files."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from indexers.access.files import File
from indexers.arena import Array
from indexers.arrays.entries import Form
from indexers.arrays.series import MOST_BYTES, Series
from indexers.arrays.table import ArrayTable, leave_out, without_rows
from indexers.errors import DataError, warn
from indexers.npy.header import SAVE_AGAIN
from indexers.npy.members import CHUNK_BYTES, Spill, inflate
from indexers.table import Catalog, Options

_MOST_ABSENT = 2**22  # members that files may lack, in all: each costs memory


def table(catalog: Catalog, options: Options) -> ArrayTable:
    by_name = [{form["name"]: form for form in layout["arrays"]} for layout in catalog.layouts]
    names = dict.fromkeys(name for layout_id in np.unique(catalog.layout_ids) for name in by_name[layout_id])
    held = np.array([len(forms) for forms in by_name])[catalog.layout_ids]
    if (len(names) - held).sum() > _MOST_ABSENT:
        cause = f"the files have {len(names):,} different member names, and few in common"
        raise DataError(cause, path=catalog.files.paths[0], advice="Give like arrays the same name in every file.")
    series: dict[str, Series] = {
        name: NpySeries(catalog, [forms.get(name) for forms in by_name], options.rows) for name in names
    }
    if pickled := {name for layout in catalog.layouts for name in layout.get("pickled", ())} - series.keys():
        _warn_left_out(catalog, pickled, "they hold pickled Python objects")

    counts, damage = np.ones(len(catalog.files), np.int64), list[DataError]()
    if options.rows:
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
            _warn_left_out(
                catalog, odd, "they do not have as many rows as the largest member (fields= can choose them)"
            )
        series = {name: one for name, one in series.items() if name not in odd}
    archives = any(layout.get("archive") for layout in catalog.layouts)
    result = ArrayTable(catalog.files, series, counts, may_be_image=not archives)
    result.damage = damage
    result.passed_over = [*sorted(pickled), *(name for name in names if name not in series)]
    return result


def _count_rows(named: dict[str, Series], wanted: Sequence[str], skip_bad: bool) -> tuple[Array, list[DataError]]:
    """Each file has as many samples as its largest array has rows, or the largest of those wanted if it has any."""
    series = list(named.values())
    sizes = [
        np.where(one.counts >= 0, one.counts * one.sample_nbytes + 2 * MOST_BYTES * (name in wanted), -1) - ~one.present
        for name, one in named.items()
    ]
    largest = np.argmax(sizes, axis=0)
    counts = np.array([one.counts for one in series])[largest, np.arange(len(largest))]
    problems = {number: without_rows(series[largest[number]], number) for number in np.flatnonzero(counts < 0).tolist()}
    return counts, leave_out(problems, counts, skip_bad)


def _warn_left_out(catalog: Catalog, names: Iterable[str], reason: str) -> None:
    text = f"{catalog.files.paths[0]}: members left out because {reason}: {', '.join(sorted(names))}"
    warn(text)


class NpySeries(Series):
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
        array: Array = np.ndarray(
            self.shape(number), self.stored_dtypes[form_id], data, order="F" if self.fortran[number] else "C"
        )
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
        for chunk in inflate(file, int(entry["offset"]), int(entry["nbytes"]), end + CHUNK_BYTES, self.place(number)):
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
