"""The projection of a list, and its backward pass."""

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
        tracked: Tensor = _Tracked.apply(pieces, matrix, unrounded, *tensors)
        return tracked
    return _sums(pieces, matrix)


def project_sparse_pieces(pieces: Pieces, matrix: Matrix) -> Tensor:
    """The unrounded sum over the sparse tensors."""
    terms = (
        project_sparse(_as_precise(tensor, pieces.dtype), matrix.shifted(start), 1, False, True)
        for tensor, start in pieces.sparse
    )
    return sum(terms, next(terms))


def _as_precise(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The sums of all other dtypes are kept in float32."""
    return tensor.double() if dtype == torch.float64 else tensor


def _sums(pieces: Pieces, matrix: Matrix) -> Tensor:
    if not (pieces.is_mixed and pieces.dtype == torch.float64):
        return matrix.project_pieces(pieces.tensors, pieces.starts)
    # One at a time, so that there is never a float64 copy of the whole list.
    terms = (
        matrix.project_pieces([tensor.double()], [start])
        for tensor, start in zip(pieces.tensors, pieces.starts, strict=True)
    )
    return sum(terms, next(terms))


class _Tracked(torch.autograd.Function):
    """One call for the whole list. Its gradients are views of one transpose."""

    @staticmethod
    def forward(
        ctx: Any, pieces: Pieces, matrix: Matrix, unrounded: bool, *tensors: Tensor
    ) -> Tensor:
        matrix.save_for_backward(ctx)
        ctx.starts, ctx.shapes = pieces.starts, [tensor.shape for tensor in tensors]
        ctx.dtype = pieces.dtype
        # A module moves its input to its own device.
        ctx.devices = None if matrix.device is None else [tensor.device for tensor in tensors]
        sums = _sums(pieces, matrix)
        # Rounding here brings a gradient of the list's own dtype, whose transpose needs no cast.
        return sums if unrounded else sums.to(pieces.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, _ = Matrix.saved_in(ctx)
        widths = [math.prod(shape[1:]) for shape in ctx.shapes]
        results: list[Tensor | None] = [None] * len(widths)
        for run in _runs(ctx.starts, widths, ctx.needs_input_grad[3:]):
            whole = matrix.shifted(ctx.starts[run.start]).transpose(gradient, sum(widths[run]), 1)
            parts = whole.to(ctx.dtype).split(widths[run], 1)
            for index, part in enumerate(parts, run.start):
                shape = ctx.shapes[index]
                part = part if len(shape) == 2 else part.view(shape)
                results[index] = part if ctx.devices is None else part.to(ctx.devices[index])
        return None, None, None, *results


def _runs(starts: list[int], widths: list[int], wanted: tuple[bool, ...]) -> Iterator[slice]:
    """The stretches of tensors that want a gradient and whose columns follow one another."""
    first = 0
    for end in range(1, len(starts) + 1):
        last = end - 1
        if not wanted[last]:
            first = end
        elif end == len(starts) or not wanted[end] or starts[end] != starts[last] + widths[last]:
            yield slice(first, end)
            first = end
