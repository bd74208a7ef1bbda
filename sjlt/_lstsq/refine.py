"""Iterative refinement, with conjugate gradients on the normal equations of A P for each step.

P is the preconditioner, and gradients are taken in its basis. So a gradient's norm is about
‖A (x − the solution)‖, and measures the error. Norms and flags have one entry for each column of b.
"""

import math

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from sjlt._lstsq.numerics import EPS64, column_norms, has_full_float32
from sjlt._lstsq.problem import Problem
from sjlt._lstsq.start import Start

_DEFAULT_TOL = {torch.float64: 1e-10, torch.float32: 1e-5}


class Refinement:
    def __init__(
        self, problem: Problem, start: Start, tol: float | None, max_iterations: int
    ) -> None:
        self.problem = problem
        self.start = start
        self.max_iterations = max_iterations
        self.iterations = 0
        self.is_direct = start.distortion < 0.5  # the factor is that of A, and not of a sketch
        self.tol = _DEFAULT_TOL[problem.dtype] if tol is None else tol
        # Well under the error that QR would make, relative to the terms that it rounds.
        self.rounding_floor = 0.03 * problem.eps / math.sqrt(problem.m)

        is_ill_conditioned = start.condition_estimate > 4 * math.sqrt(problem.n)
        self.qr_tolerance = self.rounding_floor * start.condition_estimate
        if tol is None and (self.is_direct or is_ill_conditioned):
            self.target_tolerance = min(self.tol, self.qr_tolerance)
        else:
            self.target_tolerance = max(self.tol, self.qr_tolerance)

        # Errors in Aᵀr grow with the square of the condition number, and a plain sum makes larger
        # ones than QR does. float64 has digits to spare for float32 input.
        self.needs_exact_sums = (
            problem.dtype == torch.float64 and is_ill_conditioned and self._has_exponents_below(900)
        )
        self.in_float32 = self._can_iterate_in_float32()

    def solve(self) -> Tensor:
        x = self.start.x
        if self.is_direct and self.start.distortion <= self.qr_tolerance:
            return x
        done = torch.zeros(x.shape[1], dtype=torch.bool, device=x.device)
        gradient, residual_norm = self._gradient(x)
        error = column_norms(gradient)
        while True:
            # The size of the terms that A x adds up, which sets the level of its rounding.
            terms_norm = column_norms(self.start.norms_of_A[:, None] * x)
            target_error = self.target_tolerance * residual_norm + self.rounding_floor * terms_norm
            attainable_error = self._attainable_reduction(self.in_float32) * error
            step, predicted_error = self._conjugate_gradients(
                gradient.masked_fill(done, 0), torch.maximum(target_error, attainable_error)
            )
            meets_target = (predicted_error <= target_error) & (attainable_error <= target_error)
            # Rounding x alone leaves an error of about EPS64 times the terms.
            is_at_rounding_level = error <= 4 * EPS64 * terms_norm
            is_last_step = meets_target | is_at_rounding_level
            next_x = x + step
            if (done | is_last_step).all():
                return next_x

            next_gradient, next_residual_norm = self._gradient(next_x)
            next_error = column_norms(next_gradient)
            has_stalled = ~(next_error < error / 2)  # also true for NaN
            # Drop the step where rounding made the error worse.
            is_accepted = is_last_step | (next_error < error)
            x = next_x.where(is_accepted, x)
            gradient = next_gradient.where(is_accepted, gradient)
            residual_norm = next_residual_norm.where(is_accepted, residual_norm)
            error = next_error.where(is_accepted, error)
            done |= is_last_step

            if self.iterations >= self.max_iterations:
                rounded_size = terms_norm + self.start.condition_estimate * residual_norm
                allowed_error = self.tol * residual_norm + 8 * self.problem.eps * rounded_size
                self._check_converged(done | (error <= allowed_error), error / residual_norm)
                return x
            if self.in_float32 and (has_stalled & ~done).any():
                self.in_float32 = False
                continue
            # A stall at a small error is harmless, since the residual's excess is quadratic in it.
            is_small = error <= 0.01 * residual_norm + 8 * self.problem.eps * terms_norm
            self._check_converged(done | ~has_stalled | is_small, error / residual_norm)
            done |= has_stalled

    def _conjugate_gradients(self, gradient: Tensor, target_error: Tensor) -> tuple[Tensor, Tensor]:
        """A step, and the error that it should leave.

        The gradient is updated by recurrence, so that its rounding errors shrink with it.
        """
        preconditioner = self.start.preconditioner
        # With an accurate factor the last gradient is itself a step, which needs no pass over A.
        last_reduction = self.start.distortion if self.is_direct else 1
        step = torch.zeros_like(gradient)
        direction = gradient
        error = column_norms(gradient)
        while self.iterations < self.max_iterations:
            is_active = last_reduction * error > target_error
            if not is_active.any():
                break
            image_norms, normal_product = self.problem.apply_normal_equations(
                preconditioner @ direction, self.in_float32
            )
            alpha = torch.where(is_active, error / image_norms, 0) ** 2
            step.addcmul_(alpha, direction)
            gradient = gradient.addcmul(alpha, preconditioner.T @ normal_product, value=-1)
            previous_error = error
            error = column_norms(gradient)
            beta = torch.where(is_active, error / previous_error, 0) ** 2
            direction = gradient.addcmul(beta, direction)
            self.iterations += 1
        if self.is_direct:
            step = step + gradient
        return preconditioner @ step, last_reduction * error

    def _gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The negative gradient in the basis P, and the norm of the residual with the ridge."""
        problem = self.problem
        residual = problem.residual(x)
        if self.needs_exact_sums:
            gradient = problem.matrix.exact_transposed_times(residual, self.start.norms_of_A)
        else:
            gradient = problem.matrix.transposed_times(residual)
        if problem.ridge:
            gradient.sub_(x, alpha=problem.ridge)
        return self.start.preconditioner.T @ gradient, problem.with_ridge(column_norms(residual), x)

    def _can_iterate_in_float32(self) -> bool:
        A = self.problem.matrix.A
        if A.dtype != torch.float32 or not has_full_float32(A.device) or self.is_direct:
            return False
        return self._attainable_reduction(in_float32=True) < 0.01 and self._has_exponents_below(50)

    def _attainable_reduction(self, in_float32: bool) -> float:
        """The share of the error that one step can get down to, before rounding misleads it."""
        eps = self.problem.eps if in_float32 else EPS64
        error_growth = 1 + math.sqrt(self.problem.m) / 16
        return min(1 / 16, eps * self.start.condition_estimate * error_growth)

    def _has_exponents_below(self, limit: int) -> bool:
        """Whether the norms of A's columns are 0, or between 2 to the power of ±`limit`."""
        exponents = torch.frexp(self.start.norms_of_A).exponent
        return bool(exponents.abs().max() < limit)

    def _check_converged(self, has_converged: Tensor, relative_errors: Tensor) -> None:
        if not has_converged.all():
            worst = float(relative_errors[~has_converged].max())
            raise LinAlgError(
                f"lstsq did not converge in {self.iterations} iterations: the error is still "
                f"{worst:.1e} of the residual. Raise max_iterations or tol, or add a ridge."
            )
