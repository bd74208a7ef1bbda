"""Queries in fixed point, whose products with packed codes are exact integers.

So a product does not depend on the order of its sum, on the other queries, or on the row's place.
csrc/core/scoring.h has the layout of the digits.
"""

import math

import numpy
import torch
from torch import Tensor

from sjlt._backend.extension import native

# The largest integers that two and three digits of int8 can hold.
MAX_OF_TWO_DIGITS = 127 * 0x0101
MAX_OF_THREE_DIGITS = 127 * 0x010101
# A query gets two digits if its products then have at most this standard error, in ‖q‖‖g‖.
MAX_ERROR = 2**-22
# As a share of ‖q‖. Less would be lost in float32, and a CPU is quicker with smaller integers.
MIN_UNIT = 2**-24


class Digits:
    """For rows whose codes start `skipped_bytes` into the `row_bytes` that the kernel reads."""

    def __init__(self, queries: Tensor, bits: int, skipped_bytes: int, row_bytes: int) -> None:
        sizes = queries.amin(1), queries.amax(1), torch.linalg.vector_norm(queries, dim=1)
        lowest, highest, norms = torch.stack(sizes).cpu().numpy()
        peaks = numpy.maximum(-lowest, highest)
        has_overflowed = ~numpy.isfinite(norms)  # in its squares
        norms[has_overflowed] = peaks[has_overflowed]
        coarse_units = peaks / MAX_OF_TWO_DIGITS
        fine_units = numpy.maximum(peaks / MAX_OF_THREE_DIGITS, norms * MIN_UNIT)
        # Rounding to whole units has a standard error of 1/√12 of one.
        needs_three = coarse_units > math.sqrt(12) * MAX_ERROR * norms
        chosen_units = numpy.where(needs_three, fine_units, coarse_units)
        units = torch.from_numpy(chosen_units[:, None]).to(queries.device)
        self.digit_count = 3 if needs_three.any() else 2
        layout = self.digit_count, bits, skipped_bytes, row_bytes
        self._digits, sums = native._to_digits(queries, units, *layout)
        # A level is twice its code's distance from the middle of the codes.
        self._starts = sums * (-(2**bits - 1) / 2)
        self._factors = 2 * units

    def products_with_levels(self, codes: Tensor) -> Tensor:
        """From (rows, `row_bytes`) bytes to (queries, rows) in float64."""
        totals: Tensor = self._starts.repeat(1, len(codes))
        native._add_code_products(codes, self._digits, totals)
        return totals.mul_(self._factors)

    def products_with_rows(self, rows: Tensor, in_basis: Tensor) -> tuple[Tensor, Tensor]:
        """With whole packed rows on a CPU, in one pass. It also gives their stored norms."""
        arguments = self._digits, self._starts, self._factors, in_basis.contiguous()
        result: tuple[Tensor, Tensor] = native._packed_products(rows, *arguments)
        return result
