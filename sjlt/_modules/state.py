"""What a module stores, and which values it may hold. See docs/matrix-format.md."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from sjlt._modules import seal

# The seed tensor: (checksum, d, k, c, seed), with the bits of an assigned normalization_factor
# before the seed. In a state_dict, sorted or not, it follows the tables.
# torch.func.functional_call swaps buffers in that order, so a seeded module writes out its own
# tables before its seed is replaced.
SEED_TENSOR = "sizes_and_seed"
LENGTH_WITHOUT_FACTOR = 5
LENGTH_WITH_FACTOR = 6
TABLES = {"rand_indices": torch.int64, "rand_signs": torch.int8}
MASKS = "mask", "output_mask", "input_mask"
# Saved in place of the seed once the tables differ from its matrix, so that a loader which leaves
# the tables out is noticed.
NO_SEED = int.from_bytes(b"\x7fTABLES\x7f", "big")

Sizes = tuple[int, int, int]  # d, k, c


def gain(factor: float, c: int) -> float:
    """What turns the kernels' scale, 1/√c, into this normalization_factor."""
    return 1.0 if factor == c**-0.5 else factor * math.sqrt(c)


def make_seed_tensor(sizes: Sizes, factor: float, signed_seed: int, device: torch.device) -> Tensor:
    d, k, c = sizes
    if factor == c**-0.5:
        numbers = [d, k, c, signed_seed]
    else:
        (factor_bits,) = struct.unpack("q", struct.pack("d", factor))
        numbers = [d, k, c, factor_bits, signed_seed]
    # A tensor made in inference mode could never be loaded into.
    with torch.inference_mode(False):
        return torch.tensor(seal.sealed(numbers), device=device)


def factor_in(seed_tensor: Tensor) -> float:
    _checksum, _d, _k, c, *factor_bits, _seed = seed_tensor.tolist()
    factor: float = c**-0.5
    if factor_bits:
        (factor,) = struct.unpack("d", struct.pack("q", *factor_bits))
    return factor


def check_has_seed(seed_tensor: Tensor) -> None:
    if not seed_tensor.is_meta and int(seed_tensor[-1]) == NO_SEED:
        raise ValueError(
            "the saved matrix is defined by rand_indices and rand_signs, which were left out. "
            "torch.distributed.checkpoint loads only the keys that a module already has, so read "
            "the new module's rand_indices once before taking its state_dict."
        )


def as_factor(value: Any, c: int) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"normalization_factor must be a number, but is {value!r}")
    factor = float(value)
    if not math.isfinite(factor):
        raise ValueError(f"normalization_factor must be finite, but is {factor}")
    usual: float = c**-0.5
    # 1 / sqrt(c) can differ from this in its last bit, but means the same.
    return usual if math.isclose(factor, usual, rel_tol=1e-15) else factor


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
