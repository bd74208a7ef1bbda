"""Lists and dicts of tensors, which stand for their concatenation."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence, ValuesView
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.extension import native
from sjlt._sparse.flatten import flatten_samples

TensorList = Sequence[Tensor] | Mapping[Any, Tensor] | ValuesView[Tensor]


def is_list(x: object) -> bool:
    return isinstance(x, (list, tuple, Mapping, ValuesView))


class Pieces:
    """A checked list: the tensors that have columns, and the column at which each one starts."""

    def __init__(self, x: Any, dim: SupportsIndex) -> None:
        if _checks.integer("dim", dim) not in (-1, 1):
            raise ValueError(f"dim must be -1 for a list or dict of tensors, but is {dim}")
        self.tensors: list[Tensor] = []  # the dense ones
        self.starts: list[int] = []
        self.sparse: list[tuple[Tensor, int]] = []  # (batch, width) matrices, and their starts
        self.width = 0
        self.batch = -1  # until the first tensor is seen
        self.is_distributed = False
        values = list(x.values() if isinstance(x, Mapping) else x)
        # A model has hundreds of tensors, and checking each in Python can outlast the kernel.
        if not torch.compiler.is_compiling() and native._are_plain_pieces(values):
            self.tensors = values
            self.batch = values[0].shape[0]
            widths = [tensor.numel() // self.batch for tensor in values]
            # The last running total is the whole width.
            *self.starts, self.width = itertools.accumulate(widths, initial=0)
        else:
            self._check_and_add(x)
        dtypes = {tensor.dtype for tensor in values}
        self.dtype: torch.dtype = functools.reduce(torch.promote_types, dtypes)
        self.is_mixed = len(dtypes) > 1

    def _check_and_add(self, x: Any) -> None:
        items = x.items() if isinstance(x, Mapping) else enumerate(x)
        for key, tensor in items:
            is_sparse = False
            if not _checks.is_plain_dense(tensor) or tensor.ndim == 0:
                is_sparse = _check_piece(f"x[{key!r}]", tensor)
                self.is_distributed |= _checks.is_distributed(tensor)
            shape = tensor.shape
            batch = shape[0]
            if self.batch == -1:
                self.batch = batch
            elif batch != self.batch:
                raise ValueError(
                    f"x[{key!r}] must have a first dimension of {self.batch}, the batch size of "
                    f"the tensors before it, but has shape {list(tensor.shape)}. "
                    "For one gradient with no batch dimension, pass each tensor as g[None]."
                )
            width = tensor.numel() // batch if batch else math.prod(shape[1:])
            if not width:
                continue
            if is_sparse:
                self.sparse.append((flatten_samples(tensor), self.width))
            else:
                self.tensors.append(tensor)
                self.starts.append(self.width)
            self.width += width
        if not self.width:
            raise ValueError("x must hold at least one tensor with a column, but holds none")


def _check_piece(name: str, tensor: Any) -> bool:
    """Returns whether it is sparse."""
    if tensor is None:
        raise TypeError(
            f"{name} must be a torch.Tensor, but is NoneType. For a parameter p that has no "
            "gradient, pass zeros, such as torch.zeros_like(p)[None] for a batch of one. Leaving "
            "it out would move the later tensors to other columns."
        )
    if _checks.is_sparse(tensor):
        _checks.float_dtype(name, tensor.dtype)
        _checks.dimension(name, tensor, 0)
        return True
    _checks.dense_input(name, tensor, 0)
    return False
