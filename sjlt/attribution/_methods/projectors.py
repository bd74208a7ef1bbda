"""Projectors: each adds one parameter's gradients to a sketch. See docs/matrix-format.md."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt._core.grass import factgrass
from sjlt._core.matrix import Matrix
from sjlt._core.tokens import Side, SketchSum, finished, shrunk
from sjlt.attribution._methods.factors import Sides
from sjlt.attribution._methods.gradients import Dense, Gradient, Lookup, Outer, Selection, features


class Projector:
    """This one projects the whole gradient."""

    # The sizes that a matrix's two dimensions shrink to, for the methods that shrink them.
    shrunk_shape: tuple[int, ...] = ()

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    def add(self, gradient: Gradient, total: SketchSum, scale: float) -> None:
        gradient.project(self._matrix, total, scale)

    def shrink(self, factor: Tensor, dim: int) -> Tensor:
        """Shrinks a factor of the parameter's dimension `dim`. `add` takes it either way."""
        return factor

    def shrunk_lookup(self, gradient: Lookup) -> Lookup:
        return gradient

    def transpose(self, y: Tensor, entries: int, start: int = 0) -> Tensor:
        """Takes a (1, k) tensor back to these entries of the shrunk parameter. Not for masks."""
        return self._matrix.shifted(start).transpose(y, entries, 1)

    def unshrink(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The transpose of shrinking a parameter of this shape."""
        return values


class TwoSided(Projector):
    """`Side` says when the factors are applied."""

    def __init__(
        self, matrix: Matrix, parameter: Tensor, sides: list[Matrix], factors: Sides | None
    ) -> None:
        """`sides` project the two dimensions. One that keeps its size is left as it is."""
        super().__init__(matrix)
        self._sides = sides
        self._shape = parameter.shape
        self._device = parameter.device
        self.shrunk_shape = tuple(side.k for side in sides)
        self._kept_dims = [dim for dim in (0, 1) if parameter.shape[dim] == sides[dim].k]
        self._factors = factors
        self._sides_by_kind: dict[tuple[torch.device, torch.dtype], tuple[Side, Side]] = {}

    def add(self, gradient: Gradient, total: SketchSum, scale: float) -> None:
        if isinstance(gradient, Outer):
            rows, columns = gradient
            total.add_outer(self._matrix, rows, columns, scale, self._sides_like(rows))
            return
        if isinstance(gradient, Lookup):
            ids, columns, height = self.shrunk_lookup(gradient)
            if 0 in self._kept_dims:
                columns = self._times_factors_of_rows(columns, ids)
            gradient = Lookup(ids, finished(columns, self._sides_like(columns)[1]), height)
        else:
            values = self._times_factors(gradient.dense(), (0, 1))
            for dim, side in enumerate(self._sides, 1):
                if values.shape[dim] != side.k:
                    values = side.project(values, dim, True)
            gradient = Dense(values)
        gradient.project(self._matrix, total, scale)

    def shrink(self, factor: Tensor, dim: int) -> Tensor:
        return shrunk(factor, self._sides_like(factor)[dim])

    def shrunk_lookup(self, gradient: Lookup) -> Lookup:
        ids = gradient.ids
        columns = self.shrink(gradient.columns, 1)
        height = self.shrunk_shape[0]
        if gradient.height == height:
            return Lookup(ids, columns, height)
        rows, signs = (table.to(ids.device)[ids] for table in self._row_tables)
        return Lookup(rows[..., 0], self._times_factors_of_rows(columns * signs, ids), height)

    def transpose(self, y: Tensor, entries: int, start: int = 0) -> Tensor:
        """It takes the whole matrix."""
        values = super().transpose(y, entries, start).view(self.shrunk_shape)
        return self._times_factors(values, self._kept_dims).view(1, entries)

    def unshrink(self, values: Tensor, shape: torch.Size) -> Tensor:
        shrunk_dims = [dim for dim in (0, 1) if dim not in self._kept_dims]
        for dim in shrunk_dims:
            values = self._sides[dim].transpose(values, shape[dim], dim)
        return self._times_factors(values, shrunk_dims)

    def _times_factors(self, matrices: Tensor, dims: Iterable[int]) -> Tensor:
        for dim in dims if self._factors else ():
            factors = self._factors_like(matrices, dim)
            matrices = matrices * (factors if dim else factors[:, None])
        return matrices

    def _times_factors_of_rows(self, columns: Tensor, ids: Tensor) -> Tensor:
        return (
            columns * self._factors_like(columns, 0)[ids][..., None] if self._factors else columns
        )

    def _factors_like(self, tensor: Tensor, dim: int) -> Tensor:
        factors = self._sides_like(tensor)[dim].factors
        assert factors is not None
        return factors

    def _sides_like(self, tensor: Tensor) -> tuple[Side, Side]:
        kind = tensor.device, tensor.dtype
        if kind not in self._sides_by_kind:
            self._sides_by_kind[kind] = self._side(0, *kind), self._side(1, *kind)
        return self._sides_by_kind[kind]

    def _side(self, dim: int, device: torch.device, dtype: torch.dtype) -> Side:
        factors = self._factors[dim].to(device, dtype) if self._factors else None
        return Side(self._shape[dim], self._sides[dim].k, self._sides[dim].seed, factors)

    @functools.cached_property
    def _row_tables(self) -> tuple[Tensor, Tensor]:
        ids = torch.arange(self._shape[0], device=self._device)
        rows, signs = self._sides[0].entries(self._device)(ids)
        return rows, signs.to(torch.int8)


class Masked(Projector):
    """GraSS. The matrix starts at the first of the mask's entries that lie in this parameter."""

    def __init__(self, matrix: Matrix, selection: Selection, scale: float) -> None:
        super().__init__(matrix)
        self._selection = selection
        self._scale = scale

    def add(self, gradient: Gradient, total: SketchSum, scale: float) -> None:
        total.add_projection(self._matrix, gradient.entries(self._selection), self._scale * scale)


class FactoredWeight(Projector):
    """FactGraSS. The input mask may end with one index past the inputs, which is the bias's."""

    def __init__(
        self,
        matrix: Matrix,
        weight: Tensor,
        masks: tuple[Tensor, Tensor],  # of the outputs and the inputs
        transposed: bool,  # the weight is stored as (inputs, outputs)
        scale: float,
    ) -> None:
        super().__init__(matrix)
        self._transposed = transposed
        self._scale = scale
        self._shape = weight.shape
        # These lists have an item for each dimension of the weight, as it is stored.
        self._masks = [mask.to(weight.device) for mask in (masks[::-1] if transposed else masks)]
        self._kept = [
            mask[mask < size] for mask, size in zip(self._masks, weight.shape, strict=True)
        ]
        self._shrunk_masks = [torch.arange(len(mask), device=weight.device) for mask in self._masks]
        self.shrunk_shape = tuple(map(len, self._kept))

    def add(self, gradient: Gradient, total: SketchSum, scale: float) -> None:
        if isinstance(gradient, Dense):
            total.add_projection(self._matrix, self._masked(gradient.values), self._scale * scale)
            return
        if isinstance(gradient, Lookup):
            one_hot = gradient.ids[..., None] == self._kept[0]
            gradient = Outer(one_hot.to(gradient.columns.dtype), gradient.columns)
        assert isinstance(gradient, Outer)  # the other forms have more than two dimensions
        rows = gradient.rows, self._mask_for(gradient.rows, 0)
        columns = gradient.columns, self._mask_for(gradient.columns, 1)
        if self._transposed:
            sketches = factgrass(self._matrix, *columns, *rows)
        else:
            sketches = factgrass(self._matrix, *rows, *columns)
        total.add(sketches, self._scale * scale)

    def shrink(self, factor: Tensor, dim: int) -> Tensor:
        return features(factor, self._kept[dim])

    def _mask_for(self, factor: Tensor, dim: int) -> Tensor:
        is_shrunk = factor.shape[2] != self._shape[dim]
        return self._shrunk_masks[dim] if is_shrunk else self._masks[dim]

    def _masked(self, values: Tensor) -> Tensor:
        """(samples, kept outputs, kept inputs), with zeros in the place of a bias."""
        kept = values[:, self._kept[0][:, None], self._kept[1]]
        height, width = map(len, self._masks)
        kept = pad(kept, (0, width - kept.shape[2], 0, height - kept.shape[1]))
        return kept.mT if self._transposed else kept


class FactoredBias(Projector):
    """The last column of a FactGraSS block whose input mask keeps the bias."""

    def __init__(self, matrix: Matrix, output_mask: Tensor, width: int, scale: float) -> None:
        super().__init__(matrix)
        self._width = width
        self._scale = scale
        self._selection = Selection(output_mask, 1)

    def add(self, gradient: Gradient, total: SketchSum, scale: float) -> None:
        block = pad(gradient.entries(self._selection)[..., None], (self._width - 1, 0))
        total.add_projection(self._matrix, block, self._scale * scale)
