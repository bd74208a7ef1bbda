"""Measures which sample owns each row of each site, and hands the site on with its rows grouped."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._integers import ceil_div, round_up
from sjlt.attribution._capture.rows import Rows, padded_runs
from sjlt.attribution._capture.sites import Key, Site
from sjlt.attribution._engine.consumer import Consumer
from sjlt.attribution._engine.forward import Forward
from sjlt.attribution._engine.rounding import coarsest, tolerance
from sjlt.attribution._engine.tags import NOBODY, NOT_FINITE, SHARED, Tags, fingerprints_of
from sjlt.attribution._model import copy_to_host

MAX_PADDING = 3  # times the real rows
ALIGNMENT = 8  # of a group's rows, for the matrix products
# Of the sites that wait to be read. A large model gets more.
MIN_WAITING_BYTES_ON_GPU = 2**28
MIN_WAITING_BYTES_ON_CPU = 2**24
BYTES_TO_READ_A_NUMBER = 32  # of a fingerprint
ROWLESS_SIZE = 2.0**-8  # of the largest sample: the guess for one that seems to own no row
MAX_BALANCING_EXPONENT = 30
MAX_BALANCING_EXPONENT_IN_FLOAT16 = 12


class _Waiting(NamedTuple):
    site: Site
    delta: Tensor
    saved: list[Tensor]
    fingerprints: Tensor  # (the plain pass and then the tagged ones, rows, FINGERPRINT_SIZE)


class _BeingRead(NamedTuple):
    sites: list[_Waiting]
    wait_for_owners: Callable[[], Tensor]
    wait_for_sizes_and_misfits: Callable[[], Tensor]


class _Grouping(NamedTuple):
    owners: Tensor  # of each row
    rows: Rows


class Owners:
    """Give `note_tagged` a pass for each of `tags.passes`, `add` the plain pass, and `finish`."""

    def __init__(self, forward: Forward, consumer: Consumer, only_checks: bool = False) -> None:
        self._forward = forward
        self._only_checks = only_checks  # for shared rows, and hands nothing on
        self._consumer = consumer
        is_on_cpu = all(device.type == "cpu" for device in forward.trainable.devices)
        self._tolerance = tolerance(forward.dtypes, adds_in_fixed_order=is_on_cpu)
        self.tags = Tags(forward.samples, torch.float16 in forward.dtypes, self._tolerance)
        # By pass and site. Each pass meets the sites in the same order.
        self._tagged: dict[tuple[int, Key], deque[Tensor]] = defaultdict(deque)
        self._waiting: list[_Waiting] = []
        self._waiting_bytes = 0
        self._being_read: list[_BeingRead] = []
        self._last_groupings: dict[tuple[int, torch.device], _Grouping] = {}
        self._squared_sizes = torch.zeros(forward.samples, dtype=torch.float64, device="cpu")
        self._squared_misfits = torch.zeros_like(self._squared_sizes)

        self.shared_sites: list[Site] = []
        self.is_finite = True
        # The most rows of the model's input that one sample owns, if the loss may select samples.
        self.most_model_rows = 0

    def note_tagged(
        self, number: int, layout: int, site: Site, delta: Tensor, saved: list[Tensor]
    ) -> None:
        if delta.numel():
            delta = self._consumer.compact(site, delta)
            self._tagged[number, site.key].append(fingerprints_of(site, delta))

    def add(self, layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        """Sites wait for each other, so that a few launches read the owners of many."""
        if not delta.numel():
            return
        delta = self._consumer.compact(site, delta)
        fingerprints = [fingerprints_of(site, delta)]
        for number in range(len(self.tags.passes)):
            queue = self._tagged[number, site.key]
            if not queue or queue[0].shape != fingerprints[0].shape:
                self.shared_sites.append(site)
                return
            fingerprints.append(queue.popleft())
        if self._forward.graph.functions:  # one of them might overwrite the tensors meanwhile
            delta = delta.clone()
            saved = [tensor.clone() for tensor in saved]
        waiting = _Waiting(site, delta, saved, torch.stack(fingerprints))
        self._waiting.append(waiting)

        self._waiting_bytes += delta.nbytes + sum(tensor.nbytes for tensor in saved)
        self._waiting_bytes += BYTES_TO_READ_A_NUMBER * waiting.fingerprints.numel()
        least = MIN_WAITING_BYTES_ON_GPU if delta.is_cuda else MIN_WAITING_BYTES_ON_CPU
        if self._waiting_bytes > max(least, self._consumer.max_bytes // 3):
            self._advance()

    def finish(self) -> None:
        while self._waiting or self._being_read:
            self._advance()

    def balancing_weights(self) -> Tensor | None:
        """Weights for a second measurement, if a small sample's share of a row might have hidden.

        Beside a large sample's share, it looks like rounding, although it may be most of the small
        one's gradient. With these weights all samples are about equally large.
        """
        sizes = self._squared_sizes.sqrt()
        largest = sizes.max()
        if self.shared_sites or not self.is_finite or not 0 < largest < torch.inf:
            return None
        sizes = sizes.where(sizes > 0, ROWLESS_SIZE * largest)
        # A share under this changes too few roundings, or passes for a site's noise.
        eps = torch.finfo(coarsest(self._forward.dtypes)).eps
        resolution = max(eps / 32, 10 * self.tags.noise * self._tolerance)
        largest_hidden = ((self._squared_misfits.sqrt() + resolution) * sizes).max()
        if largest_hidden <= self._tolerance * sizes.min():
            return None
        has_float16 = torch.float16 in self._forward.dtypes
        most = MAX_BALANCING_EXPONENT_IN_FLOAT16 if has_float16 else MAX_BALANCING_EXPONENT
        exponents = (largest / sizes).log2().floor().clamp(max=most)
        return 2**exponents if exponents.any() else None

    def _advance(self) -> None:
        """Starts to read the waiting sites before it hands on earlier ones, to keep a GPU busy."""
        earlier = self._being_read
        alike: dict[tuple[torch.Size, torch.device], list[_Waiting]] = defaultdict(list)
        for waiting in self._waiting:
            alike[waiting.fingerprints.shape, waiting.delta.device].append(waiting)
        self._being_read = [self._start_reading(sites) for sites in alike.values()]
        self._waiting = []
        self._waiting_bytes = 0
        for sites, wait_for_owners, wait_for_sizes_and_misfits in earlier:
            sizes, misfits = wait_for_sizes_and_misfits()
            self._squared_sizes += sizes
            self._squared_misfits = self._squared_misfits.maximum(misfits)
            for waiting, owners in zip(sites, wait_for_owners(), strict=True):
                self._hand_on(waiting, owners)

    def _start_reading(self, sites: list[_Waiting]) -> _BeingRead:
        reading = self.tags.read(torch.stack([waiting.fingerprints for waiting in sites], 1))
        return _BeingRead(sites, *map(copy_to_host, reading))

    def _hand_on(self, waiting: _Waiting, owners: Tensor) -> None:
        site, delta, saved, _ = waiting
        verdict = int(owners[0])
        if verdict == NOT_FINITE:
            self.is_finite = False
        elif verdict == SHARED:
            self.shared_sites.append(site)
        if self._forward.may_select_samples and site.rows[:1] == (self._forward.model_rows,):
            self._count_model_rows(owners)
        if self.shared_sites or not self.is_finite or self._only_checks:
            return
        rows = self._rows(owners, delta.device)
        if rows.groups:
            self._consumer.take(site, rows, delta, saved)

    def _count_model_rows(self, owners: Tensor) -> None:
        owner_of_model_row = owners.view(self._forward.model_rows, -1).amax(1)
        counts = owner_of_model_row[owner_of_model_row > NOBODY].bincount()
        self.most_model_rows = max([self.most_model_rows, *counts.tolist()])

    def _rows(self, owners: Tensor, device: torch.device) -> Rows:
        """Sites with as many rows mostly have the same owners, but for rows without a gradient."""
        key = len(owners), device
        last = self._last_groupings.get(key)
        if last is None or not _agree(owners, last.owners):
            may_split = not self._consumer.needs_all_samples
            last = _Grouping(owners, grouped(owners, self._forward.samples, may_split, device))
            self._last_groupings[key] = last
        return last.rows


def _agree(owners: Tensor, expected: Tensor) -> bool:
    return bool(((owners == expected) | (owners == NOBODY)).all())


def grouped(owners: Tensor, samples: int, may_split: bool, device: torch.device) -> Rows:
    """If padding would cost too much, and it `may_split`, a large sample gets several groups."""
    count = len(owners)
    if count % samples == 0:
        in_equal_blocks = torch.arange(count, device="cpu") // (count // samples)
        if _agree(owners, in_equal_blocks):
            return Rows(samples)
    sizes = torch.bincount(owners[owners != NOBODY], minlength=samples)
    owned_count = int(sizes.sum())
    if owned_count == 0:
        return Rows(0)

    length = int(sizes.max())  # of each group
    splits = may_split and samples * length > MAX_PADDING * owned_count
    if splits:
        length = ceil_div(owned_count, int(sizes.count_nonzero()))
    if length > ALIGNMENT:
        length = round_up(length, ALIGNMENT)
    groups_of_sample = (sizes + length - 1) // length if splits else torch.ones_like(sizes)
    group_owners = torch.repeat_interleave(groups_of_sample)
    groups = len(group_owners)

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    owned_rows = moved(owners).argsort(stable=True)[count - owned_count :]  # NOBODY comes first
    lengths = moved(groups_of_sample * length)
    order = padded_runs(owned_rows, moved(sizes), lengths, groups * length)
    is_padded = owned_count < groups * length
    return Rows(groups, 1, order, is_padded, moved(group_owners) if splits else None)
