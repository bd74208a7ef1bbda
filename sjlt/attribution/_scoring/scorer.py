"""Scores blocks of queries against pieces of the training sketches.

float64 keeps the squares of small gradients, and neither TensorFloat-32 nor autocast touches it.
"""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.influence import Curvature, fit, numbers_in_curvatures
from sjlt.attribution._scoring.top import StreamingTopK
from sjlt.attribution._store import tables
from sjlt.attribution._store.pieces import Piece, one_if_zero
from sjlt.attribution._store.tables import (
    Table,
    by_layer,
    piece_size,
    row_count,
    side_by_side,
    values_of,
    width_of,
)

KINDS = ("dot", "cosine", "influence")
# Each block of queries takes one pass over the training sketches.
MAX_QUERIES = 2**12
MAX_QUERY_NUMBERS = 2**26
MAX_NAMED = 20  # rows in one warning

CurvatureCache = dict[
    tuple[str, ...], list[Curvature]
]  # the latest H, by the layers that it is for


class Scorer:
    def __init__(
        self,
        train: Table,
        kind: str,
        damping: float | None,
        curvature: Table,
        cache: CurvatureCache | None,  # where H stays for later calls
        device: torch.device,
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but is {kind!r}")
        if damping is not None and not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, or None, but is {damping}")
        self._train = train
        self._kind = kind
        self._device = device
        self._damping = None if damping is None else float(damping)
        self._curvature = curvature
        self._cache = cache
        # Made from the input, as the result is, so that both are batched under vmap.
        self._is_finite = train.like.new_ones(train.samples, dtype=torch.bool, device=device)

    def scores(self, queries: Table) -> Tensor:
        """A training sketch that is not finite scores −∞. Nothing here waits for the GPU."""
        result = self._empty(queries, queries.samples, self._train.samples)
        for block_rows, block in self._blocks(queries, top=0, checks_finite=False):
            size = piece_size(max(block.shape), self._device)
            quantizer = None
            prepared = None
            for columns, piece in self._pieces(size, None):
                if prepared is None or piece.quantizer is not quantizer:
                    quantizer = piece.quantizer
                    prepared = piece.prepared(block)
                tile = piece.products(prepared)
                if self._kind == "cosine":
                    tile /= one_if_zero(piece.norms)
                result[block_rows, columns] = tile.masked_fill_(~piece.norms.isfinite(), -math.inf)
        return result

    @torch.no_grad()
    def search(
        self, queries: Table, top: int, largest: bool, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        values = self._empty(queries, queries.samples, top)
        numbers = torch.empty_like(values, dtype=torch.int64)
        if top:
            for block_rows, block in self._blocks(queries, top, checks_finite=True):
                best = StreamingTopK(block if largest else -block, top, self._kind == "cosine")
                for _, piece in self._pieces(self._search_piece_size(len(block)), rows):
                    best.add(piece)
                values[block_rows], numbers[block_rows] = best.result()
                del best, block  # before the next block is made
        left_out = int((~self._is_finite).sum())
        found = row_count(self._train, rows) - left_out
        if rows is not None:
            numbers = rows.to(self._device)[numbers]
        if not largest:
            values = -values
        return values[:, :found], numbers[:, :found]

    def self_scores(self) -> Tensor:
        train = self._train
        device = self._device
        totals = train.like.new_zeros(train.samples, dtype=torch.float64, device=device)
        if self._kind == "influence" and train.samples:
            for layer, curvature in zip(train.widths, self._curvatures(), strict=True):
                solve = curvature.solver(self._damping, device)
                pieces = values_of(train.part([layer]), device)
                totals += torch.cat([(solve(rows) * rows).sum(1) for rows in pieces])
        else:
            for columns, piece in self._pieces(piece_size(width_of(train), device), None):
                norms = piece.norms
                totals[columns] = norms / one_if_zero(norms) if self._kind == "cosine" else norms**2
        self._is_finite = totals.isfinite()
        return totals.where(self._is_finite, -math.inf).to(_result_dtype(train))

    def report_left_out(self, outcome: str) -> None:
        rows = (~self._is_finite).nonzero()[:, 0]
        if not len(rows):
            return
        noun = "rows" if len(rows) > 1 else "row"
        named = ", ".join(map(str, rows[:MAX_NAMED].tolist()))
        if len(rows) > MAX_NAMED:
            named += f" and {len(rows) - MAX_NAMED} more"
        warnings.warn(
            f"a training sketch with a NaN or an infinity {outcome}: {noun} {named}", stacklevel=3
        )

    def _empty(self, table: Table, *shape: int) -> Tensor:
        return table.like.new_empty(shape, dtype=_result_dtype(table), device=self._device)

    def _search_piece_size(self, query_count: int) -> int:
        # A search leaves a piece packed, so it can have more rows.
        packed_width = width_of(self._train) * self._train.bits // 32
        return piece_size(max(packed_width, query_count), self._device, 2 * tables.MAX_ROWS)

    def _block_size(self, top: int) -> int:
        """The number of queries in a block, if each keeps `top` results."""
        budget = MAX_QUERY_NUMBERS
        if self._kind == "influence" and self._cache is None:
            # A second block would need every layer's H cached, so a larger block can save memory.
            cache_numbers = sum(numbers_in_curvatures(self._curvature))
            budget = max(budget, min(cache_numbers, 4 * budget))
        numbers_per_query = max(width_of(self._train), 32 * top)
        return max(1, min(MAX_QUERIES, budget // numbers_per_query))

    def _blocks(
        self, queries: Table, top: int, checks_finite: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        """Each block's place among the queries, and the block, ready for dot products with rows."""
        size = self._block_size(top)
        if self._cache is None and queries.samples > size:
            self._cache = {}  # so that H is fitted once for all blocks
        if not self._train.samples:
            return
        start = 0
        for piece in queries.pieces(size, self._device):
            block = piece.values()
            if checks_finite:
                _check_finite(block, start)
            block = _reordered(block, queries, list(self._train.widths))
            if self._kind == "cosine":
                block = block / one_if_zero(block.norm(dim=1, keepdim=True))
            elif self._kind == "influence":
                block = self._solved(block)
            yield slice(start, start + len(piece)), block
            start += len(piece)

    def _solved(self, block: Tensor) -> Tensor:
        layers = zip(self._curvatures(), by_layer(block, self._train), strict=True)
        solved = [
            curvature.solver(self._damping, self._device)(layer) for curvature, layer in layers
        ]
        return side_by_side(solved).contiguous()

    def _pieces(self, size: int, rows: Tensor | None) -> Iterator[tuple[slice, Piece]]:
        """Each with its place among the chosen rows. It notes which rows are finite."""
        numbers = None if rows is None else rows.to(self._device)
        start = 0
        for piece in self._train.pieces(size, self._device, rows):
            places = slice(start, start + len(piece))
            piece_rows = places if numbers is None else numbers[places]
            self._is_finite[piece_rows] = piece.norms.isfinite()
            yield places, piece
            start += len(piece)

    def _curvatures(self) -> Iterator[Curvature]:
        """In the order of the training sketches' layers."""
        layers = tuple(self._train.widths)
        table = self._curvature
        if self._cache is None and layers == tuple(table.widths):
            return fit(table, self._device)
        cache = {} if self._cache is None else self._cache
        if layers not in cache:
            cache.clear()
            on_cpu = (curvature.cpu() for curvature in fit(table, self._device))
            fitted = dict(zip(table.widths, on_cpu, strict=True))
            cache[layers] = [fitted[layer] for layer in layers]
        return iter(cache[layers])


def _result_dtype(table: Table) -> torch.dtype:
    return torch.promote_types(table.like.dtype, torch.float32)


def _check_finite(block: Tensor, first_row: int) -> None:
    faulty = (~block.sum(1).isfinite()).nonzero()
    if len(faulty):
        row = first_row + int(faulty[0])
        raise ValueError(f"queries must be finite, but row {row} holds a NaN or an infinity")


def _reordered(block: Tensor, table: Table, order: list[str]) -> Tensor:
    if list(table.widths) == order:
        return block
    layers = dict(zip(table.widths, by_layer(block, table), strict=True))
    return torch.cat([layers[name] for name in order], 1)
