"""Finds the parameters in which the fast path and plain autograd disagree."""

import math

import torch
from torch import Tensor

from sjlt._core.matrix import Matrix
from sjlt.attribution._methods.gradients import Gradient
from sjlt.attribution._methods.plan import Plan

SHORT_SKETCH = 256  # as there is one for each parameter
MIN_SHARE = 0.03  # of the whole error, for a parameter to be named


class ParameterTotals:
    """For each parameter, a short sketch of a weighted sum of its samples' gradients."""

    needs_all_samples = False

    def __init__(self, plan: Plan, weights: Tensor, max_bytes: int) -> None:
        self._plan = plan
        self._weights = weights
        self._max_bytes = max_bytes
        count = len(plan.parameters)
        self.totals = torch.zeros(count, SHORT_SKETCH, dtype=torch.float64, device="cpu")
        self.squared_sizes = self.totals.new_zeros(count)  # of the terms that were added

    def add(self, index: int, gradient: Gradient, owners: Tensor | None = None) -> None:
        if self._plan.projectors[index] is None:
            return
        sketches = self._plan.sketch(index, gradient, self._max_bytes)
        short = Matrix(SHORT_SKETCH, 1).project(sketches, 1, True).double().cpu()
        weights = self._weights if owners is None else self._weights[owners.cpu()]
        terms = short * weights[:, None]
        self.totals[index] += terms.sum(0)
        self.squared_sizes[index] += terms.square().sum()

    def sizes_of_terms(self) -> Tensor:
        """For each layer of the sketch."""
        layers = torch.tensor(self._plan.layer_of, device="cpu")
        zeros = self.squared_sizes.new_zeros(len(self._plan.layer_names))
        return zeros.index_add(0, layers, self.squared_sizes).sqrt()


def culprits(
    found: ParameterTotals, wanted: ParameterTotals, tolerance: float, whole_error: float
) -> list[int]:
    """The parameters whose error is more than rounding, and a real part of the whole."""
    errors = (found.totals - wanted.totals).norm(dim=1)
    least_error = MIN_SHARE * whole_error if math.isfinite(whole_error) else math.inf
    is_large = (errors > tolerance * found.squared_sizes.sqrt()) & (errors > least_error)
    indices: list[int] = (is_large | ~errors.isfinite()).nonzero()[:, 0].tolist()
    return indices
