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

from sjlt._integers import ceil_div, round_up
from sjlt.attribution._store.pieces import HalfColumns, Piece, one_if_zero, to_half

# By bits: the distance between levels that best rounds a standard normal variable.
STEPS = {1: 1.596, 2: 0.9957, 4: 0.3352}
MAX_DIRECTIONS = 256
FITTED_ROWS = 512  # from which the directions are found
NUMBERS_AT_ONCE = 2**24
HEAD_BYTES = 16  # of a row: its norm, and the scale and norm of its levels
ROW_ALIGNMENT = 16  # in bytes


def packed_bytes(k: int, bits: int, directions: int) -> int:
    weight_bytes = 2 * directions
    code_bytes = ceil_div(k * bits, 8)
    return round_up(HEAD_BYTES + weight_bytes + code_bytes, ROW_ALIGNMENT)


def rotated(rows: Tensor, inverse: bool = False) -> Tensor:
    """Fixed signs, then the Hartley transform, which is its own inverse and takes any length."""
    signs = _signs(rows.shape[1], rows.device)
    result = torch.empty_like(rows)
    step = max(1, NUMBERS_AT_ONCE // rows.shape[1])
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        spectrum = torch.fft.fft(chunk if inverse else chunk * signs, norm="ortho")
        result[first : first + step] = spectrum.real - spectrum.imag
    return result.mul_(signs) if inverse else result


@functools.lru_cache(maxsize=4)
def _signs(k: int, device: torch.device) -> Tensor:
    stream = numpy.frombuffer(hashlib.shake_128(b"sjlt").digest(ceil_div(k, 8)), numpy.uint8)
    with torch.inference_mode(False):
        bits = torch.from_numpy(numpy.unpackbits(stream, count=k, bitorder="little"))
        return 1 - 2 * bits.to(device, torch.float64)


def leading_directions(rows: Tensor, count: int) -> Tensor:
    """Of the normalised rows, rotated and in bfloat16. Those that the rows lack are zero."""
    units = rows.to(torch.float64, copy=True)
    units.div_(units.norm(dim=1, keepdim=True)).nan_to_num_(0)
    values, vectors = torch.linalg.eigh(units @ units.T)
    # eigh sorts the eigenvalues in rising order.
    values = values.flip(-1)[:count]
    vectors = vectors.flip(-1)[:, :count]
    scales = values.rsqrt().where(values > 1e-9, 0)
    directions = (vectors * scales).T @ units
    return rotated(directions).bfloat16()


class Quantizer:
    def __init__(self, basis: Tensor, bits: int) -> None:
        self._basis = basis
        self.bits = bits
        self.k = basis.shape[1]
        self._shifts = torch.arange(0, 8, bits, device=basis.device)  # of the codes in a byte
        all_bytes = torch.arange(256, device=basis.device)
        codes = (all_bytes[:, None] >> self._shifts) % 2**bits
        levels = (2 * codes + 1 - 2**bits).half()
        # View a byte's levels as one wide number, so that one lookup fetches them all.
        wide_dtype = {1: torch.cdouble, 2: torch.int64, 4: torch.int32}[bits]
        self._levels_by_byte = levels.view(wide_dtype)[:, 0]

    def to(self, device: torch.device) -> "Quantizer":
        return self if device.type == "cpu" else Quantizer(self._basis.to(device), self.bits)

    @functools.cached_property
    def basis(self) -> Tensor:
        with torch.inference_mode(False):
            return self._basis.double()

    def levels(self, codes: Tensor, columns: slice = slice(None)) -> Tensor:
        """Odd integers, in float16. The columns must start at a multiple of 8."""
        first, last = map(int, columns.indices(self.k)[:2])
        first_byte = first * self.bits // 8
        last_byte = ceil_div(last * self.bits, 8)
        code_bytes = codes[:, first_byte:last_byte].int()
        wide: Tensor = self._levels_by_byte.index_select(0, code_bytes.flatten())
        return wide.view(code_bytes.shape).view(torch.float16)[:, : last - first]

    def pack(self, sketches: Tensor) -> Tensor:
        """From (rows, k) numbers to (rows, `packed_bytes`) bytes."""
        basis = self.basis
        rows = rotated(sketches.double())
        leading = rows @ basis.T
        residuals = rows.addmm_(leading, basis, alpha=-1)
        residual_norms = residuals.norm(dim=1, keepdim=True)

        level_count = 2**self.bits
        steps = one_if_zero(residual_norms) * (STEPS[self.bits] / self.k**0.5)
        codes = (residuals / steps + level_count / 2).floor_()
        codes.clamp_(0, level_count - 1).nan_to_num_(0)
        levels = 2 * codes + (1 - level_count)
        level_norms = levels.norm(dim=1, keepdim=True).float()

        # This scale leaves inner products unbiased.
        overlaps = (residuals * levels).sum(1, keepdim=True)
        scales = (residual_norms**2 / one_if_zero(overlaps)).float()
        # The weights also cancel what the rounding adds in the leading directions.
        weights = (leading - (levels * scales) @ basis.T).bfloat16()
        norms = torch.addmm(levels * scales, weights.double(), basis).norm(dim=1, keepdim=True)

        fields = norms, scales, level_norms, weights
        head = [field.view(torch.uint8) for field in fields if field.numel()]
        data = torch.cat([*head, self._code_bytes(codes)], 1)
        return _padded_to_multiple(data, ROW_ALIGNMENT)

    def _code_bytes(self, codes: Tensor) -> Tensor:
        codes_per_byte = len(self._shifts)
        padded = _padded_to_multiple(codes.byte(), codes_per_byte)
        groups: Tensor = padded.unflatten(1, (-1, codes_per_byte))
        return (groups << self._shifts.byte()).sum(2, dtype=torch.uint8)


def _padded_to_multiple(rows: Tensor, multiple: int) -> Tensor:
    width = rows.shape[1]
    return pad(rows, (0, round_up(width, multiple) - width))


class PackedPiece(Piece):
    """Rotated, a row is its scale times its levels, plus its weights times the basis."""

    quantizer: Quantizer

    def __init__(self, data: Tensor, quantizer: Quantizer) -> None:
        self.data = data
        self.quantizer = quantizer
        first_code = HEAD_BYTES + 2 * len(quantizer.basis)
        self._norms = data.view(torch.float64)[:, 0]
        self._scales, self._level_norms = data.view(torch.float32)[:, 2:4].double().unbind(1)
        self._weights = data.view(torch.bfloat16)[:, HEAD_BYTES // 2 : first_code // 2].double()
        self._codes = data[:, first_code:]

    def take(self, rows: Tensor | slice) -> Piece:
        return PackedPiece(self.data[rows], self.quantizer)

    def values(self) -> Tensor:
        residuals = self.quantizer.levels(self._codes) * self._scales[:, None]
        return rotated(residuals.addmm_(self._weights, self.quantizer.basis), inverse=True)

    def prepared(self, queries: Tensor) -> list[Tensor]:
        rotated_queries = rotated(queries)
        return [rotated_queries, rotated_queries @ self.quantizer.basis.T]

    def products(self, queries: list[Tensor]) -> Tensor:
        rotated_queries, in_basis = queries
        with_levels = rotated_queries @ self.quantizer.levels(self._codes).double().T
        return torch.addmm(with_levels * self._scales, in_basis, self._weights.T)

    def paired_products(self, queries: list[Tensor]) -> Tensor:
        rotated_queries, in_basis = queries
        with_levels = rotated_queries.mul_(self.quantizer.levels(self._codes)).sum(1)
        return with_levels * self._scales + in_basis.mul_(self._weights).sum(1)

    def halves(self) -> list[HalfColumns]:
        levels = functools.partial(self.quantizer.levels, self._codes)
        residuals = HalfColumns(levels, self._scales, self._scales * self._level_norms, rounding=0)
        return [residuals, to_half(self._weights, self._weights.norm(dim=1))]
