"""A parameter's per-sample gradients, in the form that one operation leaves them.

Each form can be projected, or read at some entries, without being stored in full.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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


def split(tensor: Tensor, size: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Saves the host a call if one piece holds it all."""
    return (tensor,) if size >= tensor.shape[dim] else tensor.split(size, dim)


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
            rows = self.rows[..., first : first + step] if step < self.rows.shape[2] else self.rows
            total.add_projection(matrix.shifted(first * width), rows.mT.bmm(self.columns))

    def entries(self, selection: Selection) -> Tensor:
        rows, columns, pattern = selection.compact
        return sample(pattern, features(self.rows, rows).mT, features(self.columns, columns).mT)

    def dense(self) -> Tensor:
        return self.rows.mT.bmm(self.columns)


class Lookup(NamedTuple):
    """The same, with one-hot rows."""

    ids: Tensor  # (samples, tokens)
    columns: Tensor
    height: int

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        if self.height <= MAX_ONE_HOT_ROWS:
            return total.add_projection(matrix, self.dense())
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


class BySamples(NamedTuple):
    """`form(x, delta)`, which takes so much memory that it gets only a few samples at a time."""

    x: Tensor
    delta: Tensor
    form: Callable[[Tensor, Tensor], Dense | Outer]
    samples: int  # at once
    formed: int  # whose gradients are formed at once

    def _parts(self) -> Iterator[Any]:
        size = -(len(self.x) // (len(self.x) // -max(1, self.samples)))  # parts of one size
        return map(self.form, split(self.x, size), split(self.delta, size))

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        sketches = (
            matrix.project(as_rows(type(part)(*own).dense()), 1, True)
            for part in self._parts()
            for own in zip(*(split(each, max(1, self.formed)) for each in part), strict=True)
        )
        if self.x.is_cuda:  # a copy for each piece would slow the host down
            return total.add(torch.cat(kept) if (kept := list(sketches))[1:] else kept[0])
        result, done = self.x.new_empty(len(self.x), matrix.k, dtype=result_dtype(self.x, True)), 0
        for sketch in sketches:
            result[done : done + len(sketch)] = sketch
            done += len(sketch)
            del sketch  # if it stayed, malloc could not reuse the product's memory beside it
        total.add(result)

    def entries(self, selection: Selection) -> Tensor:
        return torch.cat([each.entries(selection) for each in self._parts()])

    def dense(self) -> Tensor:
        return torch.cat([each.dense() for each in self._parts()])


class Blocks(NamedTuple):
    """An Outer for some of a stack of matrices, such as the experts of one layer."""

    rows: Tensor  # (for each matrix, samples × its tokens, the matrices' height)
    columns: Tensor
    tokens: dict[int, int]  # by the matrix's place in the stack
    matrices: int  # in the stack

    def parts(self) -> Iterator[tuple[int, Outer]]:
        samples = len(self.rows) // sum(self.tokens.values())
        sizes = [samples * each for each in self.tokens.values()]
        for (place, tokens), *both in zip(
            self.tokens.items(), self.rows.split(sizes), self.columns.split(sizes), strict=True
        ):
            yield place, Outer(*(each.reshape(samples, tokens, -1) for each in both))

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        for place, part in self.parts():
            part.project(matrix.shifted(place * self.rows.shape[1] * self.columns.shape[1]), total)

    def entries(self, selection: Selection) -> Tensor:
        samples = len(self.rows) // sum(self.tokens.values())
        found = self.rows.new_zeros(samples, len(selection.positions))
        for place, part in self.parts():
            is_inside = selection.rows == place
            found = part.dense().flatten(1)[:, selection.columns].where(is_inside, found)
        return found

    def dense(self) -> Tensor:
        parts = {place: part.dense() for place, part in self.parts()}
        zeros = torch.zeros_like(next(iter(parts.values())))
        return torch.stack([parts.get(place, zeros) for place in range(self.matrices)], 1)


Gradient = Dense | Outer | Lookup | BySamples | Blocks
