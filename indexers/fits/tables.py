"""The samples of FITS files: the chosen HDUs, and header values on demand."""

from collections import Counter
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.arrays.entries import Form
from indexers.arrays.table import ArrayTable, leave_out
from indexers.columns import Column, Feature
from indexers.errors import DataError
from indexers.fits.keywords import as_column, header_text, header_value
from indexers.fits.scanning import list_hdus
from indexers.fits.series import FitsSeries
from indexers.seek.subjects import Subject
from indexers.table import Catalog, Options

Choice = int | str | None


def table(catalog: Catalog, options: Options) -> "FitsTable":
    return FitsTable(catalog, options)


class FitsTable(ArrayTable):
    """It also knows "hdu/NAME", "header/KEYWORD" and "header". Headers are the first chosen HDU's."""

    def __init__(self, catalog: Catalog, options: Options) -> None:
        self._catalog, self._rows, self.narrowed = catalog, options.rows, options.hdu is not None
        self._extra_features = {"header": Feature("value", np.dtype(object), ())}
        self._header_columns: dict[str, Array] = {}
        if options.hdu == ():
            raise ValueError("hdu=() chooses no image: name at least one HDU, or leave hdu out")
        choices = {str(hdu): hdu for hdu in options.hdu} if isinstance(options.hdu, tuple) else {"data": options.hdu}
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
        keys: dict[str, None] = {}
        for layout_id in np.unique(self._catalog.layout_ids[counts > 0]).tolist():
            hdus = layouts[layout_id]["hdus"]
            chosen = {form["hdu"] for series in self._chosen if (form := series.forms[layout_id])}
            times = Counter(hdu["name"] for hdu in hdus)
            for number, hdu in enumerate(hdus):
                if number not in chosen and hdu["kind"] != "empty":
                    keys[hdu["name"] if times[hdu["name"]] == 1 and _is_name(hdu["name"]) else str(number)] = None
        return {f"hdu/{key}": not self._problems(self._series_of(key), key, counts, counts > 0) for key in keys}

    def feature(self, name: str) -> Feature | None:
        known = self.features.get(name) or self._extra_features.get(name)
        group, _, key = name.partition("/")
        if known or not key:
            return known
        if group == "header":
            keyword = key.strip().upper().removeprefix("HIERARCH ")
            values = self.files.map(lambda number: header_value(self._image, number, keyword), range(len(self.files)))
            if any(value is not None for value in values):
                self._extra_features[name], self._header_columns[name] = as_column(values)
        elif group == "hdu":
            series, counts = self._series_of(key), np.diff(self.first_samples)
            for problem in self._problems(series, key, counts, counts > 0).values():
                raise problem
            self._series[name], self._extra_features[name] = series, series.feature(may_be_image=True)
        return self._extra_features.get(name)

    def _column(self, name: str, numbers: Array, slots: Array) -> Column:
        if name == "header":
            return self.files.map(lambda number: header_text(self._image, number), numbers.tolist())
        if self.feature(name) is None:
            raise KeyError(name)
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
                cause = f"no image in HDU {choice!r} ({list_hdus(layout['hdus'])})"
                problems[number] = DataError(
                    cause, path=path, advice="Choose an image with hdu=, or leave the file out."
                )
        return problems


def _is_name(name: str) -> bool:
    """Whether `_find` takes an EXTNAME for a name."""
    return name not in ("", "COMPRESSED_IMAGE") and not name.removeprefix("-").isdecimal()


def _find(layout: dict[str, Any], choice: Choice) -> Form | None:
    """The image that is chosen by number, by "NAME" or by "NAME,VERSION", or else the first."""
    forms: list[Form] = layout["arrays"]
    if choice is None:
        return forms[0]
    text, hdus = str(choice).strip().upper(), layout["hdus"]
    if text.removeprefix("-").isdecimal():
        number = int(text) + len(hdus) * text.startswith("-")
        return next((form for form in forms if form["hdu"] == number), None)
    for form in forms:
        hdu = hdus[form["hdu"]]
        if text in (hdu["name"], f"{hdu['name']},{hdu['version'] or 1}") or (text, form["hdu"]) == ("PRIMARY", 0):
            return form
    return None
