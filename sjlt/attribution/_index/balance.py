"""Chooses the factors that balance a model's gradients. docs/index.md gives the rule.

A sketch's error grows with the gradient's norm. So without factors, the few layers and features
that hold most of the norm drown the others in noise.
"""

import math
import statistics

import torch
from torch import Tensor

from sjlt._integers import ceil_div
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._index.moments import Moments, MomentSums, measuring
from sjlt.attribution._index.stage import Job, Stage
from sjlt.attribution._index.stamps import Stamp
from sjlt.attribution._methods.factors import Factor
from sjlt.attribution._methods.layers import find_layers
from sjlt.attribution._state import State

MEASURED_ROWS = 4096
MIN_BATCHES = 32  # as each gives one draw of random signs
# Adam divides each step by the root of these moments. A score has two gradients, which share that.
SIDE_POWER = -1 / 4
SIDE_FLOOR = 0.2  # of the mean moment. It bounds the factor of a feature that is rarely seen.
MAX_SHARE = 3.0  # of the norm, beside the median matrix's. It keeps a vocabulary from ruling.
# Rounding noise has about epsilon² of the size of a signal. Below this power, a layer counts as it.
NOISE_POWER = 1.5


def measure_factors(job: Job, state: State, loss: Loss, key: str) -> list[Factor]:
    """One for each trainable parameter. Every rank gets the same."""
    rows = job.data.chosen_rows(MEASURED_ROWS, job.seed)
    stage = Stage(job, state, rows, max(2, ceil_div(len(rows), MIN_BATCHES)))
    sums = MomentSums(state.plan.parameters)
    total = sums if job.ranks.rank == 0 else None
    stage.run("Balancing", Stamp(key, [], 0.0), measuring(job, state, loss), total)
    return job.ranks.first(lambda: _factors(state, sums))


def _factors(state: State, sums: MomentSums) -> list[Factor]:
    parameters = state.plan.parameters
    moments = dict(zip(parameters, sums.by_parameter(), strict=True))
    with state.sharding.whole_parameters():
        layers = [layer.parameters for layer in find_layers(state.model, parameters)]
    sizes = [each.numel() for each in parameters if each.dim() > 1 and each.numel()]
    median_size = statistics.median_low(sizes or [1])

    # A layer's excess is its squared norm, over the share that it should have.
    excesses = []
    for layer in layers:
        size = sum(each.numel() for each in layer)
        share = min(math.sqrt(size / median_size), MAX_SHARE if sizes else math.inf)
        excesses.append(sum(float(moments[each].rows.sum()) for each in layer) / share)
    positive = sorted(excess for excess in excesses if excess > 0)
    if not positive:
        return [1.0] * len(parameters)
    # The upper quartile is that of a real layer, even if half of them have only noise.
    typical = positive[len(positive) * 3 // 4]

    factors: dict[Tensor, Factor] = {}
    for layer, excess in zip(layers, excesses, strict=True):
        if excess > typical * sums.epsilon() ** NOISE_POWER:
            scale = math.sqrt(typical / excess)
            factors |= {each: _factor(each, moments[each], scale) for each in layer}
    return [factors.get(parameter, 1.0) for parameter in parameters]


def _factor(parameter: Tensor, moments: Moments, scale: float) -> Factor:
    if parameter.dim() != 2 or not moments.rows.any():
        return scale
    # In bfloat16, a model of any dtype holds the same factors.
    rows = (scale * _side(moments.rows)).bfloat16()
    return rows, _side(moments.columns).bfloat16()


def _side(moments: Tensor) -> Tensor:
    """Factors for a matrix's rows or columns, which leave its squared norm as it was."""
    factors = (moments / moments.mean() + SIDE_FLOOR) ** SIDE_POWER
    return factors * torch.sqrt(moments.sum() / (moments * factors**2).sum())
