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

    PyTorch's method silently drops the second derivative for CSR and CSC, and the third for COO.
    Its gradient also keeps expanded values, as from a sum, which CUDA's addition would misread.
    """
    with torch_private.as_plain_tensors():
        values = x.values()
        if values.grad_fn is not None and x.layout in LAYOUTS and not x.dense_dim():
            values.grad_fn.register_hook(_attach_gradient)
    return values


def _attach_gradient(input_gradients: Any, output_gradients: Any) -> tuple[Tensor] | None:
    """A hook on `values()`. Rebuilds its sparse gradient, attached to the autograd graph."""
    (detached,) = input_gradients
    (values,) = output_gradients
    if detached is None or (values.is_contiguous() and not values.requires_grad):
        return None
    if detached.layout == torch.sparse_coo:
        indices = torch_private.coo_indices(detached)
        return (coo_tensor(indices, values, tuple(detached.shape), True),)
    if detached.layout == torch.sparse_csr:
        return (_csr_like(detached, values),)
    return (_csr_like(detached.mT, values).mT,)


def _csr_like(x: Tensor, values: Tensor) -> Tensor:
    return csr_tensor(x.crow_indices(), x.col_indices(), values.contiguous(), tuple(x.shape))


class _DifferentiableSparse(Tensor):
    """A sparse result with a gradient, whose `values()` calls `values_of`.

    Sparse results that are computed from it get this class too.
    """

    @classmethod
    def adopt(cls, result: Any) -> Any:
        """Gives `result` this class, if it is a sparse tensor with a gradient."""
        if type(result) is Tensor and result.layout in LAYOUTS and result.grad_fn is not None:
            result.__class__ = cls  # `as_subclass` refuses a sparse tensor
        return result

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.values:
            return values_of(args[0])
        kwargs = kwargs or {}
        with torch_private.as_plain_tensors():
            return cls.adopt(function(*args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a plain tensor, so that no file names this class."""
        plain = self.detach().requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)


def _with_values(values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
    if not values.requires_grad:
        return build(values)
    result: Tensor = _DifferentiableSparse.adopt(_Build.apply(values, build))
    return result


class _Build(torch.autograd.Function):
    """Builds a sparse tensor from its values. PyTorch's constructor makes the gradient dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
        result = build(values.detach())
        # The keys are a copy, which no write to the result can change.
        ctx.keys = Pattern.of(result).keys()
        ctx.shape = values.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        wanted = ctx.keys
        if gradient.layout == torch.strided:
            return gradient.take(wanted).view(ctx.shape), None
        if gradient.layout != torch.sparse_csr:
            gradient = gradient.to_sparse_coo().coalesce()
        keys = Pattern.of(gradient).keys()
        values = values_of(gradient).flatten()
        if not keys.equal(wanted):
            values = _values_at(wanted, keys, values)
        return values.view(ctx.shape), None


def _values_at(wanted: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For each wanted key, the sum of the values that have that key."""
    distinct, slots = torch.cat([keys, wanted]).unique(return_inverse=True)
    key_slots, wanted_slots = slots.split([len(keys), len(wanted)])
    totals = values.new_zeros(len(distinct)).index_add(0, key_slots, values)
    return totals[wanted_slots]
