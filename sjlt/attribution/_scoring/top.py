"""The highest scores of each query, from tiles that come in the order of their rows."""

from collections.abc import Iterable

import torch
from torch import Tensor

GROUP = 32

Best = tuple[Tensor, Tensor]  # (queries, n) scores, and their rows


def highest(tiles: Iterable[tuple[slice, Tensor]], top: int) -> Best:
    """In falling order. Equal scores stay in the order of their rows, as every sort is stable."""
    held: list[Best] = []
    count = 0
    for columns, tile in tiles:
        values, positions = _candidates(tile, top)
        held.append((values, positions + columns.start))
        count += values.shape[1]
        if count >= max(2 * top, tile.shape[1] // 4):
            held, count = [_merged(held, top)], top
    return _merged(held, top)


def _candidates(tile: Tensor, top: int) -> Best:
    """The best scores lie in the groups with the best maxima, so one pass drops most of a tile."""
    queries, width = tile.shape
    positions = torch.arange(width, device=tile.device)
    if width % GROUP or width < 2 * top * GROUP:
        return tile, positions.expand(queries, -1)
    maxima = tile.view(queries, -1, GROUP).amax(2)
    groups = maxima.argsort(dim=1, descending=True, stable=True)[:, :top].sort(1).values
    positions = positions.view(-1, GROUP)[groups].flatten(1)
    return tile.gather(1, positions), positions


def _merged(held: list[Best], top: int) -> Best:
    values, rows = (torch.cat(each, 1) for each in zip(*held, strict=True))
    order = values.argsort(dim=1, descending=True, stable=True)[:, :top]
    return values.gather(1, order), rows.gather(1, order)
