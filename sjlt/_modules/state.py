"""What a module stores, and the checks on what is assigned or loaded. See docs/matrix-format.md."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sjlt import _checks
from sjlt._backend.torch_private import is_tracing
from sjlt._core.matrix import Matrix
from sjlt._modules import old_saves, seal
from sjlt._modules.guarded import Guarded, has_values, unguarded
from sjlt._modules.torch_private import count_modes

# The seed tensor: (checksum, d, k, c, seed), with the bits of an assigned normalization_factor
# before the seed. In a state_dict, sorted or not, it follows the tables.
# torch.func.functional_call swaps buffers in that order, so a seeded module writes out its own
# tables before its seed is replaced.
SEED_TENSOR = "sizes_and_seed"
TABLES = {"rand_indices": torch.int64, "rand_signs": torch.int8}
MASKS = "mask", "output_mask", "input_mask"
# Saved in place of the seed once the tables differ from its matrix, so that a loader which leaves
# the tables out is noticed.
NO_SEED = int.from_bytes(b"\x7fTABLES\x7f", "big")
COMPARED_AT_ONCE = 2**18  # entries of a table

Sizes = tuple[int, int, int]  # d, k, c


def matrix_in(buffers: Mapping[str, Any], k: int, c: int, factor: float) -> Matrix:
    seed_tensor = seed_tensor_in(buffers, c, factor)
    if "rand_indices" not in buffers:
        return Matrix(k, c, 0, seed_tensor)
    held, indices, signs = buffers[SEED_TENSOR], buffers["rand_indices"], buffers["rand_signs"]
    is_with_tables = getattr(held, "screen", None) is screen_unused_seed
    is_eager = not (is_dynamo_compiling() or count_modes() or is_tracing())
    if is_eager and is_with_tables and type(indices) is type(signs) is Guarded:  # the usual call
        return Matrix(k, c, 0, seed_tensor, (indices.unguarded, signs.unguarded))
    matrix = Matrix(k, c, 0, seed_tensor, (unguarded(indices), unguarded(signs)))
    if not is_with_tables and type(indices) is Guarded:
        _check_seed_fits(matrix)
    return matrix


def seed_tensor_in(buffers: Mapping[str, Any], c: int, factor: float) -> Tensor:
    held = buffers[SEED_TENSOR]
    if is_dynamo_compiling() or type(held) is not Guarded or held.home != id(buffers):
        _check_swapped(buffers, c, factor)
    elif not (count_modes() or is_tracing()):  # as `unguarded`, without the time of its calls
        return held.unguarded
    seed_tensor: Tensor = unguarded(held)
    return seed_tensor


def _check_swapped(buffers: Mapping[str, Any], c: int, factor: float) -> None:
    """functional_call gives a module another's buffers, but not its factor."""
    seed_tensor, is_scaled = unguarded(buffers[SEED_TENSOR]), factor != c**-0.5
    fits = seed_tensor.shape[0] == 5 + is_scaled
    # A usual call on a GPU must not wait for it.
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
    d, device = len(matrix.tables[0]), matrix.tables[0].device
    seeded = matrix._replace(tables=None).entries(device)
    step = max(1, COMPARED_AT_ONCE // matrix.c)
    for first in range(0, d, step):
        end = min(first + step, d)
        entries = seeded(torch.arange(first, end, device=device))
        for table, wanted in zip(matrix.tables, entries, strict=True):
            if not wanted.equal(table[first:end].to(wanted)):
                return True
    return False


def gain(factor: float, c: int) -> float:
    """What turns the kernels' scale, 1/√c, into this normalization_factor."""
    return 1.0 if factor == c**-0.5 else factor * math.sqrt(c)


def make_seed_tensor(sizes: Sizes, factor: float, signed_seed: int, device: torch.device) -> Tensor:
    bits = () if factor == sizes[2] ** -0.5 else struct.unpack("q", struct.pack("d", factor))
    # A tensor made in inference mode could never be loaded into.
    with torch.inference_mode(False):
        return torch.tensor(seal.sealed([*sizes, *bits, signed_seed]), device=device)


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


def screen_seed(held: Tensor, new: Tensor) -> Tensor:
    """What to write over the seed tensor of a seeded module, in place of `new`."""
    new = _screen_sealed(SEED_TENSOR, held, new)
    _check_has_seed(new)
    return new


def screen_unused_seed(held: Tensor, new: Tensor) -> Tensor:
    return screen_beside_integers(SEED_TENSOR, held, new)


def screen_beside_integers(name: str, held: Tensor, new: Tensor) -> Tensor:
    """Screens the sealed vector of a module that also has tables or masks."""
    accepted = _screen_sealed(name, held, new)
    if accepted is held and not new.is_floating_point():
        raise ValueError(
            "an average that was cast back to integers changes sjlt's tables and masks. Load them "
            "again, and from then on copy the integer buffers, or write their average as floats."
        )
    return accepted


def _screen_sealed(name: str, held: Tensor, new: Tensor) -> Tensor:
    new = old_saves.with_checksum(new, held)
    if not seal.is_intact(new) and seal.is_sealed_average(held, new):
        return held
    seal.check(name, new)
    end = -1 if name == SEED_TENSOR else None  # only a seed may change
    if new[1:end].tolist() != held[1:end].tolist():
        raise ValueError(
            f"{name} must hold the module's own sizes and options, {held[1:end].tolist()}, "
            f"but holds {new[1:end].tolist()}"
        )
    return new


def undo_averaging(
    state_dict: dict[str, Any], prefix: str, name: str, buffers: Mapping[str, Any]
) -> None:
    """Puts a module's own integers in place of an average of them. `name` is its sealed vector."""
    saved: Any = state_dict.get(prefix + name)
    own: Any = buffers[name]
    is_averaged = False
    if has_values(saved):
        candidates = [own]
        if "rand_indices" in buffers and has_values(own):
            candidates.append(own.new_tensor(seal.sealed([*own[1:-1].tolist(), NO_SEED])))
        for own in candidates:
            vector = old_saves.with_checksum(saved, own)
            if seal.is_intact(vector):
                state_dict[prefix + name] = vector
                break
            if has_values(own) and seal.is_sealed_average(own, vector):
                state_dict[prefix + name], is_averaged = own.to(saved.device, copy=True), True
                break
    for other in (*TABLES, *MASKS):
        saved, own = state_dict.get(prefix + other), buffers.get(other)
        if has_values(saved) and (is_averaged or saved.is_floating_point()):
            if has_values(own) and seal.is_average(own, saved):
                state_dict[prefix + other] = own.to(saved.device, copy=True)
            elif is_averaged:
                raise ValueError(f"the averaged {other} is not the module's own. {seal.ADVICE}")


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
    seal.check(SEED_TENSOR, seed_tensor)
    if seed_tensor.is_meta:
        return
    _, *numbers = seed_tensor.tolist()
    if len(numbers) == 5:
        numbers.pop(3)
        as_factor(factor_in(seed_tensor), sizes[2])
    if tuple(numbers[:-1]) != sizes:
        raise ValueError(
            f"(original_dim, proj_dim, c) is {tuple(numbers[:-1])} in the state_dict, "
            f"but {sizes} in the module"
        )
