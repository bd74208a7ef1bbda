"""The projection of sparse tensors, in time and memory that follow their entries and never d."""

from collections.abc import Iterator
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import fallback, operators, plain
from sjlt._backend.extension import native
from sjlt._backend.torch_private import never_compiled
from sjlt._core.matrix import Matrix
from sjlt._sparse.build import LAYOUTS, csr_tensor, values_of
from sjlt._sparse.pattern import Pattern, call_kernel, check_pattern
from sjlt._sparse.torch_private import stored_values


def check_sparse_input(x: Tensor, dim: SupportsIndex, to_csr: bool) -> int:
    """Returns `dim`, counted from 0."""
    _checks.float_dtype("x", x.dtype)
    if x.layout not in LAYOUTS:
        raise TypeError(f"x must be dense, CSR, CSC or COO, but is {x.layout}")
    if x.dense_dim() or x.dim() not in ((2,) if to_csr else (1, 2)):
        raise ValueError(
            "a sparse x must be a matrix, or a vector if the result is dense, with no dense "
            f"dimensions, but has shape {list(x.shape)} with {x.dense_dim()} dense"
        )
    return _checks.dimension("x", x, dim) % x.dim()


@never_compiled
def project_sparse(x: Tensor, matrix: Matrix, dim: int, to_csr: bool, unrounded: bool) -> Tensor:
    """Projects a checked `x` along `dim`, which counts from 0."""
    if matrix.device not in (None, x.device):
        x = x.to(matrix.device)
    tracked = x.requires_grad and torch.is_grad_enabled()
    if tracked and x.layout == torch.sparse_coo and not x.is_coalesced():
        check_pattern(x)
        x = x.coalesce()  # only then are its values differentiable
    values = values_of(x) if tracked else stored_values(x)
    samples_first = dim == x.dim() - 1
    samples_are_lines = samples_first != (x.layout == torch.sparse_csc)
    dtype = operators.result_dtype(values, unrounded)
    job = _Job(x, Pattern.of(x), matrix, samples_are_lines, samples_first, dtype)
    if to_csr:
        return job.to_csr(values, tracked)
    y: Tensor = _Tracked.apply(values, job) if tracked else job.to_dense(values)
    return y if x.dim() == 2 else y[0]


def project_rows(pattern: Pattern, values: Tensor, matrix: Matrix) -> Tensor:
    """The unrounded result for rows that are known to be well formed, with no wait for a check."""
    dtype = operators.result_dtype(values, True)
    return _Job(None, pattern, matrix, True, True, dtype).to_dense(values)


class _Job(NamedTuple):
    x: Tensor | None  # the source of a pattern that is still to be checked
    pattern: Pattern
    matrix: Matrix
    samples_are_lines: bool
    samples_first: bool  # the result is (samples, k), and not (k, samples)
    dtype: torch.dtype

    def samples(self) -> int:
        return self.pattern.lines if self.samples_are_lines else self.pattern.length

    def shape(self) -> tuple[int, int]:
        samples, k = self.samples(), self.matrix.k
        return (samples, k) if self.samples_first else (k, samples)

    def to_dense(self, values: Tensor) -> Tensor:
        scale = self.matrix.c**-0.5
        if not self._has_kernel(values):
            self._check()
            sums = values.new_zeros(
                self.samples() * self.matrix.k, dtype=plain.widest_dtype(values)
            )
            for piece, keys, signs in self.pieces():
                sums.index_add_(0, keys.flatten(), (values[piece, None] * signs).flatten().to(sums))
            return sums.mul_(scale).to(self.dtype).view(self.shape())
        if lines := self._own_lines(values, to_csr=False):
            options = self.dtype != values.dtype, self.x is not None
            y = call_kernel(self.x, native._project_lines, lines, values, self.matrix, *options)
            return y if self.samples_first else y.T.contiguous()
        arguments = self.pattern, values, self.matrix, self.samples_are_lines, self.samples_first
        sums = call_kernel(self.x, native._scatter_entries, *arguments)
        return torch.mul(sums, scale, out=torch.empty_like(sums, dtype=self.dtype))

    def to_csr(self, values: Tensor, tracked: bool) -> Tensor:
        has_kernel = not tracked and self._has_kernel(values)
        operands = values, self.matrix, self.dtype != values.dtype
        if has_kernel and self.samples_first and (lines := self._own_lines(values, to_csr=True)):
            parts = call_kernel(self.x, native._project_lines_to_csr, lines, *operands)
            return csr_tensor(*parts, self.shape())
        if has_kernel and values.is_cpu:
            arguments = self.pattern, *operands, self.samples_are_lines, self.samples_first
            parts = call_kernel(self.x, native._project_to_csr_on_cpu, *arguments)
            return csr_tensor(*parts, self.shape())
        return self._sort_terms(values)

    def pieces(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some entries at a time: where their terms go in the flattened result, and their signs."""
        lines, minor = self.pattern.line_of_entries(), self.pattern.minor
        samples, columns = (lines, minor) if self.samples_are_lines else (minor, lines)
        entries = self.matrix.entries(minor.device)
        step = max(1, plain.TERMS_PER_PIECE // self.matrix.c)
        width = self.shape()[1]
        for first in range(0, max(1, len(minor)), step):
            piece = slice(first, first + step)
            rows, signs = entries(columns[piece].long())
            sample = samples[piece, None].long()
            yield (
                piece,
                sample * width + rows if self.samples_first else rows * width + sample,
                signs,
            )

    def _check(self) -> None:
        if self.x is not None:
            check_pattern(self.x)

    def _has_kernel(self, values: Tensor) -> bool:
        # On CUDA the kernels add in whatever order their threads arrive.
        if values.is_cuda and torch.are_deterministic_algorithms_enabled():
            return False
        return values.numel() > 0 and self.samples() > 0 and fallback.is_native(values.device)

    def _own_lines(self, values: Tensor, to_csr: bool) -> Pattern | None:
        """The samples as compressed lines, if the planner prefers that and it takes no sorting."""
        sizes = self.pattern.lines, values.numel(), self.matrix.k, self.matrix.c
        if not (self.samples_are_lines and native._prefers_lines(*sizes, to_csr, values.is_cuda)):
            return None
        pattern = self.pattern.compress()
        return pattern if pattern.compressed else None

    def _sort_terms(self, values: Tensor) -> Tensor:
        self._check()
        height, width = self.shape()
        if height * width > _checks.MAX_INT64:
            raise ValueError(f"the result must have under 2**63 cells, but is {height} × {width}")
        _, keys, signs = zip(*self.pieces(), strict=True)
        distinct, slots = torch.cat(keys).flatten().unique(return_inverse=True)
        terms = values.to(plain.widest_dtype(values))[:, None] * torch.cat(signs)
        sums = terms.new_zeros(len(distinct)).index_add(0, slots, terms.flatten())
        starts = torch.searchsorted(distinct, torch.arange(height + 1, device=slots.device) * width)
        narrow = max(len(distinct), width) < 2**31
        index_dtype = self.pattern.minor.dtype if narrow else torch.int64
        return csr_tensor(
            starts.to(index_dtype),
            (distinct % max(1, width)).to(index_dtype),
            (sums * self.matrix.c**-0.5).to(self.dtype),
            self.shape(),
        )


class _Tracked(torch.autograd.Function):
    """A dense result, whose gradient is gathered at the stored entries alone."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, job: _Job) -> Tensor:
        ctx.job = job
        job.matrix.save_for_backward(ctx, *job.pattern.to_save())
        return job.to_dense(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        matrix, indices = Matrix.saved_in(ctx)
        job = ctx.job._replace(matrix=matrix, pattern=ctx.job.pattern.with_indices(*indices))
        dtype = operators.result_dtype(gradient, True)
        sums = [
            (gradient.take(keys) * signs).sum(1, dtype=dtype) for _, keys, signs in job.pieces()
        ]
        return torch.cat(sums) * job.matrix.c**-0.5, None
