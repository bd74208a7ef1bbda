"""What the operators do under tracing and under vmap."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.operators import result_dtype

# Each takes (tensor, size, dim, ..., unrounded).
_PRODUCTS = (
    "project",
    "transpose",
    "project_tables",
    "transpose_tables",
    "project_tables_in_order",
)


def _fake_result(tensor: Tensor, size: int, dim: int, *matrix: Any) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    return tensor.new_empty(shape, dtype=result_dtype(tensor, unrounded=matrix[-1]))


def _fake_tables(seed_tensor: Tensor, d: int, k: int, c: int) -> tuple[Tensor, Tensor]:
    indices = seed_tensor.new_empty((d, c))
    signs = seed_tensor.new_empty((d, c), dtype=torch.int8)
    return indices, signs


def _fake_cross_entropies(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(labels.shape, dtype=result_dtype(logits, unrounded=True))
    return losses, losses.new_empty((*labels.shape, 2))


def _fake_cross_entropy_gradients(logits: Tensor, *others: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _batched(
    operator: Callable[..., Tensor], info: Any, in_dims: tuple[int | None, ...], *arguments: Any
) -> tuple[Tensor, int]:
    tensor, size, dim, *matrix = arguments
    batch_dim, *other_batch_dims = in_dims
    if batch_dim is not None and all(other is None for other in other_batch_dims):
        batch_first = tensor.movedim(batch_dim, 0)
        shifted_dim = dim + 1 if dim >= 0 else dim
        return operator(batch_first, size, shifted_dim, *matrix), 0

    # An ensemble of modules has a matrix for each member, so each needs a separate call.
    results = [
        operator(*_member_arguments(arguments, in_dims, index)) for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


def _member_arguments(
    arguments: tuple[Any, ...], in_dims: tuple[int | None, ...], index: int
) -> list[Any]:
    return [
        argument if batch_dim is None else argument.select(batch_dim, index)
        for argument, batch_dim in zip(arguments, in_dims, strict=True)
    ]


def register() -> None:
    torch.library.register_fake("sjlt::tables", _fake_tables)
    torch.library.register_fake("sjlt::cross_entropies", _fake_cross_entropies)
    torch.library.register_fake("sjlt::cross_entropy_gradients", _fake_cross_entropy_gradients)
    for name in _PRODUCTS:
        operator = getattr(torch.ops.sjlt, name).default
        torch.library.register_fake(operator, _fake_result)
        torch.library.register_vmap(operator, functools.partial(_batched, operator))
