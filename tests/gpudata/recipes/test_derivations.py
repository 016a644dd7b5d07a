import pickle

import numpy as np
import pytest

import gpudata as gd
from gpudata.recipes.derivations import parse_derivation


def test_steps_apply_in_order_and_a_catalogue_lies_beside_the_config(tmp_path):
    image = np.arange(400.0).reshape(20, 20)
    np.save(tmp_path / "mosaic.npy", image)
    (tmp_path / "rows").mkdir()
    for number, (x, y) in enumerate([(5, 9), (15, 3), (8, 8)]):
        np.savez(tmp_path / f"rows/{number}.npz", x=x, y=y)
    steps = ['cutouts("rows", 4, at=("x", "y"), pixels=True)', 'where("y < 9")', "gd.tiles(2)", "split(0.5)[-1]"]
    (tmp_path / "a.toml").write_text(f'source = "mosaic.npy"\nderive = {steps[:3]}')
    recipe = pickle.loads(pickle.dumps(gd.Recipe.load(tmp_path / "a.toml")))
    assert [tile["data"][0, 0] for tile in recipe.dataset()] == [33, 35, 73, 75, 126, 128, 166, 168]
    assert len(parse_derivation(steps[3])(recipe.dataset())) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tiles", "Spell it as in Python"),
        ("windows(2, by=HARPNUM)", "text in quotes"),
        ("tile(4)", "Did you mean 'tiles'"),
        ("tiles(4, overlop=1)", "It takes size, overlap"),
        ("split(0.8)", "one must be chosen"),
        ("split(0.5)[2]", "has 2 parts"),
        ("windows('a')", "windows: "),
    ],
)
def test_wrong_spellings(text, message):
    with pytest.raises(ValueError, match=message):
        parse_derivation(text)(gd.arrays({"k": range(4)}))
