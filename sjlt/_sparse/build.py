"""Builds sparse tensors from indices known to be valid, with gradients that stay sparse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._sparse.pattern import Pattern
from sjlt._sparse.torch_private import unchecked_coo


def csr_tensor(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _with_values(values, lambda stored: native._csr_tensor(starts, columns, stored, shape))


def coo_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return _with_values(values, lambda stored: unchecked_coo(indices, stored, shape, coalesced))


def _with_values(values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = _Build.apply(values, build) if values.requires_grad else build(values)
    return result


class _Build(torch.autograd.Function):
    """PyTorch's own constructor makes its gradient dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
        result = build(values.detach())
        # The keys are a copy, which no write to the result can change.
        ctx.keys, ctx.shape = Pattern.of(result).keys(), values.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        wanted = ctx.keys
        if gradient.layout == torch.strided:
            return gradient.take(wanted).view(ctx.shape), None
        if gradient.layout != torch.sparse_csr:
            gradient = gradient.to_sparse_coo().coalesce()
        keys, values = Pattern.of(gradient).keys(), gradient.values().flatten()
        if not keys.equal(wanted):
            distinct, slots = torch.cat([keys, wanted]).unique(return_inverse=True)
            totals = values.new_zeros(len(distinct)).index_add(0, slots[: len(keys)], values)
            values = totals[slots[len(keys) :]]
        return values.view(ctx.shape), None
