"""Sends each kind of input down its own path: dense, sparse, a list, or spread over machines."""

from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix
from sjlt._inputs import lists as _lists
from sjlt._inputs.lists import Pieces
from sjlt._sparse import projection as _sparse


class Input(NamedTuple):
    """A checked input."""

    width: int  # the columns of S that it meets
    dtype: torch.dtype
    # Takes the matrix and `unrounded`. Lists are always left unrounded.
    project: Callable[[Matrix, bool], Tensor]


def read(
    x: Any, dim: SupportsIndex, layout: torch.layout | None, device: torch.device | None = None
) -> Input:
    """If there is a `device`, the projection moves the input there."""
    if layout not in (None, torch.strided, torch.sparse_csr):
        raise ValueError(f"layout must be torch.strided or torch.sparse_csr, but is {layout}")
    to_csr = layout == torch.sparse_csr
    if isinstance(x, Tensor) and x.layout != torch.strided and not x.is_nested:
        axis = _sparse.check_input(x, dim, to_csr)
        return Input(
            x.shape[axis],
            x.dtype,
            lambda matrix, wide: _sparse.project(_on(x, device), matrix, axis, to_csr, wide),
        )
    if to_csr:
        raise ValueError("layout=torch.sparse_csr needs a sparse input, but x is not one")
    if _lists.is_list(x):
        return _read_pieces(Pieces(x, dim), device)
    axis = _checks.dense_input("x", x, dim)
    if _checks.is_distributed(x):
        if x.dim() != 2 or axis not in (-1, 1):
            raise ValueError(
                f"a DTensor must be (batch, d), with dim=-1, but has shape {list(x.shape)} and dim "
                f"is {axis}. Pass a gradient from FSDP2 as [g[None]]."
            )
        return _read_pieces(Pieces([x], axis), device)
    return Input(
        x.shape[axis], x.dtype, lambda matrix, wide: matrix.project(_on(x, device), axis, wide)
    )


def _read_pieces(pieces: Pieces, device: torch.device | None) -> Input:
    def project(matrix: Matrix, unrounded: bool) -> Tensor:
        if pieces.is_distributed:
            from sjlt._inputs import distributed as _distributed  # importing DTensor takes a second

            return _distributed.project(pieces, matrix, device)
        return matrix.project_pieces([_on(each, device) for each in pieces.tensors], pieces.starts)

    return Input(pieces.width, pieces.dtype, project)


def _on(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor if device is None or tensor.device == device else tensor.to(device)
