"""Layouts: which of a site's rows belong to which sample."""

import enum
import math
from typing import NamedTuple

from torch import Tensor


class Part(enum.IntEnum):
    """How a dimension holds the samples."""

    WHOLE = 0  # (samples)
    OUTER = 1  # (samples × tokens)
    INNER = 2  # (tokens × samples)


class Layout(NamedTuple):
    part: Part
    dim: int

    def fits(self, rows: tuple[int, ...], samples: int) -> bool:
        size = rows[self.dim]
        return size == samples if self.part is Part.WHOLE else size % samples == 0

    def arrange(self, samples: int, tensor: Tensor, row_dims: int) -> Tensor:
        """As (samples, rows of each, ...)."""
        rows, rest = tensor.shape[:row_dims], tensor.shape[row_dims:]
        if self.dim == 0 and self.part is not Part.INNER:
            return tensor.reshape(samples, -1, *rest)
        before = math.prod(rows[: self.dim])
        if self.part is Part.INNER:
            before *= rows[self.dim] // samples
        return tensor.reshape(before, samples, -1, *rest).transpose(0, 1).flatten(1, 2)


SAMPLES_FIRST = Layout(Part.WHOLE, 0)


def as_it_is(tensor: Tensor, row_dims: int) -> Tensor:
    return tensor


def as_one_sample(tensor: Tensor, row_dims: int) -> Tensor:
    return tensor.reshape(1, -1, *tensor.shape[row_dims:])


def candidates(rows: tuple[int, ...], samples: int) -> set[Layout]:
    layouts = {Layout(part, dim) for part in Part for dim in range(len(rows))}
    return {
        layout
        for layout in layouts
        if layout.fits(rows, samples) and (layout.part is Part.WHOLE or rows[layout.dim] > samples)
    }
