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
    allowed_ranks = (2,) if to_csr else (1, 2)
    if x.dense_dim() or x.dim() not in allowed_ranks:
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
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if needs_grad and x.layout == torch.sparse_coo and not x.is_coalesced():
        check_pattern(x)
        x = x.coalesce()  # only then are its values differentiable
    values = values_of(x) if needs_grad else stored_values(x)
    samples_first = dim == x.dim() - 1
    lines_are_rows = x.layout != torch.sparse_csc
    samples_are_lines = samples_first == lines_are_rows
    dtype = operators.result_dtype(values, unrounded)
    job = _Job(x, Pattern.of(x), matrix, samples_are_lines, samples_first, dtype)
    if to_csr:
        return job.to_csr(values, needs_grad)
    y: Tensor = _ProjectToDense.apply(values, job) if needs_grad else job.to_dense(values)
    return y if x.dim() == 2 else y[0]


def project_rows(pattern: Pattern, values: Tensor, matrix: Matrix) -> Tensor:
    """The unrounded result for rows that are known to be well formed, with no wait for a check."""
    dtype = operators.result_dtype(values, True)
    job = _Job(None, pattern, matrix, samples_are_lines=True, samples_first=True, dtype=dtype)
    return job.to_dense(values)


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
        if self.samples_first:
            return self.samples(), self.matrix.k
        return self.matrix.k, self.samples()

    def to_dense(self, values: Tensor) -> Tensor:
        if not self._has_kernel(values):
            return self._plain_to_dense(values)
        must_check = self.x is not None
        lines = self._compressed_samples(values, to_csr=False)
        if lines is not None:
            unrounded = self.dtype != values.dtype
            y = call_kernel(
                self.x, native._project_lines, lines, values, self.matrix, unrounded, must_check
            )
            return y if self.samples_first else y.T.contiguous()
        sums = call_kernel(
            self.x,
            native._scatter_entries,
            self.pattern,
            values,
            self.matrix,
            self.samples_are_lines,
            self.samples_first,
            must_check,
        )
        # Scale and round in one pass.
        return torch.mul(sums, self.matrix.c**-0.5, out=torch.empty_like(sums, dtype=self.dtype))

    def to_csr(self, values: Tensor, needs_grad: bool) -> Tensor:
        if needs_grad or not self._has_kernel(values):
            return self._plain_to_csr(values)
        unrounded = self.dtype != values.dtype
        lines = self._compressed_samples(values, to_csr=True) if self.samples_first else None
        if lines is not None:
            parts = call_kernel(
                self.x, native._project_lines_to_csr, lines, values, self.matrix, unrounded
            )
            return csr_tensor(*parts, self.shape())
        if values.is_cpu:
            parts = call_kernel(
                self.x,
                native._project_to_csr_on_cpu,
                self.pattern,
                values,
                self.matrix,
                unrounded,
                self.samples_are_lines,
                self.samples_first,
            )
            return csr_tensor(*parts, self.shape())
        return self._plain_to_csr(values)

    def pieces(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some entries at a time: where their terms go in the flattened result, and their signs."""
        lines = self.pattern.line_of_entries()
        minor = self.pattern.minor
        samples, columns = (lines, minor) if self.samples_are_lines else (minor, lines)
        entries = self.matrix.entries(minor.device)
        step = max(1, plain.TERMS_PER_PIECE // self.matrix.c)
        width = self.shape()[1]
        # Yield one piece even with no entries, so that callers have something to concatenate.
        for first in range(0, max(1, len(minor)), step):
            piece = slice(first, first + step)
            rows, signs = entries(columns[piece].long())
            sample = samples[piece, None].long()
            keys = sample * width + rows if self.samples_first else rows * width + sample
            yield piece, keys, signs

    def _check(self) -> None:
        if self.x is not None:
            check_pattern(self.x)

    def _has_kernel(self, values: Tensor) -> bool:
        # On CUDA the kernels add in whatever order their threads arrive.
        if values.is_cuda and torch.are_deterministic_algorithms_enabled():
            return False
        return values.numel() > 0 and self.samples() > 0 and fallback.is_native(values.device)

    def _compressed_samples(self, values: Tensor, to_csr: bool) -> Pattern | None:
        """The samples as compressed lines, if the planner prefers that and it takes no sorting."""
        if not self.samples_are_lines:
            return None
        sizes = self.pattern.lines, values.numel(), self.matrix.k, self.matrix.c
        if not native._prefers_lines(*sizes, to_csr, values.is_cuda):
            return None
        pattern = self.pattern.compress()
        return pattern if pattern.compressed else None

    def _plain_to_dense(self, values: Tensor) -> Tensor:
        self._check()
        sums = values.new_zeros(self.samples() * self.matrix.k, dtype=plain.widest_dtype(values))
        for piece, keys, signs in self.pieces():
            terms = values[piece, None] * signs
            sums.index_add_(0, keys.flatten(), terms.flatten().to(sums))
        return sums.mul_(self.matrix.c**-0.5).to(self.dtype).view(self.shape())

    def _plain_to_csr(self, values: Tensor) -> Tensor:
        """Sorts the terms by their cell of the result, and adds those that share one."""
        self._check()
        height, width = self.shape()
        if height * width > _checks.MAX_INT64:
            raise ValueError(f"the result must have under 2**63 cells, but is {height} × {width}")
        _, keys, signs = zip(*self.pieces(), strict=True)
        distinct, slots = torch.cat(keys).flatten().unique(return_inverse=True)
        terms = values.to(plain.widest_dtype(values))[:, None] * torch.cat(signs)
        sums = terms.new_zeros(len(distinct)).index_add(0, slots, terms.flatten())
        first_key_of_rows = torch.arange(height + 1, device=slots.device) * width
        starts = torch.searchsorted(distinct, first_key_of_rows)
        fits_int32 = max(len(distinct), width) < 2**31
        index_dtype = self.pattern.minor.dtype if fits_int32 else torch.int64
        return csr_tensor(
            starts.to(index_dtype),
            (distinct % max(1, width)).to(index_dtype),
            (sums * self.matrix.c**-0.5).to(self.dtype),
            self.shape(),
        )


class _ProjectToDense(torch.autograd.Function):
    """Projects to a dense result. The gradient is computed only at the stored entries."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, job: _Job) -> Tensor:
        ctx.job = job
        job.matrix.save_for_backward(ctx, *job.pattern.to_save())
        return job.to_dense(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        matrix, indices = Matrix.saved_in(ctx)
        pattern = ctx.job.pattern.with_indices(*indices)
        job = ctx.job._replace(matrix=matrix, pattern=pattern)
        dtype = operators.result_dtype(gradient, True)
        sums = [
            (gradient.take(keys) * signs).sum(1, dtype=dtype) for _, keys, signs in job.pieces()
        ]
        return torch.cat(sums) * job.matrix.c**-0.5, None
