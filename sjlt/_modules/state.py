"""What a module stores, and the checks on what is assigned or loaded. See docs/matrix-format.md."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix

FORMAT = 1
# The seed tensor: (format, d, k, c, seed). In a state_dict, sorted or not, it follows the tables.
# torch.func.functional_call swaps buffers in that order, so a seeded module writes out its own
# tables before its seed is replaced.
SEED_TENSOR = "sizes_and_seed"
TABLES = {"rand_indices": torch.int64, "rand_signs": torch.int8}

Sizes = tuple[int, int, int]  # d, k, c


def matrix_in(buffers: Mapping[str, Any], k: int, c: int) -> Matrix:
    tables = (buffers["rand_indices"], buffers["rand_signs"]) if "rand_indices" in buffers else None
    return Matrix(k, c, 0, buffers[SEED_TENSOR], tables)


def make_seed_tensor(sizes: Sizes, signed_seed: int, device: torch.device) -> Tensor:
    # A tensor made in inference mode could never be loaded into.
    with torch.inference_mode(False):
        return torch.tensor([FORMAT, *sizes, signed_seed], dtype=torch.int64, device=device)


def as_table(name: str, table: Any, sizes: Sizes) -> Tensor:
    """Returns `table` in the dtype that `name` has, and refuses it if that would change it."""
    d, _, c = sizes
    if not isinstance(table, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but is {type(table).__name__}")
    if table.shape != (d, c):
        raise ValueError(f"{name} must have shape {[d, c]}, but has {list(table.shape)}")
    if table.dtype == TABLES[name]:
        return table
    # Signs often come from torch.sign, as floats.
    float_indices = name == "rand_indices" and table.is_floating_point()
    if float_indices or table.is_complex() or table.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, but is {table.dtype}")
    converted = table.detach().to(TABLES[name])
    if name == "rand_signs" and not table.is_meta:
        changed = table[converted != table]
        if len(changed):
            raise ValueError(
                f"rand_signs must hold int8 values, normally ±1, but holds {changed[0].item()}"
            )
    return converted


def saved_in(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    names = (SEED_TENSOR, *TABLES)
    return {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}


def check_saved(saved: Mapping[str, Any], sizes: Sizes) -> None:
    """Raises unless a module of these sizes can take the saved tensors."""
    if SEED_TENSOR in saved:
        _check_seed_tensor(saved[SEED_TENSOR], sizes)
    present = [name for name in TABLES if name in saved]
    if len(present) == 1:
        raise ValueError(f"rand_indices and rand_signs go together, but only {present[0]} is there")
    if present:
        as_table("rand_signs", saved["rand_signs"], sizes)
        _checks.table_rows(as_table("rand_indices", saved["rand_indices"], sizes), sizes[1])


def _check_seed_tensor(seed_tensor: Any, sizes: Sizes) -> None:
    if (
        not isinstance(seed_tensor, Tensor)
        or seed_tensor.dtype != torch.int64
        or seed_tensor.dim() != 1
        or not len(seed_tensor)
    ):
        raise TypeError(f"{SEED_TENSOR} must be an int64 vector, but is {seed_tensor!r}")
    if seed_tensor.is_meta:
        return
    version, *numbers = seed_tensor.tolist()
    if version != FORMAT:
        advice = ": upgrade sjlt" if version > FORMAT else ""
        raise ValueError(f"the matrix has format {version}, but this sjlt reads {FORMAT}{advice}")
    if tuple(numbers[:-1]) != sizes:
        raise ValueError(
            f"(original_dim, proj_dim, c) is {tuple(numbers[:-1])} in the state_dict, "
            f"but {sizes} in the module"
        )
