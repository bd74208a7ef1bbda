"""Work on each sample's tokens or pixels. None of it has a derivative."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sjlt._backend.extension import native

# Adds the projections of a batch's gradients in place. csrc/bindings/gradients/sketch_sum.h has it.
SketchSum = native._SketchSum


class Side(NamedTuple):
    """How the two-sided method treats one dimension of a matrix.

    The factors are applied as it shrinks. If it keeps its size, they come at the end. So the size
    of a tensor always tells whether it has had them.
    """

    size: int
    shrunk_size: int
    seed: int
    factors: Tensor | None  # on the tokens' device, and in their dtype


# Projects the last dimension with c = 1, unless it is shrunk already.
shrunk: Callable[[Tensor, Side], Tensor] = native._shrunk
# The same, and also with the factors of a side that keeps its size.
finished: Callable[[Tensor, Side], Tensor] = native._finished


def token_sums(terms: Tensor, factors: Tensor | None = None) -> Tensor:
    """Σ_t terms[:, t] · factors[:, t] for (samples, tokens, ...) tensors, in at least float32."""
    return native._feature_sums(terms, factors, False)


def channel_sums(terms: Tensor, factors: Tensor | None = None) -> Tensor:
    """The same from (samples, images, channels, ...) tensors to (samples, channels)."""
    return native._feature_sums(terms, factors, True)


def both_token_sums(terms: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """With the factors and without, in one pass."""
    return native._both_feature_sums(terms, factors, False, None)


def both_channel_sums(
    terms: Tensor, factors: Tensor, statistics: tuple[Tensor, Tensor, float] | None = None
) -> tuple[Tensor, Tensor]:
    """Given each channel's mean and variance, and eps, it normalises the factors first."""
    return native._both_feature_sums(terms, factors, True, statistics)
