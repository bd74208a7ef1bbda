"""Tells a module's own integers from an average of them.

An average of weights computes `a * w + b * (1 - w)` for every buffer. That rounds a seed, and can
turn an index of 5 into 4.9999, which is then cut to 4. So each module has one sealed vector, whose
first number is a checksum of the others. No float can hold that number, so any average breaks the
seal, and with it gives away the tables or masks that were averaged too.
"""

import hashlib
import struct

import torch
from torch import Tensor

FORMAT = 1
ADVICE = (
    "Only copies of one matrix can be averaged. Give the modules the same seed, masks and tables, "
    "or copy sjlt's integer buffers instead of averaging them."
)
# Checksums are odd numbers from here up to twice this, so a sum of `_MOST_SUMMED` fits in int64.
_LEAST_CHECKSUM = 2**54
_MOST_SUMMED = 256


def sealed(numbers: list[int]) -> list[int]:
    """The numbers, with their checksum in front."""
    packed = struct.pack(f"<{1 + len(numbers)}q", FORMAT, *numbers)
    digest = hashlib.sha256(packed).digest()
    low_bits = int.from_bytes(digest[:8], "little") % _LEAST_CHECKSUM
    checksum = _LEAST_CHECKSUM | low_bits | 1
    return [checksum, *numbers]


def is_intact(vector: Tensor) -> bool:
    if vector.dtype != torch.int64 or vector.dim() != 1:
        return False
    numbers = vector.tolist()
    return numbers == sealed(numbers[1:])


def check(name: str, vector: Tensor) -> None:
    if not isinstance(vector, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but is {type(vector).__name__}")
    if vector.dtype != torch.int64 or vector.dim() != 1 or not len(vector):
        raise ValueError(f"{name} must be an int64 vector, but is {vector!r}. {ADVICE}")
    if vector.is_meta or is_intact(vector):
        return
    first = int(vector[0])
    if len(vector) > 1 and FORMAT < first < 100:  # too small for a checksum, so a format's number
        raise ValueError(f"{name} has format {first}, but this sjlt reads {FORMAT}: upgrade sjlt")
    raise ValueError(f"{name} fails its checksum, so it was averaged, rounded or edited. {ADVICE}")


def _are_close(held: Tensor, new: Tensor) -> Tensor:
    """Whether rounding explains each number of `new`. Integers may have lost a fraction too."""
    dtype = torch.float64 if new.dtype == torch.float64 else torch.float32
    wanted = held.to(new.device, dtype)
    found = new.to(dtype)
    slack = 4 * torch.finfo(dtype).eps * wanted.abs()
    is_close = (found - wanted).abs() <= slack
    if new.is_floating_point():
        return is_close
    truncated = (wanted - slack * wanted.sign()).trunc()
    return is_close | (found == truncated)


def is_average(held: Tensor, new: Tensor) -> bool:
    """Whether `new` is an average of copies of the table or mask `held`."""
    return held.shape == new.shape and bool(_are_close(held, new).all())


def is_sealed_average(held: Tensor, new: Tensor) -> bool:
    """The same for a sealed vector. Its checksum tells it from one with a neighbouring seed."""
    if held.shape != new.shape or new.dim() != 1:
        return False
    # A sum of seeds, or of a factor's bits, overflows before it is divided. So compute the mean
    # that each number of copies would give.
    counts = torch.arange(1, _MOST_SUMMED + 1, device=held.device)[:, None]
    means = (held * counts).double() / counts
    return bool(_are_close(means, new).all(1).any())


def screen_integers(held: Tensor, new: Tensor) -> Tensor:
    """What to write over a table or a mask, in place of `new`."""
    if not new.is_floating_point() or not new.numel():
        return new
    if is_average(held, new):
        return held
    if new.frac().any() or new.abs().max() > 1 / torch.finfo(new.dtype).eps:
        raise ValueError(
            f"these {new.dtype} values are not exact integers, and would change sjlt's matrix. If "
            f"you mean that, call .long() on them. If they are an average: {ADVICE}"
        )
    return new
