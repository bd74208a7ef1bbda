"""Masks: the caller's indices, or a seeded subset. See docs/matrix-format.md for the latter."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import plain

# Indices, flags, a size, or the default size.
Mask = Tensor | Sequence[int] | SupportsIndex | None

MAX_SIZE = 2**31 - 1
# The streams of a seed that draw the mask of GraSS, and the two of FactGraSS.
GRASS_STREAM = 2
OUTPUT_STREAM = 3
INPUT_STREAM = 4


def derived_seed(signed_seed: int, stream: int) -> int:
    """Streams 0 and 1 of a seed make its matrix. Later ones seed what goes with the matrix."""
    return int(plain.stream(torch.tensor(signed_seed, device="cpu"), stream))


def side_of(size: int) -> int:
    """The side of the smallest square with at least `size` cells."""
    return math.isqrt(size - 1) + 1


def make(name: str, mask: Any, default_size: int, features: int, key: int) -> Tensor:
    """Returns int64 indices below `features`."""
    if mask is None:
        mask = min(default_size, features)
    if _is_scalar(mask):
        size = _checks.in_range(f"the size of {name}", mask, 1, min(features, MAX_SIZE))
        return seeded_subset(features, size, key)
    if hasattr(mask, "flags"):  # a NumPy array, whose strides PyTorch refuses if they are negative
        mask = mask.copy()
    indices = checked_indices(name, torch.as_tensor(mask, device="cpu"), features)
    has_one_for_each_feature = len(indices) == features
    if has_one_for_each_feature and features > 2 and indices.long().max() <= 1:
        raise ValueError(
            f"{name} holds only 0 and 1, but integers are indices: pass it as booleans"
        )
    return indices.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def _is_scalar(mask: Any) -> bool:
    """Strings count as scalars, so that they are refused as sizes that are not integers."""
    if isinstance(mask, (str, bytes)) or not hasattr(mask, "__len__"):
        return True
    return getattr(mask, "ndim", 1) == 0


def checked_indices(name: str, mask: Tensor, features: int) -> Tensor:
    """Takes indices or booleans."""
    if mask.dtype == torch.bool:
        if mask.shape != (features,):
            raise ValueError(
                f"a boolean {name} must have shape {[features]}, but has {list(mask.shape)}"
            )
        mask = mask.nonzero()[:, 0]
    check_mask(name, mask, features)
    return mask


def check_mask(name: str, indices: Tensor, features: int) -> None:
    if indices.dim() != 1 or not len(indices):
        raise ValueError(
            f"{name} must be a vector with at least one index, but has shape {list(indices.shape)}"
        )
    if indices.is_floating_point() or indices.is_complex():
        raise TypeError(f"{name} must hold integers or booleans, but is {indices.dtype}")
    _checks.indices_below(name, indices.long(), features)


def seeded_subset(features: int, size: int, key: int) -> Tensor:
    """The first `size` distinct draws below `features`, sorted. Time and memory follow `size`."""
    if 2 * size > features:  # drawing the rest is quicker
        kept = torch.ones(features, dtype=torch.bool, device="cpu")
        kept[seeded_subset(features, features - size, key)] = False
        return kept.nonzero()[:, 0]
    low_bits = (1 << (features - 1).bit_length()) - 1
    count = 3 * size
    while True:
        counters = torch.arange(count, device="cpu")
        draws = plain.stream(counters.new_tensor(key), counters) & low_bits
        draws = draws[draws < features]
        # A stable sort puts the earliest of equal draws first.
        sorted_draws, positions = draws.sort(stable=True)
        is_first = sorted_draws.diff(prepend=draws.new_full((1,), -1)) != 0
        if is_first.sum() >= size:
            distinct = sorted_draws[is_first]
            earliest = positions[is_first].argsort()[:size]
            return distinct[earliest].sort().values
        count *= 2
