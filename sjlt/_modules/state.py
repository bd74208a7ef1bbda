"""What a module stores, and the checks on what is assigned or loaded. See docs/matrix-format.md."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt import _checks

FORMAT = 1
# In a state_dict, sorted or not, the spec follows the tables. torch.func.functional_call swaps in
# that order, and a seeded module must write out its own tables before it is lent another seed.
SPEC = "sizes_and_seed"
TABLES = {"rand_indices": torch.int64, "rand_signs": torch.int8}

Sizes = tuple[int, int, int]  # d, k, c


def make_spec(sizes: Sizes, signed_seed: int, device: torch.device) -> Tensor:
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
    names = (SPEC, *TABLES)
    return {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}


def check_saved(saved: Mapping[str, Any], sizes: Sizes) -> None:
    """Raises unless a module of these sizes can take the saved tensors."""
    if SPEC in saved:
        _check_spec(saved[SPEC], sizes)
    present = [name for name in TABLES if name in saved]
    if len(present) == 1:
        raise ValueError(f"rand_indices and rand_signs go together, but only {present[0]} is there")
    if present:
        as_table("rand_signs", saved["rand_signs"], sizes)
        _checks.table_rows(as_table("rand_indices", saved["rand_indices"], sizes), sizes[1])


def _check_spec(spec: Any, sizes: Sizes) -> None:
    if (
        not isinstance(spec, Tensor)
        or spec.dtype != torch.int64
        or spec.dim() != 1
        or not len(spec)
    ):
        raise TypeError(f"{SPEC} must be an int64 vector, but is {spec!r}")
    if spec.is_meta:
        return
    version, *numbers = spec.tolist()
    if version != FORMAT:
        advice = ": upgrade sjlt" if version > FORMAT else ""
        raise ValueError(f"the matrix has format {version}, but this sjlt reads {FORMAT}{advice}")
    if tuple(numbers[:-1]) != sizes:
        raise ValueError(
            f"(original_dim, proj_dim, c) is {tuple(numbers[:-1])} in the state_dict, "
            f"but {sizes} in the module"
        )
