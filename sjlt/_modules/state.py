"""What a module stores, and the checks on what is assigned or loaded. See docs/matrix-format.md."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix
from sjlt._modules import averaging
from sjlt._modules.guarded import has_values

FORMAT = 1
# The seed tensor: (format, d, k, c, seed), with the bits of an assigned normalization_factor
# before the seed. In a state_dict, sorted or not, it follows the tables.
# torch.func.functional_call swaps buffers in that order, so a seeded module writes out its own
# tables before its seed is replaced.
SEED_TENSOR = "sizes_and_seed"
TABLES = {"rand_indices": torch.int64, "rand_signs": torch.int8}
# Saved in place of the seed once the tables differ from its matrix, so that a loader which leaves
# the tables out is noticed.
NO_SEED = int.from_bytes(b"\x7fTABLES\x7f", "big")

Sizes = tuple[int, int, int]  # d, k, c


def matrix_in(buffers: Mapping[str, Any], k: int, c: int) -> Matrix:
    tables = (buffers["rand_indices"], buffers["rand_signs"]) if "rand_indices" in buffers else None
    return Matrix(k, c, 0, buffers[SEED_TENSOR], tables)


def gain(factor: float, c: int) -> float:
    """What turns the kernels' scale, 1/√c, into this normalization_factor."""
    return 1.0 if factor == c**-0.5 else factor * math.sqrt(c)


def make_seed_tensor(sizes: Sizes, factor: float, signed_seed: int, device: torch.device) -> Tensor:
    bits = () if factor == sizes[2] ** -0.5 else struct.unpack("q", struct.pack("d", factor))
    # A tensor made in inference mode could never be loaded into.
    with torch.inference_mode(False):
        return torch.tensor([FORMAT, *sizes, *bits, signed_seed], dtype=torch.int64, device=device)


def factor_in(seed_tensor: Tensor) -> float:
    _, _, _, c, *bits, _ = seed_tensor.tolist()
    factor: float = struct.unpack("d", struct.pack("q", *bits))[0] if bits else c**-0.5
    return factor


def as_factor(value: Any, c: int) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"normalization_factor must be a number, but is {value!r}")
    factor = float(value)
    if not math.isfinite(factor):
        raise ValueError(f"normalization_factor must be finite, but is {factor}")
    usual: float = c**-0.5
    return usual if math.isclose(factor, usual, rel_tol=1e-15) else factor  # as 1 / sqrt(c) is


def screen_unused_seed(held: Tensor, new: Tensor) -> Tensor:
    """Screens a copy into the seed tensor of a module with tables."""
    if averaging.has_averaged_seed(held, new):
        return held
    new = averaging.screen_vector(held, new)
    if new[:-1].tolist() != held[:-1].tolist():
        raise ValueError(
            f"{SEED_TENSOR} must start with {held[:-1].tolist()}, which are the module's format, "
            f"sizes and any normalization_factor, but starts with {new[:-1].tolist()}"
        )
    return new


def screen_seed(held: Tensor, new: Tensor) -> Tensor:
    new = screen_unused_seed(held, new)
    _check_has_seed(new)
    return new


def undo_averaging(state_dict: dict[str, Any], prefix: str, buffers: Mapping[str, Any]) -> None:
    """Puts a projection's own integers in place of those that an average has rounded."""
    for name, saved in saved_in(state_dict, prefix).items():
        held: Any = buffers.get(name)
        if name in TABLES:
            saved = averaging.restored(saved, held)
        elif has_values(held):
            for own in (held, torch.cat([held[:-1], held.new_full((1,), NO_SEED)])):
                saved = averaging.restored_seed(saved, own)
        state_dict[prefix + name] = saved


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
    elif SEED_TENSOR in saved:
        _check_has_seed(saved[SEED_TENSOR])


def _check_has_seed(seed_tensor: Tensor) -> None:
    if not seed_tensor.is_meta and int(seed_tensor[-1]) == NO_SEED:
        raise ValueError(
            "the saved matrix is defined by rand_indices and rand_signs, which were left out. "
            "torch.distributed.checkpoint loads only the keys that a module already has, so read "
            "the new module's rand_indices once before taking its state_dict."
        )


def _check_seed_tensor(seed_tensor: Any, sizes: Sizes) -> None:
    if (
        not isinstance(seed_tensor, Tensor)
        or seed_tensor.dtype != torch.int64
        or seed_tensor.dim() != 1
        or not len(seed_tensor)
    ):
        raise TypeError(
            f"{SEED_TENSOR} must be an int64 vector, but is {seed_tensor!r}. {averaging.ADVICE}"
        )
    if seed_tensor.is_meta:
        return
    version, *numbers = seed_tensor.tolist()
    if version != FORMAT:
        advice = ": upgrade sjlt" if version > FORMAT else ""
        raise ValueError(f"the matrix has format {version}, but this sjlt reads {FORMAT}{advice}")
    if len(numbers) == 5:
        numbers.pop(3)
        as_factor(factor_in(seed_tensor), sizes[2])
    if tuple(numbers[:-1]) != sizes:
        raise ValueError(
            f"(original_dim, proj_dim, c) is {tuple(numbers[:-1])} in the state_dict, "
            f"but {sizes} in the module"
        )
