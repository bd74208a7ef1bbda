"""A parameter's per-sample gradients, in the form that one operation leaves them.

Each form can be projected, or read at some entries, without being stored in full. `project` adds
`factor` times the projection to a sum. `dense` gives the gradients as (samples, the parameter's
shape). Unless the parameter is a matrix, its dimensions may be flattened.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix
from sjlt._core.tokens import SketchSum
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.projection import project_rows
from sjlt._sparse.sampled import sample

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
        rows, major = self.rows.unique(return_inverse=True)
        columns, minor = self.columns.unique(return_inverse=True)
        return rows, columns, Pattern(False, major, minor, len(rows), len(columns)).compress()


def features(tensor: Tensor, indices: Tensor) -> Tensor:
    """For sorted and distinct indices."""
    return tensor if indices.shape[0] == tensor.shape[-1] else tensor[..., indices]


def as_rows(values: Tensor) -> Tensor:
    return values if values.dim() == 2 else values.reshape(len(values), -1)


class Dense(NamedTuple):
    values: Tensor  # (samples, the parameter's shape)

    def project(self, matrix: Matrix, total: SketchSum, factor: float) -> None:
        total.add_projection(matrix, self.values, factor)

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

    def project(self, matrix: Matrix, total: SketchSum, factor: float) -> None:
        total.add_outer(matrix, self.rows, self.columns, factor, None)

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


class Lookup(NamedTuple):
    """The same, with one-hot rows."""

    ids: Tensor  # (samples, tokens)
    columns: Tensor
    height: int

    def project(self, matrix: Matrix, total: SketchSum, factor: float) -> None:
        if self.height <= MAX_ONE_HOT_ROWS:
            total.add_projection(matrix, self.dense(), factor)
            return
        samples, tokens, width = self.columns.shape
        device = self.ids.device
        positions = self.ids[..., None].long() * width + torch.arange(width, device=device)
        starts = torch.arange(samples + 1, device=device) * (tokens * width)
        pattern = Pattern(True, starts, positions.flatten(), samples, self.height * width)
        total.add(project_rows(pattern, self.columns.flatten(), matrix), factor)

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


class Convolved(NamedTuple):
    """That of a convolution's weight: the product of `delta` with the patches of `x`.

    Both are (samples, images of each, channels, positions...). The patches take so much memory that
    they are made for only a few samples at a time.
    """

    x: Tensor
    delta: Tensor
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # at the start
    dilation: tuple[int, ...]
    groups: int
    max_bytes: int  # of patches and gradients at once
    allows_tf32: bool

    def project(self, matrix: Matrix, total: SketchSum, factor: float) -> None:
        total.add_convolved(matrix, self, factor)

    def entries(self, selection: Selection) -> Tensor:
        return self._gathered(lambda part: part.entries(selection))

    def dense(self) -> Tensor:
        return self._gathered(lambda part: part.dense())

    def of_samples(self, span: slice) -> "Convolved":
        return self._replace(x=self.x[span], delta=self.delta[span])

    def _gathered(self, read: Callable[[Dense | Outer], Tensor]) -> Tensor:
        pieces: dict[int, Tensor] = {}  # by their first sample

        def add(first: int, part: Dense | Outer) -> None:
            values = read(part)
            if first in pieces:  # a large image comes in bands
                values = pieces[first].to(result_dtype(values, True)) + values
            pieces[first] = values

        native._read_parts(
            self,
            lambda first, rows, columns: add(first, Outer(rows, columns)),
            lambda first, values: add(first, Dense(values)),
        )
        return torch.cat(list(pieces.values()))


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

    def project(self, matrix: Matrix, total: SketchSum, factor: float) -> None:
        entries = self.rows.shape[1] * self.columns.shape[1]  # of one matrix
        for place, part in self.parts():
            part.project(matrix.shifted(place * entries), total, factor)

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


Gradient = Dense | Outer | Lookup | Convolved | Blocks
