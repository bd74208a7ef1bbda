"""Takes the rounding noise of packed rows out of their influence.

A packed row is g + e, where the noise e has a known norm, and no preferred direction outside the
basis. With A = (H + λI)⁻¹, that does no harm to qᵀAg on average, except in two ways:

- a row's score against itself gains eᵀAe;
- if H was made from the row, A shrinks it by its noise too.

Rows differ in their noise, as a basis suits some better than others. So both must be undone.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._scoring.spectrum import Solver, Spectrum
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.products import products
from sjlt.attribution._store.tables import Table

PROBES = 64  # one for each bit of a word. They leave an eighth of the error of a row's own noise.
# Rows that are nearly equal share their noise, so not all of it is their own to remove. It is cut
# to this share of what sets them apart, and in no direction may it exceed the second share.
MAX_SHARE_OF_ROW = 0.6
MAX_SHARE_OF_DIRECTION = 0.8
MIN_DISTANCE_FROM_POLE = 0.01


class SourceRows(NamedTuple):
    """The finite rows that an exact H was made from, in order."""

    keys: Tensor
    noise: Tensor  # the squared norms of their noise
    rounded: Tensor  # the squared norms of the parts that were rounded

    @classmethod
    def of(cls, table: Table, device: torch.device) -> "SourceRows":
        parts = []
        for piece in table.pieces(table.max_piece_rows(device, True), device):
            fields = piece.keys(), piece.noise(), piece.rounded_squares()
            is_finite = piece.norms().isfinite()
            parts.append([field[is_finite].cpu() for field in fields])
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class ByKey:
    """A number for each of some rows."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._keys, order = keys.to(values.device).sort()
        self._values = values[order]

    def get(self, keys: Tensor, default: float) -> Tensor:
        own = keys.to(self._keys.device)
        places = torch.searchsorted(self._keys, own).clamp_max_(len(self._keys) - 1)
        return self._values[places].where(self._keys[places] == own, default).to(keys.device)


def mean_noise_score(solve: Solver, k: int, piece: Piece | None, device: torch.device) -> Tensor:
    """eᵀAe for noise with a norm of 1: like that of the piece's rows, or in any direction."""
    if k <= PROBES:
        probes = torch.eye(k, dtype=torch.float64, device=device)
    else:
        generator = torch.Generator("cpu").manual_seed(0)
        words = torch.empty(k, dtype=torch.int64, device="cpu")
        words.random_(-(2**63), None, generator=generator)
        bits = words.to(device) >> torch.arange(PROBES, device=device)[:, None] & 1
        probes = bits.double().mul_(2).sub_(1)
    if piece is not None:
        probes = piece.outside_basis(probes)
    return (solve(probes) * probes).sum() / probes.square().sum()


def removable_noise(damped: Tensor, shift: Tensor, noise: Tensor, k: int, limit: float) -> Tensor:
    """What to take from the diagonal of the rows' damped inner products, in their units.

    Noise adds to that diagonal, which lessens a row's weight in H. The part of it that the other
    rows span does not. No row loses more than `limit` times `shift`.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    spanned = len(damped) - shift * inverse.trace()
    wanted = (noise * (1 - spanned / k)).minimum(limit * shift)
    diagonal = inverse.diagonal().clone()
    shares = inverse.square_() @ wanted / diagonal
    del inverse
    removed = wanted * (MAX_SHARE_OF_ROW / shares).clamp_max(1)
    while not _stays_positive(damped, removed / MAX_SHARE_OF_DIRECTION):
        removed = removed / 2
    # The row's weight, shift / (shift − removed), cancels out of its scores, but must be finite.
    is_near_pole = (removed / shift - 1).abs() < MIN_DISTANCE_FROM_POLE
    return torch.where(is_near_pole, (1 - MIN_DISTANCE_FROM_POLE) * shift, removed)


def _stays_positive(damped: Tensor, removed: Tensor) -> bool:
    diagonal = damped.diagonal().clone()
    damped.diagonal().sub_(removed)
    failure = torch.linalg.cholesky_ex(damped).info
    damped.diagonal().copy_(diagonal)
    return not failure


def score_factors(rows: SourceRows, weights: Tensor, noise_score: Tensor) -> Tensor:
    """For the scores of the rows, which have these weights in H.

    By the Sherman–Morrison formula, a row with the score u against the H of the other n − 1 rows
    shrinks its own scores by 1 + weight × u / n. Here u matters little, so a guess will do.
    """
    noise = rows.noise.to(weights.device) * noise_score / len(weights)
    guess = rows.rounded.to(weights.device) * noise_score / len(weights)
    return (1 + weights * (guess + noise)) / (1 + guess)


def self_scores_with_exact(scores: Tensor, noise: Tensor, weights: Tensor, count: int) -> Tensor:
    """From the scores of packed rows and of their noise. A row that is not in H has no weight."""
    kept = 1 - weights * scores / count
    # Against the H of the other rows, a score is this over `kept`.
    alone = scores - noise * kept
    result = alone / (kept + alone / count).where(weights != 0, 1)
    return result.clamp_min(0).minimum(torch.where(weights != 0, count, math.inf))


def without_seen_noise(rows: Tensor, noise: Tensor, spectrum: Spectrum) -> Tensor:
    """Takes out the noise that lies along the directions because they were fitted to these rows."""
    directions = spectrum.directions.to(rows.device)
    sums = spectrum.count * spectrum.values.to(rows.device)
    shares = (noise[:, None] / sums).clamp_max(1)
    lengths = spectrum.overlaps.diagonal().to(rows.device)
    return rows - products(products(rows, directions) * shares / lengths, directions.T)
