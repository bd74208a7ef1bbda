"""Tells an average of copies of a module's integers from other values.

An average of weights computes `a * w + b * (1 - w)` for every buffer, in float32. That rounds a
seed, and can turn an index of 5 into 4.9999, which is then cut to 4.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from sjlt._modules.guarded import are_comparable

ADVICE = (
    "Only copies of one matrix can be averaged. Give the modules the same seed, masks and tables, "
    "or copy sjlt's integer buffers instead of averaging them."
)
# Drawn seeds are larger than this, and lie much further apart than float32's rounding.
_LEAST_DRAWN_SEED = 2**48
# Up to this, float32's rounding cannot be mistaken for the step to the next integer.
_MOST_DISTINCT = 2**20
# The most state_dicts whose plain mean is recognised.
_MOST_SUMMED = 64


def is_rounding_of(held: Tensor, new: Tensor) -> bool:
    return new.dtype in (torch.float32, torch.float64) and bool(_are_close(held, new).all())


def _are_close(integers: Tensor, floats: Tensor) -> Tensor:
    wanted = integers.to(floats)
    return (floats - wanted).abs() <= 4 * torch.finfo(floats.dtype).eps * wanted.abs()


def _seems_rounded(seed: int) -> bool:
    """Fewer than one drawn seed in 10⁷ fits float32, and people choose rounder ones."""
    fits_float32 = len(f"{abs(seed):b}".rstrip("0")) <= 24
    return abs(seed) > _LEAST_DRAWN_SEED and fits_float32 and seed.bit_count() > 4


def has_averaged_seed(held: Tensor, new: Tensor) -> bool:
    """Whether `new` is an average of copies of the seed tensor `held`, perhaps cast back."""
    if new.dtype == torch.int64:
        if not _seems_rounded(int(new[-1])) or abs(int(new[-1]) - int(held[-1])) <= _MOST_DISTINCT:
            return False
    elif not is_rounding_of(held[:-1], new[:-1]):
        return False
    counts = torch.arange(1, _MOST_SUMMED + 1, device=held.device)
    means = held[-1] * counts / counts  # a sum of seeds overflows before it is divided
    return bool(_are_close(means, new[-1].float()).any())


def screen_vector(held: Tensor, new: Tensor) -> Tensor:
    if is_rounding_of(held, new):
        return held
    if new.is_floating_point():
        is_inexact = new.frac().any() or new.abs().max() > 2 / torch.finfo(new.dtype).eps
        if is_inexact:
            raise ValueError(f"{new.dtype} values would change sjlt's matrix. {ADVICE}")
    return new


def screen_table(held: Tensor, new: Tensor) -> Tensor:
    if is_rounding_of(held, new):
        return held
    # No error, since torch.rand(d, c) * k is a way to draw rows.
    if new.is_floating_point() and new.frac().any():
        message = f"Fractions are cut off in a table. If they come from averaging: {ADVICE}"
        warnings.warn(message, stacklevel=4)
    return new


def restored(saved: Any, held: Any) -> Any:
    """Gives `held` in place of a saved average of its copies."""
    is_average = are_comparable(saved, held) and is_rounding_of(held, saved)
    return held.to(saved.device, copy=True) if is_average else saved


def restored_seed(saved: Any, held: Tensor) -> Any:
    """The same for a seed tensor."""
    # Floats cannot tell a seed such as a date from the next one, which the saved model may have.
    if not are_comparable(saved, held) or _MOST_DISTINCT < abs(int(held[-1])) < _LEAST_DRAWN_SEED:
        return saved
    return held.to(saved.device, copy=True) if has_averaged_seed(held, saved) else saved


def warn_if_rounded(seed: int) -> None:
    if _seems_rounded(seed):
        warnings.warn(
            f"The loaded seed, {seed % 2**64}, seems to have been rounded to float32, which makes "
            f"another matrix. {ADVICE}",
            stacklevel=2,
        )
