"""Tells which sample owns each row, from backward passes in which each loss has its tag as weight.

A tag is ±2ʲ. A pass is linear, and such a scaling is exact. So a row's gradient is that of the
plain pass times the tag of its owner. A row that fits no tag is shared. A few random sums of each
row, its fingerprint, suffice to tell.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.sites import Site

EXPONENTS = 64  # in one pass. float16 has none to spare, and tells samples apart by sign alone.
FINGERPRINT_SIZE = 8
NOISE = 1e-4  # of a site's gradient: a sample that has none there may seem to have this much

# What stands in the place of a row's owner. The last two apply to all rows of a site.
NOBODY = -1
SHARED = -2
NOT_FINITE = -3


class Reading(NamedTuple):
    owners: Tensor  # (sites, rows)
    # (2, samples), both squared: the size of a sample's rows at all the sites, and their relative
    # misfit to its tags at the worst site.
    sizes_and_misfits: Tensor


class Tags:
    """A sample's number is written in digits, each of a sign and an exponent, one for each pass."""

    def __init__(self, samples: int, has_float16: bool, tolerance: float) -> None:
        self._samples = samples
        self._tolerance = tolerance
        self.noise = min(NOISE, tolerance)
        # Give each sample a tag other than 1, to detect a backward pass that ignores the weights.
        if has_float16:
            self._exponents = 1
            self._lowest_exponent = 0
            self._first_number = 1
        else:
            self._exponents = EXPONENTS
            self._lowest_exponent = 1
            self._first_number = 0
        self.passes: list[Tensor] = []
        numbers = torch.arange(samples, device="cpu") + self._first_number
        while samples > 1 and numbers.any():
            exponents = numbers % self._exponents + self._lowest_exponent
            is_negative = numbers // self._exponents % 2 == 1
            magnitudes = 2.0 ** exponents.double()
            self.passes.append(torch.where(is_negative, -magnitudes, magnitudes))
            numbers //= 2 * self._exponents

    def read(self, fingerprints: Tensor) -> Reading:
        """Takes (the plain pass and then the tagged ones, sites, rows, FINGERPRINT_SIZE)."""
        plain, *tagged_passes = fingerprints.double()
        row_sizes = plain.square().sum(-1)
        owners = self._likeliest_owners(plain, row_sizes, tagged_passes)
        row_misfits = torch.zeros_like(row_sizes)
        for tagged, tags in zip(tagged_passes, self.passes, strict=True):
            row_tags = tags.to(tagged.device, non_blocking=True)[owners, None]
            row_misfits += (tagged / row_tags - plain).square().sum(-1)

        zeros = row_sizes.new_zeros(len(row_sizes), self._samples)
        sizes = zeros.scatter_add(1, owners, row_sizes)
        misfits = zeros.scatter_add(1, owners, row_misfits)
        floor = (self.noise / self._tolerance) ** 2 * sizes.mean(1, keepdim=True)
        fits = (misfits <= self._tolerance**2 * (sizes + floor)).all(1, keepdim=True)
        # If a site fits as a whole, the rows that do not fit their tag are only rounding noise.
        owners = owners.where(4 * row_misfits < row_sizes, NOBODY)
        owners = owners.where(fits, SHARED).where(floor.isfinite(), NOT_FINITE)
        relative_misfits = (misfits / (sizes + floor)).nan_to_num(0)
        return Reading(owners.int(), torch.stack([sizes.sum(0), relative_misfits.amax(0)]))

    def _likeliest_owners(
        self, plain: Tensor, row_sizes: Tensor, tagged_passes: list[Tensor]
    ) -> Tensor:
        numbers = torch.zeros_like(row_sizes, dtype=torch.int64)
        for tagged in reversed(tagged_passes):  # the last pass has the leading digit
            squared_ratios = tagged.square().sum(-1) / row_sizes
            exponents = (squared_ratios.log2() / 2).round().nan_to_num(0, 0, 0)
            exponents = (exponents - self._lowest_exponent).clamp(0, self._exponents - 1).long()
            sign_bits = (tagged * plain).sum(-1) < 0
            numbers = (2 * numbers + sign_bits) * self._exponents + exponents
        return (numbers - self._first_number).clamp(0, self._samples - 1)


def fingerprints_of(site: Site, delta: Tensor) -> Tensor:
    """(rows, FINGERPRINT_SIZE)"""
    leading_dims = len(site.rows)
    if site.rule.row_dims() > 1 and delta.stride(leading_dims) == 1:  # the channels are last
        delta = delta.movedim(leading_dims, -1)
    rows = delta.reshape(-1, delta.shape[leading_dims:].numel())
    if rows.dtype == torch.float16:  # the sums might overflow
        rows = rows.bfloat16()
    return rows @ _directions(rows.shape[1], rows.dtype, rows.device)


@functools.lru_cache(maxsize=32)
def _directions(features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian, as signs alone would let equal entries cancel."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(features, FINGERPRINT_SIZE, generator=generator, device=device).to(dtype)
