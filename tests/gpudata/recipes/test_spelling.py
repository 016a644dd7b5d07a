import math
import sys

import pytest

import gpudata as gd
from gpudata.recipes.spelling import parse_fields, parse_op, spell


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("RandomResizedCrop(224, scale=[0.2, 1])", gd.RandomResizedCrop(224, scale=(0.2, 1))),
        (" gd.RandomHorizontalFlip ", gd.RandomHorizontalFlip()),
        ("Normalize(0.5, 2**-2, scale=1/255)", gd.Normalize(0.5, 0.25, scale=1 / 255)),
        ("Clip(-inf, np.inf, fields='a')", gd.Clip(-math.inf, math.inf, fields="a")),
        ("Cast(np.float16)", gd.Cast("float16")),
        ("Map('math:pow', declare={'edges': gd.Mask()})", gd.Map(math.pow, declare={"edges": gd.Mask()})),
        (
            """Views({"a": [2, [RandomVerticalFlip, Map('math:pow')]],  # a comment
                      "b": (1, gd.Map('math:log'))}, of="x")""",
            gd.Views({"a": (2, [gd.RandomVerticalFlip(), gd.Map(math.pow)]), "b": (1, [gd.Map(math.log)])}, of="x"),
        ),
    ],
)
def test_a_text_gives_the_op_that_python_would_and_prints_back(text, op):
    assert parse_op(text) == op
    assert parse_op(spell(op)) == op


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resize(4)", "Did you mean 'Resize'"),
        ("RandomResizedCrop(4, sacle=(0, 1))", "Did you mean 'scale'"),
        ("Resize()", "missing a required argument"),
        ("Resize(4", "cannot read"),
        ("Resize(4), Resize(5)", "several things"),
        ("Resize(4, fields=image)", "put it in quotes"),
        ("Resize(1/0)", "cannot work out"),
        ("Resize(9**9**9)", "cannot work out"),
        ("Resize('a' * 10)", "arithmetic is for numbers"),
        ("Resize(print('ran'))", "no kind of field 'print'"),
        ("Resize([n for n in (1,)])", "no plain value"),
        ("Resize(" + "-" * 5000 + "1)", "cannot read"),
        ("Views({'a': (2, [Resise(4)])})", "no op 'Resise'. Did you mean 'Resize'"),
        ("Views({a: (2, [])})", "put it in quotes"),
        ("Views({'a': (2, []), 'a': (3, [])})", "'a' is given twice"),
        ("Map(aug.noisy)", 'name it as "aug:noisy"'),
        ("Map('math')", "module:function"),
        ("Map('math:sqr')", "Did you mean 'sqrt'"),
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_op(text)


def test_a_function_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "spelled.py").write_text("def f(*_): return 7")
    assert parse_op("Map('code/spelled.py:f')", tmp_path).fn() == 7


def test_fields():
    texts = ["a", "b=image/encoded", "c=Value('x', default=-1, shape=[2])", "d=Boxes('e', normalized=True)"]
    assert parse_fields(texts) == {
        "a": "a",
        "b": "image/encoded",
        "c": gd.Value("x", default=-1, shape=(2,)),
        "d": gd.Boxes("e", normalized=True),
    }
    for wrong, message in [
        (["a", "a=b"], "twice"),
        (["Mask('m', exif=True)"], "needs a name"),
        (["a=Msk()"], "'Mask'"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_fields(wrong)
