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
    blocks = indices.new_zeros(indices.shape[1])
    for size, coordinates in zip(x.shape, indices, strict=False):
        blocks = blocks * size + coordinates
    block, width = math.prod(values.shape[1:]), math.prod(x.shape[1:])
    cells = (blocks[:, None] * block + torch.arange(block, device=x.device)).flatten()
    where = torch.stack([cells // width, cells % width])
    return coo_tensor(where, values.flatten(), (x.shape[0], width), False)


@never_compiled
def sparse_columns(x: Tensor, columns: Tensor) -> Tensor:
    """These columns of a checked COO matrix, as a dense one."""
    x = x.coalesce()
    keys = Pattern.of(x).keys()
    wanted = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1] + columns
    slots = torch.searchsorted(keys, wanted)
    is_stored = torch.cat([keys, keys.new_full((1,), -1)])[slots] == wanted
    values = values_of(x)
    return torch.cat([values, values.new_zeros(1)])[slots.where(is_stored, len(keys))]
