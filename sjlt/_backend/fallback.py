"""Runs the operators in plain PyTorch on devices that have no native kernel, with a warning."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt._backend import plain
from sjlt._backend.extension import describe_cuda, native
from sjlt._backend.operators import result_dtype


@functools.cache
def warn_once(device_type: str) -> None:
    message = f"sjlt has no native kernel for {device_type}, and uses slower PyTorch operations."
    if device_type == "cuda" and torch.version.cuda is not None:
        message += f" {describe_cuda()}"
    warnings.warn(message, stacklevel=2)


def is_native(device: torch.device) -> bool:
    """Whether the functions that are not operators have a kernel there. Warns once if not."""
    if _has_kernels(device):
        return True
    warn_once(device.type)
    return False


def with_kernels(tensor: Tensor) -> Tensor:
    """The tensor, or a copy on the CPU if its own device has no kernels."""
    return tensor if _has_kernels(tensor.device) else tensor.cpu()


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and native._with_cuda)


def _apply_seeded(
    transposed: bool,
    tensor: Tensor,
    size: int,
    dim: int,
    c: int,
    seed: int,
    seed_tensor: Tensor | None,
    offset: int,
    unrounded: bool,
) -> Tensor:
    warn_once(tensor.device.type)
    k = tensor.shape[dim] if transposed else size
    entries = plain.seeded_entries(k, c, seed, seed_tensor, offset, tensor.device)
    multiply = plain.transpose if transposed else plain.project
    return multiply(tensor, size, dim, c, entries, result_dtype(tensor, unrounded))


def _apply_tables(
    transposed: bool,
    tensor: Tensor,
    size: int,
    dim: int,
    indices: Tensor,
    signs: Tensor,
    offset: int,
    unrounded: bool,
) -> Tensor:
    warn_once(tensor.device.type)
    k = tensor.shape[dim] if transposed else size
    c = indices.shape[1]
    entries = plain.table_entries(k, indices, signs, offset)
    multiply = plain.transpose if transposed else plain.project
    return multiply(tensor, size, dim, c, entries, result_dtype(tensor, unrounded))


KERNELS: dict[str, Callable[..., Any]] = {
    "project": functools.partial(_apply_seeded, False),
    "transpose": functools.partial(_apply_seeded, True),
    "project_tables": functools.partial(_apply_tables, False),
    "transpose_tables": functools.partial(_apply_tables, True),
    "tables": plain.tables,
}


def register() -> None:
    for name, kernel in KERNELS.items():
        # The default kernel serves every device that has none of its own.
        torch.library.impl(f"sjlt::{name}", "default", kernel)
