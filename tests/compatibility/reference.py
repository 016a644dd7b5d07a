"""The names that docs/api.md makes public, and the objects behind them."""

import inspect
import re
from pathlib import Path

import gpudata as gd

PAGE = Path(__file__).parents[2] / "docs" / "api.md"

_ENTRY = re.compile(r"((?:gd|[A-Z][a-z]\w*)\.\w+)(\(.*\))?")


def documented():
    """Each name, such as "gd.open" or "Loader.epoch", with the signature that the page gives it, or None."""
    text = PAGE.read_text()
    blocks = "".join(re.findall(r"^```text\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    rows = "".join(re.findall(r"^\|.*", text, re.MULTILINE))
    entries = {}
    for spelling in [*re.sub(r"\n +", " ", blocks).splitlines(), *re.findall(r"`([^`]+)`", rows)]:
        if found := _ENTRY.fullmatch(spelling):
            name, arguments = found.groups()
            entries[name] = entries.get(name) or (arguments and inspect.signature(eval(f"lambda {arguments[1:-1]}: 0")))
    return entries


def owners(folder):
    """What users hold, by the name that the page calls it. Some attributes exist only on instances."""
    dataset = gd.arrays({"x": [1, 2]})
    with gd.Loader(dataset, batch_size=1, threads=1) as loader:
        spec, report = loader.spec["x"], gd.bench(loader, seconds=0.01)
    return {
        "gd": gd,
        "Dataset": dataset,
        "Join": gd.join({"a": dataset, "b": dataset}, on="position"),
        "Tiles": gd.tiles(gd.synthetic((4, 4, 3), count=1), 2),
        "Stream": gd.stream([1, 2]),
        "Field": dataset.fields["x"],
        "Loader": loader,
        "Spec": spec,
        "Normalize": gd.Normalize(0, 1),
        "SignedLog": gd.SignedLog(),
        "Asinh": gd.Asinh(),
        "Recipe": gd.Recipe(),
        "Report": report,
        "Summary": gd.export(dataset, folder, to="npy", dry_run=True),
        "DataError": gd.DataError("why"),
    }


def look_up(name, held):
    owner, member = name.split(".")
    return getattr(held[owner], member)


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
