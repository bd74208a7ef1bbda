"""Chooses k for a wanted error. docs/choosing.md says what is proved and what is measured."""

import bisect
from typing import SupportsIndex

import torch

from sjlt import _checks


def proj_dim_for(
    error: float, confidence: float = 0.95, c: SupportsIndex = 1, *, proved: bool = False
) -> int:
    """The least k, a multiple of c, at which ‖Sx‖² is within `error` of ‖x‖², relatively.

    Args:
        error: between 0 and 1. A distance, which is not squared, errs by about half as much.
        confidence: the share of seeds for which that holds, for any one x.
        c: the c that will be used.
        proved: use Chebyshev's inequality, which holds for every x. By default the errors are taken
            to be those of a Gaussian matrix, as measured for vectors that are spread out.
    """
    for name, value in (("error", error), ("confidence", confidence)):
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1, but is {value}")
    c = _checks.in_range("c", c, 1, _checks.MAX_PROJ_DIM)

    def failure_probability(k: int) -> float:
        if proved:
            return 2 / k / error / error
        half = torch.tensor(k / 2, dtype=torch.float64, device="cpu")  # ‖Sx‖² is χ²(k) / k
        below = torch.special.gammainc(half, half * (1 - error))
        above = torch.special.gammaincc(half, half * (1 + error))
        return float(below + above)

    def is_large_enough(k: int) -> bool:
        return failure_probability(k) <= 1 - confidence

    sizes = range(c, _checks.MAX_PROJ_DIM + 1, c)
    index = bisect.bisect_left(sizes, True, key=is_large_enough)
    if index == len(sizes):
        raise ValueError(f"error={error} needs a proj_dim above the limit, {_checks.MAX_PROJ_DIM}")
    return sizes[index]
