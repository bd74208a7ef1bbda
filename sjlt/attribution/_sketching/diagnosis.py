"""Finds the parameters in which the fast path and plain autograd disagree."""

import torch
from torch import Tensor

from sjlt._core.matrix import Matrix
from sjlt.attribution._methods.gradients import Gradient
from sjlt.attribution._methods.plan import Plan

SHORT_SKETCH = 256  # as there is one for each parameter
MIN_SHARE = 0.05  # of the largest error, for a parameter to be named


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
        projector = self._plan.projectors[index]
        if projector is None:
            return
        sketches = projector.sketch(gradient, self._max_bytes)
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


def culprits(found: ParameterTotals, wanted: ParameterTotals, tolerance: float) -> list[int]:
    errors = (found.totals - wanted.totals).norm(dim=1).nan_to_num(torch.inf)
    sizes = found.squared_sizes.sqrt().nan_to_num(0, 0)
    is_beyond_rounding = errors > tolerance * sizes
    is_large = errors >= MIN_SHARE * errors.where(is_beyond_rounding, 0).max()
    indices: list[int] = (is_beyond_rounding & is_large).nonzero()[:, 0].tolist()
    return indices
