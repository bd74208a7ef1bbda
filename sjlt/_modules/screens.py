"""Screens for sealed vectors: each takes what is held and what is new, and gives what to write."""

from torch import Tensor

from sjlt._modules import old_saves, seal
from sjlt._modules.state import SEED_TENSOR, check_has_seed


def screen_seed(held: Tensor, new: Tensor) -> Tensor:
    """What to write over the seed tensor of a seeded module, in place of `new`."""
    new = _screen_sealed(SEED_TENSOR, held, new)
    check_has_seed(new)
    return new


def screen_unused_seed(held: Tensor, new: Tensor) -> Tensor:
    """The same for a module whose tables define its matrix."""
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
