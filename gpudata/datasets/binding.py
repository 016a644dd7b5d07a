"""The way from some stored features to one field."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import Columns
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.contract import Blame


@dataclass(frozen=True)
class Binding(ABC):
    """A field, and the features that it is made of."""

    name: str
    features: tuple[str, ...]
    field: Field

    inherited = False  # an earlier selection declared it, so the fields that it names have that one's names

    @property
    def key(self) -> Hashable:
        """What is equal for bindings that can have one column between them."""
        return self.name

    @property
    def needs_sizes(self) -> bool:
        """Whether its column is of no use before `fitted`."""
        return False

    @abstractmethod
    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        """The field's column, from the stored columns of `count` samples."""

    def fitted(self, column: Any, sizes: Array) -> Any:
        """The converted column, once the sizes of the images that it belongs to are known."""
        return column
