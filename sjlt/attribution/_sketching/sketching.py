"""The sketches that one backward pass adds up."""

import torch
from torch import Tensor

from sjlt.attribution import _torch_private as private
from sjlt.attribution._methods.gradients import Dense
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._methods.sketches import GradientSketches, StepSketches
from sjlt.attribution._sketching.consumer import GradientConsumer


class Sketching:
    """With an optimizer, the result is of its steps. The checks need that of the gradients too."""

    def __init__(
        self,
        plan: Plan,
        samples: int,
        is_checked: bool,
        in_training: bool = False,
        weights: Tensor | None = None,  # that the pass gives the losses, and that we divide out
    ) -> None:
        max_bytes = plan.max_formed_bytes(in_training)
        self._all_sums: list[GradientSketches | StepSketches] = []
        if plan.adam:
            self._all_sums.append(StepSketches(plan, plan.adam, samples, max_bytes, weights))
        if is_checked or not plan.adam:
            self._all_sums.append(GradientSketches(plan, samples, max_bytes, weights))
        self.consumer = GradientConsumer(plan, self._all_sums, max_bytes)

    def add_ordinary(self, index: int, gradient: Tensor) -> None:
        """For one sample, whose gradient plain autograd gives."""
        for sums in self._all_sums:
            sums.add(index, Dense(gradient[None]))
            if isinstance(sums, GradientSketches):  # the other kind takes a copy
                sums.flush(index)  # as the rest of the pass may overwrite autograd's tensor

    def finish(self) -> tuple[Tensor, Tensor]:
        """The result and, if it `is_checked`, the gradients' sketches, as (layers, samples, k)."""
        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            results = [sums.stacked() for sums in self._all_sums]
        return results[0], results[-1]
