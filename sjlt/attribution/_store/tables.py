"""Tables: sketches as rows, with their layers side by side, in memory or in a store."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from sjlt import _checks
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.products import (
    GPU_FACTOR,
    MIN_ROWS_AT_ONCE,
    numbers_at_once,
    side_by_side,
)

MAX_ROWS = 2**13  # of a piece in float64
# Of a piece that is read from files or copied. A few are in flight at once.
COPIED_BYTES_ON_CPU = 2**24
COPIED_BYTES_ON_GPU = 2**27


Kind = TypeVar("Kind", bound="Layered")


class Layered(Protocol):
    samples: int
    widths: dict[str, int]  # by layer, with "" for a whole model

    def part(self: Kind, layers: list[str]) -> Kind:
        """Of some layers, in its own order."""


class Table(Layered, Protocol):
    like: Tensor  # has the rows' dtype and device. What is made from it is batched under vmap.
    row_bytes: int  # of all layers, as they are stored
    is_packed: bool
    folder_ids: frozenset[str]  # empty unless it is a store

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        """Read-only pieces of at most `size` rows, in order. `rows` picks some, and must rise."""

    def max_piece_rows(self, device: torch.device, is_consecutive: bool) -> int:
        """The most rows to ask for at once. There is no limit if a piece takes no new memory."""


class InMemory:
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
        self.is_packed = False
        self.folder_ids: frozenset[str] = frozenset()
        self.samples = len(first)
        self.widths = {key: layer.shape[1] for key, layer in layers.items()}
        self.row_bytes = width_of(self) * first.element_size()

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        for start in range(0, row_count(self, rows), size):
            chosen: slice | Tensor = slice(start, start + size)
            if rows is not None:
                chosen = as_index(rows[chosen])
            layers = [layer[chosen].to(device) for layer in self._layers.values()]
            yield Piece(side_by_side(layers))

    def max_piece_rows(self, device: torch.device, is_consecutive: bool) -> int:
        if is_consecutive and len(self._layers) == 1 and self.like.device == device:
            return self.samples
        return copied_rows(self.row_bytes, device)

    def part(self, layers: list[str]) -> "InMemory":
        return InMemory("a part", {name: self._layers[name] for name in layers})


def row_count(table: Table, rows: Tensor | None) -> int:
    """The number of chosen rows. None chooses all."""
    return table.samples if rows is None else len(rows)


def are_consecutive(rows: Tensor | None) -> bool:
    """Of chosen rows, which must rise."""
    return rows is None or not len(rows) or int(rows[-1] - rows[0]) + 1 == len(rows)


def as_index(rows: Tensor) -> slice | Tensor:
    """A slice if they are consecutive, as that copies nothing. There must be at least one."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if are_consecutive(rows) else rows


def width_of(table: Table) -> int:
    return max(1, sum(table.widths.values()))


def by_layer(rows: Tensor, table: Table) -> tuple[Tensor, ...]:
    return rows.split_with_sizes(list(table.widths.values()), 1)


def copied_rows(row_bytes: int, device: torch.device) -> int:
    limit = COPIED_BYTES_ON_CPU if device.type == "cpu" else COPIED_BYTES_ON_GPU
    return max(1, limit // row_bytes)


def piece_size(width: int, device: torch.device) -> int:
    """The rows of a piece in float64, if each has `width` numbers."""
    size = min(MAX_ROWS, numbers_at_once(device) // width)
    if device.type == "cpu":
        size = max(size, min(MIN_ROWS_AT_ONCE, GPU_FACTOR * numbers_at_once(device) // width))
    if size < 8:
        return max(1, size)
    return size - size % 8


def values_of(table: Table, device: torch.device, rows: Tensor | None = None) -> Iterator[Tensor]:
    """The rows in float64, a piece at a time."""
    size = piece_size(width_of(table), device)
    return (piece.values() for piece in table.pieces(size, device, rows))


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """As `torch.cat`, for `count` rows in all.

    It keeps no part. Small ones that lie between large freed blocks keep a CPU's allocator from
    using those again.
    """
    result = None
    start = 0
    for part in parts:
        if result is None:
            result = part.new_empty(count, *part.shape[1:])
        result[start : start + len(part)] = part
        start += len(part)
    assert result is not None and start == count
    return result


def matching(name: str, table: Kind, other_name: str, other: Table) -> Kind:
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
