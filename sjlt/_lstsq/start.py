"""From a factor to what the iteration starts with: a first solution, a preconditioner, the rank."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError, vector_norm  # type: ignore[attr-defined]

from sjlt._lstsq import factors
from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import EPS64, Dense, lengths, power_of_two

# Sums of many terms err by about this many times one rounding.
_GROWTH = 8


class Start(NamedTuple):
    x: Tensor
    basis: Tensor  # P, (n, rank), for which the columns of A P are nearly orthonormal
    column_sizes: Tensor  # the lengths of A's columns, with the ridge
    # ‖R⁻¹‖ for columns of length 1. It is √n if they are orthogonal, and grows with the condition.
    weakness: float
    # How far A P is from orthonormal. From 1/2 on, it means only that P is no more than a guide.
    distortion: float


def from_cholesky(problem: Problem) -> Start | None:
    """None if A is sparse, or too ill conditioned for it."""
    matrix = problem.matrix
    factor = factors.cholesky(problem, matrix) if isinstance(matrix, Dense) else None
    return None if factor is None else _if_accurate(problem, factor, squared=True)


def from_householder(problem: Problem) -> Start | None:
    """None if A is sparse, or may lack full rank. A sketch's short sums show that best."""
    if not isinstance(problem.matrix, Dense):
        return None
    return _if_accurate(problem, factors.householder(problem, problem.matrix), squared=False)


def from_sketch(problem: Problem) -> Start:
    factor = factors.sketch(problem, widen=False)
    start, negligible = _at_full_rank(factor), _negligible(problem)
    if problem.matrix.A.dtype == torch.float32 and not problem.eps * start.weakness < 1e-3:
        factor = factors.sketch(problem, widen=True)  # rounding would blur the weak directions
        start = _at_full_rank(factor)
    if negligible * start.weakness < 1:
        return start
    check_finite(factor.triangle)
    return _truncated(problem, factor, start.column_sizes, negligible)


def _if_accurate(problem: Problem, factor: factors.Factor, squared: bool) -> Start | None:
    start = _at_full_rank(factor)
    one_rounding = EPS64 * start.weakness * (start.weakness if squared else 1)
    distortion = _GROWTH * one_rounding
    if not (distortion < 0.25 and _negligible(problem) * start.weakness < 1):
        return None
    if one_rounding * problem.m > 0.01:
        # Long sums of like terms can err by enough to hide that a column depends on the others.
        # Its column of P would then be among the longest, and A P would not be orthonormal there.
        sizes = lengths(start.basis * start.column_sizes[:, None])
        suspects = sizes.topk(min(4, problem.n)).indices
        _, back = problem.there_and_back(start.basis[:, suspects], in_float32=False)
        identity = torch.arange(problem.n, device=back.device)[:, None] == suspects
        distortion += 8 * float(lengths(start.basis.T @ back - identity.double()).max())
    return start._replace(distortion=distortion) if distortion < 0.25 else None


def _at_full_rank(factor: factors.Factor) -> Start:
    """A singular factor gives a weakness that is huge, infinite or NaN."""
    triangle, rotated = factor
    # Rank should not depend on the units of the columns.
    units = power_of_two(triangle.abs().amax(0))
    scaled = triangle / units
    identity = torch.eye(len(scaled), dtype=scaled.dtype, device=scaled.device)
    solved = torch.linalg.solve_triangular(scaled, torch.cat([identity, rotated], 1), upper=True)
    sizes = lengths(scaled)
    weakness = float(vector_norm(solved[:, : len(scaled)] * sizes[:, None]))
    basis, x = (solved / units[:, None]).tensor_split([len(scaled)], dim=1)
    return Start(x, basis, sizes * units, weakness, 1.0)


def _negligible(problem: Problem) -> float:
    """A singular value that the rounding of A's own entries, or ours, could account for."""
    root = math.sqrt(problem.n)
    return max(problem.eps * (1 + root / 8), _GROWTH * EPS64 * root)


def _truncated(problem: Problem, factor: factors.Factor, sizes: Tensor, negligible: float) -> Start:
    units = torch.where(sizes > 0, sizes, 1)
    left, singular, right = torch.linalg.svd(factor.triangle / units)
    right, rank = right.T, int((singular > negligible).sum())
    basis = right[:, :rank] / singular[:rank] / units[:, None]
    if rank < problem.n:
        # Dividing by the units could blow noise up to more than the true entries.
        is_noise = vector_norm(right[:, rank:], dim=1, keepdim=True) < 8 * negligible
        null_space = right[:, rank:].masked_fill(is_noise, 0) / units[:, None]
        mixture = null_space.sum(1, keepdim=True) / math.sqrt(problem.n - rank)
        if vector_norm(problem.matrix.times(mixture)) > 128 * negligible * math.sqrt(problem.n):
            raise LinAlgError("the sketch has a lower rank than A: try another seed")
        null_space = torch.linalg.qr(null_space).Q
        basis -= null_space @ (null_space.T @ basis)
    weakness = float(vector_norm(1 / singular[:rank]))
    return Start(basis @ (left[:, :rank].T @ factor.rotated), basis, sizes, weakness, 1.0)


def check_finite(tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError("A and b must be finite, but hold a NaN or an infinity, or overflow")
