"""Ops in plain NumPy, one after another, on one float64 image of (H, W, C). Slow, and easy to check by eye."""

import colorsys
import math

import numpy as np

import gpudata as gd
from gpudata.randomness import Draws, key_of

TIE_BREAK = 1e-7
RADII = {"bilinear": 1, "bicubic": 2}


def run(image, ops, *, position=0, seed=0, epoch=0, mask=False):
    """What a loader gives for this image at this position, before rounding to its dtype."""
    limits = (np.iinfo(image.dtype).min, np.iinfo(image.dtype).max) if image.dtype.kind in "iu" else None
    state = {"limits": limits, "white": limits[1] if limits else 1, "mask": mask}
    pixels = np.atleast_3d(image).astype(np.float64)
    for place, op in enumerate(ops):
        uniform = Draws(key_of("op", place, seed, epoch), np.array([position])).uniform(24)[0]
        if type(op) in GEOMETRY:
            pixels = GEOMETRY[type(op)](pixels, op, uniform, state)
        elif not mask:
            pixels = VALUES[type(op)](pixels, op, uniform, state)
            if isinstance(op, gd.Normalize | gd.SignedLog | gd.Asinh):
                state["limits"] = None
    return pixels[..., 0] if image.ndim == 2 and pixels.shape[2] == 1 else pixels


def pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)


def between(bounds, uniform):
    low, high = bounds if isinstance(bounds, tuple) else (-bounds, bounds)
    return low + (high - low) * uniform


def weights(positions, length, interpolation, support=1.0):
    """(positions, length): how much each pixel of a line counts at each position."""
    if interpolation == "nearest":
        return np.eye(length)[np.floor(positions + TIE_BREAK).astype(int).clip(0, length - 1)]
    d = np.abs(np.arange(length) + 0.5 - positions[:, None]) / support
    if interpolation == "bilinear":
        raw = np.maximum(1 - d, 0)
    else:
        raw = np.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, np.where(d < 2, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2, 0))
    raw[np.abs(raw) <= 1e-7] = 0
    return raw / raw.sum(axis=1, keepdims=True)


def weighed(subscripts, down, across, pixels, state):
    """The NaN rule: a result is NaN where any pixel with a weight is."""
    result = np.einsum(subscripts, down, across, np.nan_to_num(pixels), optimize=True)
    result[np.einsum(subscripts, abs(down), abs(across), np.isnan(pixels) * 1.0, optimize=True) > 0] = np.nan
    return result.clip(*state["limits"]) if state["limits"] else result


def resized(pixels, size, op, state):
    interpolation = "nearest" if state["mask"] else op.interpolation
    down, across = (
        weights((np.arange(new) + 0.5) * old / new, old, interpolation, max(old / new, 1) if op.antialias else 1)
        for old, new in zip(pixels.shape, size, strict=False)
    )
    return weighed("yh,xw,hwc->yxc", down, across, pixels, state)


def resize(pixels, op, uniform, state):
    height, width = pixels.shape[:2]
    size = [op.size * n // min(height, width) for n in (height, width)] if isinstance(op.size, int) else op.size
    return resized(pixels, size, op, state)


def random_resized_crop(pixels, op, uniform, state):
    height, width = pixels.shape[:2]
    for attempt in range(10):
        area = between(op.scale, uniform[2 + attempt]) * height * width
        ratio = math.exp(between(tuple(map(math.log, op.ratio)), uniform[12 + attempt]))
        h, w = max(round(math.sqrt(area / ratio)), 1), max(round(math.sqrt(area * ratio)), 1)
        if h <= height and w <= width:
            return resized(random_crop(pixels, gd.RandomCrop((h, w)), uniform, state), pair(op.size), op, state)
    h, w = min(height, round(width / op.ratio[0])), min(width, round(height * op.ratio[1]))
    top, left = (height - h) // 2, (width - w) // 2
    return resized(pixels[top : top + h, left : left + w], pair(op.size), op, state)


def padded(pixels, margins, op, state):
    if op.padding_mode != "constant":
        return np.pad(pixels, (*margins, (0, 0)), op.padding_mode)
    inside = np.pad(np.ones_like(pixels, bool), (*margins, (0, 0)))
    return np.where(inside, np.pad(pixels, (*margins, (0, 0))), op.mask_fill if state["mask"] else op.fill)


def pad(pixels, op, uniform, state):
    left, top, right, bottom = (pair(op.padding) * 2)[:4]
    return padded(pixels, ((top, bottom), (left, right)), op, state)


def center_crop(pixels, op, uniform, state):
    h, w = pair(op.size)
    lacks = max(h - pixels.shape[0], 0), max(w - pixels.shape[1], 0)
    pixels = np.pad(pixels, (*((lack // 2, lack - lack // 2) for lack in lacks), (0, 0)))
    top, left = round((pixels.shape[0] - h) / 2), round((pixels.shape[1] - w) / 2)
    return pixels[top : top + h, left : left + w]


def random_crop(pixels, op, uniform, state):
    h, w = pair(op.size)
    if op.padding:
        pixels = pad(pixels, op, uniform, state)
    if op.pad_if_needed:
        pixels = padded(pixels, ([max(h - pixels.shape[0], 0)] * 2, [max(w - pixels.shape[1], 0)] * 2), op, state)
    top, left = int(uniform[0] * (pixels.shape[0] - h + 1)), int(uniform[1] * (pixels.shape[1] - w + 1))
    return pixels[top : top + h, left : left + w]


def warped(pixels, forward, shift, op, state):
    """`forward` maps (x, y) about the middle."""
    height, width, channels = pixels.shape
    middle = np.array([width, height]) / 2
    centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2) + 0.5
    xs, ys = (np.linalg.solve(forward, (centres - middle - shift).T).T + middle).T
    interpolation = "nearest" if state["mask"] else op.interpolation
    nudge = TIE_BREAK * (interpolation == "nearest")
    inside = (ys + nudge >= 0) & (ys + nudge < height) & (xs + nudge >= 0) & (xs + nudge < width)
    result = np.full((height * width, channels), op.mask_fill if state["mask"] else op.fill, np.float64)
    down, across = weights(ys[inside], height, interpolation), weights(xs[inside], width, interpolation)
    result[inside] = weighed("ph,pw,hwc->pc", down, across, pixels, state)
    return result.reshape(pixels.shape)


def clockwise(degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def affine(pixels, op, uniform, state):
    shear = np.array([[1, -math.tan(math.radians(between(op.shear or 0, uniform[0])))], [0, 1]])
    forward = clockwise(between(op.degrees, uniform[2])) @ shear * between(op.scale or (1, 1), uniform[3])
    shift = np.rint((2 * uniform[[5, 4]] - 1) * (op.translate or (0, 0)) * pixels.shape[1::-1])
    return warped(pixels, forward, shift, op, state)


def block_mean(pixels, op, uniform, state):
    (h, w), (height, width, channels) = pair(op.factor), pixels.shape
    if state["mask"]:
        return pixels[h // 2 :: h, w // 2 :: w]
    state["limits"] = None
    return pixels.reshape(height // h, h, width // w, w, channels).mean(axis=(1, 3))


def erase(pixels, op, uniform, state):
    height, width = pixels.shape[:2]
    for attempt in range(10 if uniform[2] < op.p else 0):
        area = between(op.scale, uniform[4 + attempt]) * height * width
        ratio = math.exp(between(tuple(map(math.log, op.ratio)), 1 - uniform[14 + attempt]))
        h, w = max(round(math.sqrt(area * ratio)), 1), max(round(math.sqrt(area / ratio)), 1)
        if h < height and w < width:
            top, left = int(uniform[0] * (height - h + 1)), int(uniform[1] * (width - w + 1))
            pixels = pixels.copy()
            pixels[top : top + h, left : left + w] = op.value
            break
    return pixels


def grey(pixels):
    return pixels @ np.array([[0.2989], [0.587], [0.114]]) if pixels.shape[2] == 3 else pixels


def turn_hue(pixels, turns):
    def one(rgb):
        hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
        return colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value)

    return np.apply_along_axis(one, 2, pixels) if pixels.shape[2] == 3 else pixels


def jitter(pixels, op, uniform, state):
    """Takes each amount as (lowest, highest)."""
    changes = [
        lambda x, amount: x * amount,
        lambda x, amount: amount * x + (1 - amount) * grey(x).mean(),
        lambda x, amount: amount * x + (1 - amount) * grey(x),
        turn_hue,
    ]
    bounds = (op.brightness, op.contrast, op.saturation, op.hue)
    for kind in uniform[4:8].argsort():
        if bounds[kind] is not None:
            pixels = changes[kind](pixels, between(bounds[kind], uniform[kind])).clip(0, state["white"])
    return pixels


GEOMETRY = {
    gd.Resize: resize,
    gd.RandomResizedCrop: random_resized_crop,
    gd.CenterCrop: center_crop,
    gd.RandomCrop: random_crop,
    gd.Pad: pad,
    gd.BlockMean: block_mean,
    gd.RandomAffine: affine,
    gd.RandomRotation: lambda x, op, u, state: warped(x, clockwise(-between(op.degrees, u[0])), 0, op, state),
    gd.RandomHorizontalFlip: lambda x, op, u, _: x[:, ::-1] if u[0] < op.p else x,
    gd.RandomVerticalFlip: lambda x, op, u, _: x[::-1] if u[0] < op.p else x,
    gd.RandomRot90: lambda x, op, u, _: np.rot90(x, np.ravel(op.turns)[int(u[0] * np.size(op.turns))]),
}
VALUES = {
    gd.Normalize: lambda x, op, *_: (x * op.scale - op.mean) / op.std,
    gd.SignedLog: lambda x, op, *_: np.sign(x) * np.log1p(abs(x) / op.scale),
    gd.Asinh: lambda x, op, *_: np.arcsinh(x / op.scale),
    gd.Clip: lambda x, op, *_: x.clip(op.min, op.max),
    gd.FillNaN: lambda x, op, *_: np.where(np.isnan(x), op.value, x),
    gd.Grayscale: lambda x, op, *_: grey(x).repeat(op.num_output_channels, axis=2),
    gd.ColorJitter: jitter,
    gd.RandomErasing: erase,
}
