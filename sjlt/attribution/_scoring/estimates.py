"""Estimates inner products in float16, on the tensor cores, with a proven bound on the error."""

from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._store.pieces import HALF_SCALE, HalfColumns, one_if_zero

# Tensor cores truncate as they add, by less than 2⁻²³ of the largest sum for each term. So each
# product takes only this many columns.
COLUMNS = 2**12


def has_tensor_cores(device: torch.device) -> bool:
    """Earlier versions of PyTorch would round the sums to float16."""
    return device.type == "cuda" and torch.__version__ >= "2.8"


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


class Bounds(NamedTuple):
    """Of (queries, rows) scores. An estimate is off by at most `query_errors @ row_norms`."""

    upper: Tensor
    query_errors: Tensor
    row_norms: Tensor

    def lower(self) -> Tensor:
        return torch.addmm(self.upper, self.query_errors, self.row_norms, alpha=-2)


class _QueryPart(NamedTuple):
    rounded: Tensor  # to float16
    norms: Tensor
    rounding_errors: Tensor  # their norms


class Estimator:
    """For prepared queries. Its results are for the queries divided by `norms`."""

    def __init__(self, queries: list[Tensor], norms: Tensor) -> None:
        self._parts = []
        for part in queries:
            scaled = part * (HALF_SCALE / one_if_zero(norms))[:, None]
            rounded = scaled.half()
            scaled_norms = scaled.norm(dim=1)
            rounding_errors = scaled.sub_(rounded).norm(dim=1)
            self._parts.append(_QueryPart(rounded, scaled_norms, rounding_errors))

    def upper_bounds(self, halves: list[HalfColumns], factors: Tensor) -> Bounds:
        """For the rows times their `factors`."""
        factors = factors / HALF_SCALE
        pairs = list(zip(self._parts, halves, strict=True))
        query_errors = torch.stack([_error_per_unit_row(part, half) for part, half in pairs], 1)
        row_norms = torch.stack([half.norms * factors for half in halves])
        upper = query_errors @ row_norms
        for part, half in pairs:
            total = torch.zeros_like(upper, dtype=torch.float32)
            for first in range(0, part.rounded.shape[1], COLUMNS):
                columns = slice(first, first + COLUMNS)
                add_product(total, part.rounded[:, columns], half.columns(columns).T)
            upper.addcmul_(total, half.scales * factors)
        return Bounds(upper, query_errors, row_norms)


def _error_per_unit_row(part: _QueryPart, half: HalfColumns) -> Tensor:
    """For each query, a bound on the error of its product with a row of norm 1."""
    width = part.rounded.shape[1]
    summation_error = 2**-23 * (min(width, COLUMNS) + width // COLUMNS + 16)
    return 1.01 * (part.rounding_errors + (summation_error + half.rounding) * part.norms)
