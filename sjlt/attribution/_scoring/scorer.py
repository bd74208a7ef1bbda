"""Scores blocks of queries against pieces of the training sketches.

float64 keeps the squares of small gradients, and neither TensorFloat-32 nor autocast touches it.
"""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.influence import Curvature, fit, numbers_in_curvatures
from sjlt.attribution._scoring.top import Top
from sjlt.attribution._store import tables
from sjlt.attribution._store.pieces import Piece, or_one
from sjlt.attribution._store.tables import Table, by_layer, piece_size, values_of, width_of

KINDS = ("dot", "cosine", "influence")
# Each block of queries takes one pass over the training sketches.
MAX_QUERIES, MAX_QUERY_NUMBERS = 2**12, 2**26
MAX_NAMED = 20

Kept = dict[tuple[str, ...], list[Curvature]]  # the latest H, by the layers that it is for


class Scorer:
    def __init__(
        self,
        train: Table,
        kind: str,
        damping: float | None,
        curvature: Table,
        kept: Kept | None,  # where H stays for later calls
        device: torch.device,
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but is {kind!r}")
        if damping is not None and not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, or None, but is {damping}")
        self._train, self._kind, self._device = train, kind, device
        self._damping = None if damping is None else float(damping)
        self._curvature, self._kept = curvature, kept
        # Made from the input, as the result is, so that both are batched under vmap.
        self._is_finite = train.like.new_ones(train.samples, dtype=torch.bool, device=device)

    def scores(self, queries: Table) -> Tensor:
        """A training sketch that is not finite scores −∞. Nothing here waits for the GPU."""
        result = self._empty(queries, queries.samples, self._train.samples)
        for own, block in self._blocks(queries, 0, checks=False):
            size, space = piece_size(max(block.shape), self._device), self
            for columns, piece in self._pieces(size, None):
                if piece.space is not space:
                    space, prepared = piece.space, piece.prepared(block)
                tile = piece.products(prepared)
                if self._kind == "cosine":
                    tile /= or_one(piece.norms)
                result[own, columns] = tile.masked_fill_(~piece.norms.isfinite(), -math.inf)
        return result

    @torch.no_grad()
    def search(
        self, queries: Table, top: int, largest: bool, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        values = self._empty(queries, queries.samples, top)
        places = torch.empty_like(values, dtype=torch.int64)
        for own, block in self._blocks(queries, top, checks=True) if top else ():
            best = Top(block if largest else -block, top, self._kind == "cosine")
            # A piece stays packed, so that it can have more rows.
            width = max(width_of(self._train) * self._train.bits // 32, len(block))
            for _, piece in self._pieces(
                piece_size(width, self._device, 2 * tables.MAX_ROWS), rows
            ):
                best.add(piece)
            values[own], places[own] = best.result()
            del best, block
        found = (self._train.samples if rows is None else len(rows)) - int((~self._is_finite).sum())
        places = places if rows is None else rows.to(self._device)[places]
        return (values if largest else -values)[:, :found], places[:, :found]

    def self_scores(self) -> Tensor:
        train, device = self._train, self._device
        totals = train.like.new_zeros(train.samples, dtype=torch.float64, device=device)
        if self._kind == "influence" and train.samples:
            for layer, curvature in zip(train.widths, self._curvatures(), strict=True):
                solve, part = curvature.solver(self._damping, device), train.part([layer])
                totals += torch.cat([(solve(x) * x).sum(1) for x in values_of(part, device)])
        else:
            for columns, piece in self._pieces(piece_size(width_of(train), device), None):
                norms = piece.norms
                totals[columns] = norms / or_one(norms) if self._kind == "cosine" else norms**2
        self._is_finite = totals.isfinite()
        return totals.where(self._is_finite, -math.inf).to(self._empty(train).dtype)

    def report_left_out(self, outcome: str) -> None:
        rows = (~self._is_finite).nonzero()[:, 0]
        if len(rows):
            named = ", ".join(map(str, rows[:MAX_NAMED].tolist()))
            rest = f" and {len(rows) - MAX_NAMED} more" if len(rows) > MAX_NAMED else ""
            warnings.warn(
                f"a training sketch with a NaN or an infinity {outcome}: "
                f"{'rows' if len(rows) > 1 else 'row'} {named}{rest}",
                stacklevel=3,
            )

    def _empty(self, table: Table, *shape: int) -> Tensor:
        dtype = torch.promote_types(table.like.dtype, torch.float32)
        return table.like.new_empty(shape, dtype=dtype, device=self._device)

    def _blocks(self, queries: Table, top: int, checks: bool) -> Iterator[tuple[slice, Tensor]]:
        """The queries, ready for a dot product with each row. Each keeps `top` results."""
        room, order = MAX_QUERY_NUMBERS, list(self._train.widths)
        if self._kind == "influence" and self._kept is None:  # a second block would keep every H
            room = max(room, min(sum(numbers_in_curvatures(self._curvature)), 4 * room))
        size = max(1, min(MAX_QUERIES, room // max(width_of(self._train), 32 * top)))
        self._kept = {} if self._kept is None and queries.samples > size else self._kept
        own = slice(0)
        for piece in queries.pieces(size, self._device) if self._train.samples else ():
            own, block = slice(own.stop, own.stop + len(piece)), piece.values()
            if checks and len(faulty := (~block.sum(1).isfinite()).nonzero()):
                raise ValueError(
                    f"queries must be finite, but row {own.start + int(faulty[0])} holds a NaN or "
                    "an infinity"
                )
            block = _reordered(block, queries, order)
            if self._kind == "cosine":
                block = block / or_one(block.norm(dim=1, keepdim=True))
            elif self._kind == "influence":
                block = self._solved(block)
            yield own, block

    def _solved(self, block: Tensor) -> Tensor:
        layers = zip(self._curvatures(), by_layer(block, self._train), strict=True)
        parts = [each.solver(self._damping, self._device)(own) for each, own in layers]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).contiguous()

    def _pieces(self, size: int, rows: Tensor | None) -> Iterator[tuple[slice, Piece]]:
        places, numbers = slice(0), None if rows is None else rows.to(self._device)
        for piece in self._train.pieces(size, self._device, rows):
            places = slice(places.stop, places.stop + len(piece))
            self._is_finite[places if numbers is None else numbers[places]] = piece.norms.isfinite()
            yield places, piece

    def _curvatures(self) -> Iterator[Curvature]:
        """In the order of the training sketches' layers."""
        layers, table = tuple(self._train.widths), self._curvature
        if self._kept is None and layers == tuple(table.widths):
            return fit(table, self._device)
        kept = {} if self._kept is None else self._kept
        if layers not in kept:
            kept.clear()
            fitted = dict(
                zip(table.widths, (x.cpu() for x in fit(table, self._device)), strict=True)
            )
            kept[layers] = [fitted[layer] for layer in layers]
        return iter(kept[layers])


def _reordered(block: Tensor, table: Table, order: list[str]) -> Tensor:
    if list(table.widths) == order:
        return block
    layers = dict(zip(table.widths, by_layer(block, table), strict=True))
    return torch.cat([layers[name] for name in order], 1)
