"""Options that are true or false, wherever a user can give one."""

import numpy as np
import pytest

import gpudata as gd

COLUMNS = {"image": np.zeros((1, 4, 4), np.uint8), "boxes": np.zeros((1, 1, 4)), "points": np.zeros((1, 1, 2, 2))}


def declared(**fields):
    return gd.arrays(COLUMNS, {"image": gd.Image(), "boxes": gd.Boxes(normalized=False), **fields})


def stream(name, **options):
    return gd.stream(lambda: iter([{name: 1}]), **options)


CALLS = [
    ("rows", lambda path, flag: gd.open(path, rows=flag)),
    ("seek_points", lambda path, flag: gd.open(path, seek_points=flag)),
    ("normalized", lambda _, flag: declared(boxes=gd.Boxes(normalized=flag))),
    ("normalized", lambda _, flag: declared(points=gd.KeyPoints(per="boxes", normalized=flag))),
    ("decoded", lambda _, flag: declared().cache(decoded=flag)),
    ("thread_safe", lambda _, flag: gd.source([1], thread_safe=flag)),
    ("repeatable", lambda _, flag: stream("a", repeatable=flag)),
    ("strict", lambda _, flag: stream("a").zip(stream("b"), strict=flag)),
    ("shuffle", lambda _, flag: gd.Loader(gd.arrays({"x": [1]}), batch_size=1, shuffle=flag).close()),
    ("antialias", lambda _, flag: gd.Resize(8, antialias=flag)),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_text_is_refused_and_truth_values_of_any_type_are_not(tmp_path, name, call):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 3)))
    with pytest.raises(ValueError, match=f"{name} must be True or False, not 'False'"):
        call(path, "False")
    for flag in (0, 1, np.False_, np.True_):
        call(path, flag)


def test_text_does_not_empty_the_page_cache():
    with pytest.raises(ValueError, match="cold must be True or False"):
        gd.bench([1], cold="no")
