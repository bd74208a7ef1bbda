"""The weights that an audit gives the losses."""

import math

import torch
from torch import Tensor

from sjlt.attribution._engine.rounding import coarsest

MAX_AMPLIFICATION = 4**4  # of a small sketch, which may be all that is left of terms that cancel
MAX_ATTENUATION = 4**10


def random_weights(norms: Tensor, dtypes: set[torch.dtype], seed: int) -> Tensor:
    """For sketches with these norms. Each gets about as much say in the sum as the others.

    The weights differ, or rows that went to the wrong sample would not show. In 16 bits they are
    ±2ʲ, which rounds nothing.
    """
    samples = len(norms)
    if samples == 1:
        return torch.ones_like(norms)
    generator = torch.Generator().manual_seed(seed)
    turns = torch.randperm(samples, generator=generator, device="cpu").double()
    # With as many of each sign, an error that all samples share would cancel. With about √samples
    # more of one, it counts as much as any other.
    negatives = max(1, math.floor((samples - math.sqrt(samples)) / 2))
    signs = torch.where(turns < negatives, -1.0, 1.0).double()
    if torch.float16 in dtypes:  # which has no range to spare
        return signs
    is_precise = coarsest(dtypes).itemsize >= 4
    magnitudes = 1 + turns / samples if is_precise else 1 + turns % 2
    return signs * magnitudes * _balancing(norms)


def _balancing(norms: Tensor) -> Tensor:
    """Powers of four, so that weights which differ by a factor of two still differ."""
    is_usable = norms.isfinite() & (norms > 0)
    if not is_usable.any():
        return torch.ones_like(norms)
    usable = norms[is_usable].sort().values
    typical = usable[len(usable) // 2]
    ratios = (typical / norms).where(is_usable, 1).clamp(1 / MAX_ATTENUATION, MAX_AMPLIFICATION)
    return torch.pow(4.0, (ratios.log2() / 2).round())
