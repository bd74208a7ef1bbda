"""The seeded matrix as two functions."""

from typing import SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix
from sjlt._inputs import readers
from sjlt._inputs.lists import TensorList


def project(
    x: Tensor | TensorList,
    proj_dim: SupportsIndex,
    c: SupportsIndex = 1,
    *,
    seed: SupportsIndex,
    dim: SupportsIndex = -1,
    offset: SupportsIndex = 0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
) -> Tensor:
    """Computes S x along `dim`, on the device where `x` lives.

    Args:
        x: float16, bfloat16, float32 or float64, with any shape and strides. It may also be a CSR,
            CSC or COO matrix, or a list or dict of (batch, ...) tensors or DTensors, which stands
            for their flattened concatenation.
        proj_dim: k, the number of rows of S.
        c: the number of entries ±1/√c in each column of S.
        seed: with `proj_dim` and `c`, it fixes S for good.
        dim: the dimension to project.
        offset: the number of x's first column, so that the projections of chunks add up.
        out: if given, the result is added to it, and it is returned.
        out_dtype: the dtype of the result; by default that of `out`, or else of `x`.
        layout: `torch.sparse_csr` gives a sparse result for a sparse `x`. By default it is dense.

    Returns:
        A tensor shaped like `x`, with `proj_dim` along `dim`.
    """
    source = readers.read(x, dim, layout)
    d, k, c = _checks.matrix_sizes(source.width, proj_dim, c)
    matrix = Matrix(k, c, _checks.signed_seed(seed), offset=_checks.column_offset(offset, d))
    if out_dtype is not None:
        _checks.float_dtype("out_dtype", out_dtype)
    if out is not None:
        _check_out(out, out_dtype, layout)
    # Sums that are still to be added or converted stay in float32, so they are rounded only once.
    unrounded = out is not None or out_dtype not in (None, source.dtype)
    y = source.project(matrix, unrounded)
    if out is not None:
        return _add_to(out, y)
    dtype = out_dtype or source.dtype
    return y if y.dtype == dtype else y.to(dtype)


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
    d, k, c = _checks.matrix_sizes(original_dim, y.shape[dim], c)
    matrix = Matrix(k, c, _checks.signed_seed(seed), offset=_checks.column_offset(offset, d))
    return matrix.transpose(y, d, dim)


def _check_out(out: Tensor, out_dtype: torch.dtype | None, layout: torch.layout | None) -> None:
    _checks.dense_input("out", out, -1)
    if layout == torch.sparse_csr:
        raise ValueError("out is dense, so layout cannot be torch.sparse_csr")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")


def _add_to(out: Tensor, y: Tensor) -> Tensor:
    if out.shape != y.shape:
        raise ValueError(f"out must have shape {list(y.shape)}, but has {list(out.shape)}")
    if out.device != y.device:
        raise ValueError(f"out must be on x's device, {y.device}, but is on {out.device}")
    return out.add_(y)
