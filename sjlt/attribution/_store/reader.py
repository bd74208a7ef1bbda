"""Reads the rows of complete stores: a few at a time, or as a stream to a device."""

import collections
import copy
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from sjlt.attribution._store.folder import open_complete
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.packed import PackedPiece, Quantizer
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.shards import Array, Shards
from sjlt.attribution._store.tables import values_of

# One thread copies from the page cache at a fraction of the speed of the bus to a GPU.
MAX_THREADS = 16
# Each read takes the GIL several times, so more and smaller ones are slower.
PIECES_AHEAD, READS_PER_PIECE = 2, 8
MIN_READ_BYTES = 2**22

Read = tuple[Shards, Tensor]  # the rows' folder, and their bytes as (rows, layers, bytes)


class Reader:
    """A row is its layers' sketches side by side. Rows are numbered through all folders."""

    def __init__(self, folders: list[Path]) -> None:
        if not folders:
            raise ValueError("path must name at least one folder, but is empty")
        self.samples = 0
        self._shards: list[tuple[Shards, range, int]] = []  # with their folder's first row
        self._folders: list[tuple[Shards, range]] = []
        for folder in folders:
            shards, ranges = open_complete(folder)
            first = self._folders[0][0] if self._folders else shards
            if differences := shards.manifest.differences(first.manifest, has_same_rows=False):
                raise ValueError(
                    f"{folder} was not made as {first.folder} was, so they cannot be one store. "
                    f"There, {differences}"
                )
            self._shards += [(shards, rows, self.samples) for rows in ranges]
            self._folders.append((shards, range(self.samples, self.samples + ranges[-1].stop)))
            self.samples += ranges[-1].stop
        self._stops = numpy.array([rows.stop + first for _, rows, first in self._shards])
        self.manifest = manifest = first.manifest
        self.like = torch.empty(0, dtype=DTYPES[manifest.dtype], device="cpu")
        self.bits = manifest.bits or 32
        self.widths = dict.fromkeys(manifest.layers or [""], manifest.row_shape[1])
        # Once a score by influence has fitted them. Autograd cannot use those of inference mode.
        self.curvatures: dict[bool, dict[Any, Any]] = {False: {}, True: {}}
        self._layers = numpy.arange(len(self.widths))
        self._quantizers: dict[Shards, Quantizer] = {}  # only the latest, as a basis is large

    def part(self, layers: list[str]) -> "Reader":
        part = copy.copy(self)
        part.widths = {name: self.widths[name] for name in layers}
        part._layers = self._layers[[name in part.widths for name in self.widths]]
        return part

    def rows(self, numbers: Tensor) -> Tensor:
        """On the CPU, in the stored dtype. The numbers must rise."""
        if self.manifest.bits:
            out, done = self.like.new_empty(len(numbers), self.manifest.row_shape[1]), 0
            for each in values_of(self, out.device, numbers):
                out[done : done + len(each)], done = each, done + len(each)
            return out
        data = self._empty(self._folders[0][0], len(numbers), False)
        self._read_into(numbers.numpy(), data.numpy())
        return data.flatten(1).view(self.like.dtype)

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        reads, quantizers = self.host_pieces(size, device.type == "cuda", rows), {}
        for shards, data in _moved(reads, device) if device.type == "cuda" else reads:
            data = data.flatten(1).to(device)
            if not self.manifest.bits:
                yield Piece(data.view(self.like.dtype))
                continue
            if shards not in self._quantizers:
                self._quantizers.clear()
                self._quantizers[shards] = Quantizer(shards.read_basis(), self.bits)
            if shards not in quantizers:
                quantizers = {shards: self._quantizers[shards].to(device)}
            yield PackedPiece(data, quantizers[shards])

    def host_pieces(self, size: int, pinned: bool, rows: Tensor | None = None) -> Iterator[Read]:
        """Threads read ahead."""
        pending: collections.deque[tuple[Read, list[Future[None]]]] = collections.deque()

        def oldest() -> Read:
            piece, reads = pending.popleft()
            for read in reads:
                read.result()
            return piece

        with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
            for shards, numbers in self._numbers(size, rows):
                data = self._empty(shards, len(numbers), pinned)
                out = data.numpy()
                step = max(-(len(out) // -READS_PER_PIECE), MIN_READ_BYTES // out[0].size)
                parts = (slice(first, first + step) for first in range(0, len(out), step))
                reads = [threads.submit(self._read_into, numbers[own], out[own]) for own in parts]
                pending.append(((shards, data), reads))
                if len(pending) > PIECES_AHEAD:
                    yield oldest()
            while pending:
                yield oldest()

    def _numbers(self, size: int, rows: Tensor | None) -> Iterator[tuple[Shards, Array]]:
        """Those of each piece. No piece spans two folders, as each has its own basis."""
        chosen = None if rows is None else rows.numpy()
        for shards, own in self._folders:
            start, stop = own.start, own.stop
            if chosen is not None:
                start, stop = chosen.searchsorted([start, stop]).tolist()
            for first in range(start, stop, size):
                places = numpy.arange(first, min(first + size, stop))
                yield shards, places if chosen is None else chosen[places]

    def _empty(self, shards: Shards, count: int, pinned: bool) -> Tensor:
        shape = count, len(self._layers), shards.manifest.cell_bytes
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _read_into(self, numbers: Array, out: Array) -> None:
        """It uses no tensors or file objects, whose many calls make threads queue for the GIL."""
        done = 0
        while done < len(numbers):
            place = self._stops.searchsorted(numbers[done], "right")
            shards, rows, first = self._shards[place]
            own = slice(done, done := int(numbers.searchsorted(self._stops[place])))
            shards.read(rows, numbers[own] - first, self._layers, out[own])


def _moved(reads: Iterator[Read], device: torch.device) -> Iterator[Read]:
    """Copies each pinned piece on a stream of its own, while the GPU works on the one before."""
    working, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)

    def start(read: Read) -> tuple[Read, torch.cuda.Event]:
        moved = torch.empty(read[1].shape, dtype=torch.uint8, device=device)
        copying.wait_stream(working)  # earlier work may still use this memory
        with torch.cuda.stream(copying):
            moved.copy_(read[1], non_blocking=True)
        return (read[0], moved), copying.record_event()

    try:
        for (read, copied), _ in itertools.pairwise(itertools.chain(map(start, reads), [None])):  # type: ignore[misc]
            copied.synchronize()  # which also keeps the host from running far ahead
            yield read
    finally:
        copying.synchronize()
