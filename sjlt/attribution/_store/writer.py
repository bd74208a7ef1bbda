"""Gathers sketches into shards, which another thread writes while the next batches run."""

import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import Shards

# A shard ends at whichever comes first. The time bounds the work that a kill can undo.
SHARD_BYTES, SHARD_SECONDS = 2**25, 30.0


class Writer:
    def __init__(self, shards: Shards) -> None:
        manifest = shards.manifest
        self._shards, self._dtype = shards, DTYPES[manifest.dtype]
        rows = min(max(1, SHARD_BYTES // manifest.row_bytes), manifest.samples)
        self._filling, self._spare = torch.empty(
            2, rows, *manifest.row_shape, dtype=self._dtype, device="cpu"
        )
        self._start = self._count = 0
        self._due = time.monotonic() + SHARD_SECONDS
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *error: object) -> None:
        """Also after an exception, so that the finished rows are kept."""
        with self._thread:
            self._end_shard()
            self._wait()

    def add(self, start: int, sketches: Tensor) -> None:
        """Takes (samples, layers, k)."""
        stored = self._converted(start, sketches)
        if start != self._start + self._count:
            self._end_shard()
            self._start = start
        while len(stored):
            room = self._filling[self._count :][: len(stored)]
            room.copy_(stored[: len(room)])
            self._count, stored = self._count + len(room), stored[len(room) :]
            if self._count == len(self._filling):
                self._end_shard()
        if time.monotonic() >= self._due:
            self._end_shard()
        elif self._writing and self._writing.done():
            self._wait()  # to report a full disk at once

    def _end_shard(self) -> None:
        self._wait()
        if self._count:
            start, rows = self._start, self._filling[: self._count]
            self._start, self._count = start + self._count, 0
            self._filling, self._spare = self._spare, self._filling
            self._writing = self._thread.submit(self._shards.write, start, rows)
        self._due = time.monotonic() + SHARD_SECONDS

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _converted(self, start: int, sketches: Tensor) -> Tensor:
        stored, limits = sketches.to(self._dtype), torch.finfo(self._dtype)
        sizes = torch.maximum(sketches.amax(2), -sketches.amin(2))
        # Influence weighs each layer by its own scale, so a small layer needs its digits too.
        are_small = ((sizes > 0) & (sizes < limits.tiny)).any(1).tolist()
        for number, size in enumerate(sizes.amax(1).tolist()):
            if size <= limits.max and not are_small[number]:
                continue
            sketch, name = f"the sketch of sample {start + number}", self._shards.manifest.dtype
            # A sketch that was not finite to begin with is no fault of the dtype.
            if sketches[number].isfinite().all() and stored[number].isinf().any():
                raise OverflowError(
                    f"{sketch} reaches {size:.3g}, but {name} ends at {limits.max:.3g}: scale the "
                    "loss down, or in place of float16 choose dtype=torch.bfloat16"
                )
            if are_small[number]:
                where = " in a layer" if self._shards.manifest.layers else ""
                self._warn_once(
                    sketch, f"is so small{where} that {name} loses some or all of its digits"
                )
            if not stored[number].isfinite().all():
                self._warn_once(sketch, "holds a NaN or an infinity, so searches will leave it out")
        return stored

    def _warn_once(self, sketch: str, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{sketch} {problem}", stacklevel=6)
