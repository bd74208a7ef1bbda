"""What the operators do under tracing and under vmap."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.operators import result_dtype


def _fake_result(tensor: Tensor, size: int, dim: int, *matrix: Any) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    return tensor.new_empty(shape, dtype=result_dtype(tensor, unrounded=matrix[-1]))


def _fake_tables(seed_tensor: Tensor, d: int, k: int, c: int) -> tuple[Tensor, Tensor]:
    return seed_tensor.new_empty((d, c)), seed_tensor.new_empty((d, c), dtype=torch.int8)


def _batched(
    operator: Callable[..., Tensor], info: Any, in_dims: tuple[int | None, ...], *arguments: Any
) -> tuple[Tensor, int]:
    tensor, size, dim, *matrix = arguments
    if in_dims[0] is not None and all(batch_dim is None for batch_dim in in_dims[1:]):
        batch_first = tensor.movedim(in_dims[0], 0)
        return operator(batch_first, size, dim + 1 if dim >= 0 else dim, *matrix), 0

    # An ensemble of modules: each member has a matrix of its own.
    def member(index: int) -> list[Any]:
        pairs = zip(arguments, in_dims, strict=True)
        return [each if where is None else each.select(where, index) for each, where in pairs]

    return torch.stack([operator(*member(index)) for index in range(info.batch_size)]), 0


def register() -> None:
    torch.library.register_fake("sjlt::tables", _fake_tables)
    names = "project", "transpose", "project_tables", "transpose_tables", "project_tables_in_order"
    for name in names:
        operator = getattr(torch.ops.sjlt, name).default
        torch.library.register_fake(operator, _fake_result)
        torch.library.register_vmap(operator, functools.partial(_batched, operator))
