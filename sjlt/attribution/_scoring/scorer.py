"""The scores of a block of queries against a piece of the training sketches: a tile.

float64 keeps the squares of small gradients, and neither TensorFloat-32 nor autocast touches it.
"""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.influence import Curvature, fit, numbers_in_curvatures
from sjlt.attribution._scoring.tables import Table, check_alike
from sjlt.attribution._scoring.top import GROUP

KINDS = ("dot", "cosine", "influence")
# A piece or a tile has this many times the numbers on a GPU, where each one costs launches.
GPU_FACTOR = 8
MAX_ROWS = 2**13
# Each block of queries takes one pass over the training sketches.
MAX_QUERIES, MAX_QUERY_NUMBERS = 2**12, 2**25
MAX_NAMED = 20


class Scorer:
    def __init__(
        self,
        queries: Table,
        train: Table,
        kind: str,
        damping: float,
        device: torch.device,
        numbers: int,  # in a piece or a tile on the CPU
        kept: list[Curvature] | None,  # where H stays for later calls, and is empty until fitted
        top: int = 0,  # the results that are kept for each query meanwhile
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but is {kind!r}")
        if not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, but is {damping}")
        check_alike(queries, train)
        self._queries, self._train, self._device = queries, train, device
        self._kind, self._damping = kind, float(damping)
        self._numbers, room = numbers, MAX_QUERY_NUMBERS
        if kind == "influence" and kept is None:  # a second block would have to keep every H
            room = max(room, sum(numbers_in_curvatures(train)))
        fitting = room // max(_width(train), 8 * top)
        self._block = max(1, min(queries.samples, MAX_QUERIES, fitting))
        self._kept = [] if kept is None and queries.samples > self._block else kept
        # Made from the input, as the result is, so that both are batched under vmap.
        self._is_finite = train.rows(0, 0).new_ones(train.samples, dtype=torch.bool, device=device)

    def empty(self, columns: int | None = None) -> Tensor:
        """For the scores of every query, by default with a column for each training sample."""
        shape = self._queries.samples, self._train.samples if columns is None else columns
        dtype = torch.promote_types(self._queries.dtype, torch.float32)
        return self._queries.rows(0, 0).new_empty(shape, dtype=dtype, device=self._device)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The queries as the training sketches come: in float64, with the layers in that order."""
        queries, order = self._queries, list(self._train.widths)
        for start in range(0, queries.samples if self._train.samples else 0, self._block):
            stop = min(start + self._block, queries.samples)
            block = queries.rows(start, stop).to(self._device).double()
            if list(queries.widths) != order:
                layers = dict(zip(queries.widths, _by_layer(block, queries), strict=True))
                block = torch.cat([layers[name] for name in order], 1)
            yield slice(start, stop), block

    def tiles(self, block: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A training sketch that is not finite scores −∞. Nothing here waits for the GPU."""
        is_cosine = self._kind == "cosine"
        if is_cosine:
            block = block / _or_one(block.norm(dim=1, keepdim=True))
        elif self._kind == "influence":
            layers = zip(self._curvatures(), _by_layer(block, self._train), strict=True)
            block = torch.cat([each.solve(own, self._damping) for each, own in layers], 1)
        columns = slice(0)
        for piece in self._pieces(self._train):
            columns = slice(columns.stop, columns.stop + len(piece))
            sizes = piece.norm(dim=1) if is_cosine else piece.sum(1)
            self._is_finite[columns] = is_finite = sizes.isfinite()
            tile = block @ piece.T
            if is_cosine:
                tile /= _or_one(sizes)
            yield columns, tile.masked_fill_(~is_finite, -math.inf)

    def report_left_out(self, outcome: str, stacklevel: int) -> int:
        """Warns of the training sketches that are not finite, and returns their number."""
        rows = (~self._is_finite).nonzero()[:, 0]
        if len(rows):
            named = ", ".join(map(str, rows[:MAX_NAMED].tolist()))
            rest = f" and {len(rows) - MAX_NAMED} more" if len(rows) > MAX_NAMED else ""
            warnings.warn(
                f"a training sketch with a NaN or an infinity {outcome}: "
                f"{'rows' if len(rows) > 1 else 'row'} {named}{rest}",
                stacklevel=stacklevel + 1,
            )
        return len(rows)

    def _pieces(self, table: Table) -> Iterator[Tensor]:
        rows = min(MAX_ROWS, GPU_FACTOR * self._numbers // max(_width(table), self._block))
        if self._device.type == "cpu":  # with too few rows, a product waits for memory
            rows = min(rows, max(GROUP, self._numbers // max(_width(table), self._block)))
        return table.pieces(rows - rows % GROUP or max(1, rows), self._device)

    def _curvatures(self) -> Iterator[Curvature]:
        fitted = fit(self._train, self._pieces)
        if self._kept is None:
            return fitted
        if not self._kept:
            self._kept[:] = [each.cpu() for each in fitted]
        return iter(self._kept)


def _width(table: Table) -> int:
    return max(1, sum(table.widths.values()))


def _by_layer(rows: Tensor, table: Table) -> tuple[Tensor, ...]:
    return rows.split_with_sizes(list(table.widths.values()), 1)


def _or_one(norms: Tensor) -> Tensor:
    return norms.where(norms != 0, 1)
