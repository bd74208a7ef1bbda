"""Where a sparse tensor has entries: reading that, and checking it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._sparse.torch_private import coo_indices

Result = TypeVar("Result")


class Pattern(NamedTuple):
    """A line is a row, or under CSC a column. As in SciPy, an entry's major index says which line
    it is in, and its minor index where it is along that line.

    The lines of a batch of matrices follow one another.
    """

    compressed: bool
    major: Tensor  # each line's first entry if compressed, and otherwise each entry's line
    minor: Tensor
    lines: int
    length: int

    @staticmethod
    def of(x: Tensor) -> "Pattern":
        """Reads a CSR, CSC or COO tensor. Only a batch is checked here, as stacking hides flaws."""
        *leading, length = x.shape
        if len(leading) > 1:
            check_pattern(x)
        if x.layout == torch.sparse_csc:
            return Pattern(True, x.ccol_indices(), x.row_indices(), length, leading[0])
        lines = x.shape[:-1].numel()
        if x.layout == torch.sparse_coo:
            *coordinates, minor = coo_indices(x)
            major = coordinates[0] if coordinates else torch.zeros_like(minor)
            for size, coordinate in zip(leading[1:], coordinates[1:], strict=True):
                major = major * size + coordinate
            return Pattern(False, major, minor, lines, length)
        starts, minor = x.crow_indices(), x.col_indices()
        if len(leading) > 1:
            starts = torch.cat([starts.new_zeros(1), starts.diff().flatten()]).cumsum(0)
            minor = minor.flatten()
        return Pattern(True, starts, minor, lines, length)

    def line_of_entries(self) -> Tensor:
        if not self.compressed:
            return self.major
        return torch.repeat_interleave(self.major.diff().long(), output_size=len(self.minor))

    def compress(self) -> "Pattern":
        """Compresses the pattern if its entries are in the order of their lines."""
        if self.compressed or (self.major.diff() < 0).any():
            return self
        lines = torch.arange(self.lines + 1, device=self.minor.device)
        starts = torch.searchsorted(self.major.contiguous(), lines)
        return self._replace(compressed=True, major=starts)

    def to_save(self) -> tuple[Tensor, Tensor]:
        """The indices for `save_for_backward`, which notices later writes to their tensor."""
        major, minor = self.major, self.minor
        is_refused = major.is_inference() or minor.is_inference()
        return (major.clone(), minor.clone()) if is_refused else (major, minor)

    def with_indices(self, major: Tensor, minor: Tensor) -> "Pattern":
        return self._replace(major=major, minor=minor)

    def keys(self) -> Tensor:
        """Each entry's position in the flattened matrix."""
        return self.line_of_entries() * self.length + self.minor


def check_pattern(x: Tensor) -> None:
    """Raises if the indices are malformed. Unsorted and repeated ones are fine."""
    if x.layout == torch.sparse_coo:
        for dim, (indices, size) in enumerate(zip(coo_indices(x), x.shape, strict=False)):
            _checks.indices_below(f"the sparse tensor's indices()[{dim}]", indices, size)
        return
    if x.layout == torch.sparse_csr:
        names, starts, minor = ("crow_indices", "col_indices"), x.crow_indices(), x.col_indices()
        lines, length = x.shape[-2:]
    else:
        names, starts, minor = ("ccol_indices", "row_indices"), x.ccol_indices(), x.row_indices()
        length, lines = x.shape[-2:]
    entries = x.values().shape[-1]
    for name, indices, size in zip(names, (starts, minor), (lines + 1, entries), strict=True):
        if indices.shape != (*x.shape[:-2], size):
            raise ValueError(
                f"the sparse tensor's {name} must have shape {[*x.shape[:-2], size]}, "
                f"but have {list(indices.shape)}"
            )
    falls = starts[..., 1:] < starts[..., :-1]
    if starts[..., 0].any() or (starts[..., -1] != entries).any() or falls.any():
        raise ValueError(
            f"the sparse tensor's {names[0]} must rise from 0 to its {entries} entries and never "
            f"fall, but are {starts.cpu()}"
        )
    _checks.indices_below(f"the sparse tensor's {names[1]}", minor, length)


def call_kernel(x: Tensor | None, kernel: Callable[..., Result], *arguments: Any) -> Result:
    """A kernel finds only that the indices of `x` are malformed. This says in what way."""
    try:
        return kernel(*arguments)
    except ValueError:
        if x is not None:
            check_pattern(x)
        raise
