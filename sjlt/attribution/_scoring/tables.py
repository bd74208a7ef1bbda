"""Tables: sketches as rows, with their layers side by side, in memory or in a store."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from sjlt import _checks


class Table(Protocol):
    samples: int
    dtype: torch.dtype
    widths: dict[str, int]  # by layer, with "" for a whole model

    def rows(self, start: int, stop: int) -> Tensor: ...

    def pieces(self, rows: int, device: torch.device) -> Iterator[Tensor]:
        """All rows in order, in float64. A piece must not be changed, or kept beyond the next."""

    def part(self, layers: list[str]) -> "Table":
        """Of some layers that follow each other."""


class InMemory:
    def __init__(self, name: str, sketches: Tensor | Mapping[str, Tensor]) -> None:
        layers = sketches if isinstance(sketches, Mapping) else {"": sketches}
        if not layers:
            raise ValueError(f"{name} must hold at least one layer, but is empty")
        self._layers = list(layers.values())
        first = self._layers[0]
        for each in self._layers:
            _checks.dense_input(name, each, -1)
            if each.dim() != 2 or len(each) != len(first):
                raise ValueError(
                    f"{name} must be (samples, k), with as many samples in every layer, but is "
                    f"{list(each.shape)}"
                )
        self.samples, self.dtype, self.device = len(first), first.dtype, first.device
        self.widths = {layer: each.shape[1] for layer, each in layers.items()}

    def rows(self, start: int, stop: int) -> Tensor:
        parts = [each[start:stop].to(self.device) for each in self._layers]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def pieces(self, rows: int, device: torch.device) -> Iterator[Tensor]:
        for start in range(0, self.samples, rows):
            yield self.rows(start, start + rows).to(device).double()

    def part(self, layers: list[str]) -> "InMemory":
        by_name = dict(zip(self.widths, self._layers, strict=True))
        return InMemory("a part", {name: by_name[name] for name in layers})


def check_alike(queries: Table, train: Table) -> None:
    if differing := queries.widths.keys() ^ train.widths.keys():
        raise ValueError(
            "queries and train must both be whole, or both have the same layers, "
            f"but differ in {sorted(differing)}"
        )
    for layer, k in queries.widths.items():
        if k != train.widths[layer]:
            raise ValueError(
                "queries and train must be (queries, k) and (samples, k) in every layer, but are "
                f"{[queries.samples, k]} and {[train.samples, train.widths[layer]]}"
            )
