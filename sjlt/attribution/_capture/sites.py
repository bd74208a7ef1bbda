"""A site is one use of a weight, a bias or both, by an operation that has a rule."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.rules import Rule
from sjlt.attribution._methods.gradients import Blocks, Dense, Gradient, Outer


class Computed(NamedTuple):
    """A weight or a bias that is computed from parameters, as by weight normalisation."""

    value: Tensor
    inputs: dict[int, Tensor]  # by the index of the parameter that each stands for

    def pull_back(self, gradient: Gradient) -> Iterator[tuple[int, Gradient]]:
        """From the per-sample gradients of the value to those of the parameters."""
        of_value = gradient.dense().reshape(-1, *self.value.shape).to(self.value.dtype)
        of_inputs = torch.autograd.grad(
            self.value,
            list(self.inputs.values()),
            of_value,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        for index, of_input in zip(self.inputs, of_inputs, strict=True):
            if of_input is not None:
                yield index, Dense(of_input)


class Factor(NamedTuple):
    """One factor of a term `scale × left @ right` of a weight."""

    target: int | Computed
    is_left: bool
    other: Tensor  # the other factor
    scale: float

    def pull_back(self, gradient: Gradient) -> Gradient:
        """From the per-sample gradients of the weight to those of this factor."""
        assert isinstance(gradient, (Outer, Blocks))
        if self.is_left:
            return gradient.times(1, self.other.mT, self.scale)
        return gradient.times(0, self.other, self.scale)


class Merged(NamedTuple):
    """A frozen weight plus products of parameters, as LoRA's W + BA."""

    factors: list[Factor]


# A weight or a bias: the index of a parameter, something computed from parameters, or neither.
Target = int | Computed | Merged | None
# Names a site across passes: its kind of rule, its parameters and its number of leading dimensions.
Key = tuple[type[Rule], tuple[int, ...], int]


class Site:
    def __init__(
        self, rule: Rule, weight: Target, bias: Target, output_shape: Sequence[int]
    ) -> None:
        self.rule = rule
        self.weight = weight
        self.bias = bias
        # The output's leading dimensions, which count the rows.
        self.rows = tuple(output_shape)[: len(output_shape) - rule.row_dims()]
        self.parameters = _indices(weight) + _indices(bias)
        self.key: Key = type(rule), self.parameters, len(self.rows)
        self.is_computed = isinstance(weight, (Computed, Merged)) or isinstance(bias, Computed)


# A site whose targets are parameters holds no tensor, and most batches have the last one's shapes.
parameter_site: Callable[..., Site] = functools.lru_cache(maxsize=4096)(Site)


def _indices(target: Target) -> tuple[int, ...]:
    if target is None:
        return ()
    if isinstance(target, Computed):
        return tuple(target.inputs)
    if isinstance(target, Merged):
        return tuple(index for factor in target.factors for index in _indices(factor.target))
    return (target,)
