"""What the description of a dataset tells."""

import pytest

from gpudata.datasets.files import likely_rows


@pytest.mark.parametrize(
    ("shapes", "rows"),
    [
        ([(30, 8, 8, 3), (30,)], 30),
        ([(30, 8, 8, 3), (30, 1)], 30),
        ([(30, 8, 8, 3), (30, 10)], 30),
        ([(30, 784), (30, 1)], 30),
        ([(30, 8, 8, 3), (10,)], None),
        ([(30, 40, 3), (30, 40)], None),  # a picture and its mask
        ([(30, 40), (30, 40)], None),
        ([(30,)], None),
        ([()], None),
    ],
)
def test_labels_for_each_row_suggest_rows(shapes, rows):
    fields = {str(number): {"shape": shape} for number, shape in enumerate(shapes)}
    assert likely_rows({"samples": 1, "formats": ["hdf5"], "fields": fields}) == rows
