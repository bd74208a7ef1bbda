"""Measures which sample owns each row of each site, and sketches each sample from its own rows.

In an extra backward pass, each loss is weighted by its tag, ±2ʲ. A pass is linear, and such a
scaling is exact. So a row's gradient is that of the plain pass times the tag of its owner. A row
that fits no tag is shared. A few random sums of each row, its fingerprint, suffice to tell.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.rows import Rows, padded_runs
from sjlt.attribution._capture.sites import Key, Site
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._model import copy_to_host

EXPONENTS = 64  # in one pass. float16 has none to spare, and tells samples apart by sign alone.
FINGERPRINT_SIZE = 8
# How far two passes may differ, by the bytes of a number. A GPU adds in no fixed order.
TOLERANCES = {8: 1e-6, 4: 5e-3, 2: 0.1}
NOISE = 1e-4  # of a site's gradient: a sample that has none there may seem to have this much
MAX_PADDING = 3  # times the real rows
MIN_WAITING_BYTES = {True: 2**28, False: 2**24}  # on a GPU or not. A large model gets more.
NOBODY, SHARED, NOT_FINITE = -1, -2, -3


def tolerance(dtypes: set[torch.dtype], is_repeatable: bool = False) -> float:
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    allowed = TOLERANCES[max(2, coarsest.to_real().itemsize)]
    return min(allowed, 64 * torch.finfo(coarsest).eps) if is_repeatable else allowed


class _Waiting(NamedTuple):
    site: Site
    delta: Tensor
    saved: list[Tensor]
    fingerprints: Tensor  # (the plain pass and the tagged ones, rows, FINGERPRINT_SIZE)


class Owners:
    """Give `note` a pass for each of `tags`, then give `add` the plain pass, and `finish`."""

    def __init__(self, sums: Sums, dtypes: set[torch.dtype], copies: bool, inputs: int) -> None:
        """It `copies` what a custom Function might overwrite. `inputs` is for `most_inputs`."""
        self._sums, self._copies, self._inputs = sums, copies, inputs
        self._tolerance = tolerance(dtypes, sums.plan.parameters[0].device.type == "cpu")
        # No sample has only tags of 1, which a gradient that ignores the weights would fit.
        self._exponents, self._lowest = (1, 0) if torch.float16 in dtypes else (EXPONENTS, 1)
        self.tags: list[Tensor] = []
        numbers = torch.arange(sums.samples, device="cpu") + 1 - self._lowest
        while sums.samples > 1 and numbers.any():  # each pass tells one digit of a sample's number
            signs = 1 - 2 * (numbers // self._exponents % 2)
            self.tags.append(signs * 2.0 ** (numbers % self._exponents + self._lowest).double())
            numbers //= 2 * self._exponents
        self._tagged: dict[tuple[int, Key], deque[Tensor]] = defaultdict(deque)
        self._waiting: list[_Waiting] = []
        self._waiting_bytes = 0
        self._read_groups: list[tuple[list[_Waiting], Callable[[], Tensor]]] = []
        self._known: dict[Any, tuple[Tensor, Rows, Tensor | None]] = {}
        self.shared: list[Site] = []
        self.is_finite = True
        # Among the sites whose first dimension is `inputs` long, the most that one sample owns.
        self.most_inputs = 0

    def note(self, number: int, layout: int, site: Site, delta: Tensor, saved: object) -> None:
        if delta.numel():
            delta = site.shrunk(self._sums.plan, delta)
            self._tagged[number, site.key].append(_fingerprints(site, delta))

    def add(self, layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        """Sites wait for each other, so that a few launches read the owners of many."""
        if not delta.numel():
            return
        delta = site.shrunk(self._sums.plan, delta)
        plain = _fingerprints(site, delta)
        queues = [self._tagged[number, site.key] for number in range(len(self.tags))]
        tagged = [each.popleft() for each in queues if each and each[0].shape == plain.shape]
        if len(tagged) < len(queues):
            self.shared.append(site)
            return
        tensors = [delta, *saved]
        delta, *saved = [each.clone() for each in tensors] if self._copies else tensors
        fingerprints = torch.stack([plain, *tagged])
        self._waiting.append(_Waiting(site, delta, saved, fingerprints))
        self._waiting_bytes += sum(each.nbytes for each in tensors) + 32 * fingerprints.numel()
        if self._waiting_bytes > max(MIN_WAITING_BYTES[delta.is_cuda], self._sums.max_bytes // 3):
            self._flush()

    def finish(self) -> None:
        self._flush()
        self._flush()

    def _flush(self) -> None:
        """Starts to read the waiting sites, and adds earlier ones, so the GPU never runs dry."""
        groups, earlier = defaultdict(list), self._read_groups
        for each in self._waiting:
            groups[each.fingerprints.shape, each.delta.device].append(each)
        self._waiting, self._waiting_bytes = [], 0
        self._read_groups = [
            (group, copy_to_host(self._read(torch.stack([x.fingerprints for x in group], 1))))
            for group in groups.values()
        ]
        for group, wait in earlier:
            for (site, delta, saved, _), owners in zip(group, wait(), strict=True):
                self._add_site(site, delta, saved, owners)

    def _add_site(self, site: Site, delta: Tensor, saved: list[Tensor], owners: Tensor) -> None:
        self.is_finite &= int(owners[0]) != NOT_FINITE
        self.shared += [site] * (int(owners[0]) == SHARED)
        if self._inputs and site.rows[:1] == (self._inputs,):
            counts = (owners.view(self._inputs, -1).amax(1).clamp_min(NOBODY) + 1).bincount()
            self.most_inputs = max([self.most_inputs, *counts[1:].tolist()])
        if self.shared or not self.is_finite:
            return
        # Sites with as many rows mostly have the same owners, but for rows without a gradient.
        key = len(owners), delta.device
        if key not in self._known or not ((owners == self._known[key][0]) | (owners < 0)).all():
            self._known[key] = owners, *self._rows(owners, delta.device)
        _, rows, samples = self._known[key]
        if samples is None:
            site.add_to(self._sums, rows, delta, saved)
        elif len(samples):
            part = Sums(self._sums.plan, len(samples))
            site.add_to(part, rows, delta, saved)
            self._sums.add_part(part, samples)

    def _read(self, fingerprints: Tensor) -> Tensor:
        """(sites, rows) owners. A site that is SHARED or NOT_FINITE says so in each row."""
        plain, *tagged = fingerprints.double()
        squares = plain.square().sum(-1)
        owners, misfits = torch.zeros_like(squares, dtype=torch.int64), torch.zeros_like(squares)
        for own in tagged[::-1]:
            exponents = ((own.square().sum(-1) / squares).log2() / 2).round().nan_to_num(0, 0, 0)
            digits = (exponents - self._lowest).clamp(0, self._exponents - 1).long()
            is_negative = (own * plain).sum(-1) < 0
            owners = (2 * owners + is_negative) * self._exponents + digits
        owners = (owners + self._lowest - 1).clamp(0, self._sums.samples - 1)
        for own, tags in zip(tagged, self.tags, strict=True):
            misfits += (
                (own / tags.to(own.device, non_blocking=True)[owners, None] - plain)
                .square()
                .sum(-1)
            )
        zeros = squares.new_zeros(len(squares), self._sums.samples)
        errors, sizes = (zeros.scatter_add(1, owners, each) for each in (misfits, squares))
        noise = min(NOISE, self._tolerance) ** 2 * sizes.mean(1, keepdim=True)
        fits = (errors <= self._tolerance**2 * sizes + noise).all(1, keepdim=True)
        # The rows that do not fit their tag are then only rounding noise.
        owners = owners.where(4 * misfits < squares, NOBODY).where(fits, SHARED)
        return owners.where(noise.isfinite(), NOT_FINITE).int()

    def _rows(self, owners: Tensor, device: torch.device) -> tuple[Rows, Tensor | None]:
        """If padding would cost too much, it splits samples up, and gives each part's sample."""
        samples, count = self._sums.samples, len(owners)
        places = torch.arange(count, device="cpu")
        if count % samples == 0 and ((owners == places * samples // count) | (owners < 0)).all():
            return Rows(samples), None
        counts = torch.bincount(owners + 1, minlength=samples + 1)[1:]
        sizes = counts.tolist()
        total, length = sum(sizes), max(sizes)
        if not total:
            return Rows(0), owners[:0]
        # Adam's step needs each sample's whole gradient.
        splits = samples * length > MAX_PADDING * total and not self._sums.plan.adam
        length = -(total // (sizes.count(0) - samples)) if splits else length
        length += -length % 8 if length > 8 else 0  # aligned, for the matrix products
        parts = -(counts // -length) if splits else torch.ones_like(counts)
        found = owners, counts, parts * length, torch.repeat_interleave(parts)
        owners, counts, lengths, members = (each.to(device, non_blocking=True) for each in found)
        owned = owners.argsort(stable=True)[count - total :]
        order = padded_runs(owned, counts, lengths, len(members) * length)
        return Rows(len(members), 1, order), members if splits else None


def _fingerprints(site: Site, delta: Tensor) -> Tensor:
    if site.rule.row_dims > 1 and delta.stride(len(site.rows)) == 1:  # the channels are last
        delta = delta.movedim(len(site.rows), -1)
    rows = delta.reshape(-1, delta.shape[len(site.rows) :].numel())
    rows = rows.bfloat16() if rows.dtype == torch.float16 else rows  # the sums might overflow
    return rows @ _directions(rows.shape[1], rows.dtype, rows.device)


@functools.lru_cache(maxsize=32)
def _directions(features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian, as signs alone would let equal entries cancel."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(features, FINGERPRINT_SIZE, generator=generator, device=device).to(dtype)
