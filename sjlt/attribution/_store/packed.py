"""Sketches in 1, 2 or 4 bits a number. docs/store-format.md defines them.

A few directions hold most of each gradient, and rounding them would drown the rest. So they stay
in 16 bits. A rotation makes the rest about Gaussian, whatever the model, and that is quantised.
"""

import functools
import hashlib

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt.attribution._store.pieces import Half, Piece, half_of, or_one

# By bits: the distance between levels that best rounds a standard normal variable.
STEPS = {1: 1.596, 2: 0.9957, 4: 0.3352}
MAX_DIRECTIONS, FITTED_ROWS = 256, 512
NUMBERS_AT_ONCE = 2**24
HEAD_BYTES = 16  # of a row: its norm, and the scale and norm of its levels


def packed_bytes(k: int, bits: int, directions: int) -> int:
    return -(HEAD_BYTES + 2 * directions - k * bits // -8) // 16 * -16


def rotated(rows: Tensor, inverse: bool = False) -> Tensor:
    """Fixed signs, then the Hartley transform, which is its own inverse and takes any length."""
    signs, result = _signs(rows.shape[1], rows.device), torch.empty_like(rows)
    step = max(1, NUMBERS_AT_ONCE // rows.shape[1])
    for first in range(0, len(rows), step):
        own = rows[first : first + step]
        spectrum = torch.fft.fft(own if inverse else own * signs, norm="ortho")
        result[first : first + step] = spectrum.real - spectrum.imag
    return result.mul_(signs) if inverse else result


@functools.lru_cache(maxsize=4)
def _signs(k: int, device: torch.device) -> Tensor:
    stream = numpy.frombuffer(hashlib.shake_128(b"sjlt").digest(-(k // -8)), numpy.uint8)
    with torch.inference_mode(False):
        bits = torch.from_numpy(numpy.unpackbits(stream, count=k, bitorder="little"))
        return 1 - 2 * bits.to(device, torch.float64)


def leading_directions(rows: Tensor, count: int) -> Tensor:
    """Of the normalised rows, rotated and in bfloat16. Those that the rows lack are zero."""
    units = rows.to(torch.float64, copy=True)
    units.div_(units.norm(dim=1, keepdim=True)).nan_to_num_(0)
    values, vectors = (each.flip(-1)[..., :count] for each in torch.linalg.eigh(units @ units.T))
    return rotated((vectors * values.rsqrt().where(values > 1e-9, 0)).T @ units).bfloat16()


class Quantizer:
    def __init__(self, basis: Tensor, bits: int) -> None:
        self._basis, self.bits, self.k = basis, bits, basis.shape[1]
        self._shifts = torch.arange(0, 8, bits, device=basis.device)
        codes = torch.arange(256, device=basis.device)[:, None] >> self._shifts
        levels = (2 * (codes % 2**bits) + 1 - 2**bits).half()
        # A byte's levels as one number, so that one lookup fetches them all.
        self._levels = levels.view({1: torch.cdouble, 2: torch.int64, 4: torch.int32}[bits])[:, 0]

    def to(self, device: torch.device) -> "Quantizer":
        return self if device.type == "cpu" else Quantizer(self._basis.to(device), self.bits)

    @functools.cached_property
    def basis(self) -> Tensor:
        with torch.inference_mode(False):
            return self._basis.double()

    def levels(self, codes: Tensor, columns: slice = slice(None)) -> Tensor:
        """Odd integers, in float16. The columns must start at a multiple of 8."""
        first, last = map(int, columns.indices(self.k)[:2])
        own = codes[:, first * self.bits // 8 : -(last * self.bits // -8)].int()
        found: Tensor = self._levels.index_select(0, own.flatten()).view(own.shape)
        return found.view(torch.float16)[:, : last - first]

    def pack(self, sketches: Tensor) -> Tensor:
        """From (rows, k) numbers to (rows, `packed_bytes`) bytes."""
        basis, count = self.basis, 2**self.bits
        whole = rotated(sketches.double())
        leading = whole @ basis.T
        rest = whole.addmm_(leading, basis, alpha=-1)
        sizes = rest.norm(dim=1, keepdim=True)
        steps = or_one(sizes) * (STEPS[self.bits] / self.k**0.5)
        codes = (rest / steps + count / 2).floor_().clamp_(0, count - 1).nan_to_num_(0)
        levels = 2 * codes + (1 - count)
        # This scale leaves inner products unbiased.
        scales = (sizes**2 / or_one((rest * levels).sum(1, keepdim=True))).float()
        # The weights also cancel what the rounding adds in the leading directions.
        weights = (leading - (levels * scales) @ basis.T).bfloat16()
        norms = torch.addmm(levels * scales, weights.double(), basis).norm(dim=1, keepdim=True)
        groups = pad(codes.byte(), (0, -self.k % len(self._shifts))).unflatten(
            1, (-1, len(self._shifts))
        )
        parts = norms, scales, levels.norm(dim=1, keepdim=True).float(), weights
        data = [each.view(torch.uint8) for each in parts if each.numel()]
        row = torch.cat([*data, (groups << self._shifts.byte()).sum(2, dtype=torch.uint8)], 1)
        return pad(row, (0, -row.shape[1] % 16))


class PackedPiece(Piece):
    """Rotated, a row is its scale times its levels, plus its weights times the basis."""

    space: Quantizer

    def __init__(self, data: Tensor, quantizer: Quantizer) -> None:
        self.data, self.space = data, quantizer
        first_code = HEAD_BYTES + 2 * len(quantizer.basis)
        self._norms = data.view(torch.float64)[:, 0]
        self._scales, self._level_norms = data.view(torch.float32)[:, 2:4].double().unbind(1)
        self._weights = data.view(torch.bfloat16)[:, HEAD_BYTES // 2 : first_code // 2].double()
        self._codes = data[:, first_code:]

    def take(self, rows: Tensor | slice) -> Piece:
        return PackedPiece(self.data[rows], self.space)

    def values(self) -> Tensor:
        rest = self.space.levels(self._codes) * self._scales[:, None]
        return rotated(rest.addmm_(self._weights, self.space.basis), inverse=True)

    def prepared(self, queries: Tensor) -> list[Tensor]:
        own = rotated(queries)
        return [own, own @ self.space.basis.T]

    def products(self, queries: list[Tensor]) -> Tensor:
        rest = queries[0] @ self.space.levels(self._codes).double().T
        return torch.addmm(rest * self._scales, queries[1], self._weights.T)

    def paired_products(self, queries: list[Tensor]) -> Tensor:
        rest = queries[0].mul_(self.space.levels(self._codes)).sum(1)
        return rest * self._scales + queries[1].mul_(self._weights).sum(1)

    def halves(self) -> list[Half]:
        levels = functools.partial(self.space.levels, self._codes)
        rest = Half(levels, self._scales, self._scales * self._level_norms, 0)
        return [rest, half_of(self._weights, self._weights.norm(dim=1))]
