"""Estimates inner products in float16, on the tensor cores, with a proven bound on the error."""

import torch
from torch import Tensor

from sjlt.attribution._store.pieces import HALF_SCALE, Half, or_one

# Tensor cores truncate as they add, by less than 2⁻²³ of the largest sum for each term. So each
# product takes only this many columns.
COLUMNS = 2**12


def has_tensor_cores(device: torch.device) -> bool:
    """Earlier versions of PyTorch would round the sums to float16."""
    return device.type == "cuda" and torch.__version__ >= "2.8"


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


class Estimator:
    """For prepared queries. Its results are for the queries divided by `norms`."""

    def __init__(self, queries: list[Tensor], norms: Tensor) -> None:
        self._halves, self._widths = [], [each.shape[1] for each in queries]
        self._sizes: list[tuple[Tensor, Tensor]] = []  # of each part, and of its rounding error
        for part in queries:
            scaled = part * (HALF_SCALE / or_one(norms))[:, None]
            self._halves.append(scaled.half())
            self._sizes.append((scaled.norm(dim=1), scaled.sub_(self._halves[-1]).norm(dim=1)))

    def upper_bounds(self, halves: list[Half], factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the rows times their `factors`. The other two results multiply to the error."""
        factors, lefts, rights = factors / HALF_SCALE, [], []
        for half, width, (size, error) in zip(halves, self._widths, self._sizes, strict=True):
            adding = 2**-23 * (min(width, COLUMNS) + width // COLUMNS + 16)
            lefts.append(1.01 * (error + (adding + half.rounding) * size))
            rights.append(half.norms * factors)
        left, right = torch.stack(lefts, 1), torch.stack(rights)
        bounds = left @ right
        for queries, half in zip(self._halves, halves, strict=True):
            total = torch.zeros_like(bounds, dtype=torch.float32)
            for first in range(0, queries.shape[1], COLUMNS):
                own = slice(first, first + COLUMNS)
                add_product(total, queries[:, own], half.columns(own).T)
            bounds.addcmul_(total, half.scales * factors)
        return bounds, left, right
