"""One least-squares problem, in float64."""

import math

import torch
from torch import Tensor

from sjlt._lstsq.products import Dense, Sparse, lengths, power_of_two


class Problem:
    def __init__(self, matrix: Dense | Sparse, b: Tensor, ridge: float, seed: int) -> None:
        self.matrix, self.ridge, self.seed = matrix, ridge, seed
        self.m, self.n = matrix.A.shape
        self.dtype = b.dtype  # of the input and the result
        self.eps = torch.finfo(b.dtype).eps
        # Scaling keeps sums of squares within range.
        self.scales = power_of_two(torch.maximum(b.amax(0), -b.amin(0)).double())
        self.b = b / self.scales

    def misfit(self, x: Tensor) -> Tensor:
        image = self.matrix.times(x)
        return torch.sub(self.b, image, out=image)

    def with_ridge(self, image_lengths: Tensor, x: Tensor) -> Tensor:
        """The lengths of the same vectors with the ridge's rows below them."""
        if not self.ridge:
            return image_lengths
        return torch.hypot(image_lengths, lengths(math.sqrt(self.ridge) * x))

    def there_and_back(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        """The lengths of A x, and Aᵀ A x, both with the ridge."""
        image_lengths, back = self.matrix.there_and_back(x, in_float32)
        if self.ridge:
            back.add_(x, alpha=self.ridge)
        return self.with_ridge(image_lengths, x), back

    def sketch_rows(self) -> int:
        """More rows cost time in the factorisation, and save iterations."""
        return max(256, 4 * self.n, min(32 * self.n, self.m // 8))
