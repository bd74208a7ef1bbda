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
from sjlt.attribution._sketching.bounds import checking_indices
from sjlt.attribution._sketching.changes import are_equal, some_entries, version
from sjlt.attribution._sketching.history import History
from sjlt.attribution._threads import threads_for_copy

# Once a loss has been seen to leave its tensors alone, only this much of a batch is copied.
MAX_COPIED_BYTES = 2**22
MAX_COPIED_TENSORS = 16
# To see what it changes, this much. A batch may refer to a table that fills most of the memory.
MAX_WATCHED_BYTES = 2**28

OVERWRITTEN = (
    "loss must run again on this batch, but it has changed one of the batch's arrays in place, "
    "and no copy of it was kept. Write x = x / 255, say, in place of x /= 255"
)


class _Pair(NamedTuple):
    """Both are the same object if no copy was made."""

    given: Array  # to the loss
    pristine: Array


class _Sampled(NamedTuple):
    array: Array
    entries: Array  # some of them, as they were before the first call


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
        self._uncopied = {  # by id
            id(given): _Sampled(given, some_entries(given))
            for given, pristine in pairs
            if given is pristine
        }
        self._is_overwritten = False

    def forward(self, purpose: Purpose) -> Forward:
        if self._first is None:
            return self._run_again(purpose)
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
        self._check_intact()
        try:
            with checking_indices(self._trainable.devices):
                forward = self._run(purpose, *self._copy(part))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a wrong split can fail in any way
            return None
        return forward if forward.samples == len(range(samples)[span]) else None

    def _run_again(self, purpose: Purpose) -> Forward:
        """The first call may have changed a few entries of an array that was not copied.

        So this call gets a copy of it. What it changes there, the first is taken to have changed.
        """
        self._check_intact()
        self.random_state.rewind()
        batch, pairs = self._copy(self._pristine, is_watched=len(self._uncopied) > 0)
        forward = self._run(purpose, batch, pairs)
        for given, pristine in pairs:
            # A change that a version counts would have been seen in the first call.
            if id(pristine) in self._uncopied and not version(given):
                self._is_overwritten = self._is_overwritten or not are_equal(given, pristine)
        self._check_intact()
        self._uncopied = {}
        return forward

    def _check_intact(self) -> None:
        samples = self._uncopied.values()
        is_sampled_alike = all(
            are_equal(each.entries, some_entries(each.array)) for each in samples
        )
        if self._is_overwritten or not is_sampled_alike:
            raise RuntimeError(OVERWRITTEN)

    def _run(self, purpose: Purpose, batch: Any, pairs: list[_Pair]) -> Forward:
        versions = [version(pair.given) for pair in pairs]
        try:
            forward = Forward(self._trainable, purpose, self._loss, batch)
        finally:
            for (given, pristine), before in zip(pairs, versions, strict=True):
                if version(given) != before:
                    self._history.changes_batches = True
                    self._is_overwritten = self._is_overwritten or given is pristine
        if self._history.changes_batches is None:
            self._history.changes_batches = not all(are_equal(*pair) for pair in pairs)
        return forward

    def _copy(self, batch: Any, is_watched: bool = False) -> tuple[Any, list[_Pair]]:
        pairs: list[_Pair] = []
        copied_bytes = 0

        def copy_array(array: Array) -> Array:
            nonlocal copied_bytes
            if _is_left_alone(array):
                return array
            size = _size(array)
            copy = array
            if self._is_worth_copying(len(pairs) + 1, copied_bytes + size, is_watched):
                with threads_for_copy(size):
                    copy = cloned(array)
                copied_bytes += size
            pairs.append(_Pair(given=copy, pristine=array))
            return copy

        return copied(batch, copy_array), pairs

    def _is_worth_copying(self, count: int, total_bytes: int, is_watched: bool) -> bool:
        if self._history.changes_batches:
            return True
        if is_watched or self._history.changes_batches is None:
            return total_bytes <= MAX_WATCHED_BYTES
        return count <= MAX_COPIED_TENSORS and total_bytes <= MAX_COPIED_BYTES


def _is_left_alone(array: Array) -> bool:
    if isinstance(array, Tensor):
        is_part_of_graph = isinstance(array, nn.Parameter) or not array.is_leaf
        return is_part_of_graph or array.is_meta
    return array.dtype.hasobject or isinstance(array, numpy.memmap)


def _size(array: Array) -> int:
    return array.numel() * array.itemsize if isinstance(array, Tensor) else array.nbytes
