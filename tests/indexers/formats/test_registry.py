"""A format is named in its own folder and in the registry, and nowhere else."""

import ast
import gzip
import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudata as gd
from indexers.formats.registry import FORMATS
from tests.makers.archives import picture, saved, tar_of, zip_of

ROOT = Path(__file__).parents[3]
PACKAGES = ("indexers", "gpudata", "gpudata_cli")

ALLOWED = {
    *(("indexers/base/extras.py", name) for name in ("hdf5", "parquet", "zarr")),  # the names of extras
    ("indexers/base/names.py", "csv"),  # in a folder, such a file is a side file
    ("gpudata/benchmarking/defaults.py", "tfrecord"),  # it writes sample data, as a user's program would
    ("gpudata/datasets/streams.py", "zip"),  # Python's function
    ("indexers/formats/annotations/coco.py", "images"),  # a key of COCO's
    ("indexers/formats/annotations/matching.py", "images"),  # a folder of YOLO's
    ("indexers/index/annotations.py", "npy"),  # its cache is an npz file
}


def formats_named_in(source):
    """The formats that some code imports, or spells by name or suffix. Prose, such as help text, does not count."""
    words = {word: name for name, format in FORMATS.items() for word in (name, *format.suffixes)}
    words = {word: name for word, name in words.items() if word == name or not FORMATS[name].is_pictures}
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                texts = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                texts = [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(value=str(text)):
                texts = [text]
            case _:
                continue
        found.update(words[text] for text in texts if text in words)
        found.update(match[1] for text in texts if (match := re.match(r"indexers\.formats\.(\w+)", text)))
    return found & FORMATS.keys()


def test_no_module_names_a_format_but_its_own():
    named = set()
    for path in (path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        if path != Path("indexers/formats/registry.py"):
            others = (name for name in formats_named_in((ROOT / path).read_text()) if path.parent.name != name)
            named.update((path.as_posix(), name) for name in others)
    assert named == ALLOWED


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('to == "fits"', {"fits"}),
        ('f"{stem}.tfrecord"', {"tfrecord"}),
        ("from indexers.formats import npy, registry", {"npy"}),
        ("def f():\n    from indexers.formats.images.table import PictureFiles", {"images"}),
        ('import_module("indexers.formats.fits.table")', {"fits"}),
        ('option("--stack", help="npy shards of many samples")', set()),
    ],
)
def test_the_ways_to_name_one_are_seen(source, expected):
    assert formats_named_in(source) == expected


def test_each_format_is_called_as_its_folder_and_writes_its_layouts():
    for name, format in FORMATS.items():
        assert format.name == name
        assert len({type(format.writer(layout)) for layout in format.export_layouts}) == len(format.export_layouts)


def arrow_stream():
    with pa.ipc.new_stream(out := pa.BufferOutputStream(), (table := pa.table({"a": [1]})).schema) as writer:
        writer.write_table(table)
    return out.getvalue().to_pybytes()


NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0" + bytes(8)


@pytest.mark.parametrize(
    ("name", "data", "called"),
    [
        ("a.nc", b"CDF\x01" + bytes(28), "NetCDF-3"),
        ("a.nii", NIFTI, "NIfTI"),
        ("a.nii.gz", gzip.compress(NIFTI), "NIfTI"),
        ("data.mdb", bytes(10) + b"\x08" + bytes(5) + b"\xde\xc0\xef\xbe\x01" + bytes(99), "LMDB"),
        ("data-00000-of-00001.arrow", arrow_stream(), "Arrow"),
        ("a.feather", b"ARROW1\0\0" + arrow_stream(), "Arrow"),
        ("a.pt", zip_of({"archive/data.pkl": b"."}), "torch.save"),
        ("data_batch_1", pickle.dumps({"a": 1}, 2), "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named_with_the_way_in(tmp_path, name, data, called):
    for source in (saved(tmp_path / "in" / name, data).parent, saved(tmp_path / "a.zip", zip_of({name: data}))):
        with pytest.raises(gd.DataError, match=f"{name}: this is .*{called}.*gd.source") as raised:
            gd.open(source)
        assert "damaged" not in str(raised.value)


def test_annotations_that_are_given_as_the_source_are_shown_their_place(tmp_path):
    with pytest.raises(gd.DataError, match=r"this is JSON.*annotations="):
        gd.open(saved(tmp_path / "instances.json", b'{"info": {}, "images": []}'))


def test_a_repository_of_shards_opens_without_the_figures_of_its_readme(tmp_path):
    for name in ("README.md", "banner.png", "figures/plot.png"):
        saved(tmp_path / name, picture(0, "PNG"))
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"cls": [5, 6]}), table := tmp_path / "data/train-00000-of-00001.parquet")
    with pytest.warns(gd.DataWarning, match=r"banner\.png \(and 1 more\): passed over"):
        assert list(gd.open(tmp_path)) == [{"cls": 5}, {"cls": 6}]
    table.unlink()
    for number in range(2):
        saved(tmp_path / f"data/train-{number}.tar", tar_of({"a.cls": b"%d" % number, "a.txt": b"x"}))
    with pytest.warns(gd.DataWarning, match=r"banner\.png \(and 1 more\): passed over"):
        assert [sample["cls"] for sample in gd.open(tmp_path)] == [0, 1]


def test_shards_do_not_count_against_themselves_as_other_data(tmp_path):
    np.save(tmp_path / "mean.npy", 0)
    for number in range(2):
        pq.write_table(pa.table({"n": [number]}), tmp_path / f"train-{number}-of-2.parquet")
    with pytest.raises(gd.DataError, match="mixes formats"):
        gd.open(tmp_path)
