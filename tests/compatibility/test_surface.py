"""Programs written against a release keep working."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpudata as gd
from gpudata_cli.main import main
from tests.compatibility import reference, surface


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return surface.current(tmp_path_factory.mktemp("surface") / "stored")


def test_nothing_has_gone_or_changed(current):
    gone = sorted(surface.recorded() - current)
    assert not gone, "\n".join(["Users rely on these. Bring them back, and leave surface.txt as it is:", *gone])


def test_all_that_is_new_is_recorded(current):
    new = sorted(current - surface.recorded())
    assert not new, "\n".join(["To keep these for good, run `python -m tests.compatibility.surface`:", *new])


def test_the_reference_has_the_true_signatures(tmp_path):
    held = reference.owners(tmp_path)
    for name, signature in reference.documented().items():
        found = reference.look_up(name, held)
        if signature is not None:
            assert signature == reference.bare_signature(found), name
        else:
            assert isinstance(found, type) or not callable(found), f"{name} needs its signature"


def test_the_reference_has_every_name_and_variable():
    listed = {name.removeprefix("gd.") for name in reference.documented() if name.startswith("gd.")}
    assert listed - {"__version__"} == set(gd.__all__)
    assert [name for name in surface.variables() if f"`{name}`" not in reference.PAGE.read_text()] == []


def test_the_package_the_command_and_the_changelog_have_one_version():
    newest = re.search(r"^## (\S+)", Path(__file__).parents[2].joinpath("CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert gd.__version__ == newest
    assert CliRunner().invoke(main, ["--version"]).stdout == f"gpudata {newest}\n"


def loader(**options):
    gd.Loader(gd.synthetic((2, 2), count=2), batch_size=1, **options).close()


def join(**options):
    gd.join({"a": gd.synthetic((2, 2), count=2)}, **options)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda word: gd.Resize(2, word), "nearest bilinear bicubic"),
        (lambda word: gd.Pad(1, padding_mode=word), "constant edge reflect symmetric"),
        (lambda word: gd.RandomErasing(value=word), "random"),
        (lambda word: gd.Boxes(normalized=True, format=word), "xyxy yxyx xywh cxcywh"),
        (lambda word: gd.preset(word, gd.synthetic(count=1)), "imagenet-train imagenet-eval"),
        (lambda word: gd.preset(word, gd.synthetic(count=1)), "resnet-v2 deit dino"),
        (lambda word: gd.AutoAugment(word), "imagenet cifar10 svhn"),
        (lambda word: gd.RandAugment(space=word), "torchvision timm"),
        (lambda word: join(on=word), "position random"),
        (lambda word: join(on="position", missing=word), "raise drop"),
        (lambda word: loader(last_batch=word), "short drop pad"),
        (lambda word: loader(layout=word), "NHWC NCHW"),
        (lambda word: loader(on_error=word), "raise skip replace"),
    ],
)
def test_the_words_that_options_take(use, words):
    for word in words.split():
        use(word)
    with pytest.raises(ValueError, match="nonsense"):
        use("nonsense")
