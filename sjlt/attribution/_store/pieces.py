"""A piece: some rows of a table, on the device that scores them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

HALF_SCALE = 2.0**14  # a unit vector times this uses float16's whole range


class HalfColumns(NamedTuple):
    """Some columns of a piece in float16, for the tensor cores. Each row has a scale and a norm."""

    columns: Callable[[slice], Tensor]
    scales: Tensor
    norms: Tensor
    rounding: float  # the relative error of a row


class Piece:
    """Rows of floating-point numbers. The results are in float64."""

    quantizer: Any = None  # pieces with the same one take the same prepared queries
    _norms: Tensor | None = None  # before Python 3.12, torch.compile refuses a cached_property

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: Tensor | slice) -> "Piece":
        return Piece(self.data[rows])

    def values(self) -> Tensor:
        return self.data.double()

    @property
    def norms(self) -> Tensor:
        """Not finite for a row that holds a NaN or an infinity."""
        if self._norms is None:
            self._norms = torch.linalg.vector_norm(self.data, dim=1, dtype=torch.float64)
        return self._norms

    def prepared(self, queries: Tensor) -> list[Tensor]:
        """The queries in the form that the products take, with one part for each of `halves`."""
        return [queries]

    def products(self, queries: list[Tensor]) -> Tensor:
        return queries[0] @ self.values().T

    def paired_products(self, queries: list[Tensor]) -> Tensor:
        """The product of query i with row i, for each i. It may write over the queries."""
        return queries[0].mul_(self.data).sum(1)

    def halves(self) -> list[HalfColumns]:
        return [to_half(self.data, self.norms)]


def to_half(rows: Tensor, norms: Tensor) -> HalfColumns:
    scales = one_if_zero(norms) / HALF_SCALE
    rounded = torch.div(rows, scales[:, None], out=torch.empty_like(rows, dtype=torch.float16))
    return HalfColumns(lambda columns: rounded[:, columns], scales, norms, 2**-11)


def one_if_zero(norms: Tensor) -> Tensor:
    """Makes norms safe to divide by."""
    return norms.where(norms != 0, 1)
