"""A direction among the sketches, taken back to a weight or a bias."""

import math
from typing import Protocol

import torch
from torch import Tensor

from sjlt.attribution._capture.sites import Computed, Factor
from sjlt.attribution._methods.gradients import Lookup
from sjlt.attribution._methods.projectors import Projector


class Direction(Protocol):
    """Its inner product with a gradient is that gradient's term of the score."""

    def whole(self) -> Tensor:
        """With the weight's shape."""

    def matrix(self, place: int) -> Tensor:
        """One matrix of a stack."""

    def shrunk(self) -> Tensor:
        """It meets the factors that `shrink` and `shrunk_lookup` give."""

    def shrink(self, factor: Tensor, dim: int) -> Tensor: ...

    def shrunk_lookup(self, gradient: Lookup) -> Lookup: ...


class OfParameter:
    """Nothing is kept, so only one parameter's direction takes memory at a time."""

    def __init__(self, projector: Projector, shape: torch.Size, y: Tensor) -> None:
        self._projector = projector
        self._shape = shape
        self._y = y

    def whole(self) -> Tensor:
        return self._projector.unshrink(self.shrunk(), self._shape)

    def matrix(self, place: int) -> Tensor:
        _, height, width = self._shape
        entries = height * width
        return self._projector.transpose(self._y, entries, place * entries).view(height, width)

    def shrunk(self) -> Tensor:
        shape = self._projector.shrunk_shape or self._shape
        return self._projector.transpose(self._y, math.prod(shape)).view(shape)

    def shrink(self, factor: Tensor, dim: int) -> Tensor:
        return self._projector.shrink(factor, dim)

    def shrunk_lookup(self, gradient: Lookup) -> Lookup:
        return self._projector.shrunk_lookup(gradient)


class OfComputed:
    """How a computed weight changes as one of its parameters moves along its direction."""

    def __init__(self, change: Tensor) -> None:
        self._change = change

    def whole(self) -> Tensor:
        return self._change

    def matrix(self, place: int) -> Tensor:
        return self._change[place]

    def shrunk(self) -> Tensor:
        return self._change

    def shrink(self, factor: Tensor, dim: int) -> Tensor:
        return factor

    def shrunk_lookup(self, gradient: Lookup) -> Lookup:
        return gradient


class OfFactor(OfComputed):
    """How a merged weight changes with one factor. Of a stack, it forms one matrix at a time."""

    def __init__(self, factor: Factor, change: Tensor) -> None:
        other = factor.other.to(change.dtype) * factor.scale
        self._left, self._right = (change, other) if factor.is_left else (other, change)

    def whole(self) -> Tensor:
        return self._left @ self._right

    def matrix(self, place: int) -> Tensor:
        return self._left[place] @ self._right[place]

    def shrunk(self) -> Tensor:
        return self.whole()


def change_of(computed: Computed, index: int, direction: Tensor) -> Tensor | None:
    """A backward pass is linear, so its own backward pass is the derivative in a direction.

    It gives None if the weight's operations have no such pass.
    """
    parameter = computed.inputs[index]
    with torch.enable_grad():
        probe = torch.zeros_like(computed.value, requires_grad=True)
        try:
            (pulled,) = torch.autograd.grad(computed.value, parameter, probe, create_graph=True)
            (change,) = torch.autograd.grad(pulled, probe, direction.to(pulled), retain_graph=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
    return change
