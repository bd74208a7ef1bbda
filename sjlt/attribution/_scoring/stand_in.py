"""Leading directions that take the place of an exact H, when that would be too large."""

import torch
from torch import Tensor

from sjlt.attribution._scoring.spectrum import Spectrum

MAX_EXPONENT = 64.0
BISECTIONS = 32


class StandIn(Spectrum):
    """Its scores are about as large as the exact H's, so that one more row makes no jump.

    All other directions share one weight. Their mean eigenvalue would make that too high, as most
    of a score comes from the strongest of them. So they are taken to fall as a power law.
    """

    def __init__(self, fitted: Spectrum, samples: int, has_all_scored_rows: bool) -> None:
        fields = fitted.directions, fitted.overlaps, fitted.values, fitted.tail, fitted.keys
        super().__init__(*fields, fitted.count, fitted.sources)
        self._samples = samples  # of which `count` were fitted
        self._has_all_scored_rows = has_all_scored_rows

    def _shift_and_tail_value(self, damping: float | None) -> tuple[Tensor, Tensor]:
        shift = self._plain_shift(damping)
        if self.tail == 0:
            return shift, self.tail
        others = self._other_values(min(self.directions.shape[1], self._samples))
        # Each direction adds to a score in proportion to its eigenvalue. Keep the scores' norm.
        floor = others.norm() / (others / (others + shift)).norm()
        if not self._has_all_scored_rows:
            floor = floor * self._own_rows_factor(torch.cat([self.values, others]), shift)
        return shift, (floor - shift).clamp_min(0)

    def _own_rows_factor(self, values: Tensor, shift: Tensor) -> Tensor:
        """A row's being in H multiplies its scores by 1 − its leverage. This is the mean."""
        return ((shift / (values + shift)).sum() + (self._samples - len(values))) / self._samples

    def _other_values(self, rank: int) -> Tensor:
        """The power law that goes on from the last eigenvalue kept, and has the others' sum."""
        if self.tail == 0:
            return super()._other_values(rank)
        kept = len(self.values)
        places = torch.arange(kept + 1, rank + 1, dtype=torch.float64, device="cpu") / kept
        wanted_sum = float(self.tail / self.values[-1])
        low = 0.0
        high = MAX_EXPONENT
        for _ in range(BISECTIONS):
            exponent = (low + high) / 2
            if places.pow(-exponent).sum() > wanted_sum:
                low = exponent
            else:
                high = exponent
        shape = places.pow(-low)
        return self.tail * (shape / shape.sum()).to(self.tail.device)
