"""Reads the matrix from a module's buffers, which torch.func may have swapped for another's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sjlt._backend.torch_private import is_tracing
from sjlt._core.matrix import Matrix
from sjlt._modules import old_saves, seal
from sjlt._modules.guarded import Guarded, has_values, unguarded
from sjlt._modules.screens import screen_unused_seed
from sjlt._modules.state import (
    LENGTH_WITH_FACTOR,
    LENGTH_WITHOUT_FACTOR,
    NO_SEED,
    SEED_TENSOR,
    factor_in,
)
from sjlt._modules.torch_private import count_modes

COMPARED_AT_ONCE = 2**18  # entries of a table


def matrix_in(buffers: Mapping[str, Any], k: int, c: int, factor: float) -> Matrix:
    seed_tensor = seed_tensor_in(buffers, c, factor)
    if "rand_indices" not in buffers:
        return Matrix(k, c, 0, seed_tensor)
    indices = buffers["rand_indices"]
    signs = buffers["rand_signs"]
    # The screen shows whether the seed tensor came with tables, or from a seeded module.
    seed_is_unused = getattr(buffers[SEED_TENSOR], "screen", None) is screen_unused_seed
    is_eager = not (is_dynamo_compiling() or count_modes() or is_tracing())
    if is_eager and seed_is_unused and type(indices) is Guarded and type(signs) is Guarded:
        # `unguarded`, inlined to save the usual call some time.
        return Matrix(k, c, 0, seed_tensor, (indices.unguarded, signs.unguarded))
    matrix = Matrix(k, c, 0, seed_tensor, (unguarded(indices), unguarded(signs)))
    if not seed_is_unused and type(indices) is Guarded:
        _check_seed_fits(matrix)
    return matrix


def seed_tensor_in(buffers: Mapping[str, Any], c: int, factor: float) -> Tensor:
    held = buffers[SEED_TENSOR]
    if is_dynamo_compiling() or type(held) is not Guarded or held.owner_id != id(buffers):
        _check_swapped(buffers, c, factor)
    elif not (count_modes() or is_tracing()):  # `unguarded`, inlined to save its calls
        return held.unguarded
    seed_tensor: Tensor = unguarded(held)
    return seed_tensor


def _check_swapped(buffers: Mapping[str, Any], c: int, factor: float) -> None:
    """functional_call gives a module another's buffers, but not its factor."""
    seed_tensor = unguarded(buffers[SEED_TENSOR])
    is_scaled = factor != c**-0.5
    expected_length = LENGTH_WITH_FACTOR if is_scaled else LENGTH_WITHOUT_FACTOR
    fits = seed_tensor.shape[0] == expected_length
    # Reading the values would make the host wait for a GPU, so the usual call there skips it.
    if has_values(seed_tensor) and (seed_tensor.is_cpu or is_scaled):
        seal.check(SEED_TENSOR, old_saves.with_checksum(seed_tensor, seed_tensor))
        fits = factor_in(seed_tensor) == factor
    if not fits:
        raise ValueError(
            f"{SEED_TENSOR} comes from a module with another normalization_factor or c. Only "
            "load_state_dict can change the factor."
        )


def _check_seed_fits(matrix: Matrix) -> None:
    """For a seed that was swapped in beside the module's tables."""
    seed: Any = matrix.seed_tensor
    if not has_values(seed) or (int(seed[-1]) != NO_SEED and differs_from_seed(matrix)):
        raise ValueError(
            f"{SEED_TENSOR} was swapped, but the module's tables define its matrix. Only "
            "load_state_dict can change them to a seed."
        )


def differs_from_seed(matrix: Matrix) -> bool:
    """Whether the matrix's tables hold other entries than its seed gives."""
    assert matrix.tables is not None
    indices, _ = matrix.tables
    d = len(indices)
    device = indices.device
    seeded = matrix._replace(tables=None).entries(device)
    step = max(1, COMPARED_AT_ONCE // matrix.c)
    for first in range(0, d, step):
        end = min(first + step, d)
        entries = seeded(torch.arange(first, end, device=device))
        for table, wanted in zip(matrix.tables, entries, strict=True):
            if not wanted.equal(table[first:end].to(wanted)):
                return True
    return False
