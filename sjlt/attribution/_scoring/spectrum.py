"""H as its leading directions, with the other eigenvalues replaced by their mean."""

from collections.abc import Callable

import torch
from torch import Tensor

from sjlt.attribution._scoring.damping import (
    check_cancellation,
    is_tiny,
    raised_for_repeats,
    shift_for,
)
from sjlt.attribution._store.products import is_traced, products

# In the last eigenvalue kept. A smaller λ would weigh that direction far less than the next one.
LEAST_SHIFT = 0.5

Solver = Callable[[Tensor], Tensor]


class Spectrum:
    """Of one layer."""

    def __init__(
        self,
        directions: Tensor,
        overlaps: Tensor,
        values: Tensor,
        tail: Tensor,
        keys: Tensor,
        count: int,
        sources: int,
    ) -> None:
        self.directions = directions  # (directions, k). They are rounded, and may have any length.
        self.overlaps = overlaps  # their inner products, with which H is inverted exactly
        self.values = values  # their eigenvalues, falling
        self.tail = tail  # the sum of the other eigenvalues
        self.keys = keys  # of the largest rows, whose rounding noise the directions may follow
        self.count = count  # of the rows
        self.sources = sources  # the different samples that those are known to have come from
        self._inverses: dict[float | None, tuple[Tensor, Tensor]] = {}  # for the latest damping

    def move_to(self, device: torch.device) -> None:
        if self.directions.device == device:
            return
        with torch.inference_mode(False):
            self.directions = self.directions.to(device)
            self.overlaps = self.overlaps.to(device)
            self.values = self.values.to(device)
            self.tail = self.tail.to(device)
        self._inverses = {}

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        inverse = self._inverses.get(damping)
        if inverse is None:
            with torch.inference_mode(False):
                inverse = self._inverse(damping)
            if not is_traced():  # whose tensors would be of no use later
                self._inverses = {damping: inverse}
        inner, floor = (part.to(device) for part in inverse)
        directions = self.directions.to(device)

        def solve(queries: Tensor) -> Tensor:
            weights = products(queries, directions) @ inner
            return products(-weights, directions.T).add_(queries).div_(floor)

        return solve

    def _inverse(self, damping: float | None) -> tuple[Tensor, Tensor]:
        """M and μ, for which (H + λI)⁻¹ = (I − VᵀMV) / μ by the Woodbury identity."""
        shift, tail_mean = self._shift_and_tail_value(damping)
        floor = tail_mean + shift
        if is_tiny(damping, self.directions.shape[1]):
            check_cancellation(damping, self.values.norm() / floor)
        roots = ((self.values - tail_mean).clamp_min(0) / self.overlaps.diagonal()).sqrt()
        scales = roots.outer(roots)
        damped = self.overlaps * scales
        damped.diagonal().add_(floor)
        return torch.cholesky_inverse(torch.linalg.cholesky(damped)) * scales, floor

    def _shift_and_tail_value(self, damping: float | None) -> tuple[Tensor, Tensor]:
        """λ, and the eigenvalue that all other directions get."""
        shift = self._plain_shift(damping)
        if damping is None and self.tail > 0:
            shift = shift.maximum(LEAST_SHIFT * self.values[-1])
        k = self.directions.shape[1]
        if damping is None and self.sources < self.count:
            all_values = torch.cat([self.values, self._other_values(k)])
            shift = raised_for_repeats(shift, all_values, self.count, self.sources)
        return shift, self.tail / max(1, k - len(self.values))

    def _plain_shift(self, damping: float | None) -> Tensor:
        k = self.directions.shape[1]
        all_values = torch.cat([self.values, self._other_values(min(self.count, k))])

        def mean_log(shift: Tensor) -> Tensor:
            return (all_values + shift).log().mean()

        return shift_for(damping, all_values.sum(), self.count, k, mean_log)

    def _other_values(self, rank: int) -> Tensor:
        """What the eigenvalues that were not kept are taken to be, if H has `rank` in all."""
        count = rank - len(self.values)
        return (self.tail / max(1, count)).expand(count)


class Spectra:
    """One for each layer, in the place of the table that they were fitted to."""

    def __init__(self, layers: dict[str, Spectrum]) -> None:
        self.layers = layers
        first = next(iter(layers.values()))
        self.samples = first.count
        self.sources = first.sources
        self.widths = {name: layer.directions.shape[1] for name, layer in layers.items()}

    def part(self, layers: list[str]) -> "Spectra":
        return Spectra({name: self.layers[name] for name in layers})
