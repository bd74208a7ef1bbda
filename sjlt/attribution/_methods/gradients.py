"""A parameter's per-sample gradients, in the form that one operation leaves them.

Each form can be projected, or read at some entries, without being stored in full.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.projection import project_rows
from sjlt._sparse.sampled import sample
from sjlt.attribution._methods.sums import LayerSum, as_rows

# An embedding with this few rows, such as a relative position bias, is quicker as a product.
MAX_ONE_HOT_ROWS = 64
MAX_COMPARED = 2**24


class Selection:
    """Sorted positions in a flattened parameter, which is seen as a matrix of this width."""

    def __init__(self, positions: Tensor, width: int) -> None:
        self.positions = positions
        self.rows, self.columns = positions // width, positions % width

    @functools.cached_property
    def compact(self) -> tuple[Tensor, Tensor, Pattern]:
        """The rows and columns that hold any position, and the pattern within them."""
        (rows, major), (columns, minor) = (
            each.unique(return_inverse=True) for each in (self.rows, self.columns)
        )
        return rows, columns, Pattern(False, major, minor, len(rows), len(columns)).compress()


def features(tensor: Tensor, indices: Tensor) -> Tensor:
    """For sorted and distinct indices."""
    return tensor if indices.shape[0] == tensor.shape[-1] else tensor[..., indices]


class Dense(NamedTuple):
    values: Tensor  # (samples, the parameter's shape)

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        total.add_projection(matrix, self.values)

    def entries(self, selection: Selection) -> Tensor:
        return features(as_rows(self.values), selection.positions)

    def dense(self) -> Tensor:
        return self.values


class Outer(NamedTuple):
    """Σ_t rows[:, t] ⊗ columns[:, t]"""

    rows: Tensor  # (samples, tokens, the parameter's height)
    columns: Tensor  # (samples, tokens, its width)

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        samples, _, width = self.columns.shape
        # Pieces may be as large as the factors, which the backward pass holds anyway.
        max_bytes = max(total.max_bytes, 2 * (self.rows.nbytes + self.columns.nbytes))
        fitting = max(1, max_bytes // (samples * width * self.columns.element_size()))
        step = -(self.rows.shape[2] // (self.rows.shape[2] // -fitting))  # pieces of one size
        if step > 8:  # aligned views for the matrix product, and whole tiles if there is room
            step += -step % (128 if step > 128 else 8)
        for first in range(0, self.rows.shape[2], step):
            rows = self.rows[..., first : first + step]
            total.add_projection(matrix.shifted(first * width), rows.mT @ self.columns)

    def entries(self, selection: Selection) -> Tensor:
        rows, columns, pattern = selection.compact
        return sample(pattern, features(self.rows, rows).mT, features(self.columns, columns).mT)

    def dense(self) -> Tensor:
        return self.rows.mT @ self.columns


class Lookup(NamedTuple):
    """The same, with one-hot rows."""

    ids: Tensor  # (samples, tokens)
    columns: Tensor
    height: int

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        if self.height <= MAX_ONE_HOT_ROWS:
            total.add_projection(matrix, self.dense())
            return
        samples, tokens, width = self.columns.shape
        device = self.ids.device
        positions = self.ids[..., None].long() * width + torch.arange(width, device=device)
        starts = torch.arange(samples + 1, device=device) * (tokens * width)
        pattern = Pattern(True, starts, positions.flatten(), samples, self.height * width)
        total.add(project_rows(pattern, self.columns.flatten(), matrix))

    def entries(self, selection: Selection) -> Tensor:
        step = max(1, MAX_COMPARED // self.ids.numel())
        dtype = result_dtype(self.columns, True)
        pieces = zip(selection.rows.split(step), selection.columns.split(step), strict=True)
        sums = [
            self.columns[..., columns].where(self.ids[..., None] == rows, 0).sum(1, dtype=dtype)
            for rows, columns in pieces
        ]
        return torch.cat(sums, 1)

    def dense(self) -> Tensor:
        samples, _, width = self.columns.shape
        if self.height > MAX_ONE_HOT_ROWS:
            zeros = self.columns.new_zeros(samples, self.height, width)
            index = self.ids[..., None].long().expand_as(self.columns)
            return zeros.scatter_add_(1, index, self.columns)
        ids = self.ids[0] if self.ids.stride(0) == 0 else self.ids  # shared ids need one product
        one_hot = ids[..., None] == torch.arange(self.height, device=ids.device)
        return (self.columns.mT @ one_hot.to(self.columns.dtype)).mT.contiguous()


Gradient = Dense | Outer | Lookup
