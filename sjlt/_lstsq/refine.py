"""Iterative refinement, with conjugate gradients on the normal equations of A P for each step.

The slope is the length of the gradient in the basis P. It is about ‖A (x − the solution)‖.
"""

import math

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import EPS64, has_full_float32, lengths
from sjlt._lstsq.start import Start

_DEFAULT_TOL = {torch.float64: 1e-10, torch.float32: 1e-5}


class Refinement:
    def __init__(self, problem: Problem, start: Start, tol: float | None, limit: int) -> None:
        self.problem, self.start, self.limit = problem, start, limit
        self.iterations = 0
        self.is_direct = start.distortion < 0.5
        self.tol = _DEFAULT_TOL[problem.dtype] if tol is None else tol
        # Well under the error that QR would make, for each unit of the terms that it rounds.
        self.grain = 0.03 * problem.eps / math.sqrt(problem.m)
        is_ill_conditioned = start.weakness > 4 * math.sqrt(problem.n)
        self.aim = max(self.tol, self.grain * start.weakness)
        if tol is None and (self.is_direct or is_ill_conditioned):
            self.aim = min(self.tol, self.grain * start.weakness)
        # Errors in Aᵀr grow with the square of the condition number, and a plain sum makes larger
        # ones than QR does. float64 has digits to spare for float32 input.
        self.needs_exact_sums = problem.eps == EPS64 and is_ill_conditioned and self._is_within(900)
        A = problem.matrix.A
        may_narrow = A.dtype == torch.float32 and has_full_float32(A.device)
        self.in_float32 = may_narrow and not self.is_direct
        self.in_float32 = self.in_float32 and self._reach() < 0.01 and self._is_within(50)

    def solve(self) -> Tensor:
        x = self.start.x
        if self.is_direct and self.start.distortion <= self.grain * self.start.weakness:
            return x
        done = torch.zeros(x.shape[1], dtype=torch.bool, device=x.device)
        gradient, size = self._gradient(x)
        slope = lengths(gradient)
        while True:
            terms = lengths(self.start.column_sizes[:, None] * x)
            goal, reach = self.aim * size + self.grain * terms, self._reach()
            step, left = self._descend(
                gradient.masked_fill(done, 0), torch.maximum(goal, reach * slope)
            )
            # Rounding x alone leaves a slope of about EPS64 times the terms.
            is_last = (left <= goal) & (reach * slope <= goal) | (slope <= 4 * EPS64 * terms)
            if (done | is_last).all():
                return x + step

            next_gradient, next_size = self._gradient(x + step)
            next_slope = lengths(next_gradient)
            has_stalled = ~(next_slope < slope / 2)
            # Where rounding made it worse, the step is dropped.
            is_kept = is_last | (next_slope < slope)
            x, gradient = (x + step).where(is_kept, x), next_gradient.where(is_kept, gradient)
            size, slope = next_size.where(is_kept, size), next_slope.where(is_kept, slope)
            done |= is_last
            if self.iterations >= self.limit:
                rounding = 8 * self.problem.eps * (terms + self.start.weakness * size)
                self._require(done | (slope <= self.tol * size + rounding), slope / size)
                return x
            if self.in_float32 and (has_stalled & ~done).any():
                self.in_float32 = False
                continue
            # The residual's excess is quadratic in the slope.
            has_settled = slope <= 0.01 * size + 8 * self.problem.eps * terms
            self._require(done | ~has_stalled | has_settled, slope / size)
            done |= has_stalled

    def _descend(self, gradient: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """A step, and the slope that it leaves.

        The gradient is updated by recurrence, so that its rounding errors shrink with it.
        """
        problem, basis = self.problem, self.start.basis
        # With an accurate factor the gradient is itself a step, which needs no pass over A.
        last_gain = self.start.distortion if self.is_direct else 1
        step, direction, slope = torch.zeros_like(gradient), gradient, lengths(gradient)
        while self.iterations < self.limit and (active := last_gain * slope > goal).any():
            image_lengths, curvature = problem.there_and_back(basis @ direction, self.in_float32)
            length = torch.where(active, slope / image_lengths, 0) ** 2
            step.addcmul_(length, direction)
            gradient = gradient.addcmul(length, basis.T @ curvature, value=-1)
            previous, slope = slope, lengths(gradient)
            direction = gradient.addcmul(torch.where(active, slope / previous, 0) ** 2, direction)
            self.iterations += 1
        return basis @ (step + gradient if self.is_direct else step), last_gain * slope

    def _gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Downhill in the basis, and the length of the residual with the ridge."""
        problem, misfit = self.problem, self.problem.misfit(x)
        if self.needs_exact_sums:
            gradient = problem.matrix.exact_transposed_times(misfit, self.start.column_sizes)
        else:
            gradient = problem.matrix.transposed_times(misfit)
        if problem.ridge:
            gradient.sub_(x, alpha=problem.ridge)
        return self.start.basis.T @ gradient, problem.with_ridge(lengths(misfit), x)

    def _reach(self) -> float:
        """The share of the slope that one descent can get down to, before rounding misleads it."""
        eps = self.problem.eps if self.in_float32 else EPS64
        return min(1 / 16, eps * self.start.weakness * (1 + math.sqrt(self.problem.m) / 16))

    def _is_within(self, exponent: int) -> bool:
        """Whether the columns' lengths are 0, or between 2 to the power of ±`exponent`."""
        return bool(torch.frexp(self.start.column_sizes).exponent.abs().max() < exponent)

    def _require(self, is_fine: Tensor, errors: Tensor) -> None:
        if not is_fine.all():
            raise LinAlgError(
                f"lstsq did not converge in {self.iterations} iterations: the error is still "
                f"{float(errors[~is_fine].max()):.1e} of the residual. Raise max_iterations or "
                "tol, or add a ridge."
            )
