"""The samples of FITS files: their images, the chosen HDUs, and header values on demand."""

import re
from collections import Counter
from functools import partial

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.codecs.cards import CARD, Header, Value
from indexers.contract import TEXT, Catalog, Column, Feature, Options, Subject
from indexers.formats.arrays.table import ArrayTable
from indexers.formats.catalogs import leave_out
from indexers.formats.fits.scanning import Choice, image_form, is_name, list_hdus
from indexers.formats.fits.series import FitsSeries
from indexers.formats.keywords import Keywords
from indexers.formats.writers import AS_FOUND

# A compressed image keeps its own cards under other names.
_RENAMED = re.compile(r"BITPIX|NAXIS\d*")
OF_THE_TABLE = re.compile(
    r"XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|TFIELDS|THEAP|T(TYPE|FORM|UNIT)\d+|CHECKSUM|DATASUM|"
    r"Z(IMAGE|CMPTYPE|BITPIX|NAXIS\d*|TILE\d+|NAME\d+|VAL\d+|MASKCMP|QUANTIZ|DITHER0|SIMPLE|TENSION|EXTEND|BLOCKED|"
    r"PCOUNT|GCOUNT|HECKSUM|DATASUM|BLANK|SCALE|ZERO)"
)


def _image_header(series: FitsSeries, number: int) -> Header:
    entry = series.entries[number]
    with series.files.open(number) as file:
        cards = file.read(int(entry["header_offset"]), int(entry["header_nbytes"]))
    return Header(cards, file.path, series.place(number))


def plain_text(header: Header) -> str:
    """A header's cards in printable ASCII."""
    return re.sub("[^ -~]", "?", header.cards.decode("latin-1").replace("\0", " "))


def _header_values(series: FitsSeries, keyword: str) -> list[Value]:
    return series.files.map(lambda number: _header_value(series, number, keyword), range(len(series.files)))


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
    text = plain_text(header)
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
    """A table with a feature for each image that `hdu=` chooses, or "data" for the first.

    On request it has "hdu/NAME" for any other image, "header" for the whole header as text, and "header/KEYWORD". The
    last two are of the first image chosen, and a keyword that it lacks comes from the primary header.
    """

    def __init__(self, catalog: Catalog, options: Options) -> None:
        hdu = options.given.get("hdu")
        self._catalog, self._rows, self.narrowed = catalog, bool(options.given.get("rows")), hdu is not None
        self._extra_features = {"header": Feature("value", TEXT, ())}
        if hdu == ():
            raise ValueError("hdu=() chooses no image: name at least one HDU, or leave hdu out")
        choices = {str(one): one for one in hdu} if isinstance(hdu, tuple) else {"data": hdu}
        series = {name: self._series_of(choice) for name, choice in choices.items()}
        self._image = next(iter(series.values()))
        self._keywords = Keywords(partial(_header_values, self._image))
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
                    key = hdu["name"] if times[hdu["name"]] == 1 and is_name(hdu["name"]) else str(number)
                    form = image_form(layouts[layout_id], key)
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
            return self._keywords.feature(name)
        if group == "hdu" and key.endswith(AS_FOUND):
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
        return super()._column(name, numbers, slots) if name in self._series else self._keywords.read(name, numbers)

    def _series_of(self, choice: Choice) -> FitsSeries:
        forms = [image_form(layout, choice) for layout in self._catalog.layouts]
        readable = [None if form and "unsupported" in form else form for form in forms]
        return FitsSeries(self._catalog, readable, self._rows)

    def _problems(self, series: FitsSeries, choice: Choice, counts: Array, in_use: Array) -> dict[int, DataError]:
        """The errors, by file, for those `in_use` that lack the chosen image or have other `counts` of rows in it."""
        problems = {}
        for number in np.flatnonzero(in_use & (~series.present | (series.counts != counts))).tolist():
            layout, path = self._catalog.layouts[series.form_ids[number]], series.files.paths[number]
            if series.present[number]:
                cause = f"it has {series.counts[number]:,} rows, but the first HDU chosen has {counts[number]:,}"
                problems[number] = series.error(number, None, cause, "With rows=True, choose HDUs of one length.")
            elif form := image_form(layout, choice):
                cause = f"this kind of compression is not supported: {form['unsupported']}"
                problems[number] = DataError(cause, path=path, place=form["place"], advice="Unpack it with funpack.")
            else:
                where = "the file" if choice is None else f"HDU {choice!r}"
                cause = f"no image in {where} ({list_hdus(layout['hdus'])})"
                advice = "Choose an image with hdu=, or leave the file out."
                problems[number] = DataError(cause, path=path, advice=advice)
        return problems
