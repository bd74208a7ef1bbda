"""The seeded matrix as two functions."""

from typing import SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks, _operators


def project(
    x: Tensor,
    proj_dim: SupportsIndex,
    c: SupportsIndex = 1,
    *,
    seed: SupportsIndex,
    dim: SupportsIndex = -1,
    offset: SupportsIndex = 0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes S x along `dim`, on the device where `x` lives.

    Args:
        x: float16, bfloat16, float32 or float64, with any shape and strides.
        proj_dim: k, the number of rows of S.
        c: the number of entries ±1/√c in each column of S.
        seed: with `proj_dim` and `c`, it fixes S for good.
        dim: the dimension to project.
        offset: the number of x's first column, so that the projections of chunks add up.
        out: if given, the result is added to it, and it is returned.
        out_dtype: the dtype of the result; by default that of `out`, or else of `x`.

    Returns:
        A tensor shaped like `x`, with `proj_dim` along `dim`.
    """
    dim = _checks.dense_input("x", x, dim)
    d, k, c = _checks.matrix_sizes(x.shape[dim], proj_dim, c)
    offset = _checks.column_offset(offset, d)
    if out_dtype is not None:
        _checks.float_dtype("out_dtype", out_dtype)
    if out is not None:
        _check_out(out, x, dim, k, out_dtype)
    # Sums that are still to be added or converted stay in float32, so they are rounded only once.
    unrounded = out is not None or out_dtype not in (None, x.dtype)
    y = _operators.project(x, k, dim, c, _checks.signed_seed(seed), None, offset, unrounded)
    if out is not None:
        return out.add_(y)
    return y if out_dtype is None else y.to(out_dtype)


def transpose(
    y: Tensor,
    original_dim: SupportsIndex,
    c: SupportsIndex = 1,
    *,
    seed: SupportsIndex,
    dim: SupportsIndex = -1,
    offset: SupportsIndex = 0,
) -> Tensor:
    """Computes Sᵀ y along `dim`, for `original_dim` columns of S from `offset` on.

    This is the adjoint of `project` with the same `c`, `seed` and `offset`, not its inverse.
    """
    dim = _checks.dense_input("y", y, dim)
    d, _, c = _checks.matrix_sizes(original_dim, y.shape[dim], c)
    offset = _checks.column_offset(offset, d)
    return _operators.transpose(y, d, dim, c, _checks.signed_seed(seed), None, offset, False)


def _check_out(out: Tensor, x: Tensor, dim: int, k: int, out_dtype: torch.dtype | None) -> None:
    _checks.dense_input("out", out, -1)
    shape = list(x.shape)
    shape[dim] = k
    if list(out.shape) != shape:
        raise ValueError(f"out must have shape {shape}, but has {list(out.shape)}")
    if out.device != x.device:
        raise ValueError(f"out must be on x's device, {x.device}, but is on {out.device}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
