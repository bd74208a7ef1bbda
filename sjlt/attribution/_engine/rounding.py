"""How far two passes over one batch may differ by rounding alone."""

from collections.abc import Iterable

import torch
from torch import Tensor

# By the bytes of a number. A GPU adds in no fixed order.
TOLERANCES = {8: 1e-6, 4: 5e-3, 2: 0.1}


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps).to_real()


def tolerance(dtypes: set[torch.dtype], adds_in_fixed_order: bool = False) -> float:
    dtype = coarsest(dtypes)
    allowed = TOLERANCES[max(2, dtype.itemsize)]
    if adds_in_fixed_order:
        return min(allowed, 64 * torch.finfo(dtype).eps)
    return allowed


def are_same_losses(first: Tensor, second: Tensor, dtypes: set[torch.dtype]) -> bool:
    """For two runs of the same code on the same batch."""
    if first.shape != second.shape:
        return False
    allowed = max(1e-5, torch.finfo(coarsest(dtypes)).eps)
    typical = float(second.detach().abs().nan_to_num(0, 0).mean())
    return torch.allclose(first, second, allowed, allowed * typical, equal_nan=True)
