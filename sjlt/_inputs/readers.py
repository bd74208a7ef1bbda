"""Sends each kind of input down its own path: dense, sparse, a list, or spread over machines."""

from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix
from sjlt._inputs.list_projection import project_dense, project_sparse_pieces
from sjlt._inputs.lists import Pieces, is_list
from sjlt._sparse.projection import check_sparse_input, project_sparse


class Input(NamedTuple):
    """A checked input."""

    width: int  # the columns of S that it meets
    dtype: torch.dtype
    # Takes the matrix and `unrounded`. The sums of a list may stay unrounded either way.
    project: Callable[[Matrix, bool], Tensor]


def read(x: Any, dim: SupportsIndex, layout: torch.layout | None) -> Input:
    if layout is None and _checks.is_plain_dense(x):  # the usual input, with the fewest checks
        return _read_dense(x, _checks.dimension("x", x, dim))
    if layout not in (None, torch.strided, torch.sparse_csr):
        raise ValueError(f"layout must be torch.strided or torch.sparse_csr, but is {layout}")
    to_csr = layout == torch.sparse_csr
    if _checks.is_sparse(x):
        return _read_sparse(x, check_sparse_input(x, dim, to_csr), to_csr)
    if to_csr:
        raise ValueError("layout=torch.sparse_csr needs a sparse input, but x is not one")
    if is_list(x):
        return _read_pieces(Pieces(x, dim))
    axis = _checks.dense_input("x", x, dim)
    if _checks.is_distributed(x):
        return _read_dtensor(x, axis)
    return _read_dense(x, axis)


def _read_dense(x: Tensor, axis: int) -> Input:
    return Input(
        x.shape[axis], x.dtype, lambda matrix, unrounded: matrix.project(x, axis, unrounded)
    )


def _read_sparse(x: Tensor, axis: int, to_csr: bool) -> Input:
    return Input(
        x.shape[axis],
        x.dtype,
        lambda matrix, unrounded: project_sparse(x, matrix, axis, to_csr, unrounded),
    )


def _read_dtensor(x: Tensor, axis: int) -> Input:
    if x.dim() != 2 or axis not in (-1, 1):
        raise ValueError(
            f"a DTensor must be (batch, d), with dim=-1, but has shape {list(x.shape)} and dim "
            f"is {axis}. Pass a gradient from FSDP2 as [g[None]]."
        )
    return _read_pieces(Pieces([x], axis))


def _read_pieces(pieces: Pieces) -> Input:
    def project(matrix: Matrix, unrounded: bool) -> Tensor:
        if pieces.is_distributed:
            from sjlt._inputs import distributed  # importing DTensor takes a second

            sums = distributed.project(pieces, matrix)
        elif pieces.tensors:
            has_more_terms = bool(pieces.sparse)
            sums = project_dense(pieces, matrix, unrounded or has_more_terms)
        else:
            return project_sparse_pieces(pieces, matrix)
        if pieces.sparse:
            return sums + project_sparse_pieces(pieces, matrix)
        return sums

    return Input(pieces.width, pieces.dtype, project)
