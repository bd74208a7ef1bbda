"""Leading directions that take the place of an exact H, when that would be too large."""

from torch import Tensor

from sjlt.attribution._scoring.spectrum import Spectrum


class StandIn(Spectrum):
    """It scores about as the exact H would, so that one more row does not make the scores jump.

    Few rows do not spread the other eigenvalues over all k directions. The rows of H lie where
    those are large, and any other row mostly where they are zero.
    """

    def __init__(self, fitted: Spectrum, samples: int, has_all_scored_rows: bool) -> None:
        fields = fitted.directions, fitted.overlaps, fitted.values, fitted.tail, fitted.keys
        super().__init__(*fields, fitted.count)
        self._samples = samples  # of which `count` were fitted
        self._has_all_scored_rows = has_all_scored_rows

    def _shift_and_tail_value(self, damping: float | None) -> tuple[Tensor, Tensor]:
        shift = self._plain_shift(damping)
        k = self.directions.shape[1]
        others = max(1, k - len(self.values))
        spanned = max(1, min(k, self._samples) - len(self.values))
        value = self.tail / spanned
        if self._has_all_scored_rows:
            return shift, value
        share = spanned / others
        # With this, 1 / (value + λ) is its mean over the spanned directions and the empty ones.
        return shift, share * value * shift / (shift + (1 - share) * value)
