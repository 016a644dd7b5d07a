"""The examples of CONTRIBUTING.md, with nothing added but what the page says."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

import gpudata as gd
from tests.makers.batches import dataset_of, noise, one_batch

ROOT = Path(__file__).parents[1]
OP, FORMAT = re.findall(r"^```python\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL | re.MULTILINE)

# The command line, with the formats of another folder. The other packages stay, and so do their compiled kernels.
COMMAND = """
import sys, indexers
indexers.__path__.insert(0, sys.argv.pop(1))
import runpy
runpy.run_module("gpudata_cli", run_name="__main__")
"""


def test_the_op_negates_some_samples():
    exec(OP, names := {"__name__": __name__})
    batch = one_batch(dataset_of([np.ones((2, 2), np.float32)] * 40), [names["RandomNegate"]()])
    assert set(batch["image"].sum(axis=(1, 2))) == {-4, 4}


def test_the_format_takes_one_folder_and_one_line(tmp_path):
    formats = shutil.copytree(ROOT / "indexers" / "formats", tmp_path / "indexers" / "formats")
    (formats / "mnist").mkdir()
    (formats / "mnist" / "__init__.py").write_text(FORMAT)
    registry = formats / "registry.py"
    registry.write_text(re.sub(r"(?m)^(_FOLDERS = \(.*)\)$", r'\1, "mnist")', registry.read_text()))

    def run(*arguments):
        command = [sys.executable, "-c", COMMAND, formats.parent, *arguments, "--json"]
        environment = os.environ | {"GPUDATA_INDEX_DIR": str(tmp_path / "cache")}
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

    digits, data = noise((5, 28, 28)), tmp_path / "data"
    data.mkdir()
    for name, part in {"a": digits[:2], "b": digits[2:]}.items():
        (data / name).write_bytes(struct.pack(">4I", 0x803, len(part), 28, 28) + part.tobytes())
    first, second = run("index", data), run("index", data)
    assert (first["formats"], first["samples"], first["scanned_files"]) == (["mnist"], 5, 2)
    assert (second["samples"], second["scanned_files"]) == (5, 0)
    run("export", data, "--to", "npy", "--stack", "--out", tmp_path / "out")
    np.testing.assert_array_equal(one_batch(gd.open(tmp_path / "out"))["digit"], digits)
