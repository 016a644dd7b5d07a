"""Ready-made pipelines."""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.scalars import spread
from gpudata.fields import Image
from gpudata.ops.base import Op
from gpudata.ops.crops import CenterCrop, RandomHorizontalFlip, RandomResizedCrop
from gpudata.ops.functions import Map
from gpudata.ops.resampling import Resize
from gpudata.ops.values import Normalize
from indexers.base.errors import despite_damage, suggestion

if TYPE_CHECKING:
    from indexers.codecs.pictures.readers import PictureReader

_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, where white is 255
_RGB = {"image": Image(axes="HWC")}
_PROBES = 8
# Each goes on with `Normalize`.
PRESETS: dict[str, tuple[Op, ...]] = {
    "imagenet-train": (RandomResizedCrop(224), RandomHorizontalFlip()),
    "imagenet-eval": (Resize(256), CenterCrop(224)),
}
_USUAL_PICTURES = ("image", "image/encoded")
_USUAL_LABELS = ("label", "image/class/label")


def preset(name: str, dataset: Dataset) -> tuple[Dataset, list[Op]]:
    """A dataset's picture and label, as `image` and `label`, and the ops of "imagenet-train" or "imagenet-eval".

    Labels stay as stored, and 16-bit pictures come out as their 8-bit versions would.
    Use it as `gd.Loader(*gd.preset("imagenet-train", dataset), batch_size=256)`.
    """
    if name not in PRESETS:
        raise ValueError(f"there is no preset {name!r}. {suggestion(name, PRESETS)}")
    fields = dataset.fields
    pictures = [key for key, field in fields.items() if field.kind == "image"]
    numbers = [
        key for key, field in fields.items() if field.kind == "value" and field.dtype.kind in "iu" and field.shape == ()
    ]
    labels = [
        key for key in numbers if "label" in key.lower() or key.lower().rpartition("/")[2] in ("class", "target", "y")
    ]
    if not pictures:
        raise ValueError(f"the preset {name} finds no picture among {list(fields)}. Declare one with gd.Image")
    chosen = {"image": _the_one(name, "image", pictures, _USUAL_PICTURES)}
    if labels:
        chosen["label"] = _the_one(name, "label", labels, _USUAL_LABELS)
    dataset = dataset.select(chosen)
    return dataset, [*PRESETS[name], *_normalizing(name, dataset)]


def _normalizing(name: str, dataset: Dataset) -> list[Op]:
    """The ops that bring a dataset's image to ImageNet's three channels, mean and deviation."""
    field = dataset.fields["image"]
    channels = math.prod(field.channel_shape)
    if field.dtype == np.uint8 and channels == 3:
        return [Normalize(_MEAN, _STD)]
    instead = f"Give the ops yourself: {', '.join(map(repr, PRESETS[name]))} and a Normalize that suits the data"
    if field.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"the preset {name} cannot tell which value is white in an image of {field.dtype}. {instead}")
    readers = _some_readers(dataset) if field.encoded and isinstance(dataset, Sized) else []
    is_light = channels in (1, 3) or (bool(readers) and all(reader.colours for reader in readers))
    if not is_light or (channels != 3 and field.frames):
        raise ValueError(f"the preset {name} takes grey or RGB pictures, but this is an {field}. {instead}")
    most = int(np.iinfo(field.dtype).max)
    white = max((reader.white or most for reader in readers), default=most)
    to_rgb = Map(_planes_as_rgb if field.channels_first else _pixels_as_rgb, fields="image", declare=_RGB)
    return [*([] if channels == 3 else [to_rgb]), Normalize(_MEAN, _STD, 255 / white)]


def _some_readers(dataset: Dataset) -> list["PictureReader"]:
    """The readers of a few pictures, whose headers say which value is white and whether a last channel is alpha."""
    from gpudata.datasets.encoded import as_files

    readers = []
    for index in spread(len(dataset), _PROBES):
        with despite_damage():  # it is raised again when that sample is read
            column = dataset.read(np.array([index]), ["image"], Reading())["image"]
            readers.append(as_files(column, "image")[0].open())
    return readers


def _pixels_as_rgb(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """The image in three channels: grey is repeated, and alpha is dropped."""
    image = np.atleast_3d(sample["image"])
    return {"image": image[..., [0, 1, 2] if image.shape[2] > 2 else [0, 0, 0]]}


def _planes_as_rgb(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    plane = sample["image"].reshape(sample["image"].shape[-2:])
    return {"image": np.stack([plane] * 3, axis=2)}


def _the_one(name: str, role: str, candidates: list[str], usual: tuple[str, ...]) -> str:
    likely = [key for key in usual if key in candidates][:1] or candidates
    if len(likely) > 1:
        raise ValueError(
            f"the preset {name} could take any of {likely} as the {role}. Name the right one {role!r} with fields="
        )
    return likely[0]
