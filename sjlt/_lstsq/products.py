"""Products with A in float64, whatever its dtype and layout."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sjlt._sparse.build import coo_tensor, csr_tensor
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.torch_private import stored_values

EPS64 = torch.finfo(torch.float64).eps


def lengths(matrix: Tensor) -> Tensor:
    """Of the columns."""
    if matrix.is_cpu and matrix.shape[1] > 1 and matrix.numel() > _cached_elements():
        # There, vector_norm walks down each column by itself, and misses the cache at every step.
        blocks = matrix.split(max(16, _cached_elements() // matrix.shape[1]))
        return torch.stack([block.square().sum(0) for block in blocks]).sum(0).sqrt()
    result: Tensor = vector_norm(matrix, dim=0)
    return result


def power_of_two(sizes: Tensor) -> Tensor:
    """One near each size, and 1 for 0. Scaling by it is exact."""
    return torch.exp2(torch.where(sizes > 0, sizes, 1).log2().floor())


def has_full_float32(device: torch.device) -> bool:
    """False if the program lets float32 products round their operands, as TF32 does."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # PyTorch 2.9 added these settings. Once they are used, the older function may raise.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return (precision or torch.get_float32_matmul_precision()) in ("none", "ieee", "highest")


def cross(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right, for tall matrices."""
    rows = max(2048, 8 * right.shape[1])
    whole = len(left) // rows * rows
    if not left.is_cuda or whole < 4 * rows or right.shape[1] <= 1:
        return left.T @ right
    # A small result has too few tiles to fill a GPU, so groups of rows go side by side.
    first, second = (each[:whole].unflatten(0, (-1, rows)) for each in (left, right))
    total: Tensor = (first.mT @ second).sum(0)
    return total if whole == len(left) else total.addmm_(left[whole:].T, right[whole:])


class Dense:
    def __init__(self, A: Tensor) -> None:
        # A product would copy any other view, at every iteration.
        self.A = A if 1 in A.stride() and 0 not in A.stride() else A.contiguous()

    def blocks(
        self, least_rows: int = 128, in_place: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Rows in float64: as many as stay in a CPU's cache, or keep a GPU busy.

        With `in_place` the caller reads them once and makes no copies, so there is no such limit.
        """
        m, n = self.A.shape
        elements = _cached_elements() if self.A.is_cpu else 2**25
        step = m if in_place and self.A.dtype == torch.float64 else max(least_rows, elements // n)
        for first in range(0, m, step):
            rows = slice(first, first + step)
            yield rows, self.A[rows].double()

    def times(self, x: Tensor) -> Tensor:
        parts = [block @ x for _, block in self.blocks(in_place=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def transposed_times(self, y: Tensor) -> Tensor:
        # On the CPU, blocks also keep each sum short.
        blocks = self.blocks(in_place=not self.A.is_cpu)
        terms = (cross(block, y[rows]) for rows, block in blocks)
        return functools.reduce(torch.add, terms)

    def exact_transposed_times(self, y: Tensor, column_sizes: Tensor) -> Tensor:
        """Aᵀ y with almost no rounding. `_leading_bits` explains how."""
        leading_y, rounder = _leading_bits(y, _rounder(lengths(y))), _rounder(column_sizes)
        trailing_y = y - leading_y
        exact, rest = y.new_zeros(2, len(rounder), y.shape[1]).unbind()
        for rows, block in self.blocks():
            part = _leading_bits(block, rounder)
            exact += cross(part, leading_y[rows])
            rest += cross(part, trailing_y[rows])
            rest -= cross(part.sub_(block), y[rows])
        return exact + rest

    def there_and_back(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        """The lengths of A x, and Aᵀ A x."""
        if in_float32:
            image = self.A @ x.float()
            return lengths(image.double()), cross(self.A, image).double()
        images, back = [], torch.zeros_like(x)
        for _, block in self.blocks(in_place=not self.A.is_cpu):
            images.append(block @ x)
            back += cross(block, images[-1])
        return lengths(images[0] if len(images) == 1 else torch.cat(images)), back


class Sparse:
    def __init__(self, A: Tensor) -> None:
        # PyTorch's products may assume sorted and distinct indices.
        entries = as_coo(A)
        self.A = entries.coalesce().to_sparse_csr()
        self.transposed = entries.t().coalesce().to_sparse_csr()

    def times(self, x: Tensor) -> Tensor:
        return self.A @ x

    def transposed_times(self, y: Tensor) -> Tensor:
        return self.transposed @ y

    def exact_transposed_times(self, y: Tensor, column_sizes: Tensor) -> Tensor:
        pattern, values = Pattern.of(self.transposed), self.transposed.values()
        leading_values = _leading_bits(values, _rounder(column_sizes)[pattern.line_of_entries()])
        leading, trailing = (
            csr_tensor(pattern.major, pattern.minor, each, tuple(self.transposed.shape))
            for each in (leading_values, values - leading_values)
        )
        leading_y = _leading_bits(y, _rounder(lengths(y)))
        return leading @ leading_y + (leading @ (y - leading_y) + trailing @ y)

    def there_and_back(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        image = self.A @ x
        return lengths(image), self.transposed @ image


def as_coo(A: Tensor) -> Tensor:
    """A sparse matrix as uncoalesced COO, in float64."""
    pattern = Pattern.of(A)
    indices = torch.stack([pattern.line_of_entries(), pattern.minor.long()])
    indices = indices.flip(0) if A.layout == torch.sparse_csc else indices
    return coo_tensor(indices, stored_values(A).detach().double(), tuple(A.shape), False)


def _cached_elements() -> int:
    return 2**16 * torch.get_num_threads()


def _rounder(column_lengths: Tensor) -> Tensor:
    """A number whose last bit is worth about 2⁻²⁴ of each length."""
    return 1.5 * 2**28 * power_of_two(column_lengths)


def _leading_bits(matrix: Tensor, rounder: Tensor) -> Tensor:
    """Rounds each column to whole multiples of its rounder's last bit.

    A dot product of two such columns is a sum of whole numbers, all below 2⁵³ by Cauchy-Schwarz. So
    it is exact in any order. Only products with the remainders are rounded, and those are small.
    """
    return (matrix + rounder).sub_(rounder)
