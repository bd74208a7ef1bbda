"""Reads the rows of complete stores: a few at a time, or as a stream to a device."""

import collections
import copy
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from sjlt._integers import ceil_div
from sjlt.attribution._store.folder import open_complete
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.packed import PackedPiece, Quantizer
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.shards import Array, Shards
from sjlt.attribution._store.tables import copied_rows, values_of

# One thread copies from the page cache at a fraction of the speed of the bus to a GPU.
MAX_THREADS = 12  # a host with 16 cores then has some left to drive the GPU
PIECES_AHEAD = 4
PIECES_ON_GPU = 2  # whose work may be queued when the next is copied
# Each read opens its file in Python, so more and smaller ones queue for the GIL.
READS_PER_PIECE = 8
MIN_READ_BYTES = 2**22


class RawPiece(NamedTuple):
    shards: Shards  # of the rows' folder
    data: Tensor  # (rows, layers, bytes)


class Reader:
    """A row is its layers' sketches side by side. Rows are numbered through all folders."""

    def __init__(self, folders: list[Path]) -> None:
        if not folders:
            raise ValueError("path must name at least one folder, but is empty")
        self.samples = 0
        self._shards: list[tuple[Shards, range, int]] = []  # with their folder's first row
        self.folders: list[tuple[Shards, range]] = []
        for folder in folders:
            self._add_folder(folder)
        self._stops = numpy.array([offset + rows.stop for _, rows, offset in self._shards])
        self.manifest = manifest = self._first_folder.manifest
        self.like = torch.empty(0, dtype=DTYPES[manifest.dtype], device="cpu")
        self.widths = dict.fromkeys(manifest.layers or [""], manifest.row_shape[1])
        self.row_bytes = len(self.widths) * manifest.cell_bytes
        self.is_packed = manifest.bits is not None
        self.folder_ids = frozenset(shards.manifest.id for shards, _ in self.folders)
        # Scoring caches H here. The key is whether inference mode is on, as autograd cannot use
        # tensors that were made in it.
        self.curvatures: dict[bool, dict[Any, Any]] = {False: {}, True: {}}
        self.layers = numpy.arange(len(self.widths))  # their places in a stored row
        self._quantizers: dict[Shards, Quantizer | None] = {}  # only the latest, which is large

    def part(self, layers: list[str]) -> "Reader":
        part = copy.copy(self)
        part.widths = {name: self.widths[name] for name in layers}
        is_kept = [name in part.widths for name in self.widths]
        part.layers = self.layers[is_kept]
        return part

    def rows(self, numbers: Tensor) -> Tensor:
        """On the CPU, in the stored dtype. The numbers must rise."""
        if self.manifest.bits:
            out = self.like.new_empty(len(numbers), self.manifest.row_shape[1])
            done = 0
            for values in values_of(self, out.device, numbers):
                out[done : done + len(values)] = values
                done += len(values)
            return out
        data = self._empty(self._first_folder, len(numbers), pinned=False)
        self._read_into(numbers.numpy(), data.numpy())
        return data.flatten(1).view(self.like.dtype)

    def max_piece_rows(self, device: torch.device, is_consecutive: bool = False) -> int:
        return copied_rows(len(self.layers) * self.manifest.cell_bytes, device)

    def raw_pieces(
        self, size: int, device: torch.device, rows: Tensor | None
    ) -> Iterator[RawPiece]:
        """On the device if it is a CUDA one, and else on the CPU."""
        if device.type == "cuda":
            return _copied_to_gpu(self._host_pieces(size, rows, pinned=True), device)
        return self._host_pieces(size, rows, pinned=False)

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        on_device: dict[Shards, Quantizer] = {}  # only that of the current folder
        for shards, data in self.raw_pieces(size, device, rows):
            data = data.flatten(1).to(device)
            if shards not in self._quantizers:
                self._quantizers.clear()
                self._quantizers[shards] = shards.quantizer(self.like.device)
            quantizer = self._quantizers[shards]
            if quantizer is None:
                yield Piece(data.view(self.like.dtype))
                continue
            if shards not in on_device:
                on_device = {shards: quantizer.to(device)}
            yield PackedPiece(data, on_device[shards])

    @property
    def _first_folder(self) -> Shards:
        shards, _ = self.folders[0]
        return shards

    def _add_folder(self, folder: Path) -> None:
        shards, ranges = open_complete(folder)
        first = self._first_folder if self.folders else shards
        if differences := shards.manifest.differences(first.manifest, has_same_rows=False):
            raise ValueError(
                f"{folder} was not made as {first.folder} was, so they cannot be one store. "
                f"There, {differences}"
            )
        offset = self.samples
        self.samples += ranges[-1].stop
        self._shards += [(shards, rows, offset) for rows in ranges]
        self.folders.append((shards, range(offset, self.samples)))

    def _host_pieces(self, size: int, rows: Tensor | None, pinned: bool) -> Iterator[RawPiece]:
        """Threads read the next few pieces while the caller works on this one."""
        pending: collections.deque[tuple[RawPiece, list[Future[None]]]] = collections.deque()

        def wait_for_oldest() -> RawPiece:
            piece, reads = pending.popleft()
            for read in reads:
                read.result()
            return piece

        with ThreadPoolExecutor(min(MAX_THREADS, _usable_cores())) as threads:
            for shards, numbers in self._rows_by_piece(size, rows):
                data = self._empty(shards, len(numbers), pinned)
                reads = self._start_reads(threads, numbers, data.numpy())
                pending.append((RawPiece(shards, data), reads))
                if len(pending) > PIECES_AHEAD:
                    yield wait_for_oldest()
            while pending:
                yield wait_for_oldest()

    def _start_reads(
        self, threads: ThreadPoolExecutor, numbers: Array, out: Array
    ) -> list[Future[None]]:
        row_bytes = out[0].size
        step = max(ceil_div(len(out), READS_PER_PIECE), MIN_READ_BYTES // row_bytes)
        parts = [slice(first, first + step) for first in range(0, len(out), step)]
        return [threads.submit(self._read_into, numbers[part], out[part]) for part in parts]

    def _rows_by_piece(self, size: int, rows: Tensor | None) -> Iterator[tuple[Shards, Array]]:
        """No piece spans two folders, as each has its own basis."""
        chosen = None if rows is None else rows.numpy()
        for shards, folder_rows in self.folders:
            start, stop = folder_rows.start, folder_rows.stop
            if chosen is not None:
                start, stop = chosen.searchsorted([start, stop]).tolist()
            for first in range(start, stop, size):
                places = numpy.arange(first, min(first + size, stop))
                numbers = places if chosen is None else chosen[places]
                yield shards, numbers

    def _empty(self, shards: Shards, count: int, pinned: bool) -> Tensor:
        shape = count, len(self.layers), shards.manifest.cell_bytes
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _read_into(self, numbers: Array, out: Array) -> None:
        """It uses no tensors or file objects, whose many calls make threads queue for the GIL."""
        start = 0
        while start < len(numbers):
            index = self._stops.searchsorted(numbers[start], "right")
            shards, rows, offset = self._shards[index]
            stop = int(numbers.searchsorted(self._stops[index]))
            shards.read(rows, numbers[start:stop] - offset, self.layers, out[start:stop])
            start = stop


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # only Linux has it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _copied_to_gpu(pieces: Iterator[RawPiece], device: torch.device) -> Iterator[RawPiece]:
    """Copies each pinned piece on a second stream, while the GPU works on the ones before."""
    working = torch.cuda.current_stream(device)
    copying = _copying_stream(device)
    in_use: collections.deque[torch.cuda.Event] = collections.deque()
    for shards, on_host in pieces:
        with torch.cuda.stream(copying):
            data = on_host.to(device, non_blocking=True)
        working.wait_stream(copying)
        data.record_stream(working)
        yield RawPiece(shards, data)
        in_use.append(working.record_event())
        if len(in_use) > PIECES_ON_GPU:
            in_use.popleft().synchronize()


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as PyTorch caches memory for each stream."""
    return torch.cuda.Stream(device)
