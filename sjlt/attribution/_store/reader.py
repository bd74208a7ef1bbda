"""Reads the rows of a complete store: a few at a time, or all of them as a stream to a device."""

import bisect
import collections
import copy
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from sjlt.attribution._scoring.influence import Curvature
from sjlt.attribution._store.folder import open_complete
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import bytes_of

# One thread copies from the page cache at a fraction of the speed of the bus to a GPU.
MAX_THREADS = 16
# Each read takes the GIL several times, so more and smaller ones are slower.
HOST_BUFFERS, READS_PER_BUFFER = 4, 8
MIN_READ_BYTES = 2**22


class Reader:
    """A row is its layers' sketches side by side."""

    def __init__(self, folder: Path) -> None:
        self._shards, self._ranges = open_complete(folder)
        self._stops = [rows.stop for rows in self._ranges]
        self.manifest = manifest = self._shards.manifest
        self.samples, self.dtype = manifest.samples, DTYPES[manifest.dtype]
        self.widths = dict.fromkeys(manifest.layers or [""], manifest.row_shape[1])
        self.curvatures: list[Curvature] = []  # once a score by influence has fitted them
        self._first_column = 0

    @property
    def row_bytes(self) -> int:
        return sum(self.widths.values()) * self.dtype.itemsize

    def part(self, layers: list[str]) -> "Reader":
        part = copy.copy(self)
        part.widths = {name: self.widths[name] for name in layers}
        part._first_column += list(self.widths).index(layers[0]) * self.manifest.row_shape[1]
        return part

    def empty(self, rows: int, pinned: bool = False) -> Tensor:
        shape = rows, sum(self.widths.values())
        return torch.empty(shape, dtype=self.dtype, device="cpu", pin_memory=pinned)

    def read_into(self, start: int, out: memoryview) -> None:
        """It uses no tensors or file objects, whose many calls make threads queue for the GIL."""
        size, stride = self.row_bytes, self.manifest.row_bytes
        number = bisect.bisect(self._stops, start)
        while out:
            rows = self._ranges[number]
            own = out[: (rows.stop - start) * size]
            first = (start - rows.start) * stride + self._first_column * self.dtype.itemsize
            step = len(own) if size == stride else size
            spans = (
                (first + n // size * stride, own[n : n + step]) for n in range(0, len(own), step)
            )
            self._shards.read(rows, spans)
            number, start, out = number + 1, rows.stop, out[len(own) :]

    def rows(self, start: int, stop: int) -> Tensor:
        out = self.empty(stop - start)
        self.read_into(start, bytes_of(out))
        return out

    def gathered(self, numbers: list[int]) -> Tensor:
        out, size = self.empty(len(numbers)), self.row_bytes
        data = bytes_of(out)
        for position, number in enumerate(numbers):
            self.read_into(number, data[position * size : (position + 1) * size])
        return out

    def pieces(self, rows: int, device: torch.device) -> Iterator[Tensor]:
        """All rows in order, in float64. Each piece overwrites the one before."""
        rows, is_cuda = min(rows, self.samples), device.type == "cuda"
        wide = torch.empty(rows, sum(self.widths.values()), dtype=torch.float64, device=device)
        on_host = self.host_pieces(rows, is_cuda)
        for piece in _moved(on_host, wide.device) if is_cuda else on_host:
            yield wide[: len(piece)].copy_(piece)

    def host_pieces(self, rows: int, pinned: bool) -> Iterator[Tensor]:
        """Threads read ahead. A piece stays as it is until the second one after it is asked for."""
        starts = range(0, self.samples, rows)
        buffers = [self.empty(rows, pinned) for _ in starts[:HOST_BUFFERS]]
        size = self.row_bytes
        step = max(-(rows // -READS_PER_BUFFER), MIN_READ_BYTES // size)
        pending: collections.deque[tuple[Tensor, list[Future[None]]]] = collections.deque()

        def oldest() -> Tensor:
            piece, reads = pending.popleft()
            for read in reads:
                read.result()
            return piece

        with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
            for number, start in enumerate(starts):
                piece = buffers[number % HOST_BUFFERS][: self.samples - start]
                data = bytes_of(piece)
                reads = [
                    threads.submit(self.read_into, start + row, data[row * size :][: step * size])
                    for row in range(0, len(piece), step)
                ]
                pending.append((piece, reads))
                if len(pending) == HOST_BUFFERS - 1:
                    yield oldest()
            while pending:
                yield oldest()


def _moved(pieces: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copies each pinned piece on a stream of its own, while the GPU works on the one before."""
    working, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    slots: list[Tensor] = []
    free, copied = ([torch.cuda.Event(), torch.cuda.Event()] for _ in range(2))
    try:
        for number, piece in enumerate(pieces):
            turn = number % 2
            if number < 2:
                slots.append(torch.empty(piece.shape, dtype=piece.dtype, device=device))
                free[turn].record(working)  # earlier work may still use this memory
            copying.wait_event(free[turn])
            with torch.cuda.stream(copying):
                moved = slots[turn][: len(piece)].copy_(piece, non_blocking=True)
            copied[turn].record(copying)
            working.wait_event(copied[turn])
            yield moved
            free[turn].record(working)
            copied[1 - turn].synchronize()  # before the threads overwrite the piece before this
    finally:
        copying.synchronize()
