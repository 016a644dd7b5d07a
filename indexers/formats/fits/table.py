"""The samples of FITS files: their images, the chosen HDUs, and header values on demand."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.limits import PIXELS
from indexers.codecs.cards import CARD, COPY_AGAIN, Header, Value, as_column, padded
from indexers.contract import Catalog, Column, Feature, Options, Scan, Subject
from indexers.formats.arrays.series import NO_CHECKSUM, Form, StoredArray, scan_of
from indexers.formats.arrays.table import ArrayTable, leave_out
from indexers.formats.fits.series import FitsSeries
from indexers.formats.fits.tiling import describe_tiling
from indexers.formats.writers import AS_FOUND
from indexers.storage.files import File

_STORED = {8: "u1", 16: "i2", 32: "i4", 64: "i8", -32: "f4", -64: "f8"}
_MOST_AXES = 32

# A compressed image keeps its own cards under other names.
_RENAMED = re.compile(r"BITPIX|NAXIS\d*")
OF_THE_TABLE = re.compile(
    r"XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|TFIELDS|THEAP|T(TYPE|FORM|UNIT)\d+|CHECKSUM|DATASUM|"
    r"Z(IMAGE|CMPTYPE|BITPIX|NAXIS\d*|TILE\d+|NAME\d+|VAL\d+|MASKCMP|QUANTIZ|DITHER0|SIMPLE|TENSION|EXTEND|BLOCKED|"
    r"PCOUNT|GCOUNT|HECKSUM|DATASUM|BLANK|SCALE|ZERO)"
)

Choice = int | str | None


def scan_file(file: File, salvage: bool) -> Scan:
    """The images of a file, and the name and kind of each of its HDUs."""
    if not (start := file.read(0, 16)).startswith(b"SIMPLE"):
        cause = f"not a FITS file: it starts with {start!r}, and not with a SIMPLE card"
        raise DataError(cause, path=file.path, advice=COPY_AGAIN)
    hdus: list[dict[str, Any]] = []
    images: list[StoredArray] = []
    damage, offset = [], 0
    try:
        # Whatever follows the last HDU is allowed, unless it starts like another.
        while not hdus or ((start := file.read(offset, 8)) and b"XTENSION".startswith(start)):
            offset = _scan_hdu(file, offset, hdus, images)
    except DataError as error:
        if not (salvage and images):
            raise
        damage.append(error)
    if not images and table_number({"hdus": hdus}, None) is None:
        cause = f"the file holds no image and no table ({list_hdus(hdus)})"
        raise DataError(cause, path=file.path, advice="Leave the file out.")
    return scan_of(images, damage, hdus=hdus)


def list_hdus(hdus: list[dict[str, Any]]) -> str:
    names = [f" {hdu['name']}" if hdu["name"] else "" for hdu in hdus[:20]]
    more = [f"{len(hdus) - 20} more"] if len(hdus) > 20 else []
    return ", ".join([f"HDU {number}{name}: {hdus[number]['kind']}" for number, name in enumerate(names)] + more)


def _scan_hdu(file: File, offset: int, hdus: list[dict[str, Any]], images: list[StoredArray]) -> int:
    """The next HDU's offset. This one is added to `hdus`, and to `images` if it is one."""
    header = Header.read(file, offset, f"HDU {len(hdus)}")
    data_offset = offset + padded(len(header.cards) + 1)
    bitpix, shape = header.bitpix("BITPIX"), header.shape("NAXIS")
    kind = _kind(header, shape) if hdus else _primary_kind(header, shape)
    nbytes = _data_nbytes(header, bitpix, shape, kind)
    if nbytes and data_offset + nbytes > file.size:
        expected = f"{data_offset + nbytes:,}" if nbytes < 2**64 else "far more"
        raise header.error(f"cut short: expected {expected} bytes, found {file.size:,}")

    compressed = kind == "compressed image"
    if compressed or kind == "image":
        if compressed:
            bitpix, shape = header.bitpix("ZBITPIX"), header.shape("ZNAXIS")
            PIXELS.check(math.prod(shape), path=file.path, place=header.place)
        form = {"hdu": len(hdus), "place": header.place, "fortran": False, "encoding": None}
        form["stored"] = ("=" if compressed else ">") + _STORED[bitpix]
        entry = StoredArray(form, shape, data_offset, nbytes, offset, len(header.cards), _datasum(header))
        if len(shape) > _MOST_AXES:
            raise header.error(f"the image has {len(shape)} axes, and at most {_MOST_AXES} can be read")
        blank = describe_tiling(header, entry, bitpix) if compressed else header.get("BLANK")
        _describe_scaling(header, entry, bitpix, blank if type(blank) is int and bitpix > 0 else None)
        images.append(entry)
    hdus.append({"name": _name(header) or ("" if hdus else "PRIMARY"), "version": header.get("EXTVER"), "kind": kind})
    return data_offset + padded(nbytes)


def _data_nbytes(header: Header, bitpix: int, shape: list[int], kind: str) -> int:
    count = math.prod(shape[:-1] if kind == "random groups" else shape) if shape else 0
    if shape and kind not in ("image", "empty"):
        count = header.integer("GCOUNT", 1) * (header.integer("PCOUNT", 0) + count)
    return count * abs(bitpix) // 8


def headers_up_to(file: File, number: int) -> tuple[list[Header], int]:
    """The headers of a file's HDUs up to this one, and the offset of its data."""
    headers, offset, nbytes = [], 0, 0
    for at in range(number + 1):
        offset += padded(nbytes)
        headers.append(header := Header.read(file, offset, f"HDU {at}"))
        offset, shape = offset + padded(len(header.cards) + 1), header.shape("NAXIS")
        nbytes = _data_nbytes(header, header.bitpix("BITPIX"), shape, (_kind if at else _primary_kind)(header, shape))
    return headers, offset


def _primary_kind(header: Header, shape: list[int]) -> str:
    if shape and shape[-1] == 0 and header.get("GROUPS") is True:
        return "random groups"
    return "image" if shape and all(shape) else "empty"


def _kind(header: Header, shape: list[int]) -> str:
    extension = header.text("XTENSION")
    if extension == "IMAGE":
        return "image" if shape and all(shape) else "empty"
    if extension in ("BINTABLE", "A3DTABLE") and header.get("ZIMAGE") is True:
        return "compressed image" if all(header.shape("ZNAXIS") or [0]) else "empty"
    return "table" if extension.endswith("TABLE") else f"{extension} extension"


def _name(header: Header) -> str:
    """An HDU's name. Compressing an image may add a second EXTNAME, which says only that."""
    names = [str(name).strip().upper() for name in header.values("EXTNAME") if name is not None]
    return min(names, key=lambda name: name == "COMPRESSED_IMAGE", default="")


def _datasum(header: Header) -> int:
    text = header.text("DATASUM")
    return int(text) if text.isascii() and text.isdigit() and int(text) < 2**32 else NO_CHECKSUM


def _describe_scaling(header: Header, entry: StoredArray, bitpix: int, blank: int | None) -> None:
    entry.scale, entry.zero = header.real("BSCALE", 1.0), header.real("BZERO", 0.0)
    least = 0 if bitpix == 8 else -(2 ** (abs(bitpix) - 1))
    entry.form["has_blank"] = blank is not None and least <= blank < least + 2**bitpix
    entry.blank = blank if blank is not None and entry.form["has_blank"] else 0
    if blank is None and entry.scale == 1 and entry.zero == 0:
        entry.form["scaling"] = "none"
    elif blank is None and entry.scale == 1 and bitpix > 0 and entry.zero == (-128 if bitpix == 8 else -least):
        entry.form["scaling"] = "sign"
    else:
        entry.form["scaling"] = "linear"


def _image_header(series: FitsSeries, number: int) -> Header:
    entry = series.entries[number]
    with series.files.open(number) as file:
        cards = file.read(int(entry["header_offset"]), int(entry["header_nbytes"]))
    return Header(cards, file.path, series.place(number))


def _header_value(series: FitsSeries, number: int, keyword: str) -> Value:
    """A keyword's value as the image has it, or else from the primary header."""
    if not series.present[number]:
        return None
    form = series.form(number)
    own_keyword = f"Z{keyword}" if form["encoding"] and _RENAMED.fullmatch(keyword) else keyword
    value = _image_header(series, number).get(own_keyword)
    if value is None and form["hdu"] > 0:
        with series.files.open(number) as file:
            return Header.read(file, 0, "HDU 0").get(keyword)
    return value


def header_text(series: FitsSeries, number: int) -> str:
    """An image's cards without what compressing it added, as `astropy.io.fits.Header.fromstring` takes them."""
    header = _image_header(series, number)
    text = re.sub("[^ -~]", "?", header.cards.decode("latin-1").replace("\0", " "))
    cards = [text[at : at + CARD] for at in range(0, len(text), CARD)]
    form = series.form(number)
    if form["encoding"]:
        sizes = ["BITPIX", "NAXIS", *(f"NAXIS{axis + 1}" for axis in range(form["ndim"]))]
        values = {name: header.get(f"Z{name}") for name in sizes} | {"PCOUNT": 0, "GCOUNT": 1}
        if form["has_blank"] and header.get("BLANK") is None:
            values["BLANK"] = int(series.entries["blank"][number])
        own = [card for card in cards if not OF_THE_TABLE.fullmatch(card[:8].rstrip())]
        own = [card for card in own if not card.startswith("EXTNAME = 'COMPRESSED_IMAGE'")]
        cards = ["XTENSION= 'IMAGE   '", *(f"{name:8}= {value!s:>20}" for name, value in values.items()), *own]
    return "".join(card.ljust(CARD) for card in (*cards, "END"))


class FitsTable(ArrayTable):
    """The chosen HDUs, and on demand "hdu/NAME", "header/KEYWORD" and "header", of the first HDU chosen."""

    def __init__(self, catalog: Catalog, options: Options) -> None:
        hdu = options.given.get("hdu")
        self._catalog, self._rows, self.narrowed = catalog, bool(options.given.get("rows")), hdu is not None
        self._extra_features = {"header": Feature("value", np.dtype(object), ())}
        self._header_columns: dict[str, Array] = {}
        if hdu == ():
            raise ValueError("hdu=() chooses no image: name at least one HDU, or leave hdu out")
        choices = {str(one): one for one in hdu} if isinstance(hdu, tuple) else {"data": hdu}
        series = {name: self._series_of(choice) for name, choice in choices.items()}
        self._image = next(iter(series.values()))
        counts = self._image.counts.copy()
        problems: dict[int, DataError] = {}
        for name, choice in choices.items():
            problems = self._problems(series[name], choice, counts, np.ones(len(counts), bool)) | problems
        self.damage = leave_out(problems, counts, options.skip_bad)
        super().__init__(catalog.files, dict(series), counts, may_be_image=True)
        self._chosen = list(series.values())

    def seek_subjects(self) -> list[Subject]:
        return [series.seeking for series in self._chosen if series.seeking]

    def further_features(self) -> dict[str, bool]:
        """The HDUs with data that were not chosen: by name where that is unambiguous, else by number."""
        counts, layouts = np.diff(self.first_samples), self._catalog.layouts
        readable: dict[str, bool] = {}
        for layout_id in np.unique(self._catalog.layout_ids[counts > 0]).tolist():
            hdus = layouts[layout_id]["hdus"]
            chosen = {form["hdu"] for series in self._chosen if (form := series.forms[layout_id])}
            times = Counter(hdu["name"] for hdu in hdus)
            for number, hdu in enumerate(hdus):
                if number not in chosen and hdu["kind"] != "empty":
                    key = hdu["name"] if times[hdu["name"]] == 1 and _is_name(hdu["name"]) else str(number)
                    form = _find(layouts[layout_id], key)
                    readable[key] = readable.get(key, True) and form is not None and "unsupported" not in form
        for key in filter(readable.get, readable):
            series = self._series_of(key)
            readable[key] = not self._problems(series, key, counts, series.present & (counts > 0))
        return {f"hdu/{key}": is_readable for key, is_readable in readable.items()}

    def feature(self, name: str) -> Feature | None:
        known = self.features.get(name) or self._extra_features.get(name)
        group, _, key = name.partition("/")
        if known or not key:
            return known
        if group == "header":
            keyword = key.strip().upper().removeprefix("HIERARCH ")
            values = self.files.map(lambda number: _header_value(self._image, number, keyword), range(len(self.files)))
            if any(value is not None for value in values):
                self._extra_features[name], self._header_columns[name] = as_column(values)
        elif group == "hdu" and key.endswith(AS_FOUND):
            self._series[name] = self._series_of(key.removesuffix(AS_FOUND))
            self._extra_features[name] = Feature("value", np.dtype(object), ())
        elif group == "hdu":
            series, counts = self._series_of(key), np.diff(self.first_samples)
            if problems := self._problems(series, key, counts, counts > 0):
                raise problems[min(problems)]
            self._series[name], self._extra_features[name] = series, series.feature(may_be_image=True)
        return self._extra_features.get(name)

    def _column(self, name: str, numbers: Array, slots: Array) -> Column:
        if name == "header":
            return self.files.map(lambda number: header_text(self._image, number), numbers.tolist())
        if self.feature(name) is None:
            raise KeyError(name)
        if name.endswith(AS_FOUND) and name in self._series:
            series = self._series[name]
            series.notice_whole_reads(numbers)
            samples = zip(numbers.tolist(), slots.tolist(), strict=True)
            return self.files.map(lambda at: series.fetch(*at)[0] if series.present[at[0]] else None, samples)
        if name not in self._header_columns:
            return super()._column(name, numbers, slots)
        values: Array = self._header_columns[name][numbers]
        return list(values) if values.dtype.hasobject else values

    def _series_of(self, choice: Choice) -> FitsSeries:
        forms = [_find(layout, choice) for layout in self._catalog.layouts]
        return FitsSeries(
            self._catalog, [None if form and "unsupported" in form else form for form in forms], self._rows
        )

    def _problems(self, series: FitsSeries, choice: Choice, counts: Array, in_use: Array) -> dict[int, DataError]:
        problems = {}
        for number in np.flatnonzero(in_use & (~series.present | (series.counts != counts))).tolist():
            layout, path = self._catalog.layouts[series.form_ids[number]], series.files.paths[number]
            if series.present[number]:
                cause = f"it has {series.counts[number]:,} rows, but the first HDU chosen has {counts[number]:,}"
                problems[number] = series.error(number, None, cause, "With rows=True, choose HDUs of one length.")
            elif form := _find(layout, choice):
                cause = f"this kind of compression is not supported: {form['unsupported']}"
                problems[number] = DataError(cause, path=path, place=form["place"], advice="Unpack it with funpack.")
            else:
                where = "the file" if choice is None else f"HDU {choice!r}"
                cause = f"no image in {where} ({list_hdus(layout['hdus'])})"
                problems[number] = DataError(
                    cause, path=path, advice="Choose an image with hdu=, or leave the file out."
                )
        return problems


def _is_name(name: str) -> bool:
    """Whether `_find` takes an EXTNAME for a name."""
    return name not in ("", "COMPRESSED_IMAGE") and not name.removeprefix("-").isdecimal()


def _find(layout: dict[str, Any], choice: Choice) -> Form | None:
    """The image that is chosen, or else the first."""
    chosen = _chosen(layout["hdus"], choice)
    return next((form for form in layout["arrays"] if form["hdu"] in chosen), None)


def table_number(layout: dict[str, Any], choice: Choice) -> int | None:
    """The HDU of the table that is chosen, or else of the first."""
    return next((at for at in _chosen(layout["hdus"], choice) if layout["hdus"][at]["kind"] == "table"), None)


def chooses_table(layouts: Sequence[dict[str, Any]], choice: Choice) -> bool:
    """Whether a choice finds a table in some file, and an image in none."""
    has_table = any(table_number(layout, choice) is not None for layout in layouts)
    return has_table and not any(_find(layout, choice) for layout in layouts)


def _chosen(hdus: list[dict[str, Any]], choice: Choice) -> list[int]:
    """The HDUs that a number, a "NAME" or a "NAME,VERSION" stands for. None stands for all."""
    text = str(choice).strip().upper()
    if text.removeprefix("-").isdecimal():
        number = int(text) + (len(hdus) if text.startswith("-") else 0)
        return [number] if 0 <= number < len(hdus) else []
    return [
        at
        for at, hdu in enumerate(hdus)
        if choice is None
        or text in (hdu["name"], f"{hdu['name']},{hdu['version'] or 1}")
        or (text, at) == ("PRIMARY", 0)
    ]
