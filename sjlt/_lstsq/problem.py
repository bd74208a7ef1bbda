"""One least-squares problem, in float64."""

import math

import torch
from torch import Tensor

from sjlt._lstsq.numerics import column_norms, power_of_two
from sjlt._lstsq.products import Dense, Sparse


class Problem:
    def __init__(self, matrix: Dense | Sparse, b: Tensor, ridge: float, seed: int) -> None:
        self.matrix = matrix
        self.ridge = ridge
        self.seed = seed
        self.m, self.n = matrix.A.shape
        self.dtype = b.dtype  # of the input and the result
        self.eps = torch.finfo(b.dtype).eps
        # Scaling keeps sums of squares within range.
        largest_magnitudes = torch.maximum(b.amax(0), -b.amin(0))
        self.scales = power_of_two(largest_magnitudes.double())
        self.b = b / self.scales

    def residual(self, x: Tensor) -> Tensor:
        image = self.matrix.times(x)
        return torch.sub(self.b, image, out=image)

    def with_ridge(self, image_norms: Tensor, x: Tensor) -> Tensor:
        """The norms of the same vectors with the ridge's rows, √ridge x, below them."""
        if not self.ridge:
            return image_norms
        return torch.hypot(image_norms, column_norms(math.sqrt(self.ridge) * x))

    def apply_normal_equations(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        """The column norms of A x, and Aᵀ A x, both with the ridge."""
        image_norms, normal_product = self.matrix.apply_normal_equations(x, in_float32)
        if self.ridge:
            normal_product.add_(x, alpha=self.ridge)
        return self.with_ridge(image_norms, x), normal_product

    def sketch_rows(self) -> int:
        """More rows cost time in the factorisation, and save iterations."""
        return max(256, 4 * self.n, min(32 * self.n, self.m // 8))
