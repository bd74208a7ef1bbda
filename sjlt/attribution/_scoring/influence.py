"""H, the mean of g gᵀ over the training sketches g, for each layer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.tables import Table

# One pass over the sketches fits as many layers as these numbers hold, and at least one.
NUMBERS_PER_PASS = 2**26


class Curvature:
    """One layer's H. With fewer samples than k, it is kept in a basis of their span."""

    def __init__(self, moments: Tensor, basis: Tensor | None = None) -> None:
        self._moments, self._basis = moments, basis
        self._factors: dict[float, Tensor] = {}  # for the latest damping

    def cpu(self) -> "Curvature":
        return Curvature(self._moments.cpu(), None if self._basis is None else self._basis.cpu())

    def solve(self, queries: Tensor, damping: float) -> Tensor:
        """q (H + λI)⁻¹, less any part outside the samples' span, which would add to no score."""
        if (factor := self._factors.get(damping)) is None:
            damped = self._moments.to(queries.device, copy=True)
            mean_eigenvalue = damped.diagonal().sum() / queries.shape[1]
            damped.diagonal().add_(damping * mean_eigenvalue.where(mean_eigenvalue > 0, 1))
            factor = torch.linalg.cholesky(damped)
            self._factors = {damping: factor.to(self._moments.device)}
        factor = factor.to(queries.device)
        if self._basis is None:
            return torch.cholesky_solve(queries.T, factor).T
        basis = self._basis.to(queries.device)
        return (basis @ torch.cholesky_solve((queries @ basis).T, factor)).T


def numbers_in_curvatures(train: Table) -> list[int]:
    return [k * min(k, train.samples) for k in train.widths.values()]


def fit(train: Table, pieces: Callable[[Table], Iterator[Tensor]]) -> Iterator[Curvature]:
    """In the order of the layers. A sample that is not finite in some layer counts in none."""
    layers = list(train.widths)
    at_once = max(1, NUMBERS_PER_PASS // max(1, *numbers_in_curvatures(train)))
    if len(layers) <= at_once:
        yield from _fit_together(train, pieces(train), None)
        return
    is_finite = torch.cat([_finite_rows(piece) for piece in pieces(train)])
    for first in range(0, len(layers), at_once):
        part = train.part(layers[first : first + at_once])
        yield from _fit_together(part, pieces(part), is_finite)


def _finite_rows(piece: Tensor) -> Tensor:
    return piece.sum(1, keepdim=True).isfinite()


def _fit_together(
    train: Table, pieces: Iterator[Tensor], is_finite: Tensor | None
) -> Iterator[Curvature]:
    samples, widths = train.samples, list(train.widths.values())
    totals: list[Tensor] = []  # GᵀG, or the sketches G themselves if they are smaller
    rows, counts = slice(0), torch.zeros((), dtype=torch.int64, device="cpu")
    for piece in pieces:
        totals = totals or [piece.new_zeros(min(samples, k), k) for k in widths]
        rows = slice(rows.stop, rows.stop + len(piece))
        is_kept = _finite_rows(piece) if is_finite is None else is_finite[rows]
        counts = counts + is_kept.sum()
        for layer, total in zip(piece.split_with_sizes(widths, 1), totals, strict=True):
            own = layer.where(is_kept, 0)
            if samples < own.shape[1]:
                total[rows] = own
            else:
                total.addmm_(own.T, own)
            del own
    if not (count := int(counts)):
        raise ValueError(
            "train must be finite for influence scores, but every row holds a NaN or an infinity"
        )
    for total in totals:
        yield _in_span(total, count) if samples < total.shape[1] else Curvature(total.div_(count))


def _in_span(sketches: Tensor, count: int) -> Curvature:
    basis, coordinates = torch.linalg.qr(sketches.T)
    # QR's derivative divides by the diagonal, which is noise for a repeated or zero sketch.
    if sketches.requires_grad and (coordinates.diag().abs() <= 1e-6 * sketches.norm(dim=1)).any():
        return Curvature(sketches.T @ sketches / count)
    return Curvature(coordinates @ coordinates.T / count, basis)
