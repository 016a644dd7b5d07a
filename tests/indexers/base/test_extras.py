import json
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from indexers.base.extras import LIBRARIES, import_extra


def test_an_extra_that_is_there_is_imported():
    assert import_extra("json", "tables", "JSON files") is json


def test_a_missing_extra_is_one_line_with_the_command():
    with pytest.raises(ImportError) as caught:
        import_extra("no_such_library.inner", "parquet", "Odd files")
    words, command = str(caught.value).split(": ", 1)
    assert words == "Odd files need no_such_library. Install the libraries of gpudata[parquet]"
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", LIBRARIES["parquet"]]


def test_the_commands_install_what_the_extras_do():
    project = tomllib.loads(Path(__file__).parents[3].joinpath("pyproject.toml").read_text())["project"]
    for_developers = ("cuda-test", "dev", "frameworks")
    extras = {name: " ".join(some) for name, some in project["optional-dependencies"].items()}
    assert {name: some for name, some in extras.items() if name not in for_developers} == LIBRARIES
