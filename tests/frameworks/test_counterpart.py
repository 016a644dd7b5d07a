"""The command that `bench` shows for a DataLoader must run, and give the DataLoader's batches."""

import os
import shlex

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from tests.gpudata_cli.conftest import run  # noqa: F401

if not os.environ.get("CI"):
    pytest.importorskip("torchvision")

import torch
from torch.utils import data
from torchvision import datasets, models
from torchvision import transforms as v1
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture
def folder(tmp_path):
    """Smooth pictures of several sizes, in a folder whose name needs quoting."""
    root = tmp_path / "Bob's pets [1]"
    for number in range(6):
        (root / "ab"[number // 3]).mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(30, 220, (4, 4, 3), np.uint8)
        picture = Image.fromarray(coarse).resize((40 + 4 * number, 36), Image.Resampling.BILINEAR)
        picture.save(root / "ab"[number // 3] / f"{number}.png")
    return root


@pytest.fixture
def carried(run, monkeypatch):  # noqa: F811
    """Run the command for a DataLoader. It gives the command's report, its first batch, and what was left out."""

    def carry(loader, **options):
        report = gd.bench(loader, seconds=0.01, **options)
        command, left_out = report["counterpart"]["command"], report["counterpart"]["left_out"]
        assert f"\n  {command}\n" in f"{report}\n"
        assert ("Not carried over: " in str(report)) == bool(left_out)
        firsts, bench = [], gd.bench
        with monkeypatch.context() as patch:
            patch.setattr(gd, "bench", lambda ours, **rest: firsts.append(next(iter(ours))) or bench(ours, **rest))
            record = run(*shlex.split(command)[1:], "--seconds", "0.01", "--json").record
        return record, firsts[0], left_out

    return carry


def floats(dtype=torch.float32):
    return [v2.ToImage(), v2.ToDtype(dtype, scale=True)]


SAME = {
    "v1": [v1.Resize(24), v1.CenterCrop(20), v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "v2": [v2.Resize(24), v2.CenterCrop(20), *floats(), v2.Normalize(torch.tensor(MEAN), torch.tensor(STD))],
    "no normalising": [v1.Resize((8, 12), v1.InterpolationMode.BICUBIC), v1.ToTensor()],
    "bytes": [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.CenterCrop((10, 12))],
    "floats up to 255": [v2.CenterCrop(10), v2.PILToTensor(), v2.ToDtype(torch.float32)],
    "halves": [v2.CenterCrop(10), *floats(torch.float16)],
    "units of 0 to 1": [v1.ToTensor(), v1.CenterCrop(10), v1.Pad(2, fill=0.8), v1.RandomSolarize(0.5, 1)],
    "uneven padding": [v2.CenterCrop(10), v2.RandomCrop((16, 14), padding=(1, 2, 3, 4)), *floats()],
    "nested": [
        v1.Compose([v1.CenterCrop(10), v1.RandomApply([v1.RandomVerticalFlip(1), v1.RandomInvert(1)], 1)]),
        v2.RandomChoice([v2.RandomHorizontalFlip(1)]),
        v1.PILToTensor(),
        torch.nn.Sequential(v1.ConvertImageDtype(torch.float32), v1.Normalize([0.5], [0.25])),
    ],
    "of weights": [models.ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=24)],
}


@pytest.mark.parametrize("name", SAME)
def test_the_command_gives_the_same_batch(folder, carried, name):
    loader = data.DataLoader(datasets.ImageFolder(folder, v1.Compose(SAME[name])), 4)
    _, batch, left_out = carried(loader)
    images, labels = next(iter(loader))
    assert left_out == []
    assert batch["label"].tolist() == labels.tolist()
    level = (images.max().item() - images.min().item()) / 150
    torch.testing.assert_close(batch["image"], images, rtol=0, atol=int(images.dtype != torch.uint8) * 1.5 * level)


@pytest.mark.parametrize("transforms", [v1, v2])
def test_random_transforms_and_the_loaders_options(folder, carried, transforms):
    steps = [
        transforms.RandomResizedCrop(16, scale=(0.2, 1)),
        transforms.RandomApply([transforms.ColorJitter(0.7, hue=0.1)], p=0.8),
        transforms.RandomRotation(10),
        transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10),
        *floats(),
        transforms.Normalize(MEAN, STD),
        transforms.RandomErasing(0.1, value="random"),
    ]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    record, _, left_out = carried(data.DataLoader(dataset, 4, True, num_workers=2, drop_last=True), step_ms=3)
    ours = [
        gd.RandomResizedCrop(16, scale=(0.2, 1)),
        gd.RandomApply([gd.ColorJitter((0.3, 1.7), hue=(-0.1, 0.1))], p=0.8),
        gd.RandomRotation((-10, 10)),
        gd.AutoAugment("cifar10"),
        gd.Normalize(MEAN, STD, scale=1 / 255),
        gd.RandomErasing(0.1, value="random"),
    ]
    assert (record["loader"]["ops"], record["step"]["ms"], left_out) == (list(map(repr, ours)), 3, [])
    wanted = {"batch_size": 4, "shuffle": True, "threads": 2, "last_batch": "drop", "device": "cpu"}
    assert record["loader"].items() >= wanted.items()


class Transformed(data.Dataset):
    def __init__(self, subset, transform):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        image, label = self.subset[index]
        return self.transform(image), label


def test_what_is_not_carried_over_is_named(folder, carried):
    def squared(picture):
        return picture.resize((9, 9))

    def stacked(samples):
        return data.default_collate(samples)

    steps = [
        v1.Resize(20, v1.InterpolationMode.LANCZOS),
        squared,
        v1.RandomApply([v1.RandomPerspective()]),
        v1.ToTensor(),
    ]
    steps += [v1.Normalize(MEAN, STD), v1.RandomAutocontrast()]
    whole = datasets.ImageFolder(folder, target_transform=float)
    dataset = Transformed(data.Subset(data.ConcatDataset([whole, whole]), [0, 4, 7]), v1.Compose(steps))
    loader = data.DataLoader(dataset, 2, sampler=data.WeightedRandomSampler([1, 2, 3], 3), collate_fn=stacked)
    record, _, left_out = carried(loader, step=len)
    assert left_out == [
        "the lanczos interpolation of Resize",
        "squared",
        "RandomApply(RandomPerspective)",
        "RandomAutocontrast",
        "whatever else Transformed does to a sample",
        "the Subset, so all 6 samples of the folder are read",
        "all but the first dataset of the ConcatDataset",
        "the target_transform",
        "the choice of samples by WeightedRandomSampler",
        "the collate_fn stacked",
        "your step, which --step-ms only simulates",
    ]
    assert [op.partition("(")[0] for op in record["loader"]["ops"]] == ["Resize", "Normalize"]
    assert (record["loader"]["ragged"], record["loader"]["shuffle"]) == (True, True)


def test_erasing_within_a_choice_is_in_the_tensors_units(folder):
    steps = [v1.CenterCrop(8), v1.ToTensor(), v1.RandomApply([v1.RandomErasing(value=0.5)])]
    report = gd.bench(data.DataLoader(datasets.ImageFolder(folder, v1.Compose(steps)), 2), seconds=0.01)
    assert shlex.split(report["counterpart"]["command"])[-3:] == [
        "Normalize(0, 1, scale=1/255)",
        "--op",
        "RandomApply((RandomErasing(value=0.5),))",
    ]


def test_a_choice_among_the_files_is_named(folder):
    transform = v1.Compose([v1.CenterCrop(8), v1.ToTensor()])
    shortened = datasets.ImageFolder(folder, transform)
    shortened.samples = shortened.samples[:4]
    for dataset in (shortened, datasets.ImageFolder(folder, transform, is_valid_file=lambda path: "0.png" not in path)):
        report = gd.bench(data.DataLoader(dataset, 2), seconds=0.01)
        assert report["counterpart"]["left_out"] == ["your choice among the files, so all in the folder are read"]


def test_pictures_without_ops_get_no_preset(folder, carried):
    for path in folder.glob("*/*.png"):
        Image.open(path).resize((8, 6)).save(path)
    loader = data.DataLoader(datasets.ImageFolder(folder, v1.PILToTensor()), 4)
    assert torch.equal(carried(loader)[1]["image"], next(iter(loader))[0])


def test_a_folder_of_arrays_and_what_is_no_folder_of_ours(tmp_path, carried):
    for number, name in enumerate("ab"):
        for kind in ("arrays", "tensors", "tables"):
            (tmp_path / kind / name).mkdir(parents=True)
        np.save(tmp_path / "arrays" / name / "0.npy", np.full((3, 8, 8), number + 2, np.float32))
        (tmp_path / "tables" / name / "0.csv").write_text("1\n2\n")
        torch.save(torch.zeros(3), tmp_path / "tensors" / name / "0.pt")
    transform = v1.Compose([torch.from_numpy, v1.Normalize([1, 2, 3], [2, 2, 2])])
    loader = data.DataLoader(datasets.DatasetFolder(tmp_path / "arrays", np.load, (".npy",), transform), 2)
    _, batch, left_out = carried(loader)
    assert left_out == []
    assert torch.equal(batch["data"], next(iter(loader))[0])
    tensors = datasets.DatasetFolder(tmp_path / "tensors", torch.load, (".pt",))
    tables = datasets.DatasetFolder(tmp_path / "tables", np.loadtxt, (".csv",))
    for dataset in (tensors, tables, data.TensorDataset(torch.zeros(4)), [1, 2]):
        assert gd.bench(data.DataLoader(dataset, 2), seconds=0.01)["counterpart"] is None
