"""A parameter's per-sample gradients, in the form that one call of a layer leaves them.

Each form can be projected whole, or read at some entries, without being stored in full.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend import operators as _operators
from sjlt._core.matrix import Matrix
from sjlt._sparse import projection as _sparse
from sjlt._sparse import sampled as _sampled
from sjlt._sparse.build import csr_tensor
from sjlt._sparse.pattern import Pattern

# A gradient is formed about this many elements at a time.
MAX_FORMED = 2**26


class Selection:
    """Sorted positions in a flattened parameter."""

    def __init__(self, positions: Tensor, shape: torch.Size) -> None:
        self.positions, self.shape = positions, shape

    @functools.cached_property
    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.positions // self.shape[1], self.positions % self.shape[1]

    @functools.cached_property
    def compact(self) -> tuple[Tensor, Tensor, Pattern]:
        """The rows and columns that hold any position, and the pattern within them."""
        (rows, lines), (columns, places) = (
            each.unique(return_inverse=True) for each in self.coordinates
        )
        return rows, columns, Pattern(False, lines, places, len(rows), len(columns)).compress()


def _features(tensor: Tensor, indices: Tensor) -> Tensor:
    """For sorted and distinct indices."""
    return tensor if len(indices) == tensor.shape[-1] else tensor[..., indices]


class Summed(NamedTuple):
    """Σ_t terms[:, t]"""

    terms: Tensor  # (batch, tokens, the parameter's size)

    def project(self, matrix: Matrix) -> Tensor:
        return matrix.project(_token_sums(self.terms), 1, True)

    def entries(self, selection: Selection) -> Tensor:
        return _token_sums(_features(self.terms, selection.positions))


def _token_sums(terms: Tensor) -> Tensor:
    return terms.sum(1, dtype=_operators.result_dtype(terms, True))


class Outer(NamedTuple):
    """Σ_t rows[:, t] ⊗ columns[:, t]"""

    rows: Tensor  # (batch, tokens, the parameter's height)
    columns: Tensor  # (batch, tokens, its width)
    dtype: torch.dtype  # that the layer computed in

    def project(self, matrix: Matrix) -> Tensor:
        batch, _, width = self.columns.shape
        columns = self.columns.to(self.dtype)
        step = max(1, MAX_FORMED // max(1, batch * width))
        terms = (
            matrix.shifted(first * width).project(
                (self.rows[..., first : first + step].to(self.dtype).mT @ columns).flatten(1),
                1,
                True,
            )
            for first in range(0, self.rows.shape[2], step)
        )
        return sum(terms, next(terms))

    def entries(self, selection: Selection) -> Tensor:
        rows, columns, pattern = selection.compact
        left, right = _features(self.rows, rows), _features(self.columns, columns)
        values = _sampled.sample(pattern, left.to(self.dtype).mT, right.to(self.dtype).mT)
        return values.to(_operators.result_dtype(values, True))


class Lookup(NamedTuple):
    """The same, with one-hot rows."""

    ids: Tensor  # (batch, tokens)
    columns: Tensor
    height: int

    def project(self, matrix: Matrix) -> Tensor:
        batch, tokens, width = self.columns.shape
        device = self.ids.device
        places = self.ids[..., None].long() * width + torch.arange(width, device=device)
        starts = torch.arange(batch + 1, device=device) * (tokens * width)
        shape = batch, self.height * width
        gradient = csr_tensor(starts, places.flatten(), self.columns.flatten(), shape)
        return _sparse.project_sparse(gradient, matrix, 1, to_csr=False, unrounded=True)

    def entries(self, selection: Selection) -> Tensor:
        step = max(1, MAX_FORMED // max(1, self.ids.numel()))
        parts = [
            _token_sums(self.columns[..., columns].where(self.ids[..., None] == rows, 0))
            for rows, columns in zip(
                *(each.split(step) for each in selection.coordinates), strict=True
            )
        ]
        return torch.cat(parts, 1)


Gradient = Summed | Outer | Lookup
