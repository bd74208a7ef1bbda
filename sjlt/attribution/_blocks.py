"""Blocks: each takes the gradients of some parameters, and adds them up as one sketch."""

import itertools
from typing import Protocol

import torch
from torch import Tensor

from sjlt._core.grass import factgrass
from sjlt._core.matrix import Matrix
from sjlt._modules.grass import FactGraSSProjection, GraSSProjection
from sjlt.attribution._gradients import Gradient, Lookup, Outer, Selection


class Block(Protocol):
    def add(self, gradients: dict[Tensor, Gradient]) -> None:
        """Takes those of one call of a layer that belong to this block."""

    def take(self) -> Tensor | None:
        """Returns the sketch of all that was added, and starts afresh."""


def first_columns(parameters: list[Tensor]) -> list[int]:
    """Where each starts in their concatenation, and where the last one ends."""
    return [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]


def plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term.to(total.device)


class _Running:
    _sums: Tensor | None = None

    def take(self) -> Tensor | None:
        sums, self._sums = self._sums, None
        return sums


class Exact(_Running):
    def __init__(self, matrices: dict[Tensor, Matrix]) -> None:
        self._matrices = matrices

    def add(self, gradients: dict[Tensor, Gradient]) -> None:
        for parameter, gradient in gradients.items():
            self._sums = plus(self._sums, gradient.project(self._matrices[parameter]))


class Masked:
    def __init__(self, parameters: list[Tensor], grass: GraSSProjection) -> None:
        self._grass = grass
        columns = first_columns(parameters)
        bounds = torch.searchsorted(grass.mask, grass.mask.new_tensor(columns)).tolist()
        self._starts = dict(zip(parameters, bounds, strict=False))
        self._selections = {
            parameter: Selection(
                (grass.mask[low:high] - first).to(parameter.device), parameter.shape
            )
            for parameter, first, low, high in zip(
                parameters, columns, bounds, bounds[1:], strict=False
            )
            if low < high
        }
        self._kept: dict[Tensor, Tensor] = {}

    def add(self, gradients: dict[Tensor, Gradient]) -> None:
        for parameter, gradient in gradients.items():
            if selection := self._selections.get(parameter):
                self._kept[parameter] = plus(self._kept.get(parameter), gradient.entries(selection))

    def take(self) -> Tensor | None:
        kept, self._kept = self._kept, {}
        if not kept:
            return None
        pieces = [values.to(self._grass.mask.device) for values in kept.values()]
        starts = [self._starts[parameter] for parameter in kept]
        return self._grass._scaled(self._grass._matrix().project_pieces(pieces, starts))


class Factored(_Running):
    def __init__(self, weight: Tensor, transposed: bool, factgrass: FactGraSSProjection) -> None:
        """`transposed` says that the weight is stored as (inputs, outputs)."""
        self._weight, self._transposed, self._factgrass = weight, transposed, factgrass
        self._all_kept = torch.arange(len(factgrass.output_mask), device=weight.device)

    def add(self, gradients: dict[Tensor, Gradient]) -> None:
        gradient = gradients[self._weight]
        # A layer that shares the weight brings a bias of its own, or none.
        appended = float(len(gradients) > 1)
        if isinstance(gradient, Lookup):
            one_hot = gradient.ids[..., None] == self._factgrass.output_mask
            left, left_mask, right = one_hot.to(gradient.columns), self._all_kept, gradient.columns
        else:
            assert isinstance(gradient, Outer)
            left, left_mask, right = gradient.rows, self._factgrass.output_mask, gradient.columns
            if self._transposed:
                left, right = right, left
        module = self._factgrass
        sums = factgrass(module._matrix(), left, left_mask, right, module.input_mask, appended)
        self._sums = plus(self._sums, module._scaled(sums))
