"""The projection of a list, and its backward pass."""

import functools
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.torch_private import is_tracing, is_transforming
from sjlt._core.matrix import Matrix
from sjlt._inputs.lists import Pieces
from sjlt._sparse.projection import project_sparse


def project_dense(pieces: Pieces, matrix: Matrix, unrounded: bool) -> Tensor:
    """The sum over the dense tensors."""
    tensors = pieces.tensors
    # Tracers and transforms know the operators, which record a derivative for each tensor.
    is_eager = not (torch.compiler.is_compiling() or is_transforming() or is_tracing())
    if is_eager and torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), tensors)):
        sums: Tensor = _ProjectList.apply(pieces, matrix, unrounded, *tensors)
        return sums
    return _sums(pieces, matrix, unrounded)


def project_sparse_pieces(pieces: Pieces, matrix: Matrix) -> Tensor:
    """The unrounded sum over the sparse tensors."""
    terms = (
        project_sparse(
            _widened(tensor, pieces.dtype),
            matrix.shifted(start),
            dim=1,
            to_csr=False,
            unrounded=True,
        )
        for tensor, start in pieces.sparse
    )
    return functools.reduce(torch.add, terms)


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Only a float64 list needs a cast, since the sums of all other dtypes are kept in float32."""
    return tensor.double() if dtype == torch.float64 else tensor


def _sums(pieces: Pieces, matrix: Matrix, unrounded: bool) -> Tensor:
    if not (pieces.is_mixed and pieces.dtype == torch.float64):
        # A mixed list may owe its dtype to an empty tensor, which the operator does not see.
        return matrix.project_pieces(pieces.tensors, pieces.starts, unrounded or pieces.is_mixed)
    # One at a time, so that there is never a float64 copy of the whole list.
    terms = (
        matrix.project_pieces([tensor.double()], [start], unrounded=True)
        for tensor, start in zip(pieces.tensors, pieces.starts, strict=True)
    )
    return functools.reduce(torch.add, terms)


class _ProjectList(torch.autograd.Function):
    """Projects a whole list in one call. Its gradients are views of one transpose."""

    @staticmethod
    def forward(
        ctx: Any, pieces: Pieces, matrix: Matrix, unrounded: bool, *tensors: Tensor
    ) -> Tensor:
        matrix.save_for_backward(ctx)
        ctx.starts = pieces.starts
        ctx.shapes = [tensor.shape for tensor in tensors]
        ctx.dtype = pieces.dtype
        # A module moves its input to its own device.
        ctx.devices = None if matrix.device is None else [tensor.device for tensor in tensors]
        sums = _sums(pieces, matrix, unrounded)
        # Round here, so that the gradient arrives in the list's dtype and needs no cast.
        return sums if unrounded else sums.to(pieces.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, _ = Matrix.saved_in(ctx)
        widths = [math.prod(shape[1:]) for shape in ctx.shapes]
        results: list[Tensor | None] = [None] * len(widths)
        needs_grad = ctx.needs_input_grad[3:]  # those of the tensors
        for run in _runs(ctx.starts, widths, needs_grad):
            run_matrix = matrix.shifted(ctx.starts[run.start])
            run_gradient = run_matrix.transpose(gradient, sum(widths[run]), 1)
            parts = run_gradient.to(ctx.dtype).split(widths[run], 1)
            for index, part in enumerate(parts, run.start):
                shape = ctx.shapes[index]
                if len(shape) != 2:
                    part = part.view(shape)
                if ctx.devices is not None:
                    part = part.to(ctx.devices[index])
                results[index] = part
        return None, None, None, *results


def _runs(starts: list[int], widths: list[int], needs_grad: tuple[bool, ...]) -> Iterator[slice]:
    """The ranges of tensors that need a gradient and whose columns follow one another."""
    first = 0
    for index, start in enumerate(starts):
        following = index + 1
        if not needs_grad[index]:
            first = following
            continue
        run_continues = (
            following < len(starts)
            and needs_grad[following]
            and starts[following] == start + widths[index]
        )
        if not run_continues:
            yield slice(first, following)
            first = following
