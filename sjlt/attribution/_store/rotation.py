"""The rotation of packed rows: fixed signs, then the Hartley transform.

That transform is its own inverse, and takes any length.
"""

import functools
import hashlib

import numpy
import torch
from torch import Tensor

from sjlt._integers import ceil_div
from sjlt.attribution._store.products import suits_kernels

# A few stay in a CPU's cache, and many keep a GPU busy.
NUMBERS_ON_CPU = 2**18
NUMBERS_ON_GPU = 2**25


def rotated(rows: Tensor, inverse: bool = False) -> Tensor:
    """In float64, whatever the rows' dtype."""
    k = rows.shape[1]
    signs = _signs(k, rows.device)
    result = rows.new_empty(rows.shape, dtype=torch.float64)
    step = max(1, (NUMBERS_ON_CPU if rows.is_cpu else NUMBERS_ON_GPU) // k)
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        spectrum = _spectrum(chunk if inverse else chunk * signs)
        kept = spectrum.shape[1]
        # The frequencies that rfft leaves out are the conjugates of those that it keeps.
        mirrored = spectrum[:, 1 : k - kept + 1]
        result[first : first + step, :kept] = spectrum.real - spectrum.imag
        result[first : first + step, kept:] = (mirrored.real + mirrored.imag).flip(1)
    return result.mul_(signs) if inverse else result


def _spectrum(rows: Tensor) -> Tensor:
    # For one row, PyTorch takes as long to plan the transform as NumPy takes to do it.
    if rows.is_cpu and len(rows) == 1 and suits_kernels(rows):
        return torch.from_numpy(numpy.fft.rfft(rows.detach().numpy(), norm="ortho"))
    return torch.fft.rfft(rows, norm="ortho")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4)
def _signs(k: int, device: torch.device) -> Tensor:
    stream = numpy.frombuffer(hashlib.shake_128(b"sjlt").digest(ceil_div(k, 8)), numpy.uint8)
    with torch.inference_mode(False):
        bits = torch.from_numpy(numpy.unpackbits(stream, count=k, bitorder="little"))
        return 1 - 2 * bits.to(device, torch.float64)
