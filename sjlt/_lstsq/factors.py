"""Three ways to an upper triangular R for which RᵀR is AᵀA + ridge I, exactly or nearly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._integers import ceil_div
from sjlt._lstsq.numerics import transposed_product
from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import Dense
from sjlt._modules.functional import project

# Enough entries per column for matrices whose leverage sits in a few rows.
_C = 8
_MERGED_AT_ONCE = 8  # factors, in the tree of `householder`


class Factor(NamedTuple):
    """The solution, or under a sketch a first guess, solves R @ x = rotated_b."""

    R: Tensor
    rotated_b: Tensor  # Qᵀ b


def cholesky(problem: Problem, matrix: Dense) -> Factor | None:
    """From AᵀA, which is quick but squares the condition number. None if that breaks down."""
    n = problem.n
    b = problem.b
    gram = b.new_zeros(n, n)
    right_side = b.new_zeros(n, b.shape[1])
    # Panels of columns skip most of the lower half.
    least_width = 64 if b.is_cpu else 256
    width = max(least_width, 64 * ceil_div(n, 512))
    for rows, block in matrix.blocks(least_rows=1024, in_place=not b.is_cpu):
        for first in range(0, n, width):
            panel = slice(first, first + width)
            gram[panel, first:] += transposed_product(block[:, panel], block[:, first:])
        right_side += transposed_product(block, b[rows])
    gram = gram.triu() + gram.triu(1).T
    squared_norms = gram.diagonal().add_(problem.ridge)
    R, failure = torch.linalg.cholesky_ex(gram, upper=True)
    # Beyond this range, squares lose their digits to underflow or overflow.
    is_in_range = squared_norms.log2().abs().max() < 900
    is_usable = (failure == 0) & is_in_range  # one tensor, so that the host waits only once
    if not is_usable:
        return None
    return Factor(R, torch.linalg.solve_triangular(R.T, right_side, upper=False))


def householder(problem: Problem, matrix: Dense) -> Factor:
    """QR of A, a block of rows at a time."""
    # Merge the blocks' factors in a tree, so that few are held at once, and each row is rounded
    # only a few times. A full level is merged into one factor of the next.
    levels: list[list[Factor]] = [[] for _ in range(problem.m.bit_length())]
    for rows, block in matrix.blocks(least_rows=32 * problem.n):
        factor = _qr(block, problem.b[rows])
        for level in levels:
            level.append(factor)
            if len(level) < _MERGED_AT_ONCE:
                break
            factor = _merge(level)
            level.clear()
    remaining = []
    for level in reversed(levels):
        remaining.extend(level)
    return _with_ridge(problem, _merge(remaining))


def sketch(problem: Problem, widen: bool) -> Factor:
    """QR of a sketch of A, in the dtype that A is held in unless `widen`."""
    matrix = problem.matrix
    seed = problem.seed
    k = problem.sketch_rows()
    if problem.m <= k:
        sketched_A = _reflected(matrix.A.to_dense().double())
        sketched_b = _reflected(problem.b)
    elif widen and isinstance(matrix, Dense):
        sketched_A = problem.b.new_zeros(k, problem.n)
        for rows, block in matrix.blocks(least_rows=2 * k):
            project(block, k, _C, seed=seed, dim=0, offset=rows.start, out=sketched_A)
        sketched_b = _stacked_sketches(problem.b, k, 1, seed)
    else:
        # A short sketch of a matrix stored by rows takes one pass. So several of those, each of
        # some of the rows, stand in for a long one.
        by_rows = isinstance(matrix, Dense) and matrix.A.stride(1) == 1
        short_rows = max(4096, 8 * problem.n)
        count = max(1, k // short_rows) if by_rows else 1
        sketched_A = _stacked_sketches(matrix.A, k, count, seed)
        sketched_b = _stacked_sketches(problem.b, k, count, seed)
    R, rotated_b = _qr(sketched_A, sketched_b.to(sketched_A.dtype))
    return _with_ridge(problem, Factor(R.double(), rotated_b.double()))


def _reflected(matrix: Tensor) -> Tensor:
    """Applies a fixed Householder reflection, which makes equal rows differ.

    The rounding errors of equal rows would add up, and make the rank seem higher.
    """
    normal = torch.arange(1, len(matrix) + 1, dtype=matrix.dtype, device=matrix.device).sin()
    return matrix.addr(normal, normal @ matrix / normal.dot(normal), alpha=-2)


def _stacked_sketches(matrix: Tensor, k: int, count: int, seed: int) -> Tensor:
    """Stacks `count` sketches, each of every `count`-th row."""
    sketches = []
    for index in range(count):
        rows = matrix if count == 1 else matrix[index::count]  # a sparse one cannot be sliced
        sketches.append(project(rows, k // count, _C, seed=seed, dim=0, offset=index * len(matrix)))
    return torch.cat(sketches)


def _qr(A: Tensor, b: Tensor) -> Factor:
    n = A.shape[1]
    if b.shape[1] > n:
        Q, R = torch.linalg.qr(A)
        # A product in float32 would be rounded to TF32, if the program allows that.
        return Factor(R, Q.double().T @ b.double())
    # With b beside A, one factorisation gives both R and Qᵀb.
    both = torch.linalg.qr(torch.cat([A, b], 1), mode="r").R[:n]
    return Factor(both[:, :n], both[:, n:])


def _merge(factors: list[Factor]) -> Factor:
    if len(factors) == 1:
        return factors[0]
    stacked_R = torch.cat([factor.R for factor in factors])
    stacked_b = torch.cat([factor.rotated_b for factor in factors])
    return _qr(stacked_R, stacked_b)


def _with_ridge(problem: Problem, factor: Factor) -> Factor:
    if not problem.ridge:
        return factor
    damping = factor.R.new_full((problem.n,), math.sqrt(problem.ridge)).diag()
    # Put the ridge's rows first, since QR loses the digits of small rows that precede large ones.
    return _merge([Factor(damping, torch.zeros_like(factor.rotated_b)), factor])
