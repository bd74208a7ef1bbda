"""From a factor to what the iteration starts with: a first solution, a preconditioner, the rank."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError, vector_norm  # type: ignore[attr-defined]

from sjlt._lstsq import factors
from sjlt._lstsq.numerics import EPS64, column_norms, power_of_two
from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import Dense

# Sums of many terms err by about this many times one rounding.
_ERROR_GROWTH = 8


class Start(NamedTuple):
    x: Tensor
    # P, (n, rank), for which the columns of A P are nearly orthonormal.
    preconditioner: Tensor
    # The norms of A's columns, with the ridge.
    norms_of_A: Tensor
    # ‖R⁻¹‖ for columns of norm 1. It is √n if they are orthogonal, and grows with the condition.
    condition_estimate: float
    # How far A P is from orthonormal. A value of 1/2 or more means that no bound is known.
    distortion: float


def from_cholesky(problem: Problem) -> Start | None:
    """None if A is sparse, or too ill conditioned for it."""
    if not isinstance(problem.matrix, Dense):
        return None
    factor = factors.cholesky(problem, problem.matrix)
    if factor is None:
        return None
    return _if_accurate(problem, factor, squares_condition=True)


def from_householder(problem: Problem) -> Start | None:
    """None if A is sparse, or may lack full rank. A sketch has shorter sums, to find the rank."""
    if not isinstance(problem.matrix, Dense):
        return None
    factor = factors.householder(problem, problem.matrix)
    return _if_accurate(problem, factor, squares_condition=False)


def from_sketch(problem: Problem) -> Start:
    factor = factors.sketch(problem, widen=False)
    start = _at_full_rank(factor)
    is_accurate = problem.eps * start.condition_estimate < 1e-3
    if problem.matrix.A.dtype == torch.float32 and not is_accurate:
        # Sketch again in float64, since rounding hides the smallest singular values.
        factor = factors.sketch(problem, widen=True)
        start = _at_full_rank(factor)
    if _has_full_rank(problem, start):
        return start
    check_finite(factor.R)
    return _truncated(problem, factor, start.norms_of_A)


def _if_accurate(problem: Problem, factor: factors.Factor, squares_condition: bool) -> Start | None:
    start = _at_full_rank(factor)
    one_rounding = EPS64 * start.condition_estimate
    if squares_condition:
        one_rounding *= start.condition_estimate
    distortion = _ERROR_GROWTH * one_rounding
    if not (distortion < 0.25 and _has_full_rank(problem, start)):
        return None
    if one_rounding * problem.m > 0.01:
        # Long sums of like terms can err by enough to hide that a column depends on the others.
        distortion += 8 * _measure_distortion(problem, start)
    return start._replace(distortion=distortion) if distortion < 0.25 else None


def _measure_distortion(problem: Problem, start: Start) -> float:
    """How far (A P)ᵀ A P is from I in P's longest columns, where a dependent column would show."""
    preconditioner = start.preconditioner
    norms = column_norms(preconditioner * start.norms_of_A[:, None])
    longest = norms.topk(min(4, problem.n)).indices
    _, normal_product = problem.apply_normal_equations(preconditioner[:, longest], in_float32=False)
    identity = torch.arange(problem.n, device=normal_product.device)[:, None] == longest
    deviation = preconditioner.T @ normal_product - identity.double()
    return float(column_norms(deviation).max())


def _at_full_rank(factor: factors.Factor) -> Start:
    """A singular factor gives a condition estimate that is huge, infinite or NaN."""
    n = len(factor.R)
    # Rank should not depend on the units of the columns.
    scales = power_of_two(factor.R.abs().amax(0))
    scaled_R = factor.R / scales
    # One solve gives both the inverse and the solution.
    identity = torch.eye(n, dtype=scaled_R.dtype, device=scaled_R.device)
    right_sides = torch.cat([identity, factor.rotated_b], 1)
    solved = torch.linalg.solve_triangular(scaled_R, right_sides, upper=True)
    scaled_norms = column_norms(scaled_R)
    condition_estimate = float(vector_norm(solved[:, :n] * scaled_norms[:, None]))
    preconditioner, x = (solved / scales[:, None]).tensor_split([n], dim=1)
    return Start(x, preconditioner, scaled_norms * scales, condition_estimate, distortion=1.0)


def _has_full_rank(problem: Problem, start: Start) -> bool:
    return _rank_tolerance(problem) * start.condition_estimate < 1


def _rank_tolerance(problem: Problem) -> float:
    """A singular value that the rounding of A's own entries, or ours, could account for."""
    root = math.sqrt(problem.n)
    return max(problem.eps * (1 + root / 8), _ERROR_GROWTH * EPS64 * root)


def _truncated(problem: Problem, factor: factors.Factor, norms_of_A: Tensor) -> Start:
    """The start of least norm, from a truncated SVD of R."""
    scales = torch.where(norms_of_A > 0, norms_of_A, 1)
    U, singular_values, Vt = torch.linalg.svd(factor.R / scales)
    V = Vt.T
    rank = int((singular_values > _rank_tolerance(problem)).sum())
    preconditioner = V[:, :rank] / singular_values[:rank] / scales[:, None]
    if rank < problem.n:
        null_space = _null_space(problem, V[:, rank:], scales)
        preconditioner -= null_space @ (null_space.T @ preconditioner)
    condition_estimate = float(vector_norm(1 / singular_values[:rank]))
    x = preconditioner @ (U[:, :rank].T @ factor.rotated_b)
    return Start(x, preconditioner, norms_of_A, condition_estimate, distortion=1.0)


def _null_space(problem: Problem, scaled_vectors: Tensor, scales: Tensor) -> Tensor:
    """An orthonormal basis, from null vectors of the scaled sketch. Raises if A lacks them."""
    tolerance = _rank_tolerance(problem)
    # Zero the noise, since dividing by the scales could make it larger than the true entries.
    is_noise = vector_norm(scaled_vectors, dim=1, keepdim=True) < 8 * tolerance
    vectors = scaled_vectors.masked_fill(is_noise, 0) / scales[:, None]
    # One product with A tests a mixture of them all.
    mixture = vectors.sum(1, keepdim=True) / math.sqrt(vectors.shape[1])
    if vector_norm(problem.matrix.times(mixture)) > 128 * tolerance * math.sqrt(problem.n):
        raise LinAlgError("the sketch has a lower rank than A: try another seed")
    basis: Tensor = torch.linalg.qr(vectors).Q
    return basis


def check_finite(tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError("A and b must be finite, but hold a NaN or an infinity, or overflow")
