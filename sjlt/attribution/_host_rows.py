"""Gathers the sketches of a data set on the host."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from sjlt._backend.extension import native
from sjlt.attribution._threads import threads_for_copy

# Less takes longer to hand over to other threads than to copy.
MIN_BACKGROUND_BYTES = 2**21
# The thread that drives the GPU, and the driver's own, need cores too.
SHARE_OF_CORES = 3 / 4
PIECES_IN_FLIGHT = 2


class HostRows:
    """Copies each (layers, samples, k) piece on arrival, so that copying overlaps a GPU's work.

    Much of a copy's time goes to touching new pages. So the rows lie in NumPy's memory, for which
    it asks Linux for huge pages. Spare rows are never touched, and thus cost nothing.
    """

    def __init__(self, expected_pieces: int, in_background: bool) -> None:
        self._expected_pieces = expected_pieces
        self._in_background = in_background
        self._count = 0
        self._layers: list[NDArray[Any]] = []
        threads = max(1, int(torch.get_num_threads() * SHARE_OF_CORES))
        self._pool = ThreadPoolExecutor(1, "sjlt-rows", native._set_own_threads, (threads,))
        self._in_flight: collections.deque[Future[None]] = collections.deque()

    def __enter__(self) -> "HostRows":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def append(self, piece: Tensor) -> None:
        _, samples, k = piece.shape
        if not self._layers:
            dtype = piece.numpy().dtype
            self._layers = [numpy.empty((samples * self._expected_pieces, k), dtype) for _ in piece]
        first = self._count
        self._count += samples
        if len(self._layers[0]) < self._count:
            self._grow(first)
        targets = [rows[first : self._count] for rows in self._layers]
        if not self._in_background:
            _copy(targets, piece)
        elif piece.nbytes < MIN_BACKGROUND_BYTES:
            with threads_for_copy(piece.nbytes):
                _copy(targets, piece)
        else:
            self._wait(PIECES_IN_FLIGHT - 1)
            self._in_flight.append(self._pool.submit(_copy, targets, piece))

    def result(self) -> list[Tensor]:
        self._wait()
        if not self._layers:
            raise ValueError("batches must hold at least one batch, but is empty")
        return [torch.from_numpy(rows[: self._count]) for rows in self._layers]

    def _wait(self, pieces_left: int = 0) -> None:
        while len(self._in_flight) > pieces_left:
            self._in_flight.popleft().result()

    def _grow(self, filled: int) -> None:
        self._wait()
        for layer, rows in enumerate(self._layers):
            grown = numpy.empty((2 * self._count, rows.shape[1]), rows.dtype)
            torch.from_numpy(grown[:filled]).copy_(torch.from_numpy(rows[:filled]))
            self._layers[layer] = grown


def _copy(targets: list[NDArray[Any]], piece: Tensor) -> None:
    for target, source in zip(targets, piece, strict=True):
        torch.from_numpy(target).copy_(source)
