"""What the loader asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpudata.plans.depth import Taps
from gpudata.plans.plan import Plan
from indexers.base.arena import Arena, Array
from indexers.base.axes import Axes
from indexers.contract import Pixels

# On the job's device: one array of (rows, C, H, W) or (rows, H, W, C), or a list of images where sizes differ.
# Volumes have their depth before H.
Rendered = Any


@dataclass(frozen=True)
class Rendering:
    """One pass over an image field. `pixels` has a row for each frame and plane that a sample's output has."""

    pixels: Pixels
    plan: Plan
    stored_channels_first: bool
    channels_first: bool

    @property
    def only_copies(self) -> bool:
        """Whether every output value is a source value, bit for bit."""
        same_values = self.plan.dtype == self.pixels.dtype and self.plan.channels == self.pixels.channels
        return same_values and self.plan.only_copies

    @cached_property
    def shapes(self) -> Array:
        """The shape of each image or volume in the output."""
        pixels, sizes = self.pixels, self.plan.full_sizes
        shapes = np.full((len(sizes), sizes.shape[1] + 1), self.plan.channels)
        shapes[:, slice(1, None) if self.channels_first else slice(-1)] = sizes
        return shapes.repeat(len(pixels.sizes if pixels.depths is None else pixels.depths) // len(sizes), axis=0)


class Job(ABC):
    """A device's work on one batch. Work may be only queued, so results hold no values until `deliver` returns."""

    def arena_for_pictures(self, otherwise: Arena) -> Arena:
        """The memory to read the batch into. A device that decodes pictures gives memory that it can copy from."""
        return otherwise

    def render(self, rendering: Rendering) -> Rendered:
        """Read and decode what the plan needs, and write each output value once."""
        return self.render_together([rendering])[0]

    @abstractmethod
    def render_together(self, renderings: Sequence[Rendering]) -> list[Rendered]:
        """The results of passes that start from the same stored images, which are read and decoded once."""

    @abstractmethod
    def as_pixels(self, images: Rendered, axes: Axes) -> Pixels:
        """Images on this device, as the source of another pass."""

    def stack(self, frames: Sequence[Rendered]) -> Rendered:
        """The frames of one sample, out of a list that `render` gave, as one array."""
        return np.stack(frames)

    def padded(self, stacks: Sequence[Rendered], shape: tuple[int, ...]) -> Rendered:
        """One array of this shape with a stack in each row, followed by zeros where the stack is shorter."""
        out = np.zeros(shape, stacks[0].dtype)  # pages that are never written cost nothing
        for row, stack in enumerate(stacks):
            if len(stack):
                out[row, : len(stack)] = stack
        return out

    @abstractmethod
    def weigh_planes(self, volumes: Rendered, taps: Taps, frames: int) -> Rendered:
        """Float volumes with their channels first, resampled along depth. A sample has `frames` of them."""

    @abstractmethod
    def blend(self, images: Rendered, shift: int, share: float) -> Rendered:
        """A float array with each row times `share`, plus the rest from the row `shift` before it, wrapping around."""

    @abstractmethod
    def paste(self, images: Rendered, shift: int, window: tuple[slice, ...]) -> Rendered:
        """Each row of an array, with `window` (a slice for each of its three axes) from the row `shift` before it."""

    @abstractmethod
    def deliver(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Put the batch's NumPy arrays of numbers on the device, and make all of it safe to use."""

    @abstractmethod
    def to_host(self, array: Any) -> Array:
        """A delivered array as a NumPy array."""


class Backend(ABC):
    """A device, with the memory that one loader uses on it."""

    name: str  # "cpu" or "cuda:N"
    until: str | None = None  # for measuring: "read" or "decode" stops after that stage, and leaves images undefined

    @abstractmethod
    def job(self) -> AbstractContextManager[Job]:
        """Start on a batch. Threads may have one job each at once."""

    @abstractmethod
    def hand_over(self, batch: dict[str, Any], framework: str | None) -> dict[str, Any]:
        """A delivered batch as the user gets it. This runs in the user's thread."""

    def synchronize(self) -> None:
        """Wait until the device has done all that was delivered, and its times are in the meter."""
        return

    def memory(self) -> dict[str, int]:
        """Bytes in use as "device" memory and as "pinned" host memory, counting batches that the user holds."""
        return {"device": 0, "pinned": 0}

    def copy_in(self, nbytes: int) -> None:
        """Send this many bytes the way a batch goes to the device, only to measure that.

        It may return before they arrive. On the CPU there is no such way.
        """
        return

    @abstractmethod
    def close(self) -> None:
        """Let go of all memory but that of the batches that the user holds."""
