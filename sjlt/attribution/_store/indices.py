"""Turns the indices, slices and masks that users pass into row numbers."""

from typing import Any

import numpy
import torch
from torch import Tensor


def row_numbers(name: str, index: Any, samples: int) -> Tensor:
    """On the CPU, in int64, and none negative. `name` is the argument's, for error messages."""
    wanted = f"{name} must be an integer, a slice, or a list or tensor of integers or booleans"
    if isinstance(index, (tuple, str, set)) or index is None:
        raise TypeError(f"{wanted}, but is {index!r}")
    if isinstance(index, slice):
        rows = range(samples)[index]
        return rows.start + rows.step * torch.arange(len(rows), device="cpu")
    # PyTorch refuses NumPy's reversed arrays and unsigned scalars, and wraps a large uint64.
    if hasattr(index, "__array__") and not isinstance(index, Tensor):
        index = numpy.asarray(index).tolist()
    numbers = torch.as_tensor(index, device="cpu")
    if numbers.numel() and (numbers.is_floating_point() or numbers.is_complex()):
        raise TypeError(f"{wanted}, but is a {type(index).__name__} of {numbers.dtype}")
    if numbers.dtype == torch.uint8 and numbers.shape == (samples,):
        raise TypeError(f"{name} in uint8 could be a mask or indices: call .bool() or .long()")
    if numbers.dtype == torch.bool:
        if numbers.shape != (samples,):
            raise IndexError(f"the store has {samples} rows, but the mask is {list(numbers.shape)}")
        return numbers.nonzero()[:, 0]
    numbers = numbers.long()
    outside = numbers[(numbers < -samples) | (numbers >= samples)]
    if len(outside):
        raise IndexError(f"the store has {samples} rows, so there is no row {int(outside[0])}")
    return numbers % samples
