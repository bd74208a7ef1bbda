"""Products in float64 with rows of any floating-point type, without a whole copy of the rows."""

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.fallback import is_native
from sjlt._backend.torch_private import is_tracing, is_transforming

QUERIES_PER_CALL = 4  # of the kernel, which reads the rows once for each call
MAX_KERNEL_QUERIES = 16  # for more, it pays to convert the rows
# Rows are converted this many numbers at a time. A CPU's allocator can then reuse the memory. On a
# GPU it is more, as each time costs launches.
NUMBERS_AT_ONCE = 2**20
GPU_FACTOR = 32
MIN_ROWS_AT_ONCE = 32  # with fewer, a product is bound by memory


def numbers_at_once(device: torch.device) -> int:
    return NUMBERS_AT_ONCE * (1 if device.type == "cpu" else GPU_FACTOR)


def is_traced() -> bool:
    """Neither a compiled graph nor vmap can branch on values, or see a tensor's storage."""
    return torch.compiler.is_compiling() or is_transforming()


def suits_kernels(*tensors: Tensor) -> bool:
    """The kernels have no derivatives, and no tracer sees them."""
    if is_traced() or is_tracing():
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    are_plain = all(type(tensor) is Tensor and not tensor.is_neg() for tensor in tensors)
    return are_plain and not tensors[0].is_meta and is_native(tensors[0].device)


def products(queries: Tensor, rows: Tensor) -> Tensor:
    """queries @ rows.T, for queries in float64."""
    if _is_for_kernel(queries, rows):
        return _by_kernel(queries, rows)[0]
    if rows.dtype == torch.float64:
        return queries @ rows.T
    # Cut along the longer side, which leaves the parts in the better shape for a product.
    step = max(1, numbers_at_once(rows.device) // max(1, min(rows.shape)))
    if len(rows) >= rows.shape[1]:
        return side_by_side([queries @ part.double().T for part in rows.split(step)])
    pairs = zip(queries.split(step, 1), rows.split(step, 1), strict=True)
    return sum((left @ right.double().T for left, right in pairs), queries.new_zeros(()))


def products_and_norms(queries: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Also gives the rows' norms, which are not finite if a row holds a NaN or an infinity."""
    if _is_for_kernel(queries, rows):
        found, squares = _by_kernel(queries, rows)
        return found, squares.sqrt()
    # A part as large as the queries adds little memory, and saves reading them as often.
    step = max(
        MIN_ROWS_AT_ONCE,
        min(len(queries), 256),
        numbers_at_once(rows.device) // max(1, rows.shape[1]),
    )
    tiles = []
    norms = []
    for part in rows.split(step):
        values = part.double()
        tiles.append(queries @ values.T)
        norms.append(torch.linalg.vector_norm(values, dim=1))
    return side_by_side(tiles), torch.cat(norms)


def norms_of(rows: Tensor) -> Tensor:
    no_queries = rows.new_empty(0, rows.shape[1], dtype=torch.float64)
    return products_and_norms(no_queries, rows)[1]


def side_by_side(parts: list[Tensor]) -> Tensor:
    """It does not copy a single part, as `torch.cat` would."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def one_if_zero(norms: Tensor) -> Tensor:
    """Makes norms safe to divide by."""
    return norms + (norms == 0)


def _is_for_kernel(queries: Tensor, rows: Tensor) -> bool:
    return (
        suits_kernels(queries, rows) and len(queries) <= MAX_KERNEL_QUERIES and 1 in rows.stride()
    )


def _by_kernel(queries: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The products, and the rows' squared norms."""
    groups = queries.contiguous().split(QUERIES_PER_CALL)
    sums = [native._float_products(rows, group) for group in groups]
    found = sums[0][:-1] if len(sums) == 1 else torch.cat([each[:-1] for each in sums])
    return found, sums[0][-1]
