"""The sampled product (SDDMM): a @ b at the entries of a sparse pattern."""

from typing import Any

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import fallback, operators, plain
from sjlt._backend.extension import native
from sjlt._backend.torch_private import is_transforming, never_compiled, outside_transforms
from sjlt._sparse import transformed
from sjlt._sparse.build import coo_tensor, csr_tensor
from sjlt._sparse.pattern import Pattern, call_kernel, check_pattern
from sjlt._sparse.torch_private import coo_indices


def sampled_matmul(pattern: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Computes `a @ b` at the entries of `pattern` only.

    Args:
        pattern: a CSR or COO tensor, (m, n) or with the result's batch dimensions. Its values are
            not read.
        a: (..., m, inner), in float16, bfloat16, float32 or float64.
        b: (..., inner, n), in the same dtype. Batch dimensions broadcast.

    Returns:
        A sparse (..., m, n) tensor in the pattern's layout.
    """
    if is_transforming():
        return _matmul_under_transform(pattern, a, b)
    return _matmul(pattern, a, b)


@never_compiled
def _matmul_under_transform(pattern: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Gathers in plain PyTorch, which every transform and derivative passes through."""
    with outside_transforms():
        batch = _check_operands(pattern, a, b)
        m, n = pattern.shape[-2:]
        # A product with an inner size of 0 gives the result's pattern at little cost.
        empty_a = torch.empty((*batch, m, 0), dtype=a.dtype, device=a.device)
        empty_b = empty_a.new_empty((0, n))
        zeros = _matmul(pattern, empty_a, empty_b)
        values_shape = zeros.values().shape
        where = _block_diagonal(Pattern.of(zeros), m, batch.numel())
        lines = where.line_of_entries()
    left = _as_groups(a, batch).flatten(0, 1)
    right = _as_groups(b.mT, batch).flatten(0, 1)
    values = _gather(lines, where.minor, left, right)
    return transformed.with_values(zeros, values.view(values_shape))


@never_compiled
def _matmul(pattern: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The result gets copies of the indices, since `add_` and `zero_` write to them in place."""
    batch = _check_operands(pattern, a, b)
    if pattern.layout == torch.sparse_coo:
        check_pattern(pattern)
        pattern = _coalesced(pattern)
    where = Pattern.of(pattern)
    # The usual case takes one native call, since the host's overhead often outlasts the kernel.
    if where.compressed and not batch and not _needs_grad(a, b) and _has_kernel(where, a, b):
        return call_kernel(pattern, native._sample_to_csr, where, a, b.mT)
    left = _as_groups(a, batch)
    right = _as_groups(b.mT, batch)
    if pattern.dim() > 2:
        where = _block_diagonal(where, a.shape[-2], len(right))
        left = left.flatten(0, 1)[None]
        right = right.flatten(0, 1)[None]
    values = sample(where.compress(), left, right, pattern)
    if pattern.layout == torch.sparse_csr:
        return _csr_result(pattern, batch, values)
    return _coo_result(pattern, batch, values)


def _csr_result(pattern: Tensor, batch: torch.Size, values: Tensor) -> Tensor:
    shape = (*batch, *pattern.shape[-2:])
    is_broadcast = len(shape) > pattern.dim()
    repeats = (*batch, 1) if is_broadcast else (1,) * (len(shape) - 1)
    starts = pattern.crow_indices().repeat(repeats)
    columns = pattern.col_indices().repeat(repeats)
    return csr_tensor(starts, columns, values.view(columns.shape), shape)


def _coo_result(pattern: Tensor, batch: torch.Size, values: Tensor) -> Tensor:
    shape = (*batch, *pattern.shape[-2:])
    is_broadcast = len(shape) > pattern.dim()
    indices = coo_indices(pattern)
    indices = _repeat_over_batch(indices, batch) if is_broadcast else indices.clone()
    return coo_tensor(indices, values.flatten(), shape, coalesced=True)


def _repeat_over_batch(indices: Tensor, batch: torch.Size) -> Tensor:
    """The COO indices of a batch of matrices that each have these."""
    groups = batch.numel()
    if groups == 0:
        return indices.new_empty((len(batch) + len(indices), 0))
    entries = indices.shape[1]
    group_of_entries = torch.arange(groups, device=indices.device).repeat_interleave(entries)
    batch_indices = torch.stack(torch.unravel_index(group_of_entries, batch))
    return torch.cat([batch_indices, indices.repeat(1, groups)])


def _block_diagonal(where: Pattern, height: int, groups: int) -> Pattern:
    """A batch of patterns, each of this height, as the blocks of one block-diagonal pattern."""
    group_of_entries = where.line_of_entries() // max(1, height)
    shifts = group_of_entries * where.length
    return where._replace(minor=where.minor + shifts, length=groups * where.length)


def sample(where: Pattern, left: Tensor, right: Tensor, source: Tensor | None = None) -> Tensor:
    """(groups, lines, inner) and (groups, length, inner) to (groups, entries), or all ungrouped.

    `source` is the sparse tensor behind a pattern that is still to be checked.
    """
    if _needs_grad(left, right):
        batch = left.shape[:-2]
        left_groups = _as_groups(left, batch)
        right_groups = _as_groups(right, batch)
        values: Tensor = _Sample.apply(where, left_groups, right_groups, source)
        return values if left.dim() == 3 else values[0]
    if _has_kernel(where, left, right):
        return call_kernel(source, native._sample_product, where, left, right, source is not None)
    if source is not None:
        check_pattern(source)
    return _gather(where.line_of_entries(), where.minor, left, right)


def _needs_grad(left: Tensor, right: Tensor) -> bool:
    return torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)


def _has_kernel(where: Pattern, left: Tensor, right: Tensor) -> bool:
    is_empty = 0 in (where.minor.numel(), left.numel(), right.numel())
    return not is_empty and fallback.is_native(left.device)


def _gather(lines: Tensor, minor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    dtype = operators.result_dtype(left, True)
    terms_per_entry = left.shape[:-2].numel() * left.shape[-1]
    step = max(1, plain.TERMS_PER_PIECE // max(1, terms_per_entry))
    pieces = zip(lines.split(step), minor.split(step), strict=True)
    sums = [(left[..., i, :].to(dtype) * right[..., j, :]).sum(-1) for i, j in pieces]
    return torch.cat(sums, -1).to(left.dtype)


def _check_operands(pattern: Any, a: Tensor, b: Tensor) -> torch.Size:
    """Returns the result's batch dimensions."""
    kind = pattern.layout if isinstance(pattern, Tensor) else type(pattern).__name__
    if kind not in (torch.sparse_csr, torch.sparse_coo):
        raise TypeError(f"pattern must be a CSR or COO tensor, but is {kind}")
    _checks.dense_input("a", a, -1)
    _checks.dense_input("b", b, -1)
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, but are {a.dtype} and {b.dtype}")
    if not pattern.device == a.device == b.device:
        devices = f"{pattern.device}, {a.device} and {b.device}"
        raise ValueError(f"pattern, a and b must be on one device, but are on {devices}")
    pattern_shape, a_shape, b_shape = pattern.shape, a.shape, b.shape
    shapes_fit = (
        len(a_shape) >= 2
        and len(b_shape) >= 2
        and a_shape[-1] == b_shape[-2]
        and pattern_shape[-2:] == (a_shape[-2], b_shape[-1])
    )
    if not shapes_fit or pattern.dense_dim():
        raise ValueError(
            "pattern, a and b must be (..., m, n) with no dense dimensions, (..., m, inner) and "
            f"(..., inner, n), but are {list(pattern_shape)}, {list(a_shape)} and {list(b_shape)}"
        )
    if len(pattern_shape) == len(a_shape) == len(b_shape) == 2:
        return torch.Size()
    pattern_batch = pattern_shape[:-2]
    batch: torch.Size = torch.broadcast_shapes(pattern_batch, a_shape[:-2], b_shape[:-2])
    if pattern_batch not in ((), batch):
        raise ValueError(
            f"pattern's batch dimensions must be {list(batch)} or none, "
            f"but are {list(pattern_batch)}"
        )
    return batch


def _coalesced(pattern: Tensor) -> Tensor:
    """Inspects the indices, since the `is_coalesced` flag may be wrong."""
    if (Pattern.of(pattern).keys().diff() > 0).all():
        return pattern
    indices = coo_indices(pattern)
    ones = torch.ones(indices.shape[1], device=indices.device)
    return coo_tensor(indices, ones, tuple(pattern.shape), False).coalesce()


def _as_groups(matrices: Tensor, batch: torch.Size) -> Tensor:
    if not batch:
        return matrices.unsqueeze(0)
    return matrices.expand(*batch, -1, -1).flatten(0, -3)


class _Sample(torch.autograd.Function):
    """`sample` for grouped operands, with its derivative."""

    @staticmethod
    def forward(
        ctx: Any, where: Pattern, left: Tensor, right: Tensor, source: Tensor | None
    ) -> Tensor:
        ctx.where = where
        ctx.save_for_backward(left, right, *where.to_save())
        return sample(where, left, right, source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right, *indices = ctx.saved_tensors
        where = ctx.where.with_indices(*indices)
        _, left_needs_grad, right_needs_grad, _ = ctx.needs_input_grad
        left_gradient = None
        right_gradient = None
        if left_needs_grad:
            left_gradient = _SparseTimesDense.apply(where, gradient, right, False)
        if right_needs_grad:
            right_gradient = _SparseTimesDense.apply(where, gradient, left, True)
        return None, left_gradient, right_gradient, None


class _SparseTimesDense(torch.autograd.Function):
    """For each group, the pattern with these values, or its transpose, times a dense matrix."""

    @staticmethod
    def forward(
        ctx: Any, where: Pattern, values: Tensor, dense: Tensor, transposed: bool
    ) -> Tensor:
        ctx.where = where
        ctx.transposed = transposed
        ctx.save_for_backward(values, dense, *where.to_save())
        rows, columns = where.line_of_entries(), where.minor
        height, width = where.lines, where.length
        if transposed:
            rows, columns = columns, rows
            height, width = width, height
        # One block-diagonal product serves all groups.
        groups = torch.arange(len(dense), device=dense.device)[:, None]
        indices = torch.stack([groups * height + rows, groups * width + columns]).flatten(1)
        dtype = operators.result_dtype(dense, True)
        shape = len(dense) * height, len(dense) * width
        blocks = coo_tensor(indices, values.flatten().detach().to(dtype), shape, False)
        with torch.autocast(dense.device.type, enabled=False):
            product = blocks @ dense.flatten(0, 1).to(dtype)
        return product.view(len(dense), height, dense.shape[2]).to(dense.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, dense, *indices = ctx.saved_tensors
        where = ctx.where.with_indices(*indices)
        factors = (dense, gradient) if ctx.transposed else (gradient, dense)
        dense_gradient = _SparseTimesDense.apply(where, values, gradient, not ctx.transposed)
        values_gradient = sample(where, *factors)
        return None, values_gradient, dense_gradient, None
