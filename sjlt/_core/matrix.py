"""Either form of S, as the paths for every kind of input take it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend import operators as _operators
from sjlt._backend import plain as _plain


class Matrix(NamedTuple):
    """S from column `offset` on. Tables define it if there are any, then a spec, then the seed."""

    k: int
    c: int
    seed: int = 0
    spec: Tensor | None = None
    tables: tuple[Tensor, Tensor] | None = None
    offset: int = 0

    def shifted(self, columns: int) -> "Matrix":
        return Matrix(self.k, self.c, self.seed, self.spec, self.tables, self.offset + columns)

    def project(self, x: Tensor, dim: int, unrounded: bool) -> Tensor:
        """With `unrounded`, the sums of 16-bit input stay in float32."""
        if self.tables is not None:
            return _operators.project_tables(x, self.k, dim, *self.tables, self.offset, unrounded)
        return _operators.project(
            x, self.k, dim, self.c, self.seed, self.spec, self.offset, unrounded
        )

    def project_pieces(self, pieces: list[Tensor], starts: list[int]) -> Tensor:
        """The unrounded sum over (batch, ...) tensors, each flattened and put at its start."""
        if self.tables is not None:
            terms = (
                self.shifted(start).project(piece[..., None].flatten(1), 1, True)
                for piece, start in zip(pieces, starts, strict=True)
            )
            return sum(terms, next(terms))
        offsets = [self.offset + start for start in starts]
        return _operators.project_list(pieces, offsets, self.k, self.c, self.seed, self.spec)

    def entries(self, device: torch.device) -> _plain.Entries:
        if self.tables is not None:
            return _plain.table_entries(*self.tables, self.offset)
        seed = torch.full((), self.seed, device=device) if self.spec is None else self.spec[-1]
        return _plain.seeded_entries(seed, self.k, self.c, self.offset)
