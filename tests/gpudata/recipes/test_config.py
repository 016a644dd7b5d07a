import numpy as np
import pytest

import gpudata as gd

CONFIG = """version = 1
ops = ["RandomCrop(4)", "RandomHorizontalFlip()"]
batch_size = 3
shuffle = true
seed = 5
layout = "NCHW"

[source]
low = "déjà/low"
high = { source = "déjà/high.npy", rows = true }
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return gd.Recipe.load(tmp_path / "c.toml")


def test_a_file_gives_the_batches_that_python_does(tmp_path):
    folder, rng = tmp_path / "déjà", np.random.default_rng(0)
    (folder / "low").mkdir(parents=True)
    np.save(folder / "high.npy", rng.random((5, 16, 16), np.float32))
    for number in range(5):
        np.save(folder / "low" / f"{number}.npy", rng.random((8, 8), np.float32))
    joined = gd.join({"low": folder / "low", "high": gd.open(folder / "high.npy", rows=True)}, on="position")
    ops = [gd.RandomCrop(4), gd.RandomHorizontalFlip()]
    with (
        gd.Loader(joined, ops, batch_size=3, shuffle=True, seed=5, layout="NCHW") as expected,
        load(tmp_path, f'on = "position"\n{CONFIG}').loader() as found,
    ):
        np.testing.assert_equal(list(found), list(expected))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(tmp_path, encoding, ending):
    assert load(tmp_path, CONFIG.replace("\n", ending), encoding) == load(tmp_path, CONFIG)


def test_however_it_was_typed(tmp_path):
    typed = CONFIG.replace("batch_size", "Batch-Size").replace("NCHW", "nchw").replace("[source]", "[SOURCES]")
    typed = typed.replace("version = 1", 'version\xa0=\xa0"1"')
    assert load(tmp_path, typed) == load(tmp_path, CONFIG)


def test_settings_are_replaced_and_progress_is_told(tmp_path):
    np.save(tmp_path / "other.npy", np.zeros((3, 8, 8), np.float32))
    recipe, calls = load(tmp_path, CONFIG).updated(source=str(tmp_path / "other.npy"), rows=True, batch_size=2), []
    with recipe.loader(recipe.dataset(progress=lambda *call: calls.append(call))) as loader:
        assert [batch["data"].shape for batch in loader] == [(2, 1, 4, 4), (1, 1, 4, 4)]
    assert calls[-1] == ("indexing", *[(tmp_path / "other.npy").stat().st_size] * 2)


def test_a_preset_comes_before_the_ops(tmp_path):
    recipe = load(tmp_path, 'preset = "ImageNet-Eval"\nop = \'Cast("float16")\'')
    dataset = gd.synthetic((4, 4, 3))
    assert recipe.pipeline(dataset)[1] == [*gd.preset("imagenet-eval", dataset)[1], gd.Cast("float16")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "Upgrade"),
        ("batchsize = 2", "Did you mean 'batch_size'"),
        ("ops = ['Rezise(2)']", "Did you mean 'Resize'"),
        ('shuffle = "false"', "true or false"),
        ("source = 3", "text in quotes"),
        ("seed = 1\nSeed = 2", "twice"),
        ("seed = 1\nsource = C:\\data\n", r"line 2.*source = C:"),
        ("[fields]\nx = 'a'\nbatch_size = 2", "Move it above"),
        ("[source]\nx = 'a'\nops = ['Resize(2)']", "Move it above"),
        ("[source.x]\nsource = 'a'\nseed = 2", "no key 'seed'"),
    ],
)
def test_slips_name_the_file_and_the_cure(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"c.toml: .*{message}"):
        load(tmp_path, text)


def test_an_unknown_encoding_is_not_guessed(tmp_path):
    with pytest.raises(ValueError, match="line 9 is not UTF-8"):
        load(tmp_path, CONFIG, "cp1252")


def test_a_no_break_space_is_a_space_only_outside_quotes(tmp_path):
    assert load(tmp_path, 'source\xa0=\xa0"my\xa0data"').source == (str(tmp_path / "my\xa0data"),)


def test_nested_ops_on_several_lines_and_a_count_in_quotes(tmp_path):
    text = """repeats = "3"\r\nops = ['''Views({\r\n\xa0\xa0"a": (2, [Resize(4)]),\r\n})''', "Cast('float16')"]"""
    recipe = load(tmp_path, text)
    assert recipe.ops == (gd.Views({"a": (2, [gd.Resize(4)])}), gd.Cast("float16"))
    assert recipe.options == {"repeats": 3}
