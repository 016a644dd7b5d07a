"""Ready-made pipelines."""

from gpudata.datasets.base import Dataset
from gpudata.ops.base import Op
from gpudata.ops.crops import CenterCrop, RandomResizedCrop
from gpudata.ops.resampling import Resize
from gpudata.ops.turns import RandomHorizontalFlip
from gpudata.ops.values import Normalize
from indexers.errors import suggestion

_IMAGENET_NORMALIZE = Normalize((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
PRESETS: dict[str, tuple[Op, ...]] = {
    "imagenet-train": (RandomResizedCrop(224), RandomHorizontalFlip(), _IMAGENET_NORMALIZE),
    "imagenet-eval": (Resize(256), CenterCrop(224), _IMAGENET_NORMALIZE),
}
_USUAL_PICTURES = ("image", "image/encoded")
_USUAL_LABELS = ("label", "image/class/label")


def preset(name: str, dataset: Dataset) -> tuple[Dataset, list[Op]]:
    """A dataset's picture and label, as `image` and `label`, and the ops of "imagenet-train" or "imagenet-eval".

    Labels stay as stored. Use it as `gd.Loader(*gd.preset("imagenet-train", dataset), batch_size=256)`.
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
    return dataset.select(chosen), list(PRESETS[name])


def _the_one(name: str, role: str, candidates: list[str], usual: tuple[str, ...]) -> str:
    likely = [key for key in usual if key in candidates][:1] or candidates
    if len(likely) > 1:
        raise ValueError(
            f"the preset {name} could take any of {likely} as the {role}. Name the right one {role!r} with fields="
        )
    return likely[0]
