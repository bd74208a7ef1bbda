"""Turns a ridge problem with more columns than rows into one with no more columns than rows."""

import math

import torch
from torch import Tensor

from sjlt._lstsq.numerics import EPS64, column_norms, power_of_two
from sjlt._lstsq.products import as_coo
from sjlt._lstsq.start import check_finite
from sjlt._sparse.build import coo_tensor


class Narrowed:
    """The solution lies in the span of A's rows, as any other part would only add to its norm.

    So with an orthonormal basis Q of that span, x = Q z, where z solves the same problem for A Q.
    That is `self.A`, for the right-hand sides `self.b`. Both are in float64.
    """

    def __init__(self, A: Tensor, b: Tensor, seed: int) -> None:
        self._n = A.shape[1]
        self._columns, self._stored = _stored_columns(A)
        self._original_b = b
        sizes = self._stored.abs().amax(0)
        check_finite(sizes)
        # QR keeps the digits of A's small columns if the large ones come first, and no pivot is
        # small by accident. Mixing the equations sees to the latter, and leaves the solution alone.
        sizes, order = sizes.sort(descending=True, stable=True)
        self._columns = self._columns[order]
        self._stored = self._stored[:, order]
        rotation = _random_rotation(len(A), seed, A.device)
        self._basis, R = _factored((rotation @ self._stored).T)
        independent = _independent_equations(R, sizes @ self._basis.abs())
        if independent is not None:
            rotation = _random_rotation(len(independent), seed, A.device) @ independent @ rotation
            self._basis, R = _factored((rotation @ self._stored).T)
        self.A = R.T
        self.b = rotation @ b.double()

    def widened(self, z: Tensor) -> Tensor:
        """The solution x, in the dtype of the input."""
        x = self._original_b.new_zeros(self._n, z.shape[1])
        x[self._columns] = (self._basis @ z).to(x.dtype)
        return x

    def residual_norms(self, x: Tensor) -> Tensor:
        residual = self._original_b - self._stored @ x[self._columns].double()
        scales = power_of_two(residual.abs().amax(0))  # which keep the squares within range
        return (column_norms(residual / scales) * scales).to(x.dtype)


def _stored_columns(A: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the columns that may not be zero, and those columns, dense and in float64."""
    if A.layout == torch.strided:
        return torch.arange(A.shape[1], device=A.device), A.double()
    entries = as_coo(A).coalesce()
    rows, columns = entries.indices()
    if not len(columns):
        return columns.new_zeros(1), entries.values().new_zeros(len(A), 1)
    numbers, places = columns.unique(return_inverse=True)
    shape = len(A), len(numbers)
    compact = coo_tensor(torch.stack([rows, places]), entries.values(), shape, coalesced=True)
    return numbers, compact.to_dense()


def _factored(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Q and R. It writes over the matrix."""
    Q, R = torch.linalg.qr(matrix)
    # Long sums of like terms can err by enough to hide that a row of A depends on the others.
    remainder = matrix.addmm_(Q, R, alpha=-1)
    return Q, R + Q.T @ remainder


def _independent_equations(R: Tensor, term_sizes: Tensor) -> Tensor | None:
    """Orthonormal mixtures of the equations that are more than rounding, or None if all are.

    Dependent rows of A leave noise in R, which a small ridge would let x fit. `term_sizes` has the
    size of what was added up for each row of R.
    """
    scaled_R = R / power_of_two(term_sizes)[:, None]
    tolerance = 16 * EPS64 * math.sqrt(R.shape[1])
    rank = max(1, int((torch.linalg.svdvals(scaled_R) > tolerance).sum()))
    if rank == len(R):
        return None
    directions: Tensor = torch.linalg.svd(scaled_R, full_matrices=False).Vh
    return directions[:rank]


def _random_rotation(size: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(size, size, dtype=torch.float64, device="cpu", generator=generator)
    rotation: Tensor = torch.linalg.qr(normal.to(device)).Q
    return rotation
