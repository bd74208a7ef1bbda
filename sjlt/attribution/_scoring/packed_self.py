"""The influence of packed rows on themselves, without that of their noise. See `noise.py`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.influence import LayerCurvature, Moments
from sjlt.attribution._scoring.noise import (
    ByKey,
    SourceRows,
    mean_noise_score,
    self_scores_with_exact,
    without_seen_noise,
)
from sjlt.attribution._scoring.spectrum import Solver, Spectra, Spectrum
from sjlt.attribution._store.packed import PackedPiece
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.tables import Table, piece_size, width_of


def packed_self_influence(
    train: Table,
    source: Table | Spectra,
    curvature: LayerCurvature,
    damping: float | None,
    device: torch.device,
) -> Iterator[Tensor]:
    """A piece at a time."""
    k = width_of(train)
    solve = curvature.solver(damping, device)
    if isinstance(curvature, Moments):
        assert not isinstance(source, Spectra)
        # Floats may be the very rows, as `store[:]` gives them.
        rows_in_h = curvature.packed_rows or SourceRows.of(source, device)
        weights = ByKey(rows_in_h.keys, curvature.row_weights(damping, device))
    quantizer = None
    for piece in train.pieces(piece_size(k, device), device):
        assert isinstance(piece, PackedPiece)
        if piece.quantizer is not quantizer:
            quantizer = piece.quantizer
            noise_score = mean_noise_score(solve, k, piece, device)
        if isinstance(curvature, Spectrum):
            yield _with_spectrum(piece, curvature, solve, noise_score)
            continue
        rows = piece.values()
        keys = (piece if curvature.packed_rows else Piece(rows)).keys()
        scores = (solve(rows) * rows).sum(1)
        noise = piece.noise() * noise_score
        yield self_scores_with_exact(scores, noise, weights.get(keys, 0), curvature.count)


def _with_spectrum(piece: Piece, spectrum: Spectrum, solve: Solver, noise_score: Tensor) -> Tensor:
    rows = piece.values()
    noise = piece.noise()
    is_fitted = torch.isin(Piece(rows).keys(), spectrum.keys.to(rows.device))
    if is_fitted.any():
        squares = rows.square().sum(1)
        rows = without_seen_noise(rows, noise * is_fitted, spectrum)
        noise = noise + rows.square().sum(1) - squares
    return ((solve(rows) * rows).sum(1) - noise * noise_score).clamp_min(0)
