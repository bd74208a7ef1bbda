"""λ, which is added to H before it is inverted. docs/attribution.md gives the rule."""

from collections.abc import Callable

from torch import Tensor

# The automatic λ, in multiples of the mean and of the typical eigenvalue. Both leave out the
# eigenvalues that must be zero because there are fewer rows than k.
DAMPING_IN_MEANS = 0.3
DAMPING_IN_TYPICAL_VALUES = 8.0
SMALLEST_SHARE = 0.01  # of the mean. It keeps eigenvalues of zero from ruling the typical one.
# Of the terms of a difference to their result. float64 then leaves about four digits of a score.
MAX_CANCELLATION = 2.0**40


def shift_for(
    damping: float | None, trace: Tensor, count: int, k: int, mean_log: Callable[[Tensor], Tensor]
) -> Tensor:
    """For an H of `count` rows. `mean_log(shift)` is the mean logarithm of eigenvalue + shift."""
    trace = trace.where(trace > 0, 1)
    if damping is not None:
        return damping * trace / k
    rank = min(count, k)
    mean = trace / rank
    # The geometric mean is about the median, and takes no eigenvalues to compute.
    shifted = mean_log(SMALLEST_SHARE * mean).exp()
    typical = (shifted - SMALLEST_SHARE * mean).maximum(1e-9 * mean)
    # If most eigenvalues are about zero, the mean understates the ones that matter.
    base = DAMPING_IN_MEANS * mean * shifted / typical
    # The small eigenvalues are mostly noise if there are about as many rows as k.
    return base + DAMPING_IN_TYPICAL_VALUES * typical * rank / max(count, k)


def is_tiny(damping: float | None, k: int) -> bool:
    """Whether it could be too small for some H. No eigenvalue exceeds k times their mean."""
    return damping is not None and k / damping > MAX_CANCELLATION


def check_cancellation(damping: float | None, ratio: Tensor) -> None:
    if not ratio <= MAX_CANCELLATION:
        raise ValueError(
            f"damping={damping:g} is too small for this H, which has eigenvalues of about zero: "
            "the scores would be rounding noise. Pass a larger one, or None"
        )
