"""H, the mean of g gᵀ over some sketches g, for each layer. A query q becomes q (H + λI)⁻¹."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._pinning import pinned
from sjlt.attribution._scoring.damping import check_cancellation, is_tiny, shift_for
from sjlt.attribution._scoring.noise import (
    ByKey,
    SourceRows,
    mean_noise_score,
    removable_noise,
    score_factors,
)
from sjlt.attribution._scoring.spectrum import Solver, Spectrum
from sjlt.attribution._scoring.spectrum_fit import DIRECTIONS, SpectraFit, check_count
from sjlt.attribution._scoring.stand_in import StandIn
from sjlt.attribution._store.pieces import Piece, Queries
from sjlt.attribution._store.tables import (
    InMemory,
    Layered,
    Table,
    are_consecutive,
    by_layer,
    joined,
    piece_size,
    row_count,
    values_of,
)

MAX_EXACT = 2**14  # of k or the rows, whichever is less
NUMBERS_PER_PASS = 2**26  # of H, or of rows, that one pass over the sketches holds
# Beyond MAX_EXACT, H keeps its leading directions, which are found on rows spread over the table.
MAX_DIRECTION_NUMBERS = 2**28  # in all the directions
MAX_FITTED_ROWS = 2**15
FITTED_RUN = 32  # consecutive rows
# In multiples of λ. A row of another folder may share the noise of a row in H without being known
# as that row. If more were removed, its scores would shrink to nothing, and then change their sign.
MAX_REMOVED_FOR_OTHERS = 0.5


class Damped(NamedTuple):
    factor: Tensor  # the Cholesky factor of the damped moments
    shift: Tensor  # λ
    weights: Tensor | None = None  # of the rows in H, unless all are 1


class Moments:
    """One layer's H, held as its k × k entries."""

    def __init__(self, moments: Tensor, count: int, k: int) -> None:
        self._moments = moments
        self.count = count  # of the rows
        self._k = k
        self.packed_rows: SourceRows | None = None  # if it was made from any
        self.has_all_scored_rows = False
        self.may_pin = False  # its factor, if that is kept on the CPU and used on a GPU
        # Both are for the latest damping.
        self._damped_by: dict[float | None, Damped] = {}
        self._score_factors: dict[float | None, ByKey] = {}

    def move_to(self, device: torch.device) -> None:
        self._moments = self._moments.to(device)

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor = self._damped(damping, device).factor
        return lambda queries: torch.cholesky_solve(queries.T, factor).T

    def row_weights(self, damping: float | None, device: torch.device) -> Tensor:
        weights = self._damped(damping, device).weights
        if weights is None:
            return torch.ones(self.count, dtype=torch.float64, device=device)
        return weights.to(device)

    def score_factors(self, damping: float | None, device: torch.device) -> ByKey | None:
        """For the scores of the packed rows that it was made from, if any."""
        rows = self.packed_rows
        if rows is not None and damping not in self._score_factors:
            noise_score = mean_noise_score(self.solver(damping, device), self._k, None, device)
            factors = score_factors(rows, self.row_weights(damping, device), noise_score)
            self._score_factors = {damping: ByKey(rows.keys, factors)}
        return self._score_factors.get(damping)

    def _damped(self, damping: float | None, device: torch.device) -> Damped:
        if damping in self._damped_by:
            factor, shift, weights = self._damped_by[damping]
            return Damped(factor.to(device), shift.to(device), weights)
        moments = self._moments.to(device)

        def shifted(shift: Tensor) -> Tensor:
            result = moments.clone()
            result.diagonal().add_(shift)
            return result

        def mean_log(shift: Tensor) -> Tensor:
            factor: Tensor = torch.linalg.cholesky(shifted(shift))
            return 2 * factor.diagonal().log().mean()

        shift = shift_for(damping, moments.trace(), self.count, self._k, mean_log)
        if is_tiny(damping, self._k):
            check_cancellation(damping, _cancellation_in_pivots(shifted(shift)))
        damped = self._factored(shifted(shift), shift)
        kept = damped.factor.to(self._moments.device)
        if self.may_pin and device.type == "cuda":
            kept = pinned(kept)
        self._damped_by = {damping: damped._replace(factor=kept)}
        return damped

    def _factored(self, matrix: Tensor, shift: Tensor) -> Damped:
        return Damped(torch.linalg.cholesky(matrix), shift)


def _cancellation_in_pivots(matrix: Tensor) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(matrix)
    # A pivot can overstate the least eigenvalue by about as many times as there are pivots.
    ratios: Tensor = len(matrix) * matrix.diagonal() / factor.diagonal() ** 2
    return ratios.max().where(failure == 0, math.inf)


class Gram(Moments):
    """With fewer rows than k, it holds their inner products, and reads them again to solve."""

    def __init__(self, table: Table, rows: Tensor | None, device: torch.device) -> None:
        (k,) = table.widths.values()
        count = row_count(table, rows)
        self._table = table
        self._rows = rows
        numbers = torch.arange(count, device="cpu") if rows is None else rows
        products = torch.zeros(count, count, dtype=torch.float64, device=device)
        # Factoring will take as much memory as the second of these.
        step = max(1, max(NUMBERS_PER_PASS // 4, 2 * count**2) // k)
        for first in range(0, count, step):
            last = min(first + step, count)
            held = joined(values_of(table, device, numbers[first:last]), last - first)
            products[first:last, first:last] = held @ held.T
            if last < count:
                later = _products_with(held, table, numbers[last:])
                products[last:, first:last] = later
                products[first:last, last:] = later.T
            del held  # before the next ones are read
        super().__init__(products.div_(count), count, k)

    def move_to(self, device: torch.device) -> None:
        if isinstance(self._table, InMemory) and self._rows is None:  # our own copy
            self._table = InMemory("train", self._table.like.to(device))
        super().move_to(device)

    def own_scores(self, damping: float | None, device: torch.device) -> Tensor | None:
        """Each row's influence on itself, or NaN if it is not finite. None for a copy of rows."""
        if self._rows is None:
            return None
        factor = self._damped(damping, device).factor
        step = piece_size(self.count, device)
        diagonals = []
        for first in range(0, self.count, step):
            columns = self._moments[:, first : first + step].to(device)
            diagonals.append(torch.cholesky_solve(columns, factor).diagonal(-first).clone())
        result = factor.new_full((self._table.samples,), torch.nan)
        result[self._rows] = self.count * torch.cat(diagonals)
        return result

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor, shift, _ = self._damped(damping, device)
        if is_tiny(damping, self._k):
            check_cancellation(damping, self._moments.norm().to(device) / shift)

        def pieces() -> Iterator[Piece]:
            size = self._table.max_piece_rows(device, are_consecutive(self._rows))
            return self._table.pieces(size, device, self._rows)

        def solve(queries: Tensor) -> Tensor:
            """By the Woodbury identity. Its subtraction would magnify any rounding of queries."""
            unrounded = Queries(queries, may_round=False)
            products = torch.cat([piece.products_and_norms(unrounded)[0] for piece in pieces()], 1)
            weights = torch.cholesky_solve(products.T, factor).T / self.count
            for piece in pieces():
                queries = queries - piece.weighted_sums(weights[:, : len(piece)])
                weights = weights[:, len(piece) :]
            return queries / shift

        return solve

    def _factored(self, matrix: Tensor, shift: Tensor) -> Damped:
        """With few rows, each weighs on its own direction, and its noise would lessen that."""
        if self.packed_rows is None:
            return super()._factored(matrix, shift)
        noise = self.packed_rows.noise.to(matrix.device) / self.count
        limit = math.inf if self.has_all_scored_rows else MAX_REMOVED_FOR_OTHERS
        removed = removable_noise(matrix, shift, noise, self._k, limit)
        matrix.diagonal().sub_(removed)
        return Damped(torch.linalg.cholesky(matrix), shift, shift / (shift - removed))


def _products_with(held: Tensor, table: Table, rows: Tensor) -> Tensor:
    pieces = values_of(table, held.device, rows)
    return joined((piece @ held.T for piece in pieces), len(rows))


LayerCurvature = Moments | Spectrum


def _leading_directions(table: Table, device: torch.device) -> Spectrum:
    """It is fitted to a sample of the rows, so its cost does not grow with their number."""
    if table.like.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"influence has no gradient if both k and the rows of H exceed {MAX_EXACT:,}: "
            "detach the sketches"
        )
    (k,) = table.widths.values()
    directions = max(1, min(DIRECTIONS, MAX_DIRECTION_NUMBERS // k))
    spectra = SpectraFit(table.widths, directions, device)
    spectra.add(table, _sampled_rows(table.samples))
    (spectrum,) = spectra.finish().layers.values()
    return spectrum


def _sampled_rows(samples: int) -> Tensor:
    """At most `MAX_FITTED_ROWS`, in evenly spaced runs."""
    runs = MAX_FITTED_ROWS // FITTED_RUN
    starts = torch.arange(runs, device="cpu") * max(samples, MAX_FITTED_ROWS) // runs
    rows = (starts[:, None] + torch.arange(FITTED_RUN, device="cpu")).flatten()
    return rows[rows < samples]


def numbers_in_curvatures(table: Layered) -> list[int]:
    return [k * min(k, table.samples) for k in table.widths.values()]


def fit(table: Table, device: torch.device, has_all_scored_rows: bool) -> Iterator[LayerCurvature]:
    """In the order of the layers. A sample that is not finite in some layer counts in none."""
    for curvature in _fit_layers(table, device):
        if isinstance(curvature, Spectrum):
            yield StandIn(curvature, table.samples, has_all_scored_rows)
            continue
        if table.is_packed:
            curvature.packed_rows = SourceRows.of(table, device)
            curvature.has_all_scored_rows = has_all_scored_rows
        yield curvature


def _fit_layers(table: Table, device: torch.device) -> Iterator[LayerCurvature]:
    layers = list(table.widths)
    sizes = numbers_in_curvatures(table)
    at_once = max(1, NUMBERS_PER_PASS // max(1, *sizes))
    rows = _finite_rows(table, device) if len(layers) > at_once else None
    for first in range(0, len(layers), at_once):
        part = table.part(layers[first : first + at_once])
        k = max(part.widths.values())
        if min(k, table.samples) > MAX_EXACT:
            yield _leading_directions(part, device)
        elif table.samples < k and sizes[first] > NUMBERS_PER_PASS // 2:
            finite_rows = _finite_rows(part, device) if rows is None else rows
            yield Gram(part, finite_rows, device)
        else:
            yield from _fit_in_one_pass(part, device, rows)


def _finite_rows(table: Table, device: torch.device) -> Tensor:
    sums = joined((piece.sum(1) for piece in values_of(table, device)), table.samples)
    rows = sums.isfinite().nonzero()[:, 0].cpu()
    check_count(len(rows))
    return rows


def _fit_in_one_pass(table: Table, device: torch.device, rows: Tensor | None) -> Iterator[Moments]:
    samples = row_count(table, rows)
    widths = table.widths.values()
    # GᵀG, or the sketches G themselves if they are smaller.
    totals = [torch.zeros(min(samples, k), k, dtype=torch.float64, device=device) for k in widths]
    finite_by_piece = []
    start = 0
    for piece in values_of(table, device, rows):
        is_finite = piece.sum(1).isfinite()
        finite_by_piece.append(is_finite)
        for layer, total in zip(by_layer(piece, table), totals, strict=True):
            masked = layer.where(is_finite[:, None], 0)
            if samples < masked.shape[1]:
                total[start : start + len(piece)] = masked
            else:
                total.addmm_(masked.T, masked)
            del masked  # before the next one is made
        start += len(piece)
    is_finite = torch.cat(finite_by_piece)
    count = int(is_finite.sum())
    check_count(count)
    for total, k in zip(totals, widths, strict=True):
        if samples < k:
            kept = total if count == samples else total[is_finite]
            yield Gram(InMemory("train", kept), None, device)
        else:
            yield Moments(total.div_(count), count, k)
