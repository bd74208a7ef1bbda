"""Where a sparse tensor has entries: reading that, checking it, and giving it new values."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.extension import native

Result = TypeVar("Result")


class Pattern(NamedTuple):
    """A line is a row, or under CSC a column, and a place is a position along it.

    The lines of a batch of matrices follow one another.
    """

    compressed: bool
    by_line: Tensor  # each line's first entry if compressed, and otherwise each entry's line
    places: Tensor
    lines: int
    length: int

    @staticmethod
    def of(x: Tensor) -> "Pattern":
        """Reads a CSR, CSC or COO tensor. Only a batch is checked here, as stacking hides flaws."""
        *leading, length = x.shape
        if len(leading) > 1:
            check(x)
        if x.layout == torch.sparse_csc:
            return Pattern(True, x.ccol_indices(), x.row_indices(), length, leading[0])
        lines = x.shape[:-1].numel()
        if x.layout == torch.sparse_coo:
            *coordinates, places = x._indices()
            by_line = coordinates[0] if coordinates else torch.zeros_like(places)
            for size, coordinate in zip(leading[1:], coordinates[1:], strict=True):
                by_line = by_line * size + coordinate
            return Pattern(False, by_line, places, lines, length)
        starts, places = x.crow_indices(), x.col_indices()
        if len(leading) > 1:
            starts = torch.cat([starts.new_zeros(1), starts.diff().flatten()]).cumsum(0)
            places = places.flatten()
        return Pattern(True, starts, places, lines, length)

    def line_of_entries(self) -> Tensor:
        if not self.compressed:
            return self.by_line
        return torch.repeat_interleave(self.by_line.diff().long(), output_size=len(self.places))

    def compress(self) -> "Pattern":
        """Compresses the pattern if its entries are in the order of their lines."""
        if self.compressed or (self.by_line.diff() < 0).any():
            return self
        lines = torch.arange(self.lines + 1, device=self.places.device)
        starts = torch.searchsorted(self.by_line.contiguous(), lines)
        return self._replace(compressed=True, by_line=starts)

    def keys(self) -> Tensor:
        """Each entry's position in the flattened matrix."""
        return self.line_of_entries() * self.length + self.places


def check(x: Tensor) -> None:
    """Raises if the indices are malformed. Unsorted and repeated ones are fine."""
    if x.layout == torch.sparse_coo:
        for dim, (indices, size) in enumerate(zip(x._indices(), x.shape, strict=True)):
            _checks.indices_below(f"the sparse tensor's indices()[{dim}]", indices, size)
        return
    if x.layout == torch.sparse_csr:
        names, starts, places = ("crow_indices", "col_indices"), x.crow_indices(), x.col_indices()
        lines, length = x.shape[-2:]
    else:
        names, starts, places = ("ccol_indices", "row_indices"), x.ccol_indices(), x.row_indices()
        length, lines = x.shape[-2:]
    entries = x.values().shape[-1]
    for name, indices, size in zip(names, (starts, places), (lines + 1, entries), strict=True):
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
    _checks.indices_below(f"the sparse tensor's {names[1]}", places, length)


def unless_malformed(result: Result | None, x: Tensor) -> Result:
    """The native functions return None for a malformed tensor. This says what is wrong with it."""
    if result is None:
        check(x)
        raise ValueError("the sparse tensor's indices changed while they were being read")
    return result


def csr_tensor(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _with_values(values, lambda stored: native._csr_tensor(starts, columns, stored, shape))


def coo_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    build = torch.ops.aten._sparse_coo_tensor_unsafe.default
    return _with_values(
        values,
        lambda stored: build(
            indices, stored, shape, dtype=stored.dtype, device=stored.device, is_coalesced=coalesced
        ),
    )


def _with_values(values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = _Build.apply(values, build) if values.requires_grad else build(values)
    return result


class _Build(torch.autograd.Function):
    """PyTorch's own constructor makes its gradient dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
        result = build(values.detach())
        ctx.pattern, ctx.shape = Pattern.of(result), values.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        wanted = ctx.pattern.keys()
        if gradient.layout == torch.strided:
            return gradient.take(wanted).view(ctx.shape), None
        if gradient.layout != torch.sparse_csr:
            gradient = gradient.to_sparse_coo().coalesce()
        keys, values = Pattern.of(gradient).keys(), gradient.values().flatten()
        if not keys.equal(wanted):
            distinct, slots = torch.cat([keys, wanted]).unique(return_inverse=True)
            totals = values.new_zeros(len(distinct)).index_add(0, slots[: len(keys)], values)
            values = totals[slots[len(keys) :]]
        return values.view(ctx.shape), None
