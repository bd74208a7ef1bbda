"""The highest scores of each query, from pieces that come in the order of their rows.

On a GPU, estimates rule out nearly all rows, and only the others are scored in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._scoring import estimates
from sjlt.attribution._store.pieces import Piece, or_one
from sjlt.attribution._store.tables import piece_size

# With more candidates than this share of a tile, one product scores them sooner than pair by pair.
MAX_SHARE = 1 / 64


class Candidates(NamedTuple):
    pairs: Tensor  # of a query and a row, in order
    places: Tensor  # among the pairs of their query
    most: int  # pairs of one query


class Top:
    """The order of a sum can change a score by its slack. Within that, scores count as equal."""

    def __init__(self, queries: Tensor, top: int, is_cosine: bool) -> None:
        self._queries, self._top, self._is_cosine = queries, top, is_cosine
        self._norms = queries.norm(dim=1, keepdim=True)
        self._slacks = self._norms * (8 + queries.shape[1] ** 0.5) * 2**-52
        self._size = piece_size(max(queries.shape), queries.device)
        self._prepared: list[Tensor] = []
        self._space: object = self
        self._estimator: estimates.Estimator | None = None
        # Each is (queries, n, 3): the scores, their slacks, and their places among all rows.
        self._held = [queries.new_tensor([-math.inf, 0, 0]).expand(len(queries), top, 3)]
        self._seen = 0
        # The latest piece, and its estimates if it has any. They are read when the next one comes.
        self._waiting: Piece | None = None
        self._bounds: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, piece: Piece) -> None:
        if piece.space is not self._space:
            self._advance(None)
            self._prepared, self._estimator = [], None  # frees them first
            self._space, self._prepared = piece.space, piece.prepared(self._queries)
            if estimates.has_tensor_cores(self._queries.device):
                self._estimator = estimates.Estimator(self._prepared, self._norms[:, 0])
        self._advance(piece)

    def result(self) -> tuple[Tensor, Tensor]:
        """The scores in falling order, and their places. Of equal scores, the lower comes first."""
        self._advance(None)
        self._merge()
        return self._held[0][..., 0].cummin(1).values, self._held[0][..., 2].long()

    def _advance(self, later: Piece | None) -> None:
        """Scores the waiting piece. The next one's estimates keep the GPU busy meanwhile."""
        piece, candidates = self._waiting, self._candidates_by_estimates()
        self._waiting, self._bounds = later, None
        if later and self._estimator:
            seen = self._seen + len(piece or ()) + len(later)
            if self._top <= MAX_SHARE * seen:
                self._bounds = self._estimator.upper_bounds(later.halves(), self._factors(later))
        if piece and candidates:
            self._add_pairs(piece, candidates)
        elif piece:
            for first in range(0, len(piece), self._size):
                is_whole = len(piece) <= self._size
                self._add_exactly(
                    piece if is_whole else piece.take(slice(first, first + self._size))
                )

    def _factors(self, piece: Piece) -> Tensor:
        """For a row that is not finite it is NaN, which passes no comparison."""
        return 1 / or_one(piece.norms) + 0 * piece.norms if self._is_cosine else 1 + 0 * piece.norms

    def _candidates_by_estimates(self) -> Candidates | None:
        if self._bounds is None:
            return None
        (upper, left, right), least = self._bounds, self._held[0][:, -1:, 0] / or_one(self._norms)
        found = self._candidates(upper, least, lambda: torch.addmm(upper, left, right, alpha=-2))
        return found if len(found.pairs) <= MAX_SHARE * upper.numel() else None

    def _add_pairs(self, piece: Piece, candidates: Candidates) -> None:
        pairs, factors = candidates.pairs, self._factors(piece)
        products = [
            piece.take(own[:, 1]).paired_products([each[own[:, 0]] for each in self._prepared])
            for own in pairs.split(2 * self._size)
        ]
        self._hold(candidates, torch.cat(products) * factors[pairs[:, 1]], piece.norms * factors)

    def _add_exactly(self, piece: Piece) -> None:
        factors = self._factors(piece)
        tile, norms = piece.products(self._prepared).mul_(factors), piece.norms * factors
        found = self._candidates(
            tile, self._held[0][:, -1:, 0], lambda: tile.addcmul(self._slacks, norms, value=-1)
        )
        self._hold(found, tile[found.pairs[:, 0], found.pairs[:, 1]], norms)

    def _candidates(self, upper: Tensor, least: Tensor, lower: Callable[[], Tensor]) -> Candidates:
        """Those that may beat `least` and be among the best of the piece. It waits for the GPU."""
        are_candidates = upper > least
        has_enough = upper.shape[1] > self._top
        pairs = are_candidates.nonzero() if self._seen or not has_enough else None
        if pairs is None or (has_enough and len(pairs) > 4 * self._top * len(upper)):
            best = lower().nan_to_num_(-math.inf).topk(self._top, sorted=False).values
            pairs = (are_candidates & (upper >= best.amin(1, keepdim=True))).nonzero()
        queries = pairs[:, 0].contiguous()
        places = torch.arange(len(pairs), device=pairs.device)
        places -= torch.searchsorted(queries, queries)
        return Candidates(pairs, places, int(places.max()) + 1 if len(pairs) else 0)

    def _hold(self, candidates: Candidates, scores: Tensor, norms: Tensor) -> None:
        pairs, places, most = candidates
        if most:
            queries, rows = pairs.T.contiguous()
            found = scores.new_zeros(len(self._queries), most, 3)
            found[..., 0] = -math.inf
            slacks = self._slacks[queries, 0] * norms[rows]
            found[queries, places] = torch.stack([scores, slacks, (rows + self._seen).double()], 1)
            self._held.append(found)
        self._seen += len(norms)
        if 4 * sum(each.shape[1] for each in self._held[1:]) >= self._top:
            self._merge()

    def _merge(self) -> None:
        def ordered(held: Tensor, keys: Tensor, count: int | None = None) -> Tensor:
            return held.gather(1, keys.argsort(dim=1)[:, :count, None].expand(-1, -1, 3))

        held = torch.cat(self._held, 1)
        held = ordered(held, -held[..., 0])
        scores, slacks, places = held.unbind(2)
        are_apart = scores.roll(1, 1) - scores > slacks.minimum(slacks.roll(1, 1))
        keys = are_apart.cumsum(1) * self._seen + places.long()
        self._held = [ordered(held, keys, self._top)]
