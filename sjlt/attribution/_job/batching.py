"""Divides rows among processes, windows and batches.

A window is a range of rows that is sorted by length. Without lengths, it is one batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy
from torch import Tensor

from sjlt import _checks
from sjlt._integers import ceil_div
from sjlt.attribution._store.shards import Array

# Each process gets about this many stretches of rows, as the data may be sorted by length.
STRETCHES = 16
BATCHES_PER_WINDOW = 32  # a kill loses the window, and a longer one would save little padding
MAX_PADDING = 0.08  # of a batch's tokens


class Batching:
    def __init__(self, samples: int, batch_size: Any, lengths: Any, max_tokens: Any) -> None:
        self.size = _checks.in_range("batch_size", batch_size, 1)
        self._given_lengths = None if lengths is None else checked_lengths(lengths, samples)
        self._lengths: Array | None = None
        if self._given_lengths is not None:
            self._lengths = numpy.maximum(self._given_lengths, 1)
        self._max_tokens = 2**62
        if max_tokens is not None:
            self._max_tokens = _checks.in_range("max_tokens", max_tokens, 1)
            if self._lengths is None:
                raise ValueError("max_tokens needs lengths, with each sample's number of tokens")
            longest = self._lengths.max()
            if longest > self._max_tokens:
                raise ValueError(
                    f"max_tokens must be at least each of lengths, but is {self._max_tokens}, and "
                    f"sample {self._lengths.argmax()} has {longest}"
                )

    def shares(self, gaps: list[range], processes: int) -> list[list[range]]:
        """Each process's stretches of rows. The next stretch goes to the one with least work."""
        if processes == 1:
            return [list(gaps)]
        rows = sum(map(len, gaps))
        stretch_rows = self.size * ceil_div(rows, processes * STRETCHES * self.size)
        if self._lengths is not None:
            # Fill a window if every process can, as a short one needs more padding.
            window_rows = min(BATCHES_PER_WINDOW * self.size, ceil_div(rows, processes))
            stretch_rows = max(stretch_rows, window_rows)
        shares: list[list[range]] = [[] for _ in range(processes)]
        loads = [0.0] * processes
        for stretch in _cut(gaps, stretch_rows):
            process = loads.index(min(loads))
            shares[process].append(stretch)
            load = len(stretch) if self._lengths is None else self._lengths_of(stretch).sum()
            loads[process] += load
        return shares

    def batches(self, stretches: list[range]) -> Iterator[tuple[range, list[int]]]:
        """Each batch's window, and its rows in rising order."""
        if self._lengths is None:
            for window in _cut(stretches, self.size):
                yield window, list(window)
            return
        for stretch in stretches:
            for window in self._windows(stretch):
                for rows in self.split(numpy.array(window)):
                    yield window, rows

    def split(self, rows: Array) -> Iterator[list[int]]:
        """Batches of like length. The longest come first, so a lack of memory shows at once."""
        lengths = numpy.ones_like(rows) if self._lengths is None else self._lengths[rows]
        order = numpy.argsort(-lengths, kind="stable")
        while len(order):
            longest = lengths[order[0]]
            capacity = min(self.size, self._max_tokens // longest)
            # For a batch of the next 1, 2, ... samples:
            real_tokens = lengths[order[:capacity]].cumsum()
            padded_tokens = longest * numpy.arange(1, len(real_tokens) + 1)
            count = numpy.count_nonzero(real_tokens >= (1 - MAX_PADDING) * padded_tokens)
            yield sorted(rows[order[:count]].tolist())
            order = order[count:]

    def longest(self, rows: Array) -> int:
        return int(rows[0 if self._lengths is None else self._lengths[rows].argmax()])

    def are_empty(self, rows: list[int]) -> bool:
        return self._given_lengths is not None and not self._given_lengths[rows].any()

    def longer_sample(self, rows: list[int]) -> int | None:
        """The shortest with several tokens, if none of these has."""
        if self._lengths is None or self._lengths[rows].max() > 1 or self._lengths.max() == 1:
            return None
        return int(numpy.where(self._lengths > 1, self._lengths, self._lengths.max() + 1).argmin())

    def _windows(self, stretch: range) -> list[range]:
        """Cuts it into windows of about `BATCHES_PER_WINDOW` batches."""
        batch_fractions = numpy.maximum(self._lengths_of(stretch) / self._max_tokens, 1 / self.size)
        batches_so_far = batch_fractions.cumsum()
        batches = batches_so_far[-1]
        count = max(1, round(batches / BATCHES_PER_WINDOW))
        cuts = batches_so_far.searchsorted(batches * numpy.arange(1, count) / count).tolist()
        return [stretch[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(stretch)])]

    def _lengths_of(self, rows: range) -> Array:
        assert self._lengths is not None
        return self._lengths[rows.start : rows.stop]


def spread(samples: int, count: int) -> Array:
    """At most `count` rows from all over. The steps are uneven, as the data may repeat itself."""
    if samples <= count:
        return numpy.arange(samples)
    edges = numpy.arange(count + 1) * samples // count
    fractions = numpy.arange(count) * 0.618034 % 1  # multiples of the golden ratio never repeat
    rows: Array = edges[:-1] + (fractions * numpy.diff(edges)).astype(int)
    return rows


def _cut(stretches: list[range], size: int) -> Iterator[range]:
    for rows in stretches:
        for first in range(0, len(rows), size):
            yield rows[first : first + size]


def checked_lengths(lengths: Any, samples: int) -> Array:
    values = numpy.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if values.dtype.kind not in "iu" or values.shape != (samples,):
        raise ValueError(
            f"lengths must be {samples} integers, one for each sample, but is "
            f"{list(values.shape)} of {values.dtype}"
        )
    if values.min() < 0:
        raise ValueError(f"lengths must not be negative, but that of sample {values.argmin()} is")
    return values.astype(numpy.int64)
