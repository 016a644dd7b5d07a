import io
import json
import sys
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from gpudata_cli.main import main
from tests.makers.tfrecord import example, write_shard


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Call `gpudata` in `tmp_path`, and check its exit code. With --json, the result has `record`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])

    def call(*arguments, code=0):
        with warnings.catch_warnings():
            warnings.simplefilter("default")
            result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="gpudata", catch_exceptions=False)
        assert result.exit_code == code, result.output
        result.record = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return call


@pytest.fixture
def shards(tmp_path):
    """data/train-0 to data/train-2, each with 8 labelled JPEGs of unequal size."""
    for shard in range(3):
        records = []
        for number in range(8 * shard, 8 * shard + 8):
            Image.new("RGB", (40 + number, 32), (number, 0, 0)).save(jpeg := io.BytesIO(), "JPEG")
            records.append(example({"image/encoded": jpeg.getvalue(), "image/class/label": number}))
        write_shard(tmp_path / "data" / f"train-{shard}", records)
    return tmp_path / "data"


@pytest.fixture
def pairs(tmp_path):
    """low/ and high/, with 4 arrays each."""
    for name, side in [("low", 8), ("high", 16)]:
        (tmp_path / name).mkdir()
        for number in range(4):
            np.save(tmp_path / name / f"{number}.npy", np.full((side, side), number, np.float32))
