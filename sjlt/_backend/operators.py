"""The operators' rules for tracing, vmap and devices without a native kernel, and calls to them.

csrc/bindings defines the operators, with their kernels and derivatives.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import plain as _plain
from sjlt._backend.extension import describe_cuda, native

_library = torch.library.Library("sjlt", "IMPL")


def _caller(name: str) -> Callable[..., Tensor]:
    registered: Callable[..., Tensor] = getattr(torch.ops.sjlt, name).default
    direct: Callable[..., Tensor] = getattr(native, f"_{name}")

    def call(*arguments: Any) -> Tensor:
        # Both reach the same operator. The direct way is quicker, but tracers cannot see it.
        if torch.compiler.is_compiling() or _is_intercepted(arguments[0]):
            return registered(*arguments)
        return direct(*arguments)

    return call


def _is_intercepted(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor or torch.overrides.has_torch_function_unary(tensor)


project = _caller("project")
transpose = _caller("transpose")
project_tables = _caller("project_tables")
transpose_tables = _caller("transpose_tables")
project_list: Callable[..., Tensor] = torch.ops.sjlt.project_list.default


def result_dtype(tensor: Tensor, unrounded: bool) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if unrounded else tensor.dtype


def _fake_result(tensor: Tensor, size: int, dim: int, *matrix: Any) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    return tensor.new_empty(shape, dtype=result_dtype(tensor, unrounded=matrix[-1]))


def _fake_tables(spec: Tensor, d: int, k: int, c: int) -> tuple[Tensor, Tensor]:
    return spec.new_empty((d, c)), spec.new_empty((d, c), dtype=torch.int8)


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


@functools.cache
def _warn_of_plain_path(device_type: str) -> None:
    message = f"sjlt has no native kernel for {device_type}, and uses slower PyTorch operations."
    if device_type == "cuda" and torch.version.cuda is not None:
        message += f" {describe_cuda()}"
    warnings.warn(message, stacklevel=2)


def is_native(device: torch.device) -> bool:
    """Whether the functions that are not operators have a kernel there. Warns once if not."""
    if device.type == "cpu" or (device.type == "cuda" and native._with_cuda):
        return True
    _warn_of_plain_path(device.type)
    return False


def _plain_seeded(
    transposed: bool,
    tensor: Tensor,
    size: int,
    dim: int,
    c: int,
    seed: int,
    spec: Tensor | None,
    offset: int,
    unrounded: bool,
) -> Tensor:
    _warn_of_plain_path(tensor.device.type)
    key = torch.full((), seed, device=tensor.device) if spec is None else spec[-1]
    entries = _plain.seeded_entries(key, tensor.shape[dim] if transposed else size, c, offset)
    apply = _plain.transpose if transposed else _plain.project
    return apply(tensor, size, dim, c, entries, result_dtype(tensor, unrounded))


def _plain_tables(
    transposed: bool,
    tensor: Tensor,
    size: int,
    dim: int,
    indices: Tensor,
    signs: Tensor,
    offset: int,
    unrounded: bool,
) -> Tensor:
    _warn_of_plain_path(tensor.device.type)
    _checks.table_rows(indices, tensor.shape[dim] if transposed else size)
    apply = _plain.transpose if transposed else _plain.project
    entries = _plain.table_entries(indices, signs, offset)
    return apply(tensor, size, dim, indices.shape[1], entries, result_dtype(tensor, unrounded))


def _project_tables_in_order(
    x: Tensor, k: int, dim: int, indices: Tensor, signs: Tensor, offset: int, unrounded: bool
) -> Tensor:
    entries = _plain.table_entries(indices, signs, offset)
    return _plain.project(x, k, dim, indices.shape[1], entries, result_dtype(x, unrounded))


PLAIN_KERNELS: dict[str, Callable[..., Any]] = {
    "project": functools.partial(_plain_seeded, False),
    "transpose": functools.partial(_plain_seeded, True),
    "project_tables": functools.partial(_plain_tables, False),
    "transpose_tables": functools.partial(_plain_tables, True),
    "project_tables_in_order": _project_tables_in_order,
    "tables": _plain.tables,
}


def _register() -> None:
    for name, kernel in PLAIN_KERNELS.items():
        # This key serves every device that has no kernel of its own.
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        operator = getattr(torch.ops.sjlt, name).default
        if name == "tables":
            torch.library.register_fake(operator, _fake_tables, lib=_library)
        else:
            torch.library.register_fake(operator, _fake_result, lib=_library)
            torch.library.register_vmap(
                operator, functools.partial(_batched, operator), lib=_library
            )


_register()
