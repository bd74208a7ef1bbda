"""H, the mean of g gᵀ over the training sketches g, for each layer."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt.attribution._scoring.tables import Table

# One pass over the sketches fits as many layers as these numbers hold, and at least one.
NUMBERS_PER_PASS = 2**26


class Curvature:
    """One layer's H. With fewer samples than k, it is kept in a basis of their span."""

    def __init__(self, moments: Tensor, basis: Tensor | None) -> None:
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


def fit(train: Table, rows: int, device: torch.device) -> Iterator[Curvature]:
    """In the order of the layers. A sample that is not finite in some layer counts in none."""
    edges = [0, *itertools.accumulate(train.widths.values())]
    layers = [range(*each) for each in itertools.pairwise(edges)]
    widest = max(map(len, layers))
    at_once = max(1, NUMBERS_PER_PASS // max(1, widest * min(widest, train.samples)))
    for first in range(0, len(layers), at_once):
        yield from _fit_together(train, layers[first : first + at_once], rows, device)


def _fit_together(
    train: Table, layers: list[range], rows: int, device: torch.device
) -> Iterator[Curvature]:
    samples = train.samples
    count = torch.zeros((), dtype=torch.float64, device=device)
    # GᵀG, or the sketches G themselves if they are smaller.
    totals = [count.new_zeros(min(samples, len(each)), len(each)) for each in layers]
    for number, piece in enumerate(train.pieces(rows, device)):
        is_finite = piece.sum(1, keepdim=True).isfinite()
        count += is_finite.sum()
        for columns, total in zip(layers, totals, strict=True):
            own = piece[:, columns.start : columns.stop].where(is_finite, 0)
            if samples < len(columns):
                total[number * rows : number * rows + len(own)] = own
            else:
                total.addmm_(own.T, own)
            del own
    if not count:
        raise ValueError(
            "train must be finite for influence scores, but every row holds a NaN or an infinity"
        )
    for columns, total in zip(layers, totals, strict=True):
        if samples < len(columns):
            basis, coordinates = torch.linalg.qr(total.T)
            yield Curvature(coordinates @ coordinates.T / count, basis)
        else:
            yield Curvature(total.div_(count), None)
