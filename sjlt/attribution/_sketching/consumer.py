"""The consumer that turns each site into its parameters' per-sample gradients, and adds them up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sjlt.attribution._capture.rows import Rows, Use
from sjlt.attribution._capture.sites import Computed, Merged, Site, Target
from sjlt.attribution._methods.gradients import Gradient
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._methods.sketches import Sums

# Taking a computed weight's gradient back to its parameters needs about this many copies of it.
PULL_BACK_COPIES = 6


class GradientConsumer:
    def __init__(self, plan: Plan, all_sums: Sequence[Sums], max_bytes: int) -> None:
        self._plan = plan
        self._all_sums = all_sums
        self.needs_all_samples = any(sums.needs_all_samples for sums in all_sums)
        self.max_bytes = max_bytes

    def compact(self, site: Site, delta: Tensor) -> Tensor:
        input_side = site.rule.input_side()
        if input_side is None or site.bias is not None or not isinstance(site.weight, int):
            return delta
        return self._plan.shrink(site.weight, delta, 1 - input_side)

    def take(self, site: Site, rows: Rows, delta: Tensor, saved: list[Tensor]) -> None:
        use = Use(rows, len(site.rows), delta, saved)
        if self._is_wanted(site.weight):
            self._add(site.weight, site.rule.of_weight(use), rows)
        if self._is_wanted(site.bias):
            self._add(site.bias, site.rule.of_bias(use), rows)

    def _is_wanted(self, target: Target) -> bool:
        if isinstance(target, int):
            return self._plan.projectors[target] is not None
        return target is not None

    def _add(self, target: Target, gradient: Gradient, rows: Rows) -> None:
        if isinstance(target, Merged):
            for factor in target.factors:
                if self._is_wanted(factor.target):
                    self._add(factor.target, factor.pull_back(gradient), rows)
        elif isinstance(target, Computed):
            self._pull_back(target, gradient, rows)
        elif target is not None:
            self._add_to_all(target, gradient, rows.owners)

    def _pull_back(self, target: Computed, gradient: Gradient, rows: Rows) -> None:
        """That forms each sample's whole gradient, so it takes only a few samples at a time."""
        largest = max(tensor.nbytes for tensor in (target.value, *target.inputs.values()))
        size = max(1, self.max_bytes // max(1, PULL_BACK_COPIES * largest))
        if size >= rows.groups or self.needs_all_samples:
            for index, of_parameter in target.pull_back(gradient):
                self._add_to_all(index, of_parameter, rows.owners)
            return
        owners = rows.owners
        if owners is None:
            owners = torch.arange(rows.groups, device=target.value.device)
        for first in range(0, rows.groups, size):
            span = slice(first, first + size)
            for index, of_parameter in target.pull_back(gradient.of_samples(span)):
                self._add_to_all(index, of_parameter, owners[span])

    def _add_to_all(self, index: int, gradient: Gradient, owners: Tensor | None) -> None:
        for sums in self._all_sums:
            sums.add(index, gradient, owners)
