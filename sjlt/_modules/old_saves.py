"""Lets state_dicts and pickled modules from earlier releases open.

Up to release 0.3, a vector started with the format's number, where its checksum is now.
"""

from typing import Any

import torch
from torch import Tensor

from sjlt._modules import seal

# Drawn seeds are larger than this, and lie much further apart than float32's rounding.
_LEAST_DRAWN_SEED = 2**48
# Up to this, float32's rounding cannot be mistaken for the step to the next integer.
_MOST_DISTINCT = 2**20


def with_checksum(saved: Tensor, held: Tensor) -> Tensor:
    """Seals an old vector, and returns any other as it is.

    One that may be an average gets the checksum of the module's vector, `held`, so that the two
    can be compared.
    """
    if saved.dim() != 1 or len(saved) < 4 or abs(float(saved[0]) - seal.FORMAT) > 1e-6:
        return saved
    if saved.dtype == torch.int64 and not _seems_rounded(int(saved[-1])):
        return saved.new_tensor(seal.sealed(saved[1:].tolist()))
    if held.is_meta:
        return saved
    # Seeds of this size may be neighbours, which rounding would make equal.
    if _MOST_DISTINCT < abs(int(held[-1])) < _LEAST_DRAWN_SEED:
        return saved
    return torch.cat([held[:1].to(saved), saved[1:]])


def _seems_rounded(seed: int) -> bool:
    """Whether a seed seems to have passed through float32.

    Fewer than one drawn seed in 10⁷ fits float32. A chosen one that does, such as 2**60, has few
    bits set.
    """
    significant_bits = len(f"{abs(seed):b}".rstrip("0"))
    fits_float32 = significant_bits <= 24
    return abs(seed) > _LEAST_DRAWN_SEED and fits_float32 and seed.bit_count() > 4


def seal_unpickled(vector: Tensor) -> None:
    """It writes in place, since a file in PyTorch's oldest format has yet to fill the tensor."""
    first, *numbers = vector.tolist()
    if first == seal.FORMAT:
        vector.data[0] = seal.sealed(numbers)[0]


def drop_unused_factor(attributes: dict[str, Any]) -> None:
    """Release 0.2.0 kept an assigned factor, but did not multiply by it."""
    if not attributes.get("_is_scaled"):
        attributes["normalization_factor"] = attributes["c"] ** -0.5
