"""What fixes a sketch, beside the shapes of the parameters."""

from typing import NamedTuple

from sjlt._core.matrix import Matrix
from sjlt.attribution._methods.factors import Factors

METHODS = ("exact", "grass", "factgrass", "twosided")


class Settings(NamedTuple):
    matrix: Matrix
    method: str
    per_layer: bool
    mask_size: int
    rescale: bool
    factors: Factors | None = None
