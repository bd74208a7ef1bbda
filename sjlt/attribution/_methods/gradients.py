"""A parameter's per-sample gradients, in the form that one operation leaves them.

Each form can be projected, or read at some entries, without being stored in full. `dense` gives
it as (samples, the parameter's shape). Unless the parameter is a matrix, its dimensions may be
flattened.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix
from sjlt._core.outer import can_project_outer
from sjlt._integers import ceil_div, round_up
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.projection import project_rows
from sjlt._sparse.sampled import sample
from sjlt.attribution._methods.sums import LayerSum, as_rows

# An embedding with this few rows, such as a relative position bias, is quicker as a product.
MAX_ONE_HOT_ROWS = 64
MAX_COMPARED = 2**24

# The costs that decide whether a product is formed, as measured on an H100 and an AMD EPYC.
FORMING_COST_PER_BYTE = 5  # up to float32, as float64 slows both ways alike
TERM_COST = 24  # for each of the k sums that a formed piece gives
TILE_COST = 128  # in entries, to start a tile
LINE_COST = 64  # in entries, for the CPU to start a row of the product
SAMPLES_AT_ONCE = 4  # on CUDA
MAX_STAGED_FEATURES = 12_288  # of all tokens, if the factors are to fit in shared memory
UNSTAGED_COST = 2


class Selection:
    """Sorted positions in a flattened parameter, which is seen as a matrix of this width."""

    def __init__(self, positions: Tensor, width: int) -> None:
        self.positions = positions
        self.rows, self.columns = positions // width, positions % width

    @functools.cached_property
    def compact(self) -> tuple[Tensor, Tensor, Pattern]:
        """The rows and columns that hold any position, and the pattern within them."""
        rows, major = self.rows.unique(return_inverse=True)
        columns, minor = self.columns.unique(return_inverse=True)
        return rows, columns, Pattern(False, major, minor, len(rows), len(columns)).compress()


def features(tensor: Tensor, indices: Tensor) -> Tensor:
    """For sorted and distinct indices."""
    return tensor if indices.shape[0] == tensor.shape[-1] else tensor[..., indices]


def split(tensor: Tensor, size: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Saves the host a call if one piece holds it all."""
    return (tensor,) if size >= tensor.shape[dim] else tensor.split(size, dim)


def _even_size(length: int, max_size: int) -> int:
    """Of the fewest pieces that make up the length, if they are about equal."""
    return ceil_div(length, ceil_div(length, max(1, max_size)))


class Dense(NamedTuple):
    values: Tensor  # (samples, the parameter's shape)

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        total.add_projection(matrix, self.values)

    def entries(self, selection: Selection) -> Tensor:
        return features(as_rows(self.values), selection.positions)

    def dense(self) -> Tensor:
        return self.values

    def of_samples(self, span: slice) -> "Dense":
        return Dense(self.values[span])


class Outer(NamedTuple):
    """Σ_t rows[:, t] ⊗ columns[:, t]"""

    rows: Tensor  # (samples, tokens, the parameter's height)
    columns: Tensor  # (samples, tokens, its width)

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        step = self._formed_height(total.max_bytes)
        pieces = ceil_div(self.rows.shape[2], step)
        if self._is_quicker_unformed(matrix, pieces) and can_project_outer(matrix, *self):
            total.add_outer(matrix, *self)
            return
        width = self.columns.shape[2]
        for number, rows in enumerate(split(self.rows, step, 2)):
            total.add_projection(matrix.shifted(number * step * width), rows.mT.bmm(self.columns))

    def entries(self, selection: Selection) -> Tensor:
        rows, columns, pattern = selection.compact
        return sample(pattern, features(self.rows, rows).mT, features(self.columns, columns).mT)

    def dense(self) -> Tensor:
        return self.rows.mT.bmm(self.columns)

    def of_samples(self, span: slice) -> "Outer":
        return Outer(self.rows[span], self.columns[span])

    def times(self, dim: int, matrix: Tensor, scale: float) -> "Outer":
        """With the factor of the parameter's dimension `dim` multiplied by the matrix."""
        product = self[dim] @ matrix.to(self[dim].dtype)
        product *= scale
        return Outer(self.rows, product) if dim else Outer(product, self.columns)

    def _formed_height(self, max_bytes: int) -> int:
        """How many of the product's rows are formed at once."""
        samples, _, width = self.columns.shape
        # Pieces may be as large as the factors, which the backward pass holds anyway.
        max_bytes = max(max_bytes, 2 * (self.rows.nbytes + self.columns.nbytes))
        height = self.rows.shape[2]
        step = _even_size(height, max_bytes // (samples * width * self.columns.element_size()))
        if step > 128:  # whole tiles for the matrix product
            return round_up(step, 128)
        if step > 8:  # or at least aligned views
            return round_up(step, 8)
        return step

    def _is_quicker_unformed(self, matrix: Matrix, pieces: int) -> bool:
        """Costs are for one entry of the product. The unit is the kernel's time for one token."""
        samples, tokens, height = self.rows.shape
        width = self.columns.shape[2]
        if self.rows.is_cuda:
            token_cost = round_up(samples, SAMPLES_AT_ONCE) / samples
            if tokens * (height + width) > MAX_STAGED_FEATURES:
                token_cost *= UNSTAGED_COST
        else:
            token_cost = 1 + LINE_COST / width
        unformed = matrix.c * (tokens + 1) * token_cost * (1 + TILE_COST * matrix.c / matrix.k)
        further_terms = (pieces - 1) * matrix.k / (height * width)
        forming = FORMING_COST_PER_BYTE * min(self.rows.element_size(), 4)
        return unformed < forming + TERM_COST * further_terms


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

    def of_samples(self, span: slice) -> "Lookup":
        return Lookup(self.ids[span], self.columns[span], self.height)


class BySamples(NamedTuple):
    """`form(x, delta)`, which takes so much memory that it gets only a few samples at a time."""

    x: Tensor
    delta: Tensor
    form: Callable[[Tensor, Tensor], Dense | Outer]
    samples: int  # at once
    formed: int  # whose gradients are formed at once

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        if self.x.is_cuda:  # a copy for each piece would slow the host down
            sketches = list(self._sketches(matrix))
            total.add(sketches[0] if len(sketches) == 1 else torch.cat(sketches))
            return
        result = self.x.new_empty(len(self.x), matrix.k, dtype=result_dtype(self.x, True))
        done = 0
        for sketch in self._sketches(matrix):
            result[done : done + len(sketch)] = sketch
            done += len(sketch)
            del sketch  # if it stayed, malloc could not reuse the product's memory beside it
        total.add(result)

    def entries(self, selection: Selection) -> Tensor:
        return torch.cat([part.entries(selection) for part in self._parts()])

    def dense(self) -> Tensor:
        return torch.cat([part.dense() for part in self._parts()])

    def of_samples(self, span: slice) -> "BySamples":
        return self._replace(x=self.x[span], delta=self.delta[span])

    def _parts(self) -> Iterator[Dense | Outer]:
        size = _even_size(len(self.x), self.samples)
        return map(self.form, split(self.x, size), split(self.delta, size))

    def _sketches(self, matrix: Matrix) -> Iterator[Tensor]:
        size = max(1, self.formed)
        for part in self._parts():
            samples = len(part[0])
            for first in range(0, samples, size):
                piece = part if size >= samples else part.of_samples(slice(first, first + size))
                yield matrix.project(as_rows(piece.dense()), 1, True)


class Blocks(NamedTuple):
    """An Outer for some of a stack of matrices, such as the experts of one layer."""

    rows: Tensor  # (for each matrix, samples × its tokens, the matrices' height)
    columns: Tensor
    tokens: dict[int, int]  # by the matrix's place in the stack
    matrices: int  # in the stack

    @property
    def samples(self) -> int:
        return len(self.rows) // sum(self.tokens.values())

    def parts(self) -> Iterator[tuple[int, Outer]]:
        samples = self.samples
        sizes = [samples * tokens for tokens in self.tokens.values()]
        blocks = zip(self.tokens, self.rows.split(sizes), self.columns.split(sizes), strict=True)
        for place, rows, columns in blocks:
            shape = samples, self.tokens[place], -1
            yield place, Outer(rows.reshape(shape), columns.reshape(shape))

    def project(self, matrix: Matrix, total: LayerSum) -> None:
        entries = self.rows.shape[1] * self.columns.shape[1]  # of one matrix
        for place, part in self.parts():
            part.project(matrix.shifted(place * entries), total)

    def entries(self, selection: Selection) -> Tensor:
        found = self.rows.new_zeros(self.samples, len(selection.positions))
        for place, part in self.parts():
            is_inside = selection.rows == place
            found = part.dense().flatten(1)[:, selection.columns].where(is_inside, found)
        return found

    def dense(self) -> Tensor:
        parts = {place: part.dense() for place, part in self.parts()}
        zeros = torch.zeros_like(next(iter(parts.values())))
        return torch.stack([parts.get(place, zeros) for place in range(self.matrices)], 1)

    def of_samples(self, span: slice) -> "Blocks":
        parts = [part.of_samples(span) for _, part in self.parts()]
        rows = torch.cat([part.rows.flatten(0, 1) for part in parts])
        columns = torch.cat([part.columns.flatten(0, 1) for part in parts])
        return self._replace(rows=rows, columns=columns)

    def times(self, dim: int, stack: Tensor, scale: float) -> "Blocks":
        """As for an Outer, with a matrix for each block."""
        factor = self.columns if dim else self.rows
        sizes = [self.samples * tokens for tokens in self.tokens.values()]
        blocks = zip(self.tokens, factor.split(sizes), strict=True)
        product = torch.cat([block @ stack[place].to(block.dtype) for place, block in blocks])
        product *= scale
        return self._replace(columns=product) if dim else self._replace(rows=product)


Gradient = Dense | Outer | Lookup | BySamples | Blocks
