"""Least squares on tall matrices, and ridge regression on any."""

import math
import warnings
from typing import NamedTuple, SupportsIndex

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from sjlt import _checks
from sjlt._lstsq import routes
from sjlt._lstsq.numerics import column_norms
from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import Dense, Sparse, as_coo
from sjlt._lstsq.refine import Refinement
from sjlt._lstsq.start import Start, check_finite, from_sketch
from sjlt._lstsq.wide import Narrowed
from sjlt._sparse.pattern import check_pattern
from sjlt._sparse.projection import check_sparse_input
from sjlt._sparse.torch_private import stored_values

__all__ = ["LstsqResult", "lstsq"]


class LstsqResult(NamedTuple):
    solution: Tensor  # (n,) or (n, right-hand sides), as b is
    residual: Tensor  # ‖A x − b‖ for each right-hand side, without the ridge term
    iterations: int
    rank: int  # below n, the solution is the one of least norm


class _Options(NamedTuple):
    ridge: float
    method: str
    tol: float | None
    max_iterations: int
    seed: int


def lstsq(
    A: Tensor,
    b: Tensor,
    *,
    ridge: float = 0.0,
    method: str = "precondition",
    tol: float | None = None,
    max_iterations: SupportsIndex = 200,
    seed: SupportsIndex = 0,
) -> LstsqResult:
    """Minimises ‖A x − b‖² + ridge ‖x‖². The result has no gradient.

    Args:
        A: (m, n), in float32 or float64; dense, CSR, CSC or COO.
        b: (m,) or (m, right-hand sides), dense.
        ridge: at least 0, and above 0 if m < n.
        method: "precondition" finds the true solution, by factoring A or a sketch of it, whichever
            is quicker. "sketch" solves only the sketched problem, whose residual is a few percent
            larger.
        tol: stop once ‖A (x − the solution)‖ is about `tol` times the residual, or at the level of
            rounding. By default 1e-10 in float64 and 1e-5 in float32, or less where an
            ill-conditioned A needs that to match a QR solve.
        max_iterations: each reads A twice.
        seed: of the sketch.

    Raises:
        torch.linalg.LinAlgError: if the iteration does not converge, or the sketch loses rank.

    Warns:
        UserWarning: if the columns of A are dependent to within rounding, so the rank is below n.
    """
    _check_problem(A, b)
    if method not in ("precondition", "sketch"):
        raise ValueError(f"method must be 'precondition' or 'sketch', but is {method!r}")
    _check_non_negative("ridge", ridge)
    m, n = A.shape
    if m < n and not ridge:
        raise ValueError(
            f"A has {n} columns but only {m} rows, so many solutions fit equally well: give a "
            "ridge above 0"
        )
    if tol is not None:
        _check_non_negative("tol", tol)
        tol = float(tol)
    max_iterations = _checks.in_range("max_iterations", max_iterations, 0)
    seed = _checks.signed_seed(seed)

    options = _Options(float(ridge), method, tol, max_iterations, seed)
    solve = _solve_wide if m < n else _solve_tall
    with torch.no_grad(), torch.autocast(A.device.type, enabled=False):
        result = solve(A, b[:, None] if b.dim() == 1 else b, options)
    if not result.solution.isfinite().all():
        raise LinAlgError(f"the solution is too large for {A.dtype}")
    if result.rank < n:
        advice = "add a ridge" if A.dtype == torch.float64 else "add a ridge, or use float64"
        warnings.warn(
            f"A has {n} columns, but rank {result.rank} to within the rounding of "
            f"{A.dtype}, so lstsq returns the solution of least norm. If the columns should be "
            f"independent, subtract their means, {advice}.",
            stacklevel=2,
        )
    if b.dim() == 1:
        return result._replace(solution=result.solution[:, 0], residual=result.residual[0])
    return result


def _read_matrix(A: Tensor, may_densify: bool) -> Dense | Sparse:
    if A.layout == torch.strided:
        return Dense(A)
    # From a density of 1/8, a dense copy is quicker, and needs no more memory than a sort does.
    if may_densify and 8 * stored_values(A).numel() >= A.numel():
        return Dense(as_coo(A).to_dense())
    return Sparse(A)


def _solve_wide(A: Tensor, b: Tensor, options: _Options) -> LstsqResult:
    narrowed = Narrowed(A, b, options.seed)
    result = _solve_tall(narrowed.A, narrowed.b, options)
    solution = narrowed.widened(result.solution)
    lost_rank = narrowed.A.shape[1] - result.rank
    residual = narrowed.residual_norms(solution)
    return LstsqResult(solution, residual, result.iterations, A.shape[1] - lost_rank)


def _solve_tall(A: Tensor, b: Tensor, options: _Options) -> LstsqResult:
    matrix = _read_matrix(A, may_densify=options.method == "precondition")
    problem = Problem(matrix, b, options.ridge, options.seed)
    check_finite(problem.b.sum())
    if options.method == "sketch":
        start = from_sketch(problem)
        x = start.x
        iterations = 0
    else:
        start = _first_start(problem)
        refinement = Refinement(problem, start, options.tol, options.max_iterations)
        x = refinement.solve()
        iterations = refinement.iterations
    solution = (x * problem.scales).to(problem.dtype).contiguous()
    # Measure the residual after rounding, so that it is that of the returned solution.
    residual = column_norms(problem.residual(solution / problem.scales)) * problem.scales
    rank = start.preconditioner.shape[1]
    return LstsqResult(solution, residual.to(problem.dtype), iterations, rank)


def _first_start(problem: Problem) -> Start:
    for route in routes.in_order(problem):
        start = route(problem)
        if start is not None:
            return start
    raise AssertionError("the last route always gives a start")


def _check_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, but is {value}")


def _check_problem(A: Tensor, b: Tensor) -> None:
    if not isinstance(A, Tensor):
        raise TypeError(f"A must be a torch.Tensor, but is {type(A).__name__}")
    _checks.dense_input("b", b, 0)
    if A.dtype not in (torch.float32, torch.float64) or A.dtype != b.dtype:
        raise TypeError(f"A and b must both be float32 or float64, but are {A.dtype} and {b.dtype}")
    if A.device != b.device:
        raise ValueError(f"A and b must be on one device, but are on {A.device} and {b.device}")
    if A.dim() != 2 or 0 in A.shape:
        raise ValueError(f"A must be (m, n) with m ≥ 1 and n ≥ 1, but has shape {list(A.shape)}")
    if b.dim() > 2 or len(b) != len(A):
        raise ValueError(f"b must be ({len(A)},) or ({len(A)}, r), but has shape {list(b.shape)}")
    if A.layout != torch.strided:
        check_sparse_input(A, 0, to_csr=False)
        check_pattern(A)
