"""Three ways to a triangle R for which RᵀR is AᵀA + ridge I, exactly or nearly."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._lstsq.problem import Problem
from sjlt._lstsq.products import Dense, cross
from sjlt._modules.functional import project

# Enough entries per column for matrices whose leverage sits in a few rows.
_C = 8


class Factor(NamedTuple):
    """The solution, or under a sketch a first guess, solves triangle @ x = rotated."""

    triangle: Tensor
    rotated: Tensor


def cholesky(problem: Problem, matrix: Dense) -> Factor | None:
    """From AᵀA, which is quick but squares the condition number. None if that breaks down."""
    n, b = problem.n, problem.b
    gram, right_side = b.new_zeros(n, n), b.new_zeros(n, b.shape[1])
    # Panels of columns skip most of the lower half.
    width = max(64 if b.is_cpu else 256, 64 * math.ceil(n / 512))
    for rows, block in matrix.blocks(least_rows=1024, in_place=not b.is_cpu):
        for first in range(0, n, width):
            panel = slice(first, first + width)
            gram[panel, first:] += cross(block[:, panel], block[:, first:])
        right_side += cross(block, b[rows])
    gram = gram.triu() + gram.triu(1).T
    squares = gram.diagonal().add_(problem.ridge)
    triangle, failure = torch.linalg.cholesky_ex(gram, upper=True)
    # Beyond this range, squares lose their digits to underflow or overflow.
    if not (failure == 0) & (squares.log2().abs().max() < 900):
        return None
    return Factor(triangle, torch.linalg.solve_triangular(triangle.T, right_side, upper=False))


def householder(problem: Problem, matrix: Dense) -> Factor:
    """QR of A, a block of rows at a time."""
    # Like the digits of a counter, level i holds factors of 8^i blocks. So few are held at once,
    # and each row is rounded only a few times.
    levels: list[list[Factor]] = [[] for _ in range(problem.m.bit_length())]
    for rows, block in matrix.blocks(least_rows=32 * problem.n):
        factor = _reduce(block, problem.b[rows])
        for level in levels:
            level.append(factor)
            if len(level) < 8:
                break
            factor = _merge(level)
            level.clear()
    return _with_ridge(problem, _merge(each for level in reversed(levels) for each in level))


def sketch(problem: Problem, widen: bool) -> Factor:
    """QR of a sketch of A, in the dtype that A is held in unless `widen`."""
    matrix, k, seed = problem.matrix, problem.sketch_rows(), problem.seed
    if problem.m <= k:
        left, right = _reflected(matrix.A.to_dense().double()), _reflected(problem.b)
    elif widen and isinstance(matrix, Dense):
        left = problem.b.new_zeros(k, problem.n)
        for rows, block in matrix.blocks(least_rows=2 * k):
            project(block, k, _C, seed=seed, dim=0, offset=rows.start, out=left)
        right = _stacked_sketches(problem.b, k, 1, seed)
    else:
        # A short sketch of a matrix stored by rows takes one pass. So several of those, each of
        # some of the rows, stand in for a long one.
        by_rows = isinstance(matrix, Dense) and matrix.A.stride(1) == 1
        count = max(1, k // max(4096, 8 * problem.n)) if by_rows else 1
        left, right = (_stacked_sketches(each, k, count, seed) for each in (matrix.A, problem.b))
    triangle, rotated = _reduce(left, right.to(left.dtype))
    return _with_ridge(problem, Factor(triangle.double(), rotated.double()))


def _reflected(matrix: Tensor) -> Tensor:
    """Makes equal rows differ. Their rounding errors would add up, and pass for rank."""
    normal = torch.arange(1, len(matrix) + 1, dtype=matrix.dtype, device=matrix.device).sin()
    return matrix.addr(normal, normal @ matrix / normal.dot(normal), alpha=-2)


def _stacked_sketches(matrix: Tensor, k: int, count: int, seed: int) -> Tensor:
    shares = [matrix] if count == 1 else [matrix[first::count] for first in range(count)]
    return torch.cat(
        [
            project(share, k // count, _C, seed=seed, dim=0, offset=number * len(matrix))
            for number, share in enumerate(shares)
        ]
    )


def _reduce(left: Tensor, right: Tensor) -> Factor:
    n = left.shape[1]
    if right.shape[1] > n:
        orthogonal, triangle = torch.linalg.qr(left)
        # A product in float32 would be rounded to TF32, if the program allows that.
        return Factor(triangle, orthogonal.double().T @ right.double())
    # With b beside A, one factorisation gives both R and Qᵀb.
    both = torch.linalg.qr(torch.cat([left, right], 1), mode="r").R[:n]
    return Factor(both[:, :n], both[:, n:])


def _merge(factors: Iterable[Factor]) -> Factor:
    triangles, rotated = zip(*factors, strict=True)
    if len(triangles) == 1:
        return Factor(triangles[0], rotated[0])
    return _reduce(torch.cat(triangles), torch.cat(rotated))


def _with_ridge(problem: Problem, factor: Factor) -> Factor:
    if not problem.ridge:
        return factor
    damping = factor.triangle.new_full((problem.n,), math.sqrt(problem.ridge)).diag()
    # Below the others, the rows of a large ridge would drown them.
    return _merge([Factor(damping, torch.zeros_like(factor.rotated)), factor])
