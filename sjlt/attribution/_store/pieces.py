"""A piece: some rows of a table, on the device that scores them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt.attribution._store.products import norms_of, products, products_and_norms


class Queries:
    """A block of queries in float64, and the form in which the latest pieces wanted them."""

    def __init__(self, values: Tensor, may_round: bool = True) -> None:
        self.values = values
        self.may_round = may_round  # to fixed point, for packed rows
        self.prepared: Any = None


class Piece:
    """Rows of floating-point numbers. The results are in float64."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def values(self) -> Tensor:
        return self.data.double()

    def norms(self) -> Tensor:
        """Not finite for a row that holds a NaN or an infinity."""
        return norms_of(self.data)

    def noise(self) -> Tensor:
        """The squared norms of the errors that packing has added to the rows."""
        return self.data.new_zeros(len(self), dtype=torch.float64)

    def rounded_squares(self) -> Tensor:
        """About the squared norms of the parts that packing has rounded."""
        return self.noise()

    def outside_basis(self, vectors: Tensor) -> Tensor:
        """Their parts in the directions that the noise can take."""
        return vectors

    def keys(self) -> Tensor:
        """An int64 for each row, by which it is known again."""
        first = self.data.detach()[:, :2].float()
        # A single row counts as contiguous with any stride, so only a flat view is safe.
        return pad(first, (0, 2 - first.shape[1])).contiguous().flatten().view(torch.int64)

    def products_and_norms(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """The products are a new (queries, rows) tensor."""
        return products_and_norms(queries.values, self.data)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """weights @ rows"""
        return products(weights, self.data.T)
