"""Projects Σ_t rows[:, t] ⊗ columns[:, t] without forming it, which pays for few tokens.

Both factors are (samples, tokens, features).
"""

from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix


def can_project_outer(matrix: Matrix, rows: Tensor, columns: Tensor) -> bool:
    """Not with tables, on other devices, under autograd, or for 2³¹ entries or more."""
    return native._can_add_outer(matrix, rows, columns)


def project_outer(
    matrix: Matrix, rows: Tensor, columns: Tensor, factor: float, sums: Tensor | None
) -> Tensor:
    """Adds factor × the projection to the unrounded (samples, k) `sums` in place, and returns them.

    If there are none, or they are of another dtype or device, it returns new ones.
    """
    if sums is None or not native._can_hold_outer(sums, rows):
        sums = rows.new_zeros(len(rows), matrix.k, dtype=result_dtype(rows, True))
    native._add_outer(sums, matrix, rows, columns, factor)
    return sums
