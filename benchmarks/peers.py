"""Other ways to apply a random projection in PyTorch. Their set-up is not timed."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.cases import Case
from sjlt import SJLTProjection

Call = Callable[[Tensor], Tensor]

# A peer is left out of a case that would take it more memory than this.
MAX_PEER_BYTES = {"cuda": 24e9, "cpu": 4e9}
# With more 16-bit terms in each sum, one call of scatter_add_ can take many seconds.
MAX_SCATTERED_TERMS = 2**17


def fits(proj: SJLTProjection, size: float) -> bool:
    return size <= MAX_PEER_BYTES[proj.device.type]


def scatter_add(case: Case, proj: SJLTProjection) -> Call | None:
    if case.transposed or case.layout == "permuted" or not fits(proj, 32 * case.d * case.c):
        return None
    if case.element_bytes == 2 and case.d * case.c > MAX_SCATTERED_TERMS * case.k:
        return None
    dtype = getattr(torch, case.dtype)
    if case.tables:
        indices, signs = proj.rand_indices, proj.rand_signs
    else:
        indices, signs = torch.ops.sjlt.tables(proj.sizes_and_seed, case.d, case.k, case.c)
    indices = indices.T.contiguous()
    values = signs.T.contiguous().to(dtype) * proj.normalization_factor

    def call(x: Tensor) -> Tensor:
        x = x.movedim(case.dim, 1)
        y = x.new_zeros(case.batch, case.k)
        for rows, factors in zip(indices, values, strict=True):
            y.scatter_add_(1, rows.expand_as(x), x * factors)
        return y

    return call


def sparse(case: Case, proj: SJLTProjection) -> Call | None:
    """A CSR product: cuSPARSE on a GPU. It gets the input as (d, batch), its best layout."""
    if case.element_bytes == 2 or not fits(proj, 128 * case.d * case.c):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        matrix = proj.to_sparse(getattr(torch, case.dtype))
        matrix = (matrix.t() if case.transposed else matrix).to_sparse_csr()
        indices = matrix.crow_indices().int(), matrix.col_indices().int()
        matrix = torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape)
    # The values are random, so reading their memory in the other layout times the same work.
    return lambda x: matrix @ x.as_strided((matrix.shape[1], case.batch), (case.batch, 1))


def dense(case: Case, proj: SJLTProjection) -> Call | None:
    """A Gaussian matrix, which has to be stored."""
    if not fits(proj, case.d * case.k * case.element_bytes):
        return None
    matrix = torch.randn(case.d, case.k, dtype=getattr(torch, case.dtype), device=proj.device)
    matrix = matrix.T if case.transposed else matrix
    return lambda x: (x.T if case.dim == 0 else x) @ matrix


PEERS = {"scatter_add_": scatter_add, "torch.sparse": sparse, "dense": dense}
