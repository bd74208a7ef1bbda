"""The oracle: S from its definition in NumPy, and float64 products with derived tolerances."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch


def splitmix64(key, index):
    index = np.atleast_1d(np.asarray(index, np.uint64))
    state = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> np.uint64(bits)) * np.uint64(factor)
    return state


def seeded_tables(d, k, c, seed, offset=0):
    """The rows and signs of d columns, each (d, c)."""
    return seeded_columns(np.arange(d, dtype=np.uint64) + np.uint64(offset), k, c, seed)


def seeded_subset(features, size, key):
    if 2 * size > features:
        return sorted(set(range(features)) - set(seeded_subset(features, features - size, key)))
    chosen, number = set(), 0
    while len(chosen) < size:
        draw = int(splitmix64(key, number)[0]) % 2 ** (features - 1).bit_length()
        chosen |= {draw} if draw < features else set()
        number += 1
    return sorted(chosen)


def seeded_columns(columns, k, c, seed):
    shift_key, sign_key = splitmix64(seed % 2**64, [0, 1])
    heights = np.array([k // c + (band < k % c) for band in range(c)], np.uint64)
    columns = np.asarray(columns, np.uint64)[:, None]
    tiles, positions = columns // np.uint64(k // c), columns % np.uint64(k // c)
    draws = splitmix64(shift_key, tiles * np.uint64(c) + np.arange(c, dtype=np.uint64))
    shifts = draws // np.uint64(2**32) * heights // np.uint64(2**32)
    rows = heights.cumsum() - heights + (positions + shifts) % heights
    words = splitmix64(sign_key, tiles // np.uint64(32) * np.uint64(k) + rows)
    negative = words >> tiles % np.uint64(32) & np.uint64(1)
    return torch.tensor(rows.astype(np.int64)), torch.tensor(np.where(negative, -1, 1).astype("i1"))


@dataclass
class Expected:
    value: torch.Tensor
    slack: torch.Tensor  # bounds the error before the result is rounded

    def to(self, device):
        return Expected(self.value.to(device), self.slack.to(device))

    def check(self, result, note=""):
        assert result.shape == self.value.shape, note
        info = torch.finfo(result.dtype)
        bound = self.slack + info.eps / 2 * (self.value.abs() + self.slack + info.tiny)
        error = (result.detach().to(self.value) - self.value).abs()
        wrong = ~(error <= bound)
        assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0]} {note}"


class Matrix:
    def __init__(self, indices, signs, k):
        self.d, self.c = indices.shape
        self.k = k
        where = indices.cpu().numpy().ravel(), np.repeat(np.arange(self.d), self.c)
        values = signs.cpu().numpy().ravel().astype(np.float64)
        self.signs = scipy.sparse.csr_array((values, where), shape=(k, self.d))
        self.counts = scipy.sparse.csr_array((abs(values), where), shape=(k, self.d))

    @classmethod
    def seeded(cls, d, k, c, seed, offset=0):
        return cls(*seeded_tables(d, k, c, seed, offset), k)

    def dense(self, device="cpu"):
        return torch.tensor(self.signs.toarray() / np.sqrt(self.c), device=device)

    def project(self, x, dim=-1, parts=1):
        """`parts` is how many pieces of x may be scaled apart, and then added."""
        return self._product(self.signs, self.counts, x, dim, parts)

    def transpose(self, y, dim=-1):
        return self._product(self.signs.T, self.counts.T, y, dim)

    def _product(self, signs, counts, tensor, dim, parts=1):
        values = tensor.detach().cpu().double().movedim(dim, 0)
        flat = values.reshape(len(values), values[0].numel()).numpy(force=True)
        value, magnitude = signs @ flat, counts @ abs(flat)
        info = torch.finfo(torch.promote_types(tensor.dtype, torch.float32))
        # Adding n terms errs by at most n eps/2 of their magnitudes, here and in the kernel. Small
        # integers add exactly. The scale and the product with it each add one more rounding.
        exact = (flat == flat.round()).all() and magnitude.max(initial=0) < 2**24
        terms = (0 if exact else counts.sum(1).reshape(-1, 1)) + parts - 1
        slack = info.eps * (terms * magnitude + 2 * abs(value) + info.tiny)

        def shaped(array):
            scaled = torch.tensor(array / np.sqrt(self.c))
            return scaled.reshape(len(scaled), *values.shape[1:]).movedim(0, dim)

        return Expected(shaped(value), shaped(slack))
