"""The highest scores of each query, from pieces that come in the order of their rows.

On a GPU, estimates rule out nearly all rows, and only the others are scored in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._scoring import estimates
from sjlt.attribution._store.pieces import Piece, one_if_zero
from sjlt.attribution._store.tables import piece_size

# With more candidates than this share of a tile, one product scores them sooner than pair by pair.
MAX_SHARE = 1 / 64

# The last dimension of the held results. A row is numbered among all that were added.
SCORE, SLACK, ROW = range(3)


class Candidates(NamedTuple):
    pairs: Tensor  # of a query and a row of the piece, sorted
    slots: Tensor  # each pair's position among those of its query
    max_per_query: int


class StreamingTopK:
    """Keeps the `top` best rows of each query.

    A score's slack is how far the order of its sum could move it. Within that, scores count as
    equal.
    """

    def __init__(self, queries: Tensor, top: int, is_cosine: bool) -> None:
        self._queries = queries
        self._top = top
        self._is_cosine = is_cosine
        self._norms = queries.norm(dim=1, keepdim=True)
        self._slacks = self._norms * (8 + queries.shape[1] ** 0.5) * 2**-52  # for rows of norm 1
        self._tile_rows = piece_size(max(queries.shape), queries.device)
        # The queries, in the form that the pieces of the current quantizer take.
        self._quantizer: object = None
        self._prepared: list[Tensor] = []
        self._estimator: estimates.Estimator | None = None
        # Each is (queries, n, 3): the best so far, and the candidates since the last merge.
        self._best = queries.new_tensor([-math.inf, 0, 0]).expand(len(queries), top, 3)
        self._unmerged: list[Tensor] = []
        self._rows_seen = 0
        # The latest piece, and its estimates if it has any. They are read when the next one comes.
        self._waiting: Piece | None = None
        self._bounds: estimates.Bounds | None = None

    def add(self, piece: Piece) -> None:
        if not self._prepared or piece.quantizer is not self._quantizer:
            self._advance(None)
            self._prepare_queries(piece)
        self._advance(piece)

    def result(self) -> tuple[Tensor, Tensor]:
        """The scores in falling order, and their rows. Of equal scores, the lower row is first."""
        self._advance(None)
        self._merge()
        # Scores that count as equal are ordered by row, so they may rise by their slack.
        scores = self._best[..., SCORE].cummin(1).values
        return scores, self._best[..., ROW].long()

    def _prepare_queries(self, piece: Piece) -> None:
        # Free the old ones first, to lower the peak of memory.
        self._prepared = []
        self._estimator = None
        self._quantizer = piece.quantizer
        self._prepared = piece.prepared(self._queries)
        if estimates.has_tensor_cores(self._queries.device):
            self._estimator = estimates.Estimator(self._prepared, self._norms[:, 0])

    def _advance(self, next_piece: Piece | None) -> None:
        """Scores the waiting piece. The next one's estimates keep the GPU busy meanwhile."""
        piece = self._waiting
        candidates = self._candidates_by_estimates()
        self._waiting = next_piece
        self._bounds = None
        if next_piece and self._estimator:
            rows = self._rows_seen + len(next_piece)
            if piece:
                rows += len(piece)
            # With fewer rows, too many are among the best for estimates to save time.
            if self._top <= MAX_SHARE * rows:
                halves = next_piece.halves()
                self._bounds = self._estimator.upper_bounds(halves, self._factors(next_piece))
        if not piece:
            return
        if candidates is not None:
            self._score_pairs(piece, candidates)
        elif len(piece) <= self._tile_rows:
            self._score_tile(piece)
        else:
            for first in range(0, len(piece), self._tile_rows):
                self._score_tile(piece.take(slice(first, first + self._tile_rows)))

    def _factors(self, piece: Piece) -> Tensor:
        """From each row's products to its scores."""
        # NaN passes no comparison, so a row that is not finite is never a candidate.
        nan_unless_finite = 0 * piece.norms
        if self._is_cosine:
            return 1 / one_if_zero(piece.norms) + nan_unless_finite
        return 1 + nan_unless_finite

    def _thresholds(self) -> Tensor:
        """The score that a row must beat, as (queries, 1)."""
        return self._best[:, -1:, SCORE]

    def _candidates_by_estimates(self) -> Candidates | None:
        """Of the waiting piece. None if it has no estimates, or if they rule out too little."""
        if self._bounds is None:
            return None
        upper = self._bounds.upper
        thresholds = self._thresholds() / one_if_zero(self._norms)
        candidates = self._candidates(upper, thresholds, self._bounds.lower)
        if len(candidates.pairs) > MAX_SHARE * upper.numel():
            return None
        return candidates

    def _score_pairs(self, piece: Piece, candidates: Candidates) -> None:
        factors = self._factors(piece)
        products = [
            self._paired_products(piece, pairs)
            for pairs in candidates.pairs.split(2 * self._tile_rows)
        ]
        scores = torch.cat(products) * factors[candidates.pairs[:, 1]]
        self._hold(candidates, scores, piece.norms * factors)

    def _paired_products(self, piece: Piece, pairs: Tensor) -> Tensor:
        queries, rows = pairs.unbind(1)
        return piece.take(rows).paired_products([part[queries] for part in self._prepared])

    def _score_tile(self, piece: Piece) -> None:
        factors = self._factors(piece)
        tile = piece.products(self._prepared).mul_(factors)
        norms = piece.norms * factors

        def lower_bounds() -> Tensor:
            return tile.addcmul(self._slacks, norms, value=-1)

        candidates = self._candidates(tile, self._thresholds(), lower_bounds)
        queries, rows = candidates.pairs.unbind(1)
        self._hold(candidates, tile[queries, rows], norms)

    def _candidates(
        self, upper: Tensor, thresholds: Tensor, lower_bounds: Callable[[], Tensor]
    ) -> Candidates:
        pairs = self._candidate_pairs(upper, thresholds, lower_bounds)
        queries = pairs[:, 0].contiguous()
        slots = torch.arange(len(pairs), device=pairs.device)
        slots -= torch.searchsorted(queries, queries)
        max_per_query = int(slots.max()) + 1 if len(pairs) else 0
        return Candidates(pairs, slots, max_per_query)

    def _candidate_pairs(
        self, upper: Tensor, thresholds: Tensor, lower_bounds: Callable[[], Tensor]
    ) -> Tensor:
        """Those that may beat the threshold and be among the piece's best. It waits for the GPU."""
        query_count, row_count = upper.shape
        may_beat = upper > thresholds
        if row_count <= self._top:
            return may_beat.nonzero()
        if self._rows_seen:  # before that, the thresholds are −∞ and rule out nothing
            pairs = may_beat.nonzero()
            if len(pairs) <= 4 * self._top * query_count:
                return pairs
        # Too many are left, so also rule out those that `top` rows of this piece surely beat.
        best = lower_bounds().nan_to_num_(-math.inf).topk(self._top, sorted=False).values
        may_be_best = upper >= best.amin(1, keepdim=True)
        return (may_beat & may_be_best).nonzero()

    def _hold(self, candidates: Candidates, scores: Tensor, norms: Tensor) -> None:
        """Takes a score for each candidate, and a norm for each row of the piece."""
        if candidates.max_per_query:
            queries, rows = candidates.pairs.T.contiguous()
            held = scores.new_zeros(len(self._queries), candidates.max_per_query, 3)
            held[..., SCORE] = -math.inf
            slacks = self._slacks[queries, 0] * norms[rows]
            numbers = (rows + self._rows_seen).double()
            held[queries, candidates.slots] = torch.stack([scores, slacks, numbers], 1)
            self._unmerged.append(held)
        self._rows_seen += len(norms)
        unmerged = sum(part.shape[1] for part in self._unmerged)
        if 4 * unmerged >= self._top:
            self._merge()

    def _merge(self) -> None:
        held = torch.cat([self._best, *self._unmerged], 1)
        held = _sorted_by(held, -held[..., SCORE])
        scores, slacks, rows = held.unbind(2)
        # Number the groups of scores that count as equal, and sort each group by row.
        gaps = scores.roll(1, 1) - scores
        starts_group = gaps > slacks.minimum(slacks.roll(1, 1))
        keys = starts_group.cumsum(1) * self._rows_seen + rows.long()
        self._best = _sorted_by(held, keys, self._top)
        self._unmerged = []


def _sorted_by(held: Tensor, keys: Tensor, count: int | None = None) -> Tensor:
    """Each query's first `count` entries, in the rising order of their keys."""
    order = keys.argsort(dim=1)[:, :count]
    return held.gather(1, order[..., None].expand(-1, -1, 3))
