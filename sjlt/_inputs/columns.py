"""Picks columns out of a list's concatenation, in time and memory that follow their number."""

import functools
import itertools
import math

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.torch_private import is_transforming
from sjlt._inputs.lists import Pieces
from sjlt._sparse.flatten import sparse_columns


def gather(pieces: Pieces, columns: Tensor) -> Tensor:
    """(batch, len(columns)), on the device of `columns`."""
    tensors = pieces.tensors
    if pieces.sparse:
        placed = [*zip(tensors, pieces.starts, strict=True), *pieces.sparse]
        tensors = [tensor for tensor, _ in sorted(placed, key=lambda pair: pair[1])]
        return _gather_each(tensors, columns).to(pieces.dtype)
    if not torch.compiler.is_compiling():
        kept = _gather(tensors, columns)
    elif is_transforming() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        # The operator has no derivative. A gradient is as large as the concatenation anyway.
        flat = [tensor[..., None].flatten(1).to(columns.device) for tensor in tensors]
        kept = torch.cat(flat, 1)[:, columns]
    else:
        kept = torch.ops.sjlt.gather_columns(tensors, columns)
    return kept.to(pieces.dtype)


def _gather(tensors: list[Tensor], columns: Tensor) -> Tensor:
    if native._with_cuda and native._can_gather_columns(tensors, columns):
        return native._gather_columns(tensors, columns)
    return _gather_each(tensors, columns)


def _gather_each(tensors: list[Tensor], columns: Tensor) -> Tensor:
    widths = (math.prod(tensor.shape[1:]) for tensor in tensors)
    starts = columns.new_tensor([0, *itertools.accumulate(widths)])
    ordered, order = columns.sort()
    counts = torch.searchsorted(ordered, starts).diff()
    local = ordered - starts[:-1].repeat_interleave(counts)
    # Tensors with no column still count towards the dtype.
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    parts = [
        _columns_of(tensor, own).to(columns.device)
        for tensor, own in zip(tensors, local.split(counts.tolist()), strict=True)
        if len(own)
    ]
    return torch.cat(parts, 1).to(dtype).index_select(1, order.argsort())


def _columns_of(tensor: Tensor, columns: Tensor) -> Tensor:
    columns = columns.to(tensor.device)
    if tensor.is_sparse:
        return sparse_columns(tensor, columns)
    if tensor.dim() <= 2 or tensor.is_contiguous():
        return tensor[..., None].flatten(1)[:, columns]
    # Flattening would copy the whole tensor.
    return tensor.movedim(0, -1)[torch.unravel_index(columns, tensor.shape[1:])].T


def _fake_gather(tensors: list[Tensor], columns: Tensor) -> Tensor:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return columns.new_empty((tensors[0].shape[0], columns.shape[0]), dtype=dtype)


# How many columns each tensor gives depends on the mask's values, which a compiler cannot trace.
# Without its kernel the operator waits for them, which a CUDA graph cannot record.
torch.library.define(
    "sjlt::gather_columns",
    "(Tensor[] inputs, Tensor columns) -> Tensor",
    tags=[tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"],
)
torch.library.impl("sjlt::gather_columns", "default", _gather)
torch.library.register_fake("sjlt::gather_columns", _fake_gather)
