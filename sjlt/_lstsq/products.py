"""Products with A in float64, whatever its dtype and layout."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt._lstsq.numerics import cached_elements, column_norms, power_of_two, transposed_product
from sjlt._sparse.build import coo_tensor, csr_tensor
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.torch_private import stored_values


class Dense:
    def __init__(self, A: Tensor) -> None:
        # A product would copy any other view, at every iteration.
        suits_blas = 1 in A.stride() and 0 not in A.stride()
        self.A = A if suits_blas else A.contiguous()

    def blocks(
        self, least_rows: int = 128, in_place: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Rows in float64: as many as stay in a CPU's cache, or keep a GPU busy.

        With `in_place` the caller reads them once and makes no copies, so there is no such limit.
        """
        m, n = self.A.shape
        if in_place and self.A.dtype == torch.float64:
            step = m
        else:
            elements = cached_elements() if self.A.is_cpu else 2**25
            step = max(least_rows, elements // n)
        for first in range(0, m, step):
            rows = slice(first, first + step)
            yield rows, self.A[rows].double()

    def times(self, x: Tensor) -> Tensor:
        return _concatenate([block @ x for _, block in self.blocks(in_place=True)])

    def transposed_times(self, y: Tensor) -> Tensor:
        # On the CPU, blocks also keep each sum short.
        blocks = self.blocks(in_place=not self.A.is_cpu)
        terms = (transposed_product(block, y[rows]) for rows, block in blocks)
        return functools.reduce(torch.add, terms)

    def exact_transposed_times(self, y: Tensor, norms_of_A: Tensor) -> Tensor:
        """Aᵀ y with almost no rounding. `_leading_bits` explains how."""
        leading_y = _leading_bits(y, _splitting_constant(column_norms(y)))
        trailing_y = y - leading_y
        constant = _splitting_constant(norms_of_A)
        exact, rest = y.new_zeros(2, len(norms_of_A), y.shape[1]).unbind()
        for rows, block in self.blocks():
            part = _leading_bits(block, constant)
            exact += transposed_product(part, leading_y[rows])
            rest += transposed_product(part, trailing_y[rows])
            part.sub_(block)  # now minus the trailing bits, in the same memory
            rest -= transposed_product(part, y[rows])
        return exact + rest

    def apply_normal_equations(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        """The column norms of A x, and Aᵀ A x."""
        if in_float32:
            image = self.A @ x.float()
            return column_norms(image.double()), transposed_product(self.A, image).double()
        images = []
        normal_product = torch.zeros_like(x)
        for _, block in self.blocks(in_place=not self.A.is_cpu):
            image = block @ x
            images.append(image)
            normal_product += transposed_product(block, image)
        return column_norms(_concatenate(images)), normal_product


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

    def exact_transposed_times(self, y: Tensor, norms_of_A: Tensor) -> Tensor:
        pattern = Pattern.of(self.transposed)
        values = self.transposed.values()
        shape = tuple(self.transposed.shape)
        constants = _splitting_constant(norms_of_A)[pattern.line_of_entries()]
        leading_values = _leading_bits(values, constants)
        leading = csr_tensor(pattern.major, pattern.minor, leading_values, shape)
        trailing = csr_tensor(pattern.major, pattern.minor, values - leading_values, shape)
        leading_y = _leading_bits(y, _splitting_constant(column_norms(y)))
        exact = leading @ leading_y
        rest = leading @ (y - leading_y) + trailing @ y
        return exact + rest

    def apply_normal_equations(self, x: Tensor, in_float32: bool) -> tuple[Tensor, Tensor]:
        image = self.A @ x
        return column_norms(image), self.transposed @ image


def as_coo(A: Tensor) -> Tensor:
    """A sparse matrix as uncoalesced COO, in float64."""
    pattern = Pattern.of(A)
    indices = torch.stack([pattern.line_of_entries(), pattern.minor.long()])
    if A.layout == torch.sparse_csc:
        indices = indices.flip(0)
    values = stored_values(A).detach().double()
    return coo_tensor(indices, values, tuple(A.shape), coalesced=False)


def _concatenate(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _splitting_constant(norms: Tensor) -> Tensor:
    """For each norm, a number whose last bit is worth about 2⁻²⁴ of it."""
    return 1.5 * 2**28 * power_of_two(norms)


def _leading_bits(matrix: Tensor, splitting_constant: Tensor) -> Tensor:
    """Rounds each column to whole multiples of the last bit of its splitting constant.

    A dot product of two such columns is a sum of whole numbers, all below 2⁵³ by Cauchy-Schwarz. So
    it is exact in any order. Only products with the remainders are rounded, and those are small.
    """
    return (matrix + splitting_constant).sub_(splitting_constant)
