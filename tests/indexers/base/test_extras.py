import json

import pytest

from indexers.base.extras import import_extra


def test_an_extra_that_is_there_is_imported():
    assert import_extra("json", "text", "JSON files") is json


def test_a_missing_extra_is_one_line_with_the_command():
    with pytest.raises(ImportError, match=r"^Odd files need no_such_library: pip install 'gpudata\[odd\]'$"):
        import_extra("no_such_library.inner", "odd", "Odd files")
