"""Sees whether a loss has changed an array of its batch in place.

A tensor's version counts most changes, but not those through NumPy or `.data`.
"""

import functools

import numpy
import torch
from torch import Tensor

from sjlt.attribution._copies import Array, is_ordinary
from sjlt.attribution._threads import threads_for_copy
from sjlt.attribution._torch_private import version_of

SAMPLED_ENTRIES = 2**12
# A prime, so that its multiples visit each row and column of an array, whatever its shape.
STRIDE = 2**31 - 1
INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def version(array: Array) -> int:
    return version_of(array) if isinstance(array, Tensor) else 0


def some_entries(array: Array) -> Array:
    """A copy of entries from all over the array, which takes little time whatever its size."""
    if not isinstance(array, Tensor):
        entries: Array = numpy.asarray(array).flat[_places(array.size, "cpu").numpy()]
        return entries
    if not is_ordinary(array):
        return array
    with threads_for_copy(SAMPLED_ENTRIES * array.itemsize):
        return _bits(array).take(_places(array.numel(), array.device))


def are_equal(first: Array, second: Array) -> bool:
    """Bit for bit. It takes tensors of unusual kinds for equal, and leaves them to `version`."""
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return numpy.asarray(first).tobytes() == numpy.asarray(second).tobytes()
    if not is_ordinary(first):
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(_bits(first), _bits(second))


def _bits(tensor: Tensor) -> Tensor:
    """As integers, which every operation takes and which have no NaN."""
    numbers = tensor.detach()
    if numbers.is_complex():
        numbers = torch.view_as_real(numbers)
    return numbers.view(INTEGERS_BY_SIZE[numbers.itemsize])


@functools.lru_cache(maxsize=64)
def _places(entries: int, device: torch.device | str) -> Tensor:
    steps = torch.arange(min(entries, SAMPLED_ENTRIES), device=device)
    return steps * STRIDE % max(1, entries)
