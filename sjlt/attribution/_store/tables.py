"""Tables: sketches as rows, with their layers side by side, in memory or in a store."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from sjlt import _checks
from sjlt.attribution._store.pieces import Piece

# Rows are read this many numbers at a time. On a GPU it is more, as each piece costs launches.
NUMBERS_PER_PIECE = 2**22
GPU_FACTOR = 8
MIN_ROWS_ON_CPU = 32  # with fewer, a product is bound by memory
MAX_ROWS = 2**13


class Table(Protocol):
    samples: int
    widths: dict[str, int]  # by layer, with "" for a whole model
    bits: int  # of a number, or 32 for any floating-point type
    like: Tensor  # has the rows' dtype and device. What is made from it is batched under vmap.

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        """Read-only pieces of at most `size` rows, in order. `rows` picks some, and must rise."""

    def part(self, layers: list[str]) -> "Table":
        """Of some layers, in the table's own order."""


class InMemory:
    bits = 32

    def __init__(self, name: str, sketches: Tensor | Mapping[str, Tensor]) -> None:
        layers = dict(sketches) if isinstance(sketches, Mapping) else {"": sketches}
        if not layers:
            raise ValueError(f"{name} must hold at least one layer, but is empty")
        first = next(iter(layers.values()))
        for layer in layers.values():
            _checks.dense_input(name, layer, -1)
            if layer.dim() != 2 or len(layer) != len(first):
                raise ValueError(
                    f"{name} must be (samples, k), with as many samples in every layer, but is "
                    f"{list(layer.shape)}"
                )
        self._layers = layers
        self.like = first
        self.samples = len(first)
        self.widths = {key: layer.shape[1] for key, layer in layers.items()}

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        count = row_count(self, rows)
        for start in range(0, count, size):
            chosen = slice(start, start + size) if rows is None else rows[start : start + size]
            layers = [layer[chosen].to(device) for layer in self._layers.values()]
            yield Piece(side_by_side(layers))

    def part(self, layers: list[str]) -> "InMemory":
        return InMemory("a part", {name: self._layers[name] for name in layers})


def row_count(table: Table, rows: Tensor | None) -> int:
    """The number of chosen rows. None chooses all."""
    return table.samples if rows is None else len(rows)


def width_of(table: Table) -> int:
    return max(1, sum(table.widths.values()))


def by_layer(rows: Tensor, table: Table) -> tuple[Tensor, ...]:
    return rows.split_with_sizes(list(table.widths.values()), 1)


def side_by_side(layers: list[Tensor]) -> Tensor:
    """It does not copy a single layer, as `torch.cat` would."""
    return layers[0] if len(layers) == 1 else torch.cat(layers, 1)


def piece_size(width: int, device: torch.device, max_rows: int | None = None) -> int:
    """The rows of a piece, if each has `width` numbers or gets as many scores."""
    size = min(max_rows or MAX_ROWS, GPU_FACTOR * NUMBERS_PER_PIECE // width)
    if device.type == "cpu":
        size = min(size, max(MIN_ROWS_ON_CPU, NUMBERS_PER_PIECE // width))
    if size < 8:
        return max(1, size)
    return size - size % 8


def values_of(table: Table, device: torch.device, rows: Tensor | None = None) -> Iterator[Tensor]:
    """The rows in float64, a piece at a time."""
    size = piece_size(width_of(table), device)
    return (piece.values() for piece in table.pieces(size, device, rows))


def matching(name: str, table: Table, other_name: str, other: Table) -> Table:
    """`table`, cut down to the layers that `other` has."""
    if missing := [layer for layer in other.widths if layer not in table.widths]:
        raise ValueError(
            f"{other_name} and {name} must both be whole, or {name} must have the same layers or "
            f"more, but it lacks {sorted(missing)}"
        )
    for layer, k in other.widths.items():
        if k != table.widths[layer]:
            raise ValueError(
                f"{other_name} and {name} must have the same k in every layer, but are "
                f"{[other.samples, k]} and {[table.samples, table.widths[layer]]}"
            )
    layers = [layer for layer in table.widths if layer in other.widths]
    return table if len(layers) == len(table.widths) else table.part(layers)
