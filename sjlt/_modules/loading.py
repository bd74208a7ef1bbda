"""Repairs and checks a state_dict before a module loads it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sjlt import _checks
from sjlt._modules import old_saves, seal
from sjlt._modules.guarded import has_values
from sjlt._modules.state import (
    LENGTH_WITH_FACTOR,
    MASKS,
    NO_SEED,
    SEED_TENSOR,
    TABLES,
    Sizes,
    as_factor,
    as_table,
    check_has_seed,
    factor_in,
)


def undo_averaging(
    state_dict: dict[str, Any], prefix: str, name: str, buffers: Mapping[str, Any]
) -> None:
    """Puts a module's integers in place of an average of them. `name` is its sealed vector."""
    has_tables = "rand_indices" in buffers
    is_averaged = _restore_sealed(state_dict, prefix + name, buffers[name], has_tables)
    for buffer_name in (*TABLES, *MASKS):
        saved: Any = state_dict.get(prefix + buffer_name)
        held: Any = buffers.get(buffer_name)
        may_be_average = has_values(saved) and (is_averaged or saved.is_floating_point())
        if not may_be_average:
            continue
        if has_values(held) and seal.is_average(held, saved):
            state_dict[prefix + buffer_name] = held.to(saved.device, copy=True)
        elif is_averaged:
            raise ValueError(f"the averaged {buffer_name} is not the module's own. {seal.ADVICE}")


def _restore_sealed(state_dict: dict[str, Any], key: str, held: Tensor, has_tables: bool) -> bool:
    """Seals an old vector, or replaces an averaged one. Returns whether it was an average."""
    saved: Any = state_dict.get(key)
    if not has_values(saved):
        return False
    candidates = [held]
    if has_tables and has_values(held):  # written tables are saved with NO_SEED
        without_seed = seal.sealed([*held[1:-1].tolist(), NO_SEED])
        candidates.append(held.new_tensor(without_seed))
    for candidate in candidates:
        vector = old_saves.with_checksum(saved, candidate)
        if seal.is_intact(vector):
            state_dict[key] = vector
            return False
        if has_values(candidate) and seal.is_sealed_average(candidate, vector):
            state_dict[key] = candidate.to(saved.device, copy=True)
            return True
    return False


def saved_in(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    names = (SEED_TENSOR, *TABLES)
    return {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}


def check_saved(saved: Mapping[str, Any], sizes: Sizes) -> None:
    """Raises unless a module of these sizes can take the saved tensors."""
    _, k, _ = sizes
    if SEED_TENSOR in saved:
        _check_seed_tensor(saved[SEED_TENSOR], sizes)
    present = [name for name in TABLES if name in saved]
    if len(present) == 1:
        raise ValueError(f"rand_indices and rand_signs go together, but only {present[0]} is there")
    if present:
        as_table("rand_signs", saved["rand_signs"], sizes)
        indices = as_table("rand_indices", saved["rand_indices"], sizes)
        _checks.table_rows(indices, k)
    elif SEED_TENSOR in saved:
        check_has_seed(saved[SEED_TENSOR])


def _check_seed_tensor(seed_tensor: Any, sizes: Sizes) -> None:
    seal.check(SEED_TENSOR, seed_tensor)
    if seed_tensor.is_meta:
        return
    numbers = seed_tensor.tolist()
    saved_sizes = tuple(numbers[1:-1])  # between the checksum and the seed
    if len(numbers) == LENGTH_WITH_FACTOR:
        saved_sizes = saved_sizes[:-1]
        _, _, c = sizes
        as_factor(factor_in(seed_tensor), c)
    if saved_sizes != sizes:
        raise ValueError(
            f"(original_dim, proj_dim, c) is {saved_sizes} in the state_dict, "
            f"but {sizes} in the module"
        )
