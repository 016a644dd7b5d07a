"""Gaps, scaling, times and dimensions mean what they do in xarray."""

import warnings

import netCDF4
import numpy as np
import pytest
import xarray as xr

import gpudata as gd
from indexers.base.errors import DataError
from tests.makers.batches import noise, one_batch

F4 = np.float32
VARIABLES = {
    "single": ("i2", {"scale_factor": F4(0.1), "add_offset": F4(273.15), "_FillValue": np.int16(7)}),
    "double": (">i2", {"scale_factor": 0.1, "add_offset": 273.15, "missing_value": np.int16([7, 9])}),
    "wide": ("i4", {"scale_factor": F4(0.1), "add_offset": F4(1)}),
    "scaled": ("u1", {"scale_factor": F4(0.3)}),
    "shifted": ("f4", {"add_offset": F4(0.3)}),
    "classes": ("u1", {"_FillValue": np.uint8(7)}),
    "counts": ("i8", {"_FillValue": np.int64(7)}),
    "floats": ("f4", {"_FillValue": F4(7)}),
    "unsigned": ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-2), "scale_factor": F4(2)}),
    "hours": ("i4", {"units": "hours since 1900-01-01 00:00:00.0", "_FillValue": np.int32(7)}),
    "zoned": ("f8", {"units": "days since 2000-1-1T12:00:00+05:30", "calendar": "proleptic_gregorian"}),
    "nanoseconds": ("i8", {"units": "nanoseconds since 2020-02-03 04:05:06.123456789"}),
    "duration": ("i4", {"units": "hours"}),
}


def assert_as_in_xarray(path, **options):
    with warnings.catch_warnings(action="ignore"), xr.open_dataset(path, **options) as expected:
        sample = gd.open(path)[0]
        assert sample.keys() == expected.variables.keys()
        for name, variable in expected.variables.items():
            is_text = variable.dtype.kind in "OUT"
            found, values = np.asarray(sample[name]), variable.values
            np.testing.assert_array_equal(
                *((found.tolist(), values.tolist()) if is_text else (found, values)), name, strict=True
            )


def test_what_netcdf4_wrote(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 64)
        file.createDimension("letters", 3)
        for name, (dtype, attributes) in VARIABLES.items():
            options = {"fill_value": attributes.get("_FillValue"), "endian": "big" if ">" in dtype else "native"}
            variable = file.createVariable(name, dtype, ("time", "x"), zlib=True, fletcher32=True, **options)
            variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
            variable.set_auto_maskandscale(False)
            rows = 2 if name == "floats" else 4  # the rest is never written
            variable[:rows] = (
                (np.arange(64 * rows).reshape(rows, 64) / (24 if name == "zoned" else 1))
                .astype("i8" if "i" in dtype else dtype)
                .astype(dtype)
            )
        time = file.createVariable("time", "f8", ("time",))
        time.setncatts({"units": "hours since 1-1-1 00:00:0.0", "bounds": "edges"})
        time[:] = file.createVariable("edges", "f8", ("time",))[:] = 17067072 + 6 * np.arange(4)
        file.createVariable("station", "S1", ("time", "letters"))[:] = np.array([list("ab\0")] * 4, "S1")
    assert_as_in_xarray(tmp_path / "a.nc")


def climate():
    rain = np.where(noise((4, 4, 6)) < 30, np.nan, noise((4, 4, 6), "f4"))
    variables = {
        "rain": (("time", "lat", "lon"), rain),
        "packed": (("time", "lat", "lon"), rain),
        "land": (("lat", "lon"), noise((4, 6)) > 99),
        "name": ("time", ["a", "é", "", "dd"]),
        "lead": ("time", np.arange(4).astype("m8[h]").astype("m8[ns]")),
        "version": 3,
    }
    times = np.array(["2020-01-01", "2020-01-01T06", "2020-01-01T12", "2020-01-03"], "M8[ns]")
    dataset = xr.Dataset(variables, {"time": times, "lat": np.arange(4.0)})
    dataset["packed"].encoding = {"dtype": "i2", "scale_factor": 0.1, "add_offset": 5.0, "_FillValue": -9999}
    dataset["rain"].encoding = {"_FillValue": -1e30}
    return dataset


@pytest.fixture(params=["netcdf", 2, 3])
def written(request, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        if request.param == "netcdf":
            climate().to_netcdf(tmp_path / "a.nc")
        else:
            climate().to_zarr(tmp_path / "a.zarr", zarr_format=request.param)
    return next(tmp_path.iterdir())


def test_what_xarray_wrote(written):
    assert_as_in_xarray(written)


def test_rows_go_by_the_dimension_and_not_by_its_length(written):
    dataset = gd.open(written, rows=True)
    assert set(dataset.fields) == {"rain", "packed", "name", "lead", "time"}
    assert len(dataset.where("time < '2020-01-02'")) == 3
    batch = one_batch(
        gd.open(written, {"rain": gd.Image(), "land": gd.Mask(), "lat": "lat"}, rows=True), [gd.CenterCrop(2)]
    )
    np.testing.assert_array_equal(batch["rain"], climate()["rain"][:, 1:3, 2:4])
    np.testing.assert_array_equal(batch["land"], [climate()["land"][1:3, 2:4]] * 4)
    assert batch["lat"].tolist() == [[0, 1, 2, 3]] * 4


def test_a_large_constant_does_not_set_the_rows_and_an_export_tells_what_it_lacks(written, tmp_path):
    dataset = gd.open(written, ["land", "time"], rows=True)
    assert dataset.fields["land"].shape == (4, 6)
    (lost,) = gd.export(gd.open(written, rows=True), tmp_path / "out", to="npy").lossy
    assert {"the attributes", "land", "lat", "version"} <= set(lost.split(", "))


def test_each_file_has_its_own_scale_and_epoch(tmp_path):
    for number in range(2):
        attributes = {"x": {"scale_factor": number + 1.0}, "t": {"units": f"days since 202{number}-01-01"}}
        variables = {name: ("t", np.arange(2, dtype="i2"), own) for name, own in attributes.items()}
        xr.Dataset(variables).to_netcdf(tmp_path / f"{number}.nc")
    batch = one_batch(gd.open(tmp_path, rows=True))
    assert batch["x"].tolist() == [0, 1, 0, 2]
    assert batch["t"].astype("M8[D]").astype(str).tolist() == ["2020-01-01", "2020-01-02", "2021-01-01", "2021-01-02"]


def test_times_that_numpy_lacks_stay_numbers_or_are_refused(tmp_path):
    units = {"units": "days since 2250-01-01"}
    xr.Dataset({"a": ("t", [0, 9999], units | {"calendar": "360_day"}), "b": ("t", [0, 9999], units)}).to_netcdf(
        tmp_path / "a.nc"
    )
    assert gd.open(tmp_path / "a.nc", "a")[0]["a"].tolist() == [0, 9999]
    with pytest.raises(DataError, match="array 'b': a time lies outside"):
        gd.open(tmp_path / "a.nc")[0]
