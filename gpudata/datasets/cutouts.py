"""`gd.cutouts`: a stamp around each source of a catalogue, read from the mosaic that it lies in."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets import files
from gpudata.datasets.base import Omissions, Origin, Reading, Samples, Trace
from gpudata.datasets.columns import Columns
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.excerpts import Excerpts, fill_option, fills_of, holds, image_sizes, lengths, with_all_planes
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.headers import Headers
from gpudata.datasets.keys import NO_KEY, keys_by_values
from gpudata.datasets.memory import arrays
from gpudata.datasets.scalars import single_values
from gpudata.fields import Field
from gpudata.hints import check_flags
from indexers.base.arena import Array
from indexers.codecs.cards import Cards
from indexers.codecs.wcs import needs_other_hdus

_BAND_KEYWORDS = ("FILTER", "BAND", "WAVELNTH", "STOKES")
_FRAMES = {  # astropy's, by the name of a longitude; the first that fits
    "fk4": re.compile(r"(.*[^a-z])?(ra|alpha).*1950", re.IGNORECASE),
    "icrs": re.compile(r"(.*[^a-z])?(ra|alpha).*", re.IGNORECASE),
    "galactic": re.compile(r"_?(l|lii|gl|glong?|gal(actic)?[_ ]?l(on[a-z]*)?)([^a-z].*)?", re.IGNORECASE),
}
_OUTLINE_POINTS = 9  # along each side of a mosaic, to find a circle around it
_MARGIN = 1.2  # by which that circle is widened
_ROUND_TRIP_PIXELS = 0.01


class _Hits(NamedTuple):
    """Rows of the catalogue, and where they are in one image: (y, x), with 0 at the middle of the first pixel."""

    rows: Array
    places: Array


def cutouts(
    mosaics: files.Source | Dataset,
    catalogue: Any,
    size: int | Sequence[int],
    *,
    at: Sequence[str] = ("ra", "dec"),
    pixels: bool = False,
    on: str | None = None,
    fill: float | None = None,
    mask_fill: float = 0,
) -> Dataset:
    """A dataset with a sample for each row of a catalogue that lies in a mosaic, in the catalogue's order.

    A sample has a stamp of each image, with the pixels of astropy's Cutout2D, and the row's columns. Only what lies
    under a stamp is read. Where mosaics overlap, a row takes the one in which it is farthest from an edge. An exported
    stamp has its mosaic's header with a WCS of its own, while fields such as "header/CRPIX1" are the mosaic's. A WCS
    with look-up tables in other HDUs is refused.

    mosaics: a dataset or source of images. Join several bands to get a stamp of each, placed by its own WCS.
    catalogue: a dataset or source of rows, or anything that `gd.arrays` takes, such as a DataFrame.
    size: the pixels of a stamp, as one number or (height, width).
    at: the columns with longitude and latitude in degrees. A name such as ra means ICRS, RA1950 means B1950, and glon
        or l galactic coordinates. Under other names they are in the mosaic's own system, such as helioprojective.
    pixels: whether `at` names x and y instead. The middle of the first pixel is 0, so subtract 1 from the positions of
        FITS and SExtractor.
    on: a column with the file name of each row's mosaic. `pixels` needs it if there are several mosaics.
    fill: the value past a mosaic's edge, in every image. By default it is NaN, which integers cannot hold.
    mask_fill: the value there in every mask.
    """
    check_flags(pixels=pixels)
    mosaics = mosaics if isinstance(mosaics, Dataset) else files.open(mosaics)
    if not isinstance(catalogue, Dataset):
        has_columns = hasattr(catalogue, "keys") or hasattr(catalogue, "dtype")
        catalogue = arrays(catalogue) if has_columns else files.open(catalogue)
    sizes, stamp = image_sizes(mosaics, "gd.cutouts"), lengths(size, 2, "size", 1)
    fills = fills_of(mosaics, math.nan if fill is None else fill, mask_fill)
    catalogue.check_fixed()
    if not len(catalogue):
        raise ValueError("gd.cutouts was given a catalogue without rows. Check the filter or slice that made it")
    if twice := [name for name in catalogue.fields if name in mosaics.fields]:
        raise ValueError(f"mosaics and catalogue both have a field {twice[0]!r}. Rename one with select")
    if isinstance(at, str) or len(at) != 2:
        raise ValueError(f'at= takes the names of two columns, such as ("ra", "dec"), not {at!r:.60}')
    if pixels and on is None and len(mosaics) > 1:
        raise ValueError(f"x and y may be in any of {len(mosaics):,} mosaics. Name the column of file names with on=")
    if pixels and any((found[:, -2:] != next(iter(sizes.values()))[:, -2:]).any() for found in sizes.values()):
        raise ValueError("the images of a mosaic differ in size, so x and y cannot be in all. Select those of one size")
    positions = np.column_stack([_coordinates(catalogue, name) for name in at])
    sky = None if pixels else _Sky(catalogue, at, positions)
    rows, owners, places = _placed(mosaics, sizes, positions, sky, _rows_by_mosaic(mosaics, catalogue, on))
    if not rows.size:
        unit = "x and y" if pixels else "longitude and latitude, in degrees"
        cause = f"none of the catalogue's {len(catalogue):,} rows lies in a mosaic"
        raise catalogue.origin(0, at[0], Reading())._replace(place=None).error(cause, f"Check that {at} are {unit}.")
    corners = {name: np.ceil(found - stamp / 2).astype(np.int64) for name, found in places.items()}
    for name, found in corners.items():
        crossing = ((found < 0) | (found + stamp > sizes[name][owners, -2:])).any(axis=1)
        if crossing.any() and not holds((field := mosaics.fields[name]).dtype, fills[name]):
            raise ValueError(
                f"{np.count_nonzero(crossing):,} stamps reach past an edge, and {name!r} is "
                f"{field.dtype}, which cannot hold {fills[name]}. Say what stands there, as in {fill_option(field)}=0"
            )
    stamps = {name: with_all_planes(stamp, name, found) for name, found in sizes.items()}
    return _Cutouts(mosaics, catalogue[rows], owners, corners, stamps, fills)


def _coordinates(catalogue: Dataset, name: str) -> Array:
    """A column as float64, with NaN for what is absent."""
    values = single_values(catalogue, name, "at")
    if (text := next((row for row, value in enumerate(values) if isinstance(value, str)), None)) is not None:
        cause = f"{name!r} is the text {values[text]!r:.40}"
        raise catalogue.origin(text, name, Reading()).error(cause, "Give coordinates as decimal numbers.")
    return np.array(values, np.float64)


def _rows_by_mosaic(mosaics: Dataset, catalogue: Dataset, on: str | None) -> list[Array] | None:
    """The rows that name each mosaic, or None if any row may lie in any."""
    if on is None:
        return None
    _, (own, named) = keys_by_values([mosaics, catalogue], ["name", on], "on")
    order = named.argsort(kind="stable")
    spans = zip(own, named[order].searchsorted(own), named[order].searchsorted(own, "right"), strict=True)
    return [order[:0] if key == NO_KEY else order[first:stop] for key, first, stop in spans]


def _placed(
    mosaics: Dataset, sizes: Mapping[str, Array], positions: Array, sky: "_Sky | None", named: list[Array] | None
) -> tuple[Array, Array, dict[str, Array]]:
    """The rows that lie in all images of some mosaic, that mosaic, and their (y, x) in each image field."""
    owners, depths = np.full(len(positions), -1), np.full(len(positions), -np.inf)
    places = {name: np.zeros((len(positions), 2)) for name in sizes}
    headers, bands = Headers(mosaics, list(sizes)), []
    for number in range(len(mosaics)):
        rows = None if named is None else named[number]
        cards = {name: own[0] for name, own in headers.read(np.array([number]), Reading()).items()} if sky else {}
        hits = {}
        for name, found in sizes.items():
            if sky is None:
                rows = np.arange(len(positions)) if rows is None else rows
                hit = _Hits(rows, positions[rows, ::-1])
            else:
                origin = mosaics.origin(number, name, Reading())
                hit = sky.in_image(cards.get(name, Cards()), found[number, -2:], rows, origin)
            inside = ((hit.places >= -0.5) & (hit.places < found[number, -2:] - 0.5)).all(axis=1)
            hits[name], rows = _Hits(hit.rows[inside], hit.places[inside]), hit.rows[inside]
        assert rows is not None
        here = {name: hit.places[hit.rows.searchsorted(rows)] for name, hit in hits.items()}
        first = next(iter(sizes))
        bands.append([cards.get(first, Cards()).get(keyword) for keyword in _BAND_KEYWORDS])
        _refuse_mixed_bands(mosaics, number, np.unique(owners[rows]), bands)
        depth = np.minimum(here[first], sizes[first][number, -2:] - 1 - here[first]).min(axis=1)
        deeper = depth > depths[rows]
        owners[rows[deeper]], depths[rows[deeper]] = number, depth[deeper]
        for name in sizes:
            places[name][rows[deeper]] = here[name][deeper]
    kept = np.flatnonzero(owners >= 0)
    return kept, owners[kept], {name: own[kept] for name, own in places.items()}


def _refuse_mixed_bands(mosaics: Dataset, number: int, rivals: Array, bands: Sequence[Sequence[Any]]) -> None:
    """Raise if overlapping mosaics are of different bands, since a row would get whichever reaches farthest."""
    for rival in rivals[rivals >= 0].tolist():
        for keyword, own, other in zip(_BAND_KEYWORDS, bands[number], bands[rival], strict=True):
            if own != other and None not in (own, other):
                raise mosaics.origin(number, None, Reading()).error(
                    f"its {keyword} is {own!r}, and it shows the same sources as "
                    f"{mosaics.origin(rival, None, Reading())}, whose {keyword} is {other!r}",
                    'Open each band apart and join them, as in gd.join({"g": ..., "r": ...}, on="position").',
                )


class _Sky:
    """A catalogue's positions on the sky. The names of its columns say whether they are ICRS, B1950 or galactic.

    Under other names they are in each mosaic's own system, which is ICRS for any mosaic in RA and Dec.
    """

    def __init__(self, catalogue: Dataset, names: Sequence[str], positions: Array) -> None:
        if (wrong := np.flatnonzero(np.abs(positions[:, 1]) > 90)).size:
            raise catalogue.origin(int(wrong[0]), names[1], Reading()).error(
                f"{names[1]!r} is {positions[wrong[0], 1]:g}, which is not a latitude in degrees",
                "Name the longitude first in at=, leave such rows out with where, or say pixels=True for x and y.",
            )
        self._frame = next((frame for frame, pattern in _FRAMES.items() if pattern.fullmatch(names[0])), None)
        self._positions, self._order = positions, positions[:, 1].argsort()
        self._latitudes = positions[self._order, 1]

    def in_image(self, cards: Cards, size: Array, rows: Array | None, origin: Origin) -> _Hits:
        """Those of `rows`, or of all rows, that may lie in an image, with their places in its pixels."""
        system = _world_system(cards, origin)
        if rows is None:
            rows = self._near(system, size)
        rows = np.sort(rows[np.isfinite(self._positions[rows]).all(axis=1)])
        if not rows.size:
            return _Hits(rows, np.empty((0, 2)))
        world = self._converted(self._positions[rows], system, to_image=True)[:, [system.wcs.lng, system.wcs.lat]]
        with np.errstate(invalid="ignore"):
            found = system.all_world2pix(world, 0, quiet=True)
            if system.has_distortion:  # far from the image its polynomials lead anywhere
                missed = system.wcs_world2pix(system.all_pix2world(found, 0), 0) - system.wcs_world2pix(world, 0)
                found[~(np.abs(missed) < _ROUND_TRIP_PIXELS).all(axis=1)] = np.nan
        return _Hits(rows, found[:, ::-1])

    def _near(self, system: Any, size: Array) -> Array:
        """The rows within a circle around an image, so that many mosaics do not each cost the whole catalogue."""
        x, y = np.meshgrid(*(np.linspace(-0.5, length - 0.5, _OUTLINE_POINTS) for length in size[::-1]))
        outline = system.all_pix2world(np.column_stack((x.ravel(), y.ravel())), 0)[:, [system.wcs.lng, system.wcs.lat]]
        if not np.isfinite(outline).all():  # a map of the whole sky has corners that are nowhere
            return self._order
        outline = self._converted(outline, system, to_image=False)
        middle = outline[len(outline) // 2]
        radius = _MARGIN * _separations(outline, middle).max()
        rows = self._order[slice(*self._latitudes.searchsorted([middle[1] - radius, middle[1] + radius]))]
        near: Array = rows[_separations(self._positions[rows], middle) <= radius]
        return near

    def _converted(self, positions: Array, system: Any, to_image: bool) -> Array:
        """Longitudes and latitudes, from the catalogue's system into an image's, or back."""
        from astropy.coordinates import SkyCoord
        from astropy.wcs.utils import wcs_to_celestial_frame

        if system.wcs.lngtyp not in ("RA", "GLON", "ELON") or not (self._frame or system.wcs.lngtyp == "RA"):
            return positions
        frames = self._frame or "icrs", wcs_to_celestial_frame(system)
        source, target = frames if to_image else frames[::-1]
        moved = SkyCoord(*positions.T, unit="deg", frame=source).transform_to(target).spherical
        return np.column_stack((moved.lon.deg, moved.lat.deg))


def _separations(positions: Array, centre: Array) -> Array:
    """The angle from a centre to each position, in degrees."""
    from astropy.coordinates import angular_separation

    angles: Array = np.degrees(angular_separation(*np.radians(positions).T, *np.radians(centre)))
    return angles


def _world_system(cards: Cards, origin: Origin) -> Any:
    """The astropy WCS of an image's first two axes."""
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning
    from astropy.wcs import WCS

    advice = "Find x and y with astropy, and pass those with pixels=True."
    if needs_other_hdus(cards):
        raise origin.error("its WCS has look-up tables in other HDUs, which are not read", advice)
    try:
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):  # of old spellings that it has mended
            system = WCS(fits.Header.fromstring(str(cards)), naxis=2)
    except (ValueError, KeyError) as error:
        raise origin.error(f"its WCS cannot be read: {' '.join(str(error).split()):.200}", advice) from None
    if not system.is_celestial:
        raise origin.error("it has no header that places its rows and columns on the sky", advice)
    return system


class _Cutouts(Excerpts):
    """The dataset that `gd.cutouts` returns. A sample is a row, so a split may share a mosaic among its parts."""

    def __init__(
        self,
        mosaics: Dataset,
        rows: Dataset,
        owners: Array,
        corners: Mapping[str, Array],
        sizes: Mapping[str, Array],
        fills: Mapping[str, float],
    ) -> None:
        super().__init__(mosaics, sizes, fills)
        self._rows, self._owners, self._firsts = rows, owners, corners
        self.fields = {**self.fields, **rows.fields}

    def __len__(self) -> int:
        return len(self._rows)

    def children(self) -> Sequence[Samples]:
        return [self.base, self._rows]

    def identity(self) -> str:
        return fingerprint(
            "cutouts", *self.children(), self._owners, dict(self._firsts), dict(self._sizes), self._fills
        )

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        listed = [name for name in names if self._is_column(name)]
        columns = self._rows.read(indices, listed, reading) if listed else {}
        if others := [name for name in names if name not in columns]:
            columns |= super().read(indices, others, reading)
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        if name is not None and self._is_column(name):
            return self._rows.origin(index, name, reading)
        return super().origin(index, name, reading)

    def field(self, name: str) -> Field | None:
        return super().field(name) or self._rows.field(name)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        return None if self._is_column(name) else super().headers(name, indices, reading)

    def omissions(self) -> Omissions:
        found = super().omissions()
        found.add(self._rows.omissions())
        return found

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name is None or self._is_column(name):
            yield from self._rows.trace(indices, name)
        if name is None or not self._is_column(name):
            yield from (trace._replace(partner=True) for trace in super().trace(indices, name))

    def _is_column(self, name: str) -> bool:
        return name in self._rows.fields or self.base.field(name) is None

    def _in_base(self, indices: int | Array) -> Any:
        return self._owners[indices]

    def _corners(self, name: str, indices: Array) -> Array:
        corners = self._firsts[name][indices]
        return corners if len(self._sizes[name]) == 2 else np.pad(corners, ((0, 0), (1, 0)))
