"""Ready-made pipelines."""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.scalars import spread
from gpudata.fields import Image
from gpudata.ops.base import Op
from gpudata.ops.choices import RandomApply, RandomChoice
from gpudata.ops.colour import ColorJitter, RandomErasing, RandomGrayscale
from gpudata.ops.crops import CenterCrop, RandomHorizontalFlip, RandomResizedCrop
from gpudata.ops.degrading import GaussianBlur
from gpudata.ops.functions import Map
from gpudata.ops.labels import CutMix, MixUp, OneHot
from gpudata.ops.policies import RandAugment, TrivialAugmentWide
from gpudata.ops.resampling import Resize
from gpudata.ops.tones import RandomSolarize
from gpudata.ops.values import Cast, Normalize
from gpudata.ops.views import Kind, Views
from indexers.base.errors import despite_damage, suggestion

if TYPE_CHECKING:
    from indexers.codecs.pictures.readers import PictureReader

_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, where white is 255
_RGB = {"image": Image(axes="HWC")}
_PROBES = 8
_IMAGENET_CLASSES = 1000


class _Preset(NamedTuple):
    """A recipe's ops before `Normalize` and after it.

    mixes: the alphas of MixUp and CutMix, of which each batch gets one. smoothing: of the labels that they mix.
    changes_tones: whether its ops must have 8-bit RGB to do what the recipe does.
    """

    before: tuple[Op, ...]
    after: tuple[Op, ...] = ()
    mixes: tuple[float, float] | None = None
    smoothing: float = 0
    changes_tones: bool = False


def _dino_view(size: int, scale: tuple[float, float], *last: Op) -> list[Op]:
    colours = [RandomApply([ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8), RandomGrayscale(0.2)]
    return [RandomResizedCrop(size, scale, interpolation="bicubic"), RandomHorizontalFlip(), *colours, *last]


_BLUR = GaussianBlur(13, (0.1, 2))  # Pillow's has no edge, and this one reaches three deviations
_DINO: dict[str, Kind | list[Kind]] = {
    "big": [
        (1, _dino_view(224, (0.4, 1), _BLUR)),
        (1, _dino_view(224, (0.4, 1), RandomApply([_BLUR], p=0.1), RandomSolarize(128, p=0.2))),
    ],
    "small": (8, _dino_view(96, (0.05, 0.4), RandomApply([_BLUR], p=0.5))),
}
_DEIT = RandAugment(2, 9, interpolation="bicubic", fill=(124, 116, 104), magnitude_std=0.5, space="timm")
PRESETS = {
    "imagenet-train": _Preset((RandomResizedCrop(224), RandomHorizontalFlip())),
    "imagenet-eval": _Preset((Resize(256), CenterCrop(224))),
    "resnet-v2": _Preset(
        (RandomResizedCrop(176), RandomHorizontalFlip(), TrivialAugmentWide(interpolation="bilinear")),
        (RandomErasing(0.1),),
        mixes=(0.2, 1),
        changes_tones=True,
    ),
    "deit": _Preset(
        (RandomResizedCrop(224, interpolation="bicubic"), RandomHorizontalFlip(), _DEIT),
        (RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), "random"),),
        mixes=(0.8, 1),
        smoothing=0.1,
        changes_tones=True,
    ),
    "dino": _Preset((Views(_DINO),), changes_tones=True),
}
_USUAL_PICTURES = ("image", "image/encoded", "jpg")
_LABEL_WORDS = ("class", "cls", "target", "y")
_USUAL_LABELS = ("label", "image/class/label", "cls")


def preset(name: str, dataset: Dataset) -> tuple[Dataset, list[Op]]:
    """The dataset and the ops of a well-known recipe: `gd.Loader(*gd.preset("imagenet-train", ds), batch_size=256)`.

    The dataset has the picture as `image`, and the label, if there is one, as `label`. Each recipe normalises with
    ImageNet's mean and deviation. None sets an option of the loader, so give `repeats=` yourself. The names are:

    - "imagenet-train": `RandomResizedCrop(224)` and a flip.
    - "imagenet-eval": `Resize(256)` and `CenterCrop(224)`.
    - "resnet-v2": torchvision's recipe for its second ResNet-50 weights, which has `repeats=4`. It crops to 176, flips,
      applies `TrivialAugmentWide`, erases, and mixes by `MixUp` or `CutMix`.
    - "deit": DeiT's, which has `repeats=3`. It crops to 224, flips, applies timm's `RandAugment`, erases with noise,
      smooths the labels, and mixes.
    - "dino": DINO's views, 2 of 224 in `big` and 8 of 96 in `small`, with colour jitter, grey, blur and solarising.

    Labels keep their stored numbers. Where a recipe mixes, they come as float rows with a column for each class: as
    many as the label has names, or else 1000, or 1001 for the feature `image/class/label`, which counts from 1. A
    dataset without a label is not mixed.

    16-bit pictures come out as their 8-bit versions would, with white as their headers state it, or else 65535. Grey is
    repeated and alpha is dropped. Images of floats, of signed integers or with other bands are refused.
    """
    if name not in PRESETS:
        raise ValueError(f"there is no preset {name!r}. {suggestion(name, PRESETS)}")
    fields = dataset.fields
    pictures = [key for key, field in fields.items() if field.kind == "image"]
    scalars = [key for key, field in fields.items() if field.kind == "value" and field.shape == ()]
    numbers = [key for key in scalars if fields[key].dtype.kind in "iu"]
    labels = [key for key in numbers if "label" in key.lower() or key.lower().rpartition("/")[2] in _LABEL_WORDS]
    if not pictures:
        raise ValueError(f"the preset {name} finds no picture among {list(fields)}. Declare one with gd.Image")
    chosen = {"image": _the_one(name, "image", pictures, _USUAL_PICTURES)}
    if labels:
        chosen["label"] = _the_one(name, "label", labels, _USUAL_LABELS)
    dataset, recipe = dataset.select(chosen), PRESETS[name]
    to_rgb, scale = _conversion(name, dataset)
    if recipe.changes_tones:
        is_bytes = scale == 1 and dataset.fields["image"].dtype == np.uint8
        to_bytes = [] if is_bytes else [Normalize(0, 1, scale), Cast("uint8")]
        ops = [*to_rgb, *to_bytes, *recipe.before, Normalize(_MEAN, _STD), *recipe.after]
    else:
        ops = [*recipe.before, *to_rgb, Normalize(_MEAN, _STD, scale)]
    if recipe.mixes and labels:
        ops += _mixing(recipe.mixes, recipe.smoothing, _class_count(chosen["label"], dataset))
    return dataset, ops


def _mixing(alphas: tuple[float, float], smoothing: float, classes: int) -> list[Op]:
    choice = RandomChoice([MixUp(alphas[0], num_classes=classes), CutMix(alphas[1], num_classes=classes)])
    return [OneHot(classes, smoothing=smoothing), choice] if smoothing else [choice]


def _class_count(feature: str, dataset: Dataset) -> int:
    """How many classes the label has names for, or else ImageNet's count. Its TFRecords leave 0 for the background."""
    names = dataset.fields["label"].classes
    return len(names) if names else _IMAGENET_CLASSES + (feature == "image/class/label")


def _conversion(name: str, dataset: Dataset) -> tuple[list[Op], float]:
    """The ops that give a dataset's image three channels, and the factor that brings its white to 255."""
    field = dataset.fields["image"]
    channels = math.prod(field.channel_shape)
    if field.dtype == np.uint8 and channels == 3:
        return [], 1
    instead = f"Give the ops yourself: {', '.join(map(repr, PRESETS[name].before))} and a Normalize that suits the data"
    if field.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"the preset {name} cannot tell which value is white in an image of {field.dtype}. {instead}")
    readers = _some_readers(dataset) if field.encoded and isinstance(dataset, Sized) else []
    is_light = channels in (1, 3) or (bool(readers) and all(reader.colours for reader in readers))
    if not is_light or (channels != 3 and field.frames):
        raise ValueError(f"the preset {name} takes grey or RGB pictures, but this is an {field}. {instead}")
    most = int(np.iinfo(field.dtype).max)
    white = max((reader.white or most for reader in readers), default=most)
    to_rgb = Map(_planes_as_rgb if field.channels_first else _pixels_as_rgb, fields="image", declare=_RGB)
    return [] if channels == 3 else [to_rgb], 255 / white


def _some_readers(dataset: Dataset) -> list["PictureReader"]:
    """The readers of a few pictures, whose headers say which value is white and whether a last channel is alpha."""
    from gpudata.datasets.encoded import as_files

    readers = []
    for index in spread(len(dataset), _PROBES):
        with despite_damage():  # it is raised again when that sample is read
            column = dataset.read(np.array([index]), ["image"], Reading())["image"]
            readers.append(as_files(column, "image")[0].open())
    return readers


def _pixels_as_rgb(sample: dict[str, Any], rng: "np.random.Generator") -> dict[str, Any]:
    """The image in three channels: grey is repeated, and alpha is dropped."""
    image = np.atleast_3d(sample["image"])
    return {"image": image[..., [0, 1, 2] if image.shape[2] > 2 else [0, 0, 0]]}


def _planes_as_rgb(sample: dict[str, Any], rng: "np.random.Generator") -> dict[str, Any]:
    plane = sample["image"].reshape(sample["image"].shape[-2:])
    return {"image": np.stack([plane] * 3, axis=2)}


def _the_one(name: str, role: str, candidates: list[str], usual: tuple[str, ...]) -> str:
    likely = [key for key in usual if key in candidates][:1] or candidates
    if len(likely) > 1:
        raise ValueError(
            f"the preset {name} could take any of {likely} as the {role}. Name the right one {role!r} with fields="
        )
    return likely[0]
