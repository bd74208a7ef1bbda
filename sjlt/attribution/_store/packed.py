"""Sketches in 1, 2 or 4 bits a number. docs/store-format.md defines them.

A few directions hold most of each gradient, and rounding them would drown the rest. So they stay
in 16 bits. A rotation makes the rest about Gaussian, whatever the model, and that is quantised.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt._backend.extension import native
from sjlt._backend.fallback import with_kernels
from sjlt._integers import ceil_div, round_up
from sjlt.attribution._pinning import pinned
from sjlt.attribution._store.digits import Digits
from sjlt.attribution._store.pieces import Piece, Queries
from sjlt.attribution._store.products import (
    MAX_KERNEL_QUERIES,
    MIN_ROWS_AT_ONCE,
    numbers_at_once,
    one_if_zero,
    products,
    side_by_side,
    suits_kernels,
)
from sjlt.attribution._store.rotation import rotated

# By bits: the distance between levels that best rounds a standard normal variable.
STEPS = {1: 1.596, 2: 0.9957, 4: 0.3352}
# By bits: the variance that the rounding then adds to that variable, once it is unbiased.
NOISE = {1: math.pi / 2 - 1, 2: 0.135, 4: 0.0117}
MAX_DIRECTIONS = 256
FITTED_ROWS = 512  # from which the directions are found
HEAD_BYTES = 16  # of a row: a norm, the scale of its levels, and a measure of its noise
ROW_ALIGNMENT = 16  # in bytes


def packed_bytes(k: int, bits: int, directions: int) -> int:
    weight_bytes = 2 * directions
    code_bytes = ceil_div(k * bits, 8)
    return round_up(HEAD_BYTES + weight_bytes + code_bytes, ROW_ALIGNMENT)


def leading_directions(rows: Tensor, count: int) -> Tensor:
    """Of the normalised rows, rotated and in bfloat16. Those that the rows lack are zero."""
    units = rows.to(torch.float64, copy=True)
    units.div_(units.norm(dim=1, keepdim=True)).nan_to_num_(0)
    values, vectors = torch.linalg.eigh((units @ units.T).cpu())  # which starts sooner there
    # eigh sorts the eigenvalues in rising order.
    values = values.flip(-1)[:count]
    vectors = vectors.flip(-1)[:, :count]
    scales = values.rsqrt().where(values > 1e-9, 0)
    directions = (vectors * scales).T.to(units.device) @ units
    del units
    return rotated(directions).bfloat16()


class Quantizer:
    def __init__(self, basis: Tensor, bits: int, store_format: int) -> None:
        self.basis = basis  # in bfloat16
        self.store_format = store_format
        self.bits = bits
        self.k = basis.shape[1]
        self.first_code = HEAD_BYTES + 2 * len(basis)  # its byte in a row
        shifts = torch.arange(0, 8, bits, device=basis.device)  # of the codes in a byte
        all_bytes = torch.arange(256, device=basis.device)
        codes = (all_bytes[:, None] >> shifts) % 2**bits
        levels = (2 * codes + 1 - 2**bits).half()
        # View a byte's levels as one wide number, so that one lookup fetches them all.
        wide_dtype = {1: torch.cdouble, 2: torch.int64, 4: torch.int32}[bits]
        self._levels_by_byte = levels.view(wide_dtype)[:, 0]

    def to(self, device: torch.device) -> "Quantizer":
        if device == self.basis.device:
            return self
        if device.type == "cuda":
            self.basis = pinned(self.basis)  # as each search copies it again
        return Quantizer(self.basis.to(device), self.bits, self.store_format)

    @functools.cached_property
    def basis_in_float64(self) -> Tensor:
        with torch.inference_mode(False):
            return self.basis.double()

    @functools.cached_property
    def _basis_overlaps(self) -> Tensor:
        return self.basis_in_float64 @ self.basis_in_float64.T

    def levels(self, data: Tensor) -> Tensor:
        """Of packed rows: odd integers, in float16."""
        last_byte = self.first_code + ceil_div(self.k * self.bits, 8)
        code_bytes = data[:, self.first_code : last_byte].int()
        wide: Tensor = self._levels_by_byte.index_select(0, code_bytes.flatten())
        return wide.view(code_bytes.shape).view(torch.float16)[:, : self.k]

    def pack(self, sketches: Tensor) -> Tensor:
        """From (rows, k) numbers to (rows, `packed_bytes`) bytes."""
        basis = self.basis_in_float64
        rows = rotated(sketches)
        norms = rows.norm(dim=1, keepdim=True)
        leading = rows @ basis.T
        residuals = rows.addmm_(leading, basis, alpha=-1)
        residual_norms = residuals.norm(dim=1, keepdim=True)

        steps = one_if_zero(residual_norms) * (STEPS[self.bits] / self.k**0.5)
        levels, code_bytes, sums = _rounded(residuals, steps, self.bits)
        overlaps = sums[:, :1]
        level_norms = sums[:, 1:].sqrt()

        # This scale leaves inner products unbiased.
        scales = (residual_norms**2 / one_if_zero(overlaps)).float()
        # The weights also cancel what the rounding adds in the leading directions.
        added = levels @ basis.T * scales
        weights = (leading - added).bfloat16()
        stored_norms = self._norms(scales * level_norms, added, weights.double())

        if self.store_format == 2:
            fields = stored_norms, scales, level_norms.float(), weights
        else:
            cancelled = added.square().sum(1, keepdim=True)
            noise = ((scales * level_norms) ** 2 - residual_norms**2 - cancelled).clamp_min(0)
            noise_shares = (noise / one_if_zero(norms) ** 2).float()
            # The norm also shows if a weight or the scale has overflowed.
            norms = norms.where(stored_norms.isfinite(), stored_norms)
            fields = norms, scales, noise_shares, weights
        head = [field.view(torch.uint8) for field in fields if field.numel()]
        return _padded_to_multiple(torch.cat([*head, code_bytes], 1), ROW_ALIGNMENT)

    def _norms(self, residual_norms: Tensor, residuals_in_basis: Tensor, weights: Tensor) -> Tensor:
        """Of the rows as they are stored, without forming them."""
        others = torch.addmm(2 * residuals_in_basis, weights, self._basis_overlaps)
        return (residual_norms**2 + (others * weights).sum(1, keepdim=True)).sqrt()


def _rounded(values: Tensor, steps: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, their codes, and each row's sums of value × level and of level².

    The levels may take the memory of the values.
    """
    levels = with_kernels(values)
    codes, sums = native._round_rows(levels, steps.to(levels.device), bits)
    return levels.to(values.device), codes.to(values.device), sums.to(values.device)


def _padded_to_multiple(rows: Tensor, multiple: int) -> Tensor:
    width = rows.shape[1]
    return pad(rows, (0, round_up(width, multiple) - width))


class _Prepared(NamedTuple):
    """Queries as the rows of one quantizer want them."""

    quantizer: Quantizer
    in_basis: Tensor
    rotated: Digits | Tensor  # a tensor if they are not to be rounded, or no kernel suits


class PackedPiece(Piece):
    """Rotated, a row is its scale times its levels, plus its weights times the basis."""

    def __init__(self, data: Tensor, quantizer: Quantizer) -> None:
        self.data = data
        self.quantizer = quantizer
        # The kernel's loads are aligned, so it may start among the weights.
        self._skipped_bytes = quantizer.first_code % ROW_ALIGNMENT
        self._first_loaded = quantizer.first_code - self._skipped_bytes

    @property
    def _scales(self) -> Tensor:
        return self.data.view(torch.float32)[:, 2]

    @property
    def _weights(self) -> Tensor:
        return self.data.view(torch.bfloat16)[:, HEAD_BYTES // 2 : self.quantizer.first_code // 2]

    def values(self) -> Tensor:
        residuals = self.quantizer.levels(self.data) * self._scales.double()[:, None]
        residuals.addmm_(self._weights.double(), self.quantizer.basis_in_float64)
        return rotated(residuals, inverse=True)

    def norms(self) -> Tensor:
        """Of the sketches before they were rounded."""
        norms = self.data.view(torch.float64)[:, 0]
        if self.quantizer.store_format == 2:
            return (norms**2 - self.noise()).sqrt()
        return norms.contiguous()

    def noise(self) -> Tensor:
        quantizer = self.quantizer
        squares = self.data.view(torch.float64)[:, 0] ** 2
        last_field = self.data.view(torch.float32)[:, 3].double()
        if quantizer.store_format > 2:
            return last_field * squares
        # Format 2 has the norm of the levels, of which the noise is a known share on average.
        outside_basis = 1 - len(quantizer.basis) / quantizer.k
        rounded_squares = (self._scales * last_field) ** 2 * outside_basis
        variance = NOISE[quantizer.bits]
        return rounded_squares.minimum(squares) * (variance / (1 + variance))

    def rounded_squares(self) -> Tensor:
        return self.noise() / NOISE[self.quantizer.bits]

    def outside_basis(self, vectors: Tensor) -> Tensor:
        basis = self.quantizer.basis
        turned = rotated(vectors)
        return rotated(turned - products(products(turned, basis), basis.T), inverse=True)

    def keys(self) -> Tensor:
        head = self.data.view(torch.int64)
        return head[:, 0] ^ head[:, 1]

    def products_and_norms(self, queries: Queries) -> tuple[Tensor, Tensor]:
        prepared = self._prepared(queries)
        if isinstance(prepared.rotated, Digits):
            if self.data.is_cpu and len(queries.values) <= MAX_KERNEL_QUERIES:
                total, norms = prepared.rotated.products_with_rows(self.data, prepared.in_basis)
                return total, self.norms() if self.quantizer.store_format == 2 else norms
            with_levels = prepared.rotated.products_with_levels(self.data[:, self._first_loaded :])
        else:
            parts = map(self.quantizer.levels, self.data.split(self._rows_to_unpack()))
            with_levels = side_by_side([products(prepared.rotated, part) for part in parts])
        total = products(prepared.in_basis, self._weights)
        return total.addcmul(with_levels, self._scales.double()), self.norms()

    def weighted_sums(self, weights: Tensor) -> Tensor:
        total = products(products(weights, self._weights.T), self.quantizer.basis.T)
        step = self._rows_to_unpack()
        scaled = (weights * self._scales).split(step, 1)
        for factors, part in zip(scaled, self.data.split(step), strict=True):
            total += products(factors, self.quantizer.levels(part).T)
        return rotated(total, inverse=True)

    def _rows_to_unpack(self) -> int:
        """At once. In float16, four times the numbers fit in the memory of a part in float64."""
        return max(MIN_ROWS_AT_ONCE, 4 * numbers_at_once(self.data.device) // self.quantizer.k)

    def _prepared(self, queries: Queries) -> _Prepared:
        quantizer = self.quantizer
        if queries.prepared is None or queries.prepared.quantizer is not quantizer:
            queries.prepared = None  # first, to lower the peak of memory
            values = rotated(queries.values)
            form: Digits | Tensor = values
            if queries.may_round and suits_kernels(values):
                row_bytes = self.data.shape[1] - self._first_loaded
                form = Digits(values, quantizer.bits, self._skipped_bytes, row_bytes)
            queries.prepared = _Prepared(quantizer, products(values, quantizer.basis), form)
        prepared: _Prepared = queries.prepared
        return prepared
