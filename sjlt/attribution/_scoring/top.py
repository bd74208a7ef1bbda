"""The highest scores of each query, from tiles that come in the order of their rows.

Scores count as equal if they round to the same 24 bits, as in float32 but with float64's range.
That hides how the order of a sum moves it, so equal rows come in order. Nothing waits for the GPU.
"""

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt.attribution._store.products import suits_kernels

# The bits of a float64 that float32 lacks. In a key, they hold the score's position instead.
SPARE_BITS = 29
# On a GPU, a wide tile is first cut down to the groups of this many rows with the highest maxima.
GROUP_ROWS = 32
MIN_GROUPS_PER_RESULT = 4


class StreamingTopK:
    def __init__(self, top: int) -> None:
        self._top = top
        # Each is (queries, n). Side by side, equal scores are in the order of their rows.
        self._scores: list[Tensor] = []
        self._rows: list[Tensor] = []
        self._is_merged = False

    def add(self, scores: Tensor, rows: Tensor) -> None:
        """Takes float64 scores with no NaN, and their row numbers, which broadcast to them."""
        rows = rows.expand_as(scores)
        if scores.shape[1] >= MIN_GROUPS_PER_RESULT * GROUP_ROWS * self._top:
            choose = _best_places if scores.is_cpu else _places_in_best_groups
            places = choose(scores, self._top)
            scores = scores.gather(1, places)
            rows = rows.gather(1, places)
        self._scores.append(scores)
        self._rows.append(rows)
        self._is_merged = False
        # Waiting for as many new scores as are kept makes the merges take linear time in all.
        if sum(each.shape[1] for each in self._scores) >= 2 * self._top:
            self._merge()

    def result(self) -> tuple[Tensor, Tensor]:
        """The best scores and their rows, in order. At least one tile must have been added."""
        if not self._is_merged:
            self._merge()
        return self._scores[0], self._rows[0]

    def _merge(self) -> None:
        scores = torch.cat(self._scores, 1)
        places = _best_places(scores, min(self._top, scores.shape[1]))
        self._scores = [scores.gather(1, places)]
        self._rows = [torch.cat(self._rows, 1).gather(1, places)]
        self._is_merged = True


def _best_places(scores: Tensor, top: int) -> Tensor:
    """The best first."""
    if scores.is_cpu and top and suits_kernels(scores):
        places: Tensor = native._top_places(scores.contiguous(), top)
        return places
    return _keys(scores).topk(top).indices


def _keys(scores: Tensor) -> Tensor:
    """Integers in the order of the rounded scores. Of equal ones, the first has the highest key."""
    keys = scores.abs().view(torch.int64)
    keys.add_(2 ** (SPARE_BITS - 1)).bitwise_and_(-(2**SPARE_BITS))
    positions = torch.arange(scores.shape[1], device=scores.device)
    return torch.where(scores < 0, -keys, keys).sub_(positions)


def _places_in_best_groups(scores: Tensor, top: int) -> Tensor:
    """Rising places that include the `top` best: those of `top` groups, and any after the last."""
    count, width = scores.shape
    grouped = width - width % GROUP_ROWS
    maxima = scores[:, :grouped].unflatten(1, (-1, GROUP_ROWS)).amax(2)
    groups = _keys(maxima).topk(top, sorted=False).indices.sort().values
    in_group = torch.arange(GROUP_ROWS, device=scores.device)
    places = torch.add(in_group, groups[..., None], alpha=GROUP_ROWS).flatten(1)
    rest = torch.arange(grouped, width, device=scores.device)
    return torch.cat([places, rest.expand(count, -1)], 1)
