"""Least squares on tall matrices, by sketching."""

import math
from typing import NamedTuple, SupportsIndex

import torch
from torch import Tensor
from torch.linalg import LinAlgError, vector_norm  # type: ignore[attr-defined]

from sjlt import _checks
from sjlt._backend import plain
from sjlt._modules.functional import project
from sjlt._sparse.build import coo_tensor
from sjlt._sparse.pattern import Pattern, check_pattern
from sjlt._sparse.projection import check_sparse_input
from sjlt._sparse.torch_private import stored_values

__all__ = ["LstsqResult", "lstsq"]

# Enough entries per column for matrices whose leverage sits in a few rows.
_C = 8


class LstsqResult(NamedTuple):
    solution: Tensor  # (n,) or (n, right-hand sides), as b is
    residual: Tensor  # ‖A x − b‖ for each right-hand side, without the ridge term
    iterations: int
    rank: int  # below n, the solution is the one of least norm


@torch.no_grad()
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
        A: (m, n) with m ≥ n, in float32 or float64; dense, CSR, CSC or COO.
        b: (m,) or (m, right-hand sides), dense.
        ridge: at least 0.
        method: "precondition" iterates to the true solution. "sketch" solves only the sketched
            problem, whose residual is a few percent larger.
        tol: stop once ‖A (x − the solution)‖ is about `tol` times the residual, or at the level of
            rounding. By default 1e-10 in float64 and 1e-5 in float32.
        max_iterations: each reads A twice.
        seed: of the sketch.

    Raises:
        torch.linalg.LinAlgError: if the iteration does not converge, or the sketch loses rank.
    """
    _check_problem(A, b)
    if method not in ("precondition", "sketch"):
        raise ValueError(f"method must be 'precondition' or 'sketch', but is {method!r}")
    tol = (1e-10 if A.dtype == torch.float64 else 1e-5) if tol is None else tol
    for name, value in (("ridge", ridge), ("tol", tol)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, but is {value}")
    max_iterations = _checks.in_range("max_iterations", max_iterations, 0)

    with torch.autocast(A.device.type, enabled=False):
        targets = b[:, None] if b.dim() == 1 else b
        # Powers of two scale exactly, and keep sums of squares within range.
        sizes = _power_of_two(targets)
        problem = _Problem(A, targets / sizes, float(ridge))
        x, basis = problem.solve_sketch(seed)
        if method == "precondition":
            x, misfit, iterations = problem.refine(x, basis, tol, max_iterations)
        else:
            misfit, iterations = problem.b - problem.A @ x, 0
    x, residual = (x * sizes).to(b.dtype), (_lengths(misfit) * sizes).to(b.dtype)
    if not x.isfinite().all():
        raise LinAlgError(f"the solution is too large for {A.dtype}")
    if b.dim() == 1:
        x, residual = x[:, 0], residual[0]
    return LstsqResult(x, residual, iterations, basis.shape[1])


def _check_problem(A: Tensor, b: Tensor) -> None:
    if not isinstance(A, Tensor):
        raise TypeError(f"A must be a torch.Tensor, but is {type(A).__name__}")
    _checks.dense_input("b", b, 0)
    if A.dtype not in (torch.float32, torch.float64) or A.dtype != b.dtype:
        raise TypeError(f"A and b must both be float32 or float64, but are {A.dtype} and {b.dtype}")
    if A.device != b.device:
        raise ValueError(f"A and b must be on one device, but are on {A.device} and {b.device}")
    if A.dim() != 2 or not 1 <= A.shape[1] <= A.shape[0]:
        raise ValueError(f"A must be (m, n) with m ≥ n ≥ 1, but has shape {list(A.shape)}")
    if b.dim() > 2 or len(b) != len(A):
        raise ValueError(f"b must be ({len(A)},) or ({len(A)}, r), but has shape {list(b.shape)}")
    if A.layout != torch.strided:
        check_sparse_input(A, 0, False)
        check_pattern(A)


def _lengths(matrix: Tensor) -> Tensor:
    """Of the columns. Summed in float32, long ones would lose half of their digits."""
    lengths: Tensor = vector_norm(matrix, dim=0, dtype=plain.widest_dtype(matrix))
    return lengths.to(matrix.dtype)


def _power_of_two(matrix: Tensor) -> Tensor:
    """For each column, one near its largest magnitude."""
    largest = vector_norm(matrix, math.inf, dim=0)
    return torch.exp2(torch.where(largest > 0, largest, 1).log2().floor())


def _stacked_sketches(matrix: Tensor, k: int, count: int, seed: SupportsIndex) -> Tensor:
    shares = [matrix] if count == 1 else [matrix[first::count] for first in range(count)]
    return torch.cat(
        [
            project(share, k // count, _C, seed=seed, dim=0, offset=number * len(matrix))
            for number, share in enumerate(shares)
        ]
    )


class _Problem:
    column_sizes: Tensor  # of A, as the sketch shows them

    def __init__(self, A: Tensor, b: Tensor, ridge: float) -> None:
        if A.layout == torch.strided:
            # A product would copy any other view, at every iteration.
            self.A = A if 1 in A.stride() and 0 not in A.stride() else A.contiguous()
            self.transposed = self.A.T
        else:
            pattern = Pattern.of(A)
            indices = torch.stack([pattern.line_of_entries(), pattern.minor.long()])
            indices = indices.flip(0) if A.layout == torch.sparse_csc else indices
            values = stored_values(A).detach()
            # PyTorch's products may assume sorted and distinct indices. They also add a row's terms
            # one by one, which float32 cannot bear over a million of them.
            entries = coo_tensor(indices, values.double(), tuple(A.shape), False)
            self.A = entries.coalesce().to_sparse_csr()
            self.transposed = entries.t().coalesce().to_sparse_csr()
        self.b, self.ridge = b.to(self.A.dtype), ridge
        self.eps = torch.finfo(b.dtype).eps

    def solve_sketch(self, seed: SupportsIndex) -> tuple[Tensor, Tensor]:
        """The sketched problem's solution, and a basis P for which A P is well conditioned."""
        n = self.A.shape[1]
        sketch = self._sketch(seed)
        if not sketch.isfinite().all():
            raise ValueError("A and b must be finite, but hold a NaN or an infinity, or overflow")
        # With b beside A, one factorisation gives both R and Qᵀb.
        triangle = torch.linalg.qr(sketch, mode="r").R[:n]
        # Rank should not depend on the units of the columns.
        units = _power_of_two(triangle[:, :n])
        factor, rotated = triangle[:, :n] / units, triangle[:, n:]
        identity = torch.eye(n, dtype=sketch.dtype, device=sketch.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=True)
        negligible = 8 * self.eps * vector_norm(factor)
        if negligible * vector_norm(inverse) < 1:
            x = torch.linalg.solve_triangular(factor, rotated, upper=True)
            return x / units[:, None], inverse / units[:, None]

        left, singular, right = torch.linalg.svd(factor.double())
        left, singular, right = left.to(factor), singular.to(factor), right.T.to(factor)
        rank = int((singular > negligible).sum())
        basis = right[:, :rank] / singular[:rank] / units[:, None]
        # Dividing by the units could blow noise up to more than the true entries.
        is_noise = vector_norm(right[:, rank:], dim=1, keepdim=True) < negligible
        null_space = right[:, rank:].masked_fill(is_noise, 0) / units[:, None]
        self._check_null_space(null_space, 16 * negligible)
        null_space = torch.linalg.qr(null_space).Q
        basis -= null_space @ (null_space.T @ basis)
        return basis @ (left[:, :rank].T @ rotated), basis

    def refine(
        self, x: Tensor, basis: Tensor, tol: float, limit: int
    ) -> tuple[Tensor, Tensor, int]:
        """Conjugate gradients on the normal equations of A P, restarted from the true residual.

        Rounding puts a floor under the gradient that grows with the condition number. So a run that
        no longer halves it also ends the iteration, provided that the residual has settled.
        """
        iterations = 0
        residual = self.b - self.A @ x
        gradient = self._gradient(residual, x, basis)
        size, slope = self._norms(residual, x), _lengths(gradient)
        noise = self.eps * _lengths(self.b)
        done = slope <= tol * size + noise
        while not done.all():
            # One run can gain about two thirds of the digits.
            goal = torch.maximum((tol * size + noise) / 2, slope * self.eps ** (2 / 3))
            step, used = self._descend(
                gradient, basis, goal.masked_fill(done, math.inf), limit - iterations
            )
            iterations += used
            misfit = self.b - self.A @ (x + step)
            # Where rounding made it worse, the step is dropped.
            is_better = self._norms(misfit, x + step) <= size + noise
            x, residual = (x + step).where(is_better, x), misfit.where(is_better, residual)
            gradient = self._gradient(residual, x, basis)
            previous, size, slope = slope, self._norms(residual, x), _lengths(gradient)
            # The residual's excess is quadratic in the slope.
            has_settled = slope <= 0.01 * size + self._rounding(x)
            has_stalled = ~(slope < previous / 2)
            done |= (slope <= tol * size + noise) | (
                has_stalled & has_settled & (iterations < limit)
            )
            if (~done & (~is_better | ~slope.isfinite() | (iterations >= limit))).any():
                raise LinAlgError(
                    f"lstsq did not converge in {iterations} iterations: the error is still "
                    f"{float((slope / size)[~done].max()):.1e} of the residual. Raise "
                    "max_iterations or tol, add a ridge, or use float64."
                )
        return x, residual, iterations

    def _descend(
        self, gradient: Tensor, basis: Tensor, goal: Tensor, limit: int
    ) -> tuple[Tensor, int]:
        """Updates the gradient by recurrence, so that its rounding errors shrink with it."""
        step, direction = gradient.new_zeros(len(basis), gradient.shape[1]), gradient
        slope = _lengths(gradient)
        used = 0
        while used < limit and (active := slope > goal).any():
            move = basis @ direction
            image = self.A @ move
            length = torch.where(active, slope / self._norms(image, move), 0) ** 2
            step += length * move
            gradient = gradient + length * self._gradient(-image, move, basis)
            previous, slope = slope, _lengths(gradient)
            direction = gradient + torch.where(active, slope / previous, 0) ** 2 * direction
            used += 1
        return step, used

    def _gradient(self, residual: Tensor, x: Tensor, basis: Tensor) -> Tensor:
        """Downhill, in the basis."""
        gradient = self.transposed @ residual
        return basis.T @ (gradient.sub_(x, alpha=self.ridge) if self.ridge else gradient)

    def _norms(self, image: Tensor, x: Tensor) -> Tensor:
        """Of vectors with the ridge's rows below them."""
        if not self.ridge:
            return _lengths(image)
        return torch.hypot(_lengths(image), _lengths(self.ridge**0.5 * x))

    def _rounding(self, x: Tensor) -> Tensor:
        """About the error of computing A x."""
        return 8 * self.eps * _lengths(self.column_sizes[:, None] * x)

    def _sketch(self, seed: SupportsIndex) -> Tensor:
        m, n = self.A.shape
        # More rows cost time in the factorisation, and save iterations.
        k = max(256, 4 * n, min(32 * n, m // 8))
        # A short sketch of a matrix stored by rows takes one pass. So several of those, each of
        # some of the rows, stand in for a long one.
        by_rows = self.A.layout == torch.strided and self.A.stride(1) == 1
        count = max(1, k // max(4096, 8 * n)) if by_rows else 1
        if m > k:
            parts = [_stacked_sketches(each, k, count, seed) for each in (self.A, self.b)]
        else:
            parts = [self.A.to_dense(), self.b]
        sketch = torch.cat(parts, 1)
        units = _power_of_two(parts[0])
        self.column_sizes = _lengths(parts[0] / units) * units
        if not self.ridge:
            return sketch
        damping = torch.eye(n, sketch.shape[1], dtype=sketch.dtype, device=sketch.device)
        return torch.cat([sketch, self.ridge**0.5 * damping])

    def _check_null_space(self, vectors: Tensor, bound: Tensor) -> None:
        if vectors.shape[1]:
            mixture = vectors.sum(1, keepdim=True) / vectors.shape[1] ** 0.5
            if vector_norm(self.A @ mixture) > bound:
                raise LinAlgError("the sketch has a lower rank than A: try another seed")
