"""Adds up one batch's sketches, from its parameters' per-sample gradients as they come."""

from typing import Protocol

import torch
from torch import Tensor

from sjlt._core.tokens import SketchSum
from sjlt.attribution._methods.adam import Adam, HeldGradient
from sjlt.attribution._methods.assignment import first_columns
from sjlt.attribution._methods.gradients import Gradient
from sjlt.attribution._methods.plan import Plan

MAX_STEP_BYTES = 2**28  # Adam's steps gain nothing from larger pieces


class Sums(Protocol):
    # If so, `add` must get each gradient for all samples at once, and no `owners`.
    needs_all_samples: bool

    def add(self, index: int, gradient: Gradient, owners: Tensor | None = None) -> None:
        """Adds a term of a parameter's gradients. `owners` names each one's sample, if given."""


class GradientSketches:
    needs_all_samples = False

    def __init__(
        self,
        plan: Plan,
        samples: int,
        max_bytes: int,
        weights: Tensor | None = None,  # that the samples' gradients carry, and that we divide out
        is_simple: bool = False,  # as `SketchSum` takes it
    ) -> None:
        self._plan = plan
        self._samples = samples
        self._weights = weights
        self._max_bytes = max_bytes
        self._layers = [SketchSum(max_bytes, is_simple) for _ in plan.layer_names]
        # By layer, the sum of the terms that came with `owners`.
        self._scattered: dict[int, Tensor] = {}

    def add(self, index: int, gradient: Gradient, owners: Tensor | None = None) -> None:
        if self._plan.projectors[index] is None:
            return
        layer = self._plan.layer_of[index]
        if owners is not None:
            self._scatter(layer, self._plan.sketch(index, gradient, self._max_bytes), owners)
            return
        self._plan.add(index, gradient, self._layers[layer])
        if self._plan.settings.per_layer:  # or terms would wait in every layer at once
            self.flush(index)

    def flush(self, index: int) -> None:
        """Until this is called, nothing may write to the gradients that a parameter was given."""
        self._layers[self._plan.layer_of[index]].flush()

    def stacked(self) -> Tensor:
        """(layers, samples, k), in at least float32, on the device of the first parameter."""
        while self._scattered:
            layer, sketches = self._scattered.popitem()
            self._layers[layer].add(sketches, 1)
        stacked = _stacked(self._plan, self._samples, self._layers)
        if self._weights is None:
            return stacked
        return stacked / self._weights.to(stacked)[:, None]

    def _scatter(self, layer: int, sketches: Tensor, owners: Tensor) -> None:
        if layer not in self._scattered:
            self._scattered[layer] = sketches.new_zeros(self._samples, sketches.shape[1])
        total = self._scattered[layer]
        total.index_put_((owners.to(total.device),), sketches.to(total), accumulate=True)


class StepSketches:
    """Of the step that Adam would take on each sample."""

    needs_all_samples = True

    def __init__(
        self, plan: Plan, adam: Adam, samples: int, max_bytes: int, weights: Tensor | None = None
    ) -> None:
        self._plan = plan
        self._adam = adam
        self._samples = samples
        self._max_bytes = max_bytes
        self._weights = weights
        self._held = {
            index: HeldGradient(parameter, samples)
            for index, parameter in enumerate(plan.parameters)
            if parameter.numel() and samples
        }

    def add(self, index: int, gradient: Gradient, owners: Tensor | None = None) -> None:
        assert owners is None
        if index in self._held:
            self._held[index].add(gradient)

    def stacked(self) -> Tensor:
        """A parameter that got no gradient has a step too, as its momentum still moves it."""
        plan = self._plan
        layers = [SketchSum(self._max_bytes, is_simple=False) for _ in plan.layer_names]
        starts = first_columns(plan.parameters)
        moments = self._adam.moments()
        max_bytes = min(self._max_bytes, MAX_STEP_BYTES)
        for index, held in self._held.items():
            total = layers[plan.layer_of[index]]
            for offset, steps in held.steps(moments[index], max_bytes, self._weights):
                matrix = plan.settings.matrix.shifted(starts[index] + offset)
                total.add_projection(matrix, steps, plan.factors[index])
            if plan.settings.per_layer:
                total.flush()
        return _stacked(plan, self._samples, layers)


def _stacked(plan: Plan, samples: int, layers: list[SketchSum]) -> Tensor:
    first = plan.parameters[0]
    results = []
    for layer in layers:
        result = layer.result()
        if result is None:
            zero = first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))
            result = zero.expand(samples, plan.settings.matrix.k)
        results.append(result.to(first.device))
    if len(results) == 1:  # stacking would copy it
        return results[0].detach().contiguous()[None]
    return torch.stack(results)
