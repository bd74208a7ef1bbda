"""Gathers sketches into shards, which another thread writes while the next batches run."""

import math
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import torch
from torch import Tensor

from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import RECORD, Array, Shards, bytes_of

# A shard ends at whichever comes first. The time bounds the work that a kill can undo.
SHARD_BYTES = 2**25
SHARD_SECONDS = 30.0
# A smaller batch is copied, or a shard would hold thousands of pieces of pinned memory.
MIN_KEPT_BYTES = 2**20
MAX_UNDERFLOW = 0.01  # the share of a sketch's norm that float16 may lose


class Writer:
    """A shard holds whole windows, so that any of its batches can be run again."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._dtype = DTYPES[shards.manifest.dtype]
        self._row_shape = shards.manifest.row_shape[0], shards.manifest.cell_bytes
        # The shard in progress: its rows, and the bytes and records of each of its windows.
        self._rows = range(0)
        self._parts: list[Array] = []
        self._records: list[Array] = []
        self._missing_rows = 0  # of the last window
        self._due = time.monotonic() + SHARD_SECONDS
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *error: object) -> None:
        """Also after an exception, so that the finished rows are kept."""
        with self._thread:
            if self._missing_rows:
                self._parts.pop()
                self._records.pop()
            self._end_shard()
            self._wait()

    def add(self, window: range, rows: list[int], sketches: Tensor, records: Array) -> None:
        """Takes one batch of a window, as (samples, layers, k), or packed. It may keep them."""
        if not self._missing_rows:
            self._start_window(window)
        places = numpy.array(rows) - window.start
        is_packed = sketches.dtype == torch.uint8
        if is_packed:
            norms = sketches.view(torch.float64)[..., :1]
            self._check_range(rows, norms)
        else:
            self._check_range(rows, sketches)
            sketches = sketches.to(self._dtype)
        data = bytes_of(sketches.contiguous())
        if data.nbytes >= MIN_KEPT_BYTES and rows == list(window):
            self._parts[-1] = data
        else:
            self._parts[-1][places] = data
        self._records[-1][places] = records
        self._missing_rows -= len(rows)

        row_bytes = math.prod(self._row_shape)
        is_full = len(self._rows) * row_bytes >= SHARD_BYTES
        if not self._missing_rows and (is_full or time.monotonic() >= self._due):
            self._end_shard()
        elif self._writing and self._writing.done():
            self._wait()  # to report a full disk at once

    def _start_window(self, window: range) -> None:
        if window.start != self._rows.stop:  # a shard's rows are consecutive
            self._end_shard()
            self._rows = range(window.start, window.start)
        self._parts.append(numpy.empty((len(window), *self._row_shape), "u1"))
        self._records.append(numpy.empty(len(window), RECORD))
        self._rows = range(self._rows.start, window.stop)
        self._missing_rows = len(window)

    def _end_shard(self) -> None:
        self._wait()
        if self._parts:
            start = self._rows.start
            parts = self._parts
            records = numpy.concatenate(self._records)
            self._rows = range(self._rows.stop, self._rows.stop)
            self._parts = []
            self._records = []
            self._writing = self._thread.submit(self._shards.write, start, parts, records)
        self._due = time.monotonic() + SHARD_SECONDS

    def _wait(self) -> None:
        writing = self._writing
        self._writing = None  # first, so that a failed write is raised only once
        if writing:
            writing.result()

    def _check_range(self, rows: list[int], sketches: Tensor) -> None:
        """Raises if the dtype cannot hold a sketch. Warns if one is tiny, or is not finite."""
        limits = torch.finfo(self._dtype)
        name = self._shards.manifest.dtype
        sizes = torch.maximum(sketches.amax(2), -sketches.amin(2))
        # Influence weighs each layer by its own scale, so a small layer needs its digits too.
        are_small = ((sizes > 0) & (sizes < limits.tiny)).any(1).tolist()
        if self._dtype == torch.float16 and self._shards.manifest.format > 2:
            self._check_underflow(rows, sketches, sizes)
            are_small = [False] * len(rows)
        for number, size in enumerate(sizes.amax(1).tolist()):
            if size <= limits.max and not are_small[number]:
                continue
            sketch = f"the sketch of sample {rows[number]}"
            # A sketch that was not finite to begin with is no fault of the dtype.
            if not sketches[number].isfinite().all():
                self._warn_once(sketch, "holds a NaN or an infinity, so searches will leave it out")
            elif sketches[number].to(self._dtype).isinf().any():
                raise OverflowError(
                    f"{sketch} reaches {size:.3g}, but {name} ends at {limits.max:.3g}: scale the "
                    "loss down, or in place of float16 choose dtype=torch.bfloat16"
                )
            if are_small[number]:
                where = " in a layer" if self._shards.manifest.layers else ""
                self._warn_once(
                    sketch, f"is so small{where} that {name} loses some or all of its digits"
                )

    def _check_underflow(self, rows: list[int], sketches: Tensor, sizes: Tensor) -> None:
        """`sizes` has the largest number in each layer of each sketch."""
        limits = torch.finfo(self._dtype)
        most_lost = limits.tiny * limits.eps / 2 * sketches.shape[2] ** 0.5
        at_risk = (sizes > 0) & (sizes * MAX_UNDERFLOW < most_lost)
        for number, layer in at_risk.nonzero().tolist():
            exact = sketches[number, layer].double()
            lost = float((exact.to(self._dtype) - exact).norm() / exact.norm())
            if lost > MAX_UNDERFLOW:
                layers = self._shards.manifest.layers
                where = f" in the layer {layers[layer]!r}" if layers else ""
                raise OverflowError(
                    f"the sketch of sample {rows[number]} underflows{where}: it reaches only "
                    f"{sizes[number, layer]:.3g}, so float16 would lose {lost:.0%} of it. Scale "
                    "the loss up, or in place of float16 choose dtype=torch.bfloat16"
                )

    def _warn_once(self, sketch: str, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{sketch} {problem}", stacklevel=6)
