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
        return _gather_plain(_all_in_order(pieces), columns).to(pieces.dtype)
    if not torch.compiler.is_compiling():
        kept = _gather(tensors, columns)
    elif _needs_derivative(tensors):
        # The operator has no derivative. A gradient is as large as the concatenation anyway.
        flat = [_as_matrix(tensor).to(columns.device) for tensor in tensors]
        kept = torch.cat(flat, 1)[:, columns]
    else:
        kept = torch.ops.sjlt.gather_columns(tensors, columns)
    return kept.to(pieces.dtype)


def _all_in_order(pieces: Pieces) -> list[Tensor]:
    """The dense and the sparse tensors, in the order of their columns."""
    placed = [*zip(pieces.tensors, pieces.starts, strict=True), *pieces.sparse]
    return [tensor for tensor, _ in sorted(placed, key=lambda pair: pair[1])]


def _needs_derivative(tensors: list[Tensor]) -> bool:
    if is_transforming():
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _as_matrix(tensor: Tensor) -> Tensor:
    """(batch, ...) as (batch, width). The added dimension lets a vector be flattened too."""
    return tensor[..., None].flatten(1)


def _gather(tensors: list[Tensor], columns: Tensor) -> Tensor:
    if native._with_cuda and native._can_gather_columns(tensors, columns):
        return native._gather_columns(tensors, columns)
    return _gather_plain(tensors, columns)


def _gather_plain(tensors: list[Tensor], columns: Tensor) -> Tensor:
    """Sorts the columns, takes each tensor's share of them, and restores their order."""
    widths = (math.prod(tensor.shape[1:]) for tensor in tensors)
    starts = columns.new_tensor([0, *itertools.accumulate(widths)])
    sorted_columns, order = columns.sort()
    counts = torch.searchsorted(sorted_columns, starts).diff()
    local_columns = sorted_columns - starts[:-1].repeat_interleave(counts)
    columns_by_tensor = local_columns.split(counts.tolist())
    # Tensors with no column still count towards the dtype.
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    parts = [
        _columns_of(tensor, tensor_columns).to(columns.device)
        for tensor, tensor_columns in zip(tensors, columns_by_tensor, strict=True)
        if len(tensor_columns)
    ]
    return torch.cat(parts, 1).to(dtype).index_select(1, order.argsort())


def _columns_of(tensor: Tensor, columns: Tensor) -> Tensor:
    columns = columns.to(tensor.device)
    if tensor.is_sparse:
        return sparse_columns(tensor, columns)
    if tensor.dim() <= 2 or tensor.is_contiguous():
        return _as_matrix(tensor)[:, columns]
    # Flattening would copy the whole tensor.
    coordinates = torch.unravel_index(columns, tensor.shape[1:])
    return tensor.movedim(0, -1)[coordinates].T


def _fake_gather(tensors: list[Tensor], columns: Tensor) -> Tensor:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return columns.new_empty((tensors[0].shape[0], columns.shape[0]), dtype=dtype)


# This is an operator because each tensor's share depends on the mask's values, which a compiler
# cannot trace. The plain version waits for those values, so a CUDA graph cannot record it. Older
# releases of PyTorch lack the tag that says so.
torch.library.define(
    "sjlt::gather_columns",
    "(Tensor[] inputs, Tensor columns) -> Tensor",
    tags=[tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"],
)
torch.library.impl("sjlt::gather_columns", "default", _gather)
torch.library.register_fake("sjlt::gather_columns", _fake_gather)
