"""The matrix S, in either of its two forms: a seed or tables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import plain
from sjlt._backend.operators import project_list, route, write_tables


class Matrix(NamedTuple):
    """S from column `offset` on, with k rows and c entries in each column.

    `tables` define it if there are any, else the last number in `seed_tensor`, else `seed`. Inputs
    move to the device of `seed_tensor`. Without one, they are projected where they are.
    """

    k: int
    c: int
    seed: int = 0  # as an int64
    # A module's seed. Kernels read it on its device, so no copy can go stale or be compiled in.
    seed_tensor: Tensor | None = None
    tables: tuple[Tensor, Tensor] | None = None
    offset: int = 0

    def shifted(self, columns: int) -> "Matrix":
        k, c, seed, seed_tensor, tables, offset = self
        return Matrix(k, c, seed, seed_tensor, tables, offset + columns)

    @property
    def device(self) -> torch.device | None:
        return None if self.seed_tensor is None else self.seed_tensor.device

    def project(self, x: Tensor, dim: int, unrounded: bool) -> Tensor:
        """S x. With `unrounded`, the sums of 16-bit input stay in float32."""
        k, c, seed, seed_tensor, tables, offset = self
        if seed_tensor is not None and x.device != seed_tensor.device:
            x = x.to(seed_tensor.device)
        if tables is None:
            return route(x).project(x, k, dim, c, seed, seed_tensor, offset, unrounded)
        return route(x).project_tables(x, k, dim, *tables, offset, unrounded)

    def transpose(self, y: Tensor, d: int, dim: int) -> Tensor:
        """Sᵀ y, for d columns."""
        _, c, seed, seed_tensor, tables, offset = self
        if seed_tensor is not None and y.device != seed_tensor.device:
            y = y.to(seed_tensor.device)
        if tables is None:
            return route(y).transpose(y, d, dim, c, seed, seed_tensor, offset, False)
        return route(y).transpose_tables(y, d, dim, *tables, offset, False)

    def project_pieces(self, pieces: list[Tensor], starts: list[int], unrounded: bool) -> Tensor:
        """The sum over (batch, ...) tensors, each flattened and put at its start."""
        k, c, seed, seed_tensor, tables, offset = self
        if seed_tensor is not None:
            device = seed_tensor.device
            pieces = [piece if piece.device == device else piece.to(device) for piece in pieces]
        offsets = [offset + start for start in starts]
        indices, signs = tables or (None, None)
        return project_list(pieces, offsets, k, c, seed, seed_tensor, indices, signs, unrounded)

    def entries(self, device: torch.device) -> plain.Entries:
        """A function from columns to their rows and signs."""
        k, c, seed, seed_tensor, tables, offset = self
        if tables is None:
            return plain.seeded_entries(k, c, seed, seed_tensor, offset, device)
        return plain.table_entries(k, *tables, offset)

    def as_tables(self, d: int) -> tuple[Tensor, Tensor]:
        """The rows and signs, each (d, c), of a module's whole matrix."""
        if self.tables is None:
            return write_tables(self.seed_tensor, d, self.k, self.c)
        rows, signs = self.tables
        _checks.table_rows(rows, self.k)
        return rows.long(), signs

    def save_for_backward(self, ctx: Any, *others: Tensor) -> None:
        """Until the backward pass the tables and `others` must not change. The seed tensor may."""
        indices, signs = (None, None) if self.tables is None else self.tables
        ctx.save_for_backward(indices, signs, *others)
        seed_copy = None if self.seed_tensor is None else self.seed_tensor.clone()
        ctx.matrix = self._replace(seed_tensor=seed_copy, tables=None)

    @staticmethod
    def saved_in(ctx: Any) -> tuple["Matrix", list[Tensor]]:
        """The matrix and the other tensors that `save_for_backward` was given."""
        indices, signs, *others = ctx.saved_tensors
        tables = None if indices is None else (indices, signs)
        return ctx.matrix._replace(tables=tables), others


# A module's usual calls skip Matrix, since making one would add a tenth to a small call's time.
def project_seeded(x: Tensor, k: int, dim: int, c: int, seed_tensor: Tensor) -> Tensor:
    if x.device != seed_tensor.device:
        x = x.to(seed_tensor.device)
    return route(x).project(x, k, dim, c, 0, seed_tensor, 0, False)


def transpose_seeded(y: Tensor, d: int, dim: int, c: int, seed_tensor: Tensor) -> Tensor:
    if y.device != seed_tensor.device:
        y = y.to(seed_tensor.device)
    return route(y).transpose(y, d, dim, c, 0, seed_tensor, 0, False)
