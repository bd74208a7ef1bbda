"""Lists and dicts of tensors, which stand for their concatenation."""

import functools
import math
from collections.abc import Mapping, Sequence, ValuesView
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.extension import native

TensorList = Sequence[Tensor] | Mapping[Any, Tensor] | ValuesView[Tensor]


def is_list(x: object) -> bool:
    return isinstance(x, (list, tuple, Mapping, ValuesView))


class Pieces:
    """The tensors that have columns, and the number of each one's first."""

    def __init__(self, x: Any, dim: SupportsIndex) -> None:
        if _checks.integer("dim", dim) not in (-1, 1):
            raise ValueError(f"dim must be -1 for a list or dict of tensors, but is {dim}")
        self.tensors: list[Tensor] = []
        self.starts: list[int] = []
        self.width = 0
        self.batch = -1
        self.is_distributed = False
        dtypes = set()
        for key, tensor in x.items() if isinstance(x, Mapping) else enumerate(x):
            # A model has hundreds of tensors, so the usual kind skips the slower checks.
            if not (_checks.is_plain_dense(tensor) and (shape := tensor.shape)):
                _checks.dense_input(f"x[{key!r}]", tensor, 0)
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
            dtypes.add(tensor.dtype)
            if width := tensor.numel() // batch if batch else math.prod(shape[1:]):
                self.tensors.append(tensor)
                self.starts.append(self.width)
                self.width += width
        if not self.tensors:
            raise ValueError("x must hold at least one tensor with a column, but holds none")
        self.dtype: torch.dtype = functools.reduce(torch.promote_types, dtypes)

    def gather(self, columns: Tensor) -> Tensor:
        """These columns of the concatenation, (batch, len(columns)), on their device."""
        has_kernel = native._with_cuda and not torch.compiler.is_compiling()
        if has_kernel and native._can_gather_columns(self.tensors, columns):
            return native._gather_columns(self.tensors, columns)
        ordered, order = columns.sort()
        bounds = torch.searchsorted(ordered, columns.new_tensor([*self.starts, self.width]))
        counts = bounds.diff()
        local = ordered - columns.new_tensor(self.starts).repeat_interleave(counts)
        parts = [
            _columns_of(tensor, own).to(columns.device)
            for tensor, own in zip(self.tensors, local.split(counts.tolist()), strict=True)
            if len(own)
        ]
        return torch.cat(parts, 1).to(self.dtype)[:, order.argsort()]


def _columns_of(tensor: Tensor, columns: Tensor) -> Tensor:
    columns = columns.to(tensor.device)
    if tensor.dim() <= 2 or tensor.is_contiguous():
        return tensor[..., None].flatten(1)[:, columns]
    # Flattening would copy the whole tensor.
    return tensor.movedim(0, -1)[torch.unravel_index(columns, tensor.shape[1:])].T
