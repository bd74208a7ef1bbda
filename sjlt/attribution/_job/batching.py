"""Divides rows among processes, windows and batches.

A window is a range of rows that is sorted by length. Without lengths, it is one batch.
"""

from collections.abc import Iterator
from typing import Any

import numpy
from torch import Tensor

from sjlt import _checks
from sjlt.attribution._store.shards import Array

# Each process gets about this many stretches of rows, as the data may be sorted by length.
STRETCHES = 16
BATCHES_PER_WINDOW = 32  # a kill loses the window, and a longer one would save little padding
MAX_PADDING = 0.08  # of a batch's tokens


class Batching:
    def __init__(self, samples: int, batch_size: Any, lengths: Any, max_tokens: Any) -> None:
        self.size = _checks.in_range("batch_size", batch_size, 1)
        self._lengths = None if lengths is None else _checked_lengths(lengths, samples)
        self._max_tokens = 2**62
        if max_tokens is not None:
            self._max_tokens = _checks.in_range("max_tokens", max_tokens, 1)
            if self._lengths is None:
                raise ValueError("max_tokens needs lengths, with each sample's number of tokens")
            if (longest := self._lengths.max()) > self._max_tokens:
                raise ValueError(
                    f"max_tokens must be at least each of lengths, but is {self._max_tokens}, and "
                    f"sample {self._lengths.argmax()} has {longest}"
                )

    def shares(self, gaps: list[range], processes: int) -> list[list[range]]:
        rows = sum(map(len, gaps))
        length = self.size * -(rows // -(processes * STRETCHES * self.size))
        if self._lengths is not None:
            length = max(length, min(BATCHES_PER_WINDOW * self.size, -(rows // -processes)))
        shares: list[list[range]] = [[] for _ in range(processes)]
        loads = [0.0] * processes
        for stretch in gaps if processes == 1 else _cut(gaps, length):
            least = loads.index(min(loads))
            shares[least].append(stretch)
            loads[least] += len(stretch) if self._lengths is None else self._of(stretch).sum()
        return shares

    def batches(self, stretches: list[range]) -> Iterator[tuple[range, list[int]]]:
        """Each batch's window, and its rows in rising order."""
        if self._lengths is None:
            yield from ((rows, list(rows)) for rows in _cut(stretches, self.size))
            return
        for stretch in stretches:
            batches = numpy.maximum(self._of(stretch) / self._max_tokens, 1 / self.size).cumsum()
            count = max(1, round(batches[-1] / BATCHES_PER_WINDOW))
            stops = batches.searchsorted(batches[-1] * numpy.arange(1, count) / count).tolist()
            for start, stop in zip([0, *stops], [*stops, None], strict=True):
                window = stretch[start:stop]
                yield from ((window, rows) for rows in self.split(numpy.array(window)))

    def split(self, rows: Array) -> Iterator[list[int]]:
        """The longest come first, so that a lack of memory shows at once."""
        lengths = numpy.ones_like(rows) if self._lengths is None else self._lengths[rows]
        order = numpy.argsort(-lengths, kind="stable")
        while len(order):
            own = lengths[order[: min(self.size, self._max_tokens // lengths[order[0]])]]
            padded = own[0] * numpy.arange(1, len(own) + 1)
            count = (own.cumsum() >= (1 - MAX_PADDING) * padded).sum()
            yield sorted(rows[order[:count]].tolist())
            order = order[count:]

    def _of(self, rows: range) -> Array:
        assert self._lengths is not None
        return self._lengths[rows.start : rows.stop]


def spread(samples: int, count: int) -> Array:
    """At most `count` rows from all over. The steps are uneven, as the data may repeat itself."""
    if samples <= count:
        return numpy.arange(samples)
    edges = numpy.arange(count + 1) * samples // count
    rows: Array = edges[:-1] + (numpy.arange(count) * 0.618034 % 1 * numpy.diff(edges)).astype(int)
    return rows


def _cut(stretches: list[range], size: int) -> Iterator[range]:
    for rows in stretches:
        yield from (rows[first : first + size] for first in range(0, len(rows), size))


def _checked_lengths(lengths: Any, samples: int) -> Array:
    values = numpy.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if values.dtype.kind not in "iu" or values.shape != (samples,):
        raise ValueError(
            f"lengths must be {samples} integers, one for each sample, but is "
            f"{list(values.shape)} of {values.dtype}"
        )
    if values.min() < 0:
        raise ValueError(f"lengths must not be negative, but that of sample {values.argmin()} is")
    return numpy.maximum(values.astype(numpy.int64), 1)
