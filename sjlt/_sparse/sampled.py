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
    return _transformable(pattern, a, b) if is_transforming() else _native(pattern, a, b)


@never_compiled
def _transformable(pattern: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Gathers in plain PyTorch, which every transform and derivative passes through."""
    with outside_transforms():
        batch = _check_operands(pattern, a, b)
        m, n = pattern.shape[-2:]
        nothing = torch.empty((*batch, m, 0), dtype=a.dtype, device=a.device)
        zeros = _native(pattern, nothing, nothing.new_empty((0, n)))
        where, shape = _block_diagonal(Pattern.of(zeros), m, batch.numel()), zeros.values().shape
        lines = where.line_of_entries()
    left, right = (_as_groups(each, batch).flatten(0, 1) for each in (a, b.mT))
    return transformed.with_values(zeros, _gather(lines, where.minor, left, right).view(shape))


@never_compiled
def _native(pattern: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The result gets copies of the indices, since `add_` and `zero_` write to a tensor's own."""
    batch = _check_operands(pattern, a, b)
    if pattern.layout == torch.sparse_coo:
        check_pattern(pattern)
        pattern = _coalesced(pattern)
    where = Pattern.of(pattern)
    # The usual call, whose time is often the host's.
    if where.compressed and not batch and not _is_tracked(a, b) and _has_kernel(where, a, b):
        return call_kernel(pattern, native._sample_to_csr, where, a, b.mT)
    left, right = _as_groups(a, batch), _as_groups(b.mT, batch)
    if pattern.dim() > 2:
        where = _block_diagonal(where, a.shape[-2], len(right))
        left, right = left.flatten(0, 1)[None], right.flatten(0, 1)[None]
    values = sample(where.compress(), left, right, pattern)

    shape = *batch, *pattern.shape[-2:]
    if pattern.layout == torch.sparse_csr:
        copies = (*batch, 1) if len(shape) > pattern.dim() else (1,) * (len(shape) - 1)
        starts, columns = (
            pattern.crow_indices().repeat(copies),
            pattern.col_indices().repeat(copies),
        )
        return csr_tensor(starts, columns, values.view(columns.shape), shape)
    indices = coo_indices(pattern)
    if len(shape) > pattern.dim():
        groups = torch.arange(len(left), device=a.device).repeat_interleave(indices.shape[1])
        leading = torch.unravel_index(groups, batch) if len(left) else [groups] * len(batch)
        indices = torch.cat([torch.stack(list(leading)), indices.repeat(1, len(left))])
    else:
        indices = indices.clone()
    return coo_tensor(indices, values.flatten(), shape, True)


def _block_diagonal(where: Pattern, height: int, groups: int) -> Pattern:
    """A batch of patterns, each of this height, as one."""
    shifts = where.line_of_entries() // max(1, height) * where.length
    return where._replace(minor=where.minor + shifts, length=groups * where.length)


def sample(where: Pattern, left: Tensor, right: Tensor, source: Tensor | None = None) -> Tensor:
    """(groups, lines, inner) and (groups, length, inner) to (groups, entries), or all ungrouped.

    `source` is the sparse tensor behind a pattern that is still to be checked.
    """
    if _is_tracked(left, right):
        groups = (_as_groups(each, left.shape[:-2]) for each in (left, right))
        tracked: Tensor = _Sample.apply(where, *groups, source)
        return tracked if left.dim() == 3 else tracked[0]
    if _has_kernel(where, left, right):
        return call_kernel(source, native._sample_product, where, left, right, source is not None)
    if source is not None:
        check_pattern(source)
    return _gather(where.line_of_entries(), where.minor, left, right)


def _is_tracked(left: Tensor, right: Tensor) -> bool:
    return torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)


def _has_kernel(where: Pattern, left: Tensor, right: Tensor) -> bool:
    is_empty = 0 in (where.minor.numel(), left.numel(), right.numel())
    return not is_empty and fallback.is_native(left.device)


def _gather(lines: Tensor, minor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    dtype = operators.result_dtype(left, True)
    step = max(1, plain.TERMS_PER_PIECE // max(1, left.shape[:-2].numel() * left.shape[-1]))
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
    own, left, right = pattern.shape, a.shape, b.shape
    fits = min(len(left), len(right)) >= 2 and not pattern.dense_dim()
    if not fits or left[-1] != right[-2] or own[-2:] != (left[-2], right[-1]):
        raise ValueError(
            "pattern, a and b must be (..., m, n) with no dense dimensions, (..., m, inner) and "
            f"(..., inner, n), but are {list(own)}, {list(left)} and {list(right)}"
        )
    if len(own) == len(left) == len(right) == 2:
        return torch.Size()
    batch: torch.Size = torch.broadcast_shapes(own[:-2], left[:-2], right[:-2])
    if own[:-2] not in ((), batch):
        raise ValueError(
            f"pattern's batch dimensions must be {list(batch)} or none, but are {list(own[:-2])}"
        )
    return batch


def _coalesced(pattern: Tensor) -> Tensor:
    """Goes by the indices, and not by a flag that may be wrong."""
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
        _, of_left, of_right, _ = ctx.needs_input_grad
        return (
            None,
            _Spread.apply(where, gradient, right, False) if of_left else None,
            _Spread.apply(where, gradient, left, True) if of_right else None,
            None,
        )


class _Spread(torch.autograd.Function):
    """For each group, the pattern with these values, or its transpose, times a dense matrix."""

    @staticmethod
    def forward(
        ctx: Any, where: Pattern, values: Tensor, dense: Tensor, transposed: bool
    ) -> Tensor:
        ctx.where, ctx.transposed = where, transposed
        ctx.save_for_backward(values, dense, *where.to_save())
        axes = [(where.line_of_entries(), where.lines), (where.minor, where.length)]
        (rows, height), (columns, width) = axes[::-1] if transposed else axes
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
        of_dense = _Spread.apply(where, values, gradient, not ctx.transposed)
        return None, sample(where, *factors), of_dense, None
