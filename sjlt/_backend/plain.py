"""The operators in plain PyTorch, a piece of the columns at a time so that memory stays bounded.

They serve devices without a native kernel.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sjlt import _checks

TERMS_PER_PIECE = 2**22

# Gives the rows and signs, each (n, c), of n columns.
Entries = Callable[[Tensor], tuple[Tensor, Tensor]]


def _shift_right(value: Tensor, bits: int) -> Tensor:
    """A logical shift: int64 stands in for uint64, which few devices compute in."""
    return (value >> bits) & ((1 << (64 - bits)) - 1)


def stream(key: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the SplitMix64 generator whose state starts at `key`."""
    steps = torch.as_tensor(index, device=key.device) + 1
    z = key + (0x9E3779B97F4A7C15 - 2**64) * steps
    z = (z ^ _shift_right(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shift_right(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shift_right(z, 31)


def seeded_entries(
    k: int, c: int, seed: int, seed_tensor: Tensor | None, offset: int, device: torch.device
) -> Entries:
    """The seeded matrix, as docs/matrix-format.md defines it."""
    key = torch.full((), seed, device=device) if seed_tensor is None else seed_tensor[-1]
    shift_key = stream(key, 0)
    sign_key = stream(key, 1)
    width, taller_bands = divmod(k, c)
    band = torch.arange(c, device=key.device)
    height = torch.where(band < taller_bands, width + 1, width)
    first_row = band * width + band.clamp(max=taller_bands)

    def entries(columns: Tensor) -> tuple[Tensor, Tensor]:
        column = columns[:, None] + offset
        tile = column // width
        position = column % width
        shift_bits = _shift_right(stream(shift_key, tile * c + band), 32)
        shift = (shift_bits * height) >> 32
        rows = first_row + (position + shift) % height
        # One word holds a row's signs for 32 tiles.
        sign_words = stream(sign_key, (tile >> 5) * k + rows)
        sign_bits = (sign_words >> (tile & 31)) & 1
        return rows, 1 - 2 * sign_bits

    return entries


def table_entries(k: int, indices: Tensor, signs: Tensor, offset: int) -> Entries:
    def entries(columns: Tensor) -> tuple[Tensor, Tensor]:
        rows = indices[offset:][columns].long()
        _checks.table_rows(rows, k)
        return rows, signs[offset:][columns]

    return entries


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """For sums that may take any number of terms. Only MPS has no float64."""
    return torch.float32 if tensor.is_mps else torch.float64


def _pieces(
    entries: Entries, d: int, terms_per_column: int, device: torch.device
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a range of the d columns at a time, with its rows and signs."""
    step = max(1, TERMS_PER_PIECE // max(1, terms_per_column))
    for first in range(0, d, step):
        end = min(first + step, d)
        rows, signs = entries(torch.arange(first, end, device=device))
        yield slice(first, end), rows, signs


def project(x: Tensor, k: int, dim: int, c: int, entries: Entries, dtype: torch.dtype) -> Tensor:
    columns = x.movedim(dim, 0)
    samples = columns[0].numel()
    sums = x.new_zeros((k, samples), dtype=widest_dtype(x))
    for piece, rows, signs in _pieces(entries, len(columns), samples * c, x.device):
        values = columns[piece].reshape(len(rows), 1, samples).to(sums.dtype)
        sums.index_add_(0, rows.flatten(), (values * signs[..., None]).flatten(0, 1))
    y = sums.mul_(c**-0.5).to(dtype)
    return y.view(k, *columns.shape[1:]).movedim(0, dim).contiguous()


def transpose(y: Tensor, d: int, dim: int, c: int, entries: Entries, dtype: torch.dtype) -> Tensor:
    shape = list(y.shape)
    shape[dim] = d
    x = y.new_empty(shape, dtype=dtype)
    values = y.movedim(dim, -1).to(torch.promote_types(y.dtype, torch.float32))
    samples = values[..., 0].numel()
    for piece, rows, signs in _pieces(entries, d, samples * c, y.device):
        x.movedim(dim, -1)[..., piece] = (values[..., rows] * signs).sum(-1) * c**-0.5
    return x


def tables(seed_tensor: Tensor, d: int, k: int, c: int) -> tuple[Tensor, Tensor]:
    indices = seed_tensor.new_empty((d, c))
    signs = torch.empty_like(indices, dtype=torch.int8)
    entries = seeded_entries(k, c, 0, seed_tensor, 0, seed_tensor.device)
    for piece, piece_rows, piece_signs in _pieces(entries, d, c, seed_tensor.device):
        indices[piece] = piece_rows
        signs[piece] = piece_signs
    return indices, signs
