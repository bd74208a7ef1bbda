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
        is_batch = len(leading) > 1
        if is_batch:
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
        starts = x.crow_indices()
        minor = x.col_indices()
        if is_batch:
            entries_per_line = starts.diff().flatten()
            starts = torch.cat([starts.new_zeros(1), entries_per_line]).cumsum(0)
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
        if self.major.is_inference() or self.minor.is_inference():  # autograd refuses to save these
            return self.major.clone(), self.minor.clone()
        return self.major, self.minor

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
    else:
        _check_compressed(x)


def _check_compressed(x: Tensor) -> None:
    if x.layout == torch.sparse_csr:
        starts_name, minor_name = "crow_indices", "col_indices"
        starts, minor = x.crow_indices(), x.col_indices()
        lines, length = x.shape[-2:]
    else:
        starts_name, minor_name = "ccol_indices", "row_indices"
        starts, minor = x.ccol_indices(), x.row_indices()
        length, lines = x.shape[-2:]
    batch = x.shape[:-2]
    entries = x.values().shape[-1]
    _check_shape(starts_name, starts, (*batch, lines + 1))
    _check_shape(minor_name, minor, (*batch, entries))
    falls = starts[..., 1:] < starts[..., :-1]
    if starts[..., 0].any() or (starts[..., -1] != entries).any() or falls.any():
        raise ValueError(
            f"the sparse tensor's {starts_name} must rise from 0 to its {entries} entries and "
            f"never fall, but are {starts.cpu()}"
        )
    _checks.indices_below(f"the sparse tensor's {minor_name}", minor, length)


def _check_shape(name: str, indices: Tensor, shape: tuple[int, ...]) -> None:
    if indices.shape != shape:
        raise ValueError(
            f"the sparse tensor's {name} must have shape {list(shape)}, "
            f"but have {list(indices.shape)}"
        )


def call_kernel(x: Tensor | None, kernel: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a kernel. If it finds the indices of `x` malformed, raises an error that says how."""
    try:
        return kernel(*arguments)
    except ValueError:
        if x is not None:
            check_pattern(x)
        raise
