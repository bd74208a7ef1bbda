"""Calls to the operators. csrc/bindings defines them, with their kernels and derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from sjlt._backend.extension import native


def _caller(name: str) -> Callable[..., Tensor]:
    registered: Callable[..., Tensor] = getattr(torch.ops.sjlt, name).default
    direct: Callable[..., Tensor] = getattr(native, f"_{name}")

    def call(*arguments: Any) -> Tensor:
        # Both reach the same operator. The direct way is quicker, but tracers cannot see it.
        tensor = arguments[0]
        if is_compiling() or type(tensor) is not Tensor or has_torch_function_unary(tensor):
            return registered(*arguments)
        return direct(*arguments)

    return call


project = _caller("project")
transpose = _caller("transpose")
project_tables = _caller("project_tables")
transpose_tables = _caller("transpose_tables")
project_list: Callable[..., Tensor] = torch.ops.sjlt.project_list.default
tables: Callable[..., tuple[Tensor, Tensor]] = torch.ops.sjlt.tables.default


def result_dtype(tensor: Tensor, unrounded: bool) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if unrounded else tensor.dtype
