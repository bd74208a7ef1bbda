"""Takes what one backward pass finds, and keeps each row's share of the score on its device."""

from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.rows import Rows, Use
from sjlt.attribution._capture.sites import Computed, Factor, Merged, Site, Target
from sjlt.attribution._explaining import shares
from sjlt.attribution._explaining.directions import (
    Direction,
    OfComputed,
    OfFactor,
    OfParameter,
    change_of,
)
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._sketching.sketching import Sketching
from sjlt.attribution._sketching.wide_sums import widened


class Term(NamedTuple):
    """One use of one parameter. The shares still lack the parameter's factor."""

    parameter: int
    site: Site | None  # None for a single share that has no position
    shares: Tensor


class ShareConsumer:
    """It also sketches the sample in the usual way, so that the shares can be checked."""

    def __init__(self, plan: Plan, direction: Tensor) -> None:
        """The direction's largest entry must be about 1, so that any dtype can hold it."""
        self.terms: list[Term] = []
        self.sketching = Sketching(plan, 1, is_checked=False)
        self._plan = plan
        self._direction = direction[None]
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def take(self, layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if not delta.numel():
            return
        wide_delta = widened(delta)
        with torch.no_grad():
            self._add(site, site.weight, wide_delta, saved)
            self._add(site, site.bias, wide_delta, None)
        if delta.dtype == torch.float16:  # whose products may leave its range
            delta = wide_delta
            saved = [widened(each) for each in saved]
        self.sketching.consumer.take(site, Rows(1), delta, saved)

    def take_stray(self, index: int, gradient: Tensor) -> None:
        gradient = widened(gradient)
        self._add_whole(index, gradient)
        self.sketching.add_ordinary(index, gradient)

    def _add(
        self,
        site: Site,
        target: Target,
        delta: Tensor,
        saved: list[Tensor] | None,
        factor: Factor | None = None,
    ) -> None:
        """`saved` is None for a bias. With a `factor` of the weight, the target is that one's."""

        def add(index: int, direction: Direction) -> None:
            if factor is not None:
                direction = OfFactor(factor, direction.whole())
            if saved is None:
                found = shares.of_bias(site, delta, direction)
            else:
                found = shares.of_weight(site, delta, saved, direction)
            self.terms.append(Term(index, site, found.reshape(-1)))

        if isinstance(target, Merged):
            for each in target.factors:
                self._add(site, each.target, delta, saved, each)
        if isinstance(target, int) and self._plan.projectors[target] is not None:
            add(target, self._direction_of(target, delta))
        if not isinstance(target, Computed):
            return
        for index, parameter in target.inputs.items():
            if not parameter.numel():
                continue
            direction = self._direction_of(index, widened(parameter.new_empty(0)))
            change = change_of(target, index, direction.whole())
            if change is not None:
                add(index, OfComputed(change.to(delta)))
                continue
            use = Use(Rows(1), len(site.rows), delta, saved or [])
            gradient = site.rule.of_bias(use) if saved is None else site.rule.of_weight(use)
            if factor is not None:
                gradient = factor.pull_back(gradient)
            for _, whole in target._replace(inputs={index: parameter}).pull_back(gradient):
                self._add_whole(index, widened(whole.dense()))

    def _add_whole(self, index: int, gradient: Tensor) -> None:
        if gradient.numel():
            direction = self._direction_of(index, gradient).whole()
            share = (direction.reshape(-1) * gradient.reshape(-1)).sum(0, keepdim=True)
            self.terms.append(Term(index, None, share))

    def _direction_of(self, index: int, like: Tensor) -> OfParameter:
        key = like.device, like.dtype
        if key not in self._copies:
            self._copies[key] = self._direction.to(like)
        projector = self._plan.projectors[index]
        assert projector is not None
        return OfParameter(projector, self._plan.parameters[index].shape, self._copies[key])
