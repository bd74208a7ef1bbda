"""Sparse (batch, ...) tensors as members of a list, such as the gradient of a sparse embedding."""

import math

import torch
from torch import Tensor

from sjlt._backend.torch_private import never_compiled
from sjlt._sparse.build import LAYOUTS, coo_tensor, values_of
from sjlt._sparse.pattern import Pattern, check_pattern
from sjlt._sparse.torch_private import coo_indices, stored_values


@never_compiled
def flatten_samples(x: Tensor) -> Tensor:
    """As a (batch, width) COO matrix. Each number of a dense dimension becomes an entry."""
    if x.layout not in LAYOUTS or (x.dense_dim() and x.layout != torch.sparse_coo):
        raise TypeError(
            "a sparse tensor in a list must be COO, or CSR or CSC with no dense dimensions, but "
            f"one is {x.layout}: call to_sparse_coo() on it"
        )
    check_pattern(x)
    x = x.to_sparse_coo()
    if x.requires_grad and torch.is_grad_enabled():
        x = x.coalesce()  # only then are its values differentiable
        values = values_of(x)
    else:
        values = stored_values(x).detach()
    indices = coo_indices(x)
    # Each stored entry is a dense block. Number the blocks in row-major order, then their cells.
    blocks = indices.new_zeros(indices.shape[1])
    for size, coordinates in zip(x.shape, indices, strict=False):
        blocks = blocks * size + coordinates
    block_size = math.prod(values.shape[1:])
    cells = (blocks[:, None] * block_size + torch.arange(block_size, device=x.device)).flatten()
    width = math.prod(x.shape[1:])
    flat_indices = torch.stack([cells // width, cells % width])
    return coo_tensor(flat_indices, values.flatten(), (x.shape[0], width), coalesced=False)


@never_compiled
def sparse_columns(x: Tensor, columns: Tensor) -> Tensor:
    """These columns of a checked COO matrix, as a dense one."""
    x = x.coalesce()
    keys = Pattern.of(x).keys()
    wanted = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1] + columns
    slots = torch.searchsorted(keys, wanted)
    # One more slot, which holds a zero, stands for every cell that is not stored.
    zero_slot = len(keys)
    padded_keys = torch.cat([keys, keys.new_full((1,), -1)])
    is_stored = padded_keys[slots] == wanted
    values = values_of(x)
    padded_values = torch.cat([values, values.new_zeros(1)])
    return padded_values[slots.where(is_stored, zero_slot)]
