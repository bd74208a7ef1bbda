"""A site is one use of a weight, a bias or both, by an operation that has a rule."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.rows import Rows
from sjlt.attribution._capture.rules import RULES, Experts, Rule
from sjlt.attribution._methods.gradients import Dense, Gradient
from sjlt.attribution._methods.plan import Plan, Sums


class Computed(NamedTuple):
    """A weight that is computed from parameters, as by weight normalisation."""

    value: Tensor
    inputs: dict[int, Tensor]  # by the index of the parameter that each stands for

    def pull_back(self, gradient: Gradient) -> Iterator[tuple[int, Gradient]]:
        values = gradient.dense().reshape(-1, *self.value.shape).to(self.value.dtype)
        results = torch.autograd.grad(
            self.value,
            list(self.inputs.values()),
            values,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        for index, result in zip(self.inputs, results, strict=True):
            if result is not None:
                yield index, Dense(result)


Target = int | Computed | None
# Names a site across passes: its rule, its parameters and its number of row dimensions.
Key = tuple[str, tuple[int, ...], int]


@functools.cache
def make_rule(description: tuple[Any, ...]) -> Rule:
    name, *arguments = description
    return RULES[name](*arguments)


class Site:
    def __init__(self, rule: tuple[Any, ...], weight: Target, bias: Target, shape: Any) -> None:
        """`shape` is that of the operation's output."""
        self.description, self.rule = rule, make_rule(rule)
        self.weight, self.bias = weight, bias
        self.rows = tuple(shape)[: len(shape) - self.rule.row_dims]
        self.parameters = _indices(weight) + _indices(bias)
        self.key: Key = rule[0], self.parameters, len(self.rows)

    def _weight_shape(self, plan: Plan) -> torch.Size:
        assert self.weight is not None
        if isinstance(self.weight, Computed):
            return self.weight.value.shape
        return plan.parameters[self.weight].shape

    def shrunk(self, plan: Plan, delta: Tensor) -> Tensor:
        """As small as `add_to` can take it."""
        if self.description[0] != "Linear" or self.bias is not None:
            return delta
        projector = plan.projectors[self.weight] if isinstance(self.weight, int) else None
        return projector.shrink(delta, 1 - self.description[1]) if projector else delta

    def add_to(self, sums: Sums, rows: Rows, delta: Tensor, saved: list[Tensor]) -> None:
        """`saved` holds the operation's input and buffers, if there is a weight."""
        if not delta.numel():
            return
        plan, dims = sums.plan, len(self.rows)
        if not isinstance(self.rule, Experts):  # which groups the rows in its own way
            delta = rows.of_gradient(delta, dims)
        if _is_kept(self.weight, plan):
            x, *buffers = saved
            if x.dtype != delta.dtype and x.is_floating_point():
                x = x.to(delta.dtype)
            if isinstance(self.rule, Experts):
                gradient = self.rule.of_rows(rows, x, delta, *buffers)
            else:
                shape = self._weight_shape(plan)
                gradient = self.rule.of_weight(rows.of_input(x, dims), delta, shape, *buffers)
            _add(sums, self.weight, gradient)
        if _is_kept(self.bias, plan):
            _add(sums, self.bias, Dense(self.rule.of_bias(delta)))


# A site whose targets are parameters holds no tensor, and most batches have the last one's shapes.
parameter_site: Callable[..., Site] = functools.lru_cache(maxsize=4096)(Site)


def _indices(target: Target) -> tuple[int, ...]:
    if isinstance(target, int):
        return (target,)
    return () if target is None else tuple(target.inputs)


def _is_kept(target: Target, plan: Plan) -> bool:
    return bool(plan.projectors[target]) if isinstance(target, int) else target is not None


def _add(sums: Sums, target: Target, gradient: Gradient) -> None:
    if isinstance(target, Computed):
        for index, own in target.pull_back(gradient):
            sums.add(index, own)
    elif target is not None:
        sums.add(target, gradient)
