"""λ, which is added to H before it is inverted. docs/attribution.md gives the rule."""

from collections.abc import Callable

from torch import Tensor

# The automatic λ, in multiples of the mean and of the typical eigenvalue. Both leave out the
# eigenvalues that must be zero because there are fewer rows than k.
DAMPING_IN_MEANS = 0.3
DAMPING_IN_TYPICAL_VALUES = 8.0
SMALLEST_SHARE = 0.01  # of the mean. It keeps eigenvalues of zero from ruling the typical one.
# Of H's trace. Repeated samples raise λ only until it discounts this much. A text has a label for
# each token, so its repeats do bring new directions, and the usual λ already discounts more.
MAX_DISCOUNTED_SHARE = 0.2
BISECTIONS = 32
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


def raised_for_repeats(shift: Tensor, values: Tensor, count: int, sources: int) -> Tensor:
    """For an H with these eigenvalues, whose `count` rows came from fewer samples.

    More rows make the automatic λ smaller, but more draws of a label show no new input. So λ stays
    near trace / sources, the eigenvalue that an average sample makes by itself.
    """
    trace = values.sum()
    low = shift
    high = shift.maximum(trace * (1 / sources - 1 / count))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        is_allowed = (values * (middle / (values + middle))).sum() <= MAX_DISCOUNTED_SHARE * trace
        low = middle.where(is_allowed, low)
        high = high.where(is_allowed, middle)
    return low


def is_tiny(damping: float | None, k: int) -> bool:
    """Whether it could be too small for some H. No eigenvalue exceeds k times their mean."""
    return damping is not None and k / damping > MAX_CANCELLATION


def check_cancellation(damping: float | None, ratio: Tensor) -> None:
    if not ratio <= MAX_CANCELLATION:
        raise ValueError(
            f"damping={damping:g} is too small for this H, which has eigenvalues of about zero: "
            "the scores would be rounding noise. Pass a larger one, or None"
        )
