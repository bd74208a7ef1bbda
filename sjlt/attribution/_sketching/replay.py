"""Calls the loss on one batch. Each call gets the batch as it came, and the same random numbers."""

from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from sjlt.attribution._batch import part_of
from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._copies import Array, cloned, copied
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.step import Step
from sjlt.attribution._randomness import RandomState
from sjlt.attribution._sketching.history import History
from sjlt.attribution._torch_private import version_of

# Once a loss has been seen to leave its tensors alone, only this much of a batch is copied.
MAX_COPIED_BYTES = 2**22
MAX_COPIED_TENSORS = 16
# Before that, this much. A batch may refer to a table that fills most of the memory.
MAX_FIRST_COPIED_BYTES = 2**28

OVERWRITTEN = (
    "loss must run again on this batch, but it has changed one of the batch's tensors in place, "
    "and no copy of it was kept. Write x = x / 255, say, in place of x /= 255"
)


class _Pair(NamedTuple):
    """Both are the same object if no copy was made."""

    given: Array  # to the loss
    pristine: Array


class Replay:
    def __init__(self, trainable: Trainable, loss: Loss, batch: Any, history: History) -> None:
        self._trainable = trainable
        self._loss = loss
        self._history = history
        self.random_state = RandomState(trainable.devices)
        self._pristine, pairs = self._copy(batch)
        # The first call gets the user's own objects.
        self._first: tuple[Any, list[_Pair]] | None = (
            batch,
            [_Pair(given=pair.pristine, pristine=pair.given) for pair in pairs],
        )
        self._is_overwritten = False

    def forward(self, purpose: Purpose) -> Forward:
        if self._first is None:
            self.random_state.rewind()
            batch, pairs = self._copy(self._pristine)
        else:
            batch, pairs = self._first
            self._first = None
        return self._run(purpose, batch, pairs)

    def step(self, purpose: Purpose, runs_loss_for_each_pass: bool) -> Step:
        """For a graph without taps."""
        if runs_loss_for_each_pass:
            return Step(self.forward(purpose), run_again=lambda: self.forward(purpose))
        return Step(self.forward(purpose))

    def forward_of_part(
        self, purpose: Purpose, samples: int, dim: int, span: slice
    ) -> Forward | None:
        """For some of the samples. It is None if the batch does not split along `dim`."""
        part = part_of(self._pristine, samples, dim, span)
        if part is None:
            return None
        try:
            forward = self._run(purpose, *self._copy(part))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a wrong split can fail in any way
            return None
        return forward if forward.samples == len(range(samples)[span]) else None

    def _run(self, purpose: Purpose, batch: Any, pairs: list[_Pair]) -> Forward:
        if self._is_overwritten:
            raise RuntimeError(OVERWRITTEN)
        versions = [_version(pair.given) for pair in pairs]
        try:
            forward = Forward(self._trainable, purpose, self._loss, batch)
        finally:
            for (given, pristine), version in zip(pairs, versions, strict=True):
                if _version(given) != version:
                    self._history.changes_batches = True
                    self._is_overwritten = self._is_overwritten or given is pristine
        if self._history.changes_batches is None:  # versions miss changes by NumPy or `.data`
            self._history.changes_batches = not all(_are_equal(*pair) for pair in pairs)
        return forward

    def _copy(self, batch: Any) -> tuple[Any, list[_Pair]]:
        pairs: list[_Pair] = []
        copied_bytes = 0

        def copy_array(array: Array) -> Array:
            nonlocal copied_bytes
            if _is_left_alone(array):
                return array
            size = _size(array)
            copy = array
            if self._is_worth_copying(len(pairs) + 1, copied_bytes + size):
                copy = cloned(array)
                copied_bytes += size
            pairs.append(_Pair(given=copy, pristine=array))
            return copy

        return copied(batch, copy_array), pairs

    def _is_worth_copying(self, count: int, total_bytes: int) -> bool:
        if self._history.changes_batches is None:
            return total_bytes <= MAX_FIRST_COPIED_BYTES
        is_small = count <= MAX_COPIED_TENSORS and total_bytes <= MAX_COPIED_BYTES
        return is_small or self._history.changes_batches


def _is_left_alone(array: Array) -> bool:
    if isinstance(array, Tensor):
        is_part_of_graph = isinstance(array, nn.Parameter) or not array.is_leaf
        return is_part_of_graph or array.is_meta
    return array.dtype.hasobject or isinstance(array, numpy.memmap)


def _size(array: Array) -> int:
    return array.numel() * array.itemsize if isinstance(array, Tensor) else array.nbytes


def _version(array: Array) -> int:
    return version_of(array) if isinstance(array, Tensor) else 0


def _are_equal(first: Array, second: Array) -> bool:
    """It takes tensors of unusual kinds for equal, as their versions are."""
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return numpy.asarray(first).tobytes() == numpy.asarray(second).tobytes()
    if type(first) is not Tensor or first.layout != torch.strided or first.is_nested:
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if torch.equal(first, second):
        return True
    return first.is_floating_point() and torch.allclose(first, second, 0, 0, equal_nan=True)
