"""Gathers sketches into shards, which another thread writes while the next batches run."""

import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import torch
from torch import Tensor

from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import RECORD, Array, Shards, bytes_of

# A shard ends at whichever comes first. The time bounds the work that a kill can undo.
SHARD_BYTES, SHARD_SECONDS = 2**25, 30.0


class Writer:
    """A shard holds whole windows, so that any of its batches can be run again."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._dtype = shards, DTYPES[shards.manifest.dtype]
        self._row_shape = shards.manifest.row_shape[0], shards.manifest.cell_bytes
        self._rows, self._parts, self._records = range(0), list[Array](), list[Array]()
        self._lacking = 0  # of the last window's rows
        self._due = time.monotonic() + SHARD_SECONDS
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *error: object) -> None:
        """Also after an exception, so that the finished rows are kept."""
        with self._thread:
            if self._lacking:
                del self._parts[-1], self._records[-1]
            self._end_shard()
            self._wait()

    def add(self, window: range, rows: list[int], sketches: Tensor, records: Array) -> None:
        """Takes one batch of a window, as (samples, layers, k), or packed."""
        if not self._lacking:
            if window.start != self._rows.stop:
                self._end_shard()
                self._rows = range(window.start, window.start)
            self._parts.append(numpy.empty((len(window), *self._row_shape), "u1"))
            self._records.append(numpy.empty(len(window), RECORD))
            self._rows, self._lacking = range(self._rows.start, window.stop), len(window)
        places = numpy.array(rows) - window.start
        self._parts[-1][places] = bytes_of(self._converted(rows, sketches).contiguous())
        self._records[-1][places] = records
        self._lacking -= len(rows)
        is_full = len(self._rows) * self._parts[0][0].size >= SHARD_BYTES
        if not self._lacking and (is_full or time.monotonic() >= self._due):
            self._end_shard()
        elif self._writing and self._writing.done():
            self._wait()  # to report a full disk at once

    def _end_shard(self) -> None:
        self._wait()
        if self._parts:
            shard = self._rows.start, self._parts, numpy.concatenate(self._records)
            self._rows, self._parts, self._records = self._rows[len(self._rows) :], [], []
            self._writing = self._thread.submit(self._shards.write, *shard)
        self._due = time.monotonic() + SHARD_SECONDS

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _converted(self, rows: list[int], sketches: Tensor) -> Tensor:
        is_packed = sketches.dtype == torch.uint8
        stored, limits = (
            sketches if is_packed else sketches.to(self._dtype),
            torch.finfo(self._dtype),
        )
        if is_packed:  # the norms stand for the rows
            sketches = sketches.view(torch.float64)[..., :1]
        sizes = torch.maximum(sketches.amax(2), -sketches.amin(2))
        # Influence weighs each layer by its own scale, so a small layer needs its digits too.
        are_small = ((sizes > 0) & (sizes < limits.tiny)).any(1).tolist()
        for number, size in enumerate(sizes.amax(1).tolist()):
            if size <= limits.max and not are_small[number]:
                continue
            sketch, name = f"the sketch of sample {rows[number]}", self._shards.manifest.dtype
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
        return stored

    def _warn_once(self, sketch: str, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{sketch} {problem}", stacklevel=6)
