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

# One thread copies from the page cache at a fraction of the speed of the bus to a GPU.
MAX_THREADS = 16
# All threads share each buffer, so that buffers fill in turn and the next ones keep them busy.
HOST_BUFFERS, READS_PER_BUFFER = 4, MAX_THREADS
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

    def part(self, layers: list[str]) -> "Reader":
        part = copy.copy(self)
        part.widths = {name: self.widths[name] for name in layers}
        part._first_column += list(self.widths).index(layers[0]) * self.manifest.row_shape[1]
        return part

    def empty(self, rows: int, pinned: bool = False) -> Tensor:
        shape = rows, sum(self.widths.values())
        return torch.empty(shape, dtype=self.dtype, device="cpu", pin_memory=pinned)

    def read_into(self, start: int, out: Tensor) -> Tensor:
        number, row, stop = bisect.bisect(self._stops, start), start, start + len(out)
        while row < stop:
            end = min(stop, self._stops[number])
            own = out[row - start : end - start]
            self._shards.read(self._ranges[number], row, self._first_column, own)
            number, row = number + 1, end
        return out

    def rows(self, start: int, stop: int) -> Tensor:
        return self.read_into(start, self.empty(stop - start))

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
        step = max(-(rows // -READS_PER_BUFFER), MIN_READ_BYTES // buffers[0][0].nbytes)
        pending: collections.deque[tuple[Tensor, list[Future[Tensor]]]] = collections.deque()

        def oldest() -> Tensor:
            piece, reads = pending.popleft()
            for read in reads:
                read.result()
            return piece

        with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
            for number, start in enumerate(starts):
                piece = buffers[number % HOST_BUFFERS][: self.samples - start]
                reads = [
                    threads.submit(self.read_into, start + first, piece[first : first + step])
                    for first in range(0, len(piece), step)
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
