"""Builds sparse tensors from indices known to be valid, with gradients that stay sparse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._sparse import torch_private
from sjlt._sparse.pattern import Pattern

LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)


def csr_tensor(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _with_values(values, lambda stored: native._csr_tensor(starts, columns, stored, shape))


def coo_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return _with_values(
        values, lambda stored: torch_private.unchecked_coo(indices, stored, shape, coalesced)
    )


def values_of(x: Tensor) -> Tensor:
    """`x.values()`, with derivatives of every order.

    PyTorch's own drops the second derivative for CSR and CSC, and the third for COO, in silence.
    Its gradient also keeps expanded values, as from a sum, which CUDA's addition would misread.
    """
    with torch_private.as_plain_tensors():
        values = x.values()
        if values.grad_fn is not None and x.layout in LAYOUTS and not x.dense_dim():
            values.grad_fn.register_hook(_attach_gradient)
    return values


def _attach_gradient(results: Any, gradients: Any) -> tuple[Tensor] | None:
    (detached,), (values,) = results, gradients
    if detached is None or (values.is_contiguous() and not values.requires_grad):
        return None
    if detached.layout == torch.sparse_coo:
        indices = torch_private.coo_indices(detached)
        return (coo_tensor(indices, values, tuple(detached.shape), True),)
    rows = detached if detached.layout == torch.sparse_csr else detached.mT
    parts = rows.crow_indices(), rows.col_indices(), values.contiguous()
    attached = csr_tensor(*parts, tuple(rows.shape))
    return (attached if rows is detached else attached.mT,)


class _Tracked(Tensor):
    """A result with a gradient. Its `values()` are `values_of`, as are those of its own results."""

    @classmethod
    def adopt(cls, result: Any) -> Any:
        if type(result) is Tensor and result.layout in LAYOUTS and result.grad_fn is not None:
            result.__class__ = cls  # `as_subclass` refuses a sparse tensor
        return result

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.values:
            return values_of(args[0])
        with torch_private.as_plain_tensors():
            return cls.adopt(function(*args, **kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _with_values(values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
    if not values.requires_grad:
        return build(values)
    result: Tensor = _Tracked.adopt(_Build.apply(values, build))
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
        keys, values = Pattern.of(gradient).keys(), values_of(gradient).flatten()
        if not keys.equal(wanted):
            distinct, slots = torch.cat([keys, wanted]).unique(return_inverse=True)
            totals = values.new_zeros(len(distinct)).index_add(0, slots[: len(keys)], values)
            values = totals[slots[len(keys) :]]
        return values.view(ctx.shape), None
