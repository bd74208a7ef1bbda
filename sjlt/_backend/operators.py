"""Calls to the operators. csrc/bindings defines them, with their kernels and derivatives."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from sjlt._backend.extension import native


class Operators(Protocol):
    project: Callable[..., Tensor]
    transpose: Callable[..., Tensor]
    project_tables: Callable[..., Tensor]
    transpose_tables: Callable[..., Tensor]


project_list: Callable[..., Tensor] = torch.ops.sjlt.project_list.default
write_tables: Callable[..., tuple[Tensor, Tensor]] = torch.ops.sjlt.tables.default
# These two have no derivatives of their own. sjlt/_core/cross_entropy.py joins them.
losses_and_normalisers: Callable[..., tuple[Tensor, Tensor]] = (
    torch.ops.sjlt.cross_entropies.default
)
cross_entropy_gradients: Callable[..., Tensor] = torch.ops.sjlt.cross_entropy_gradients.default


def route(tensor: Tensor) -> Operators:
    """The extension's quick entry points, or `torch.ops` if a tracer or subclass must see them."""
    if is_compiling() or type(tensor) is not Tensor or has_torch_function_unary(tensor):
        return torch.ops.sjlt  # type: ignore[return-value]
    return native._operators


def result_dtype(tensor: Tensor, unrounded: bool) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if unrounded else tensor.dtype
