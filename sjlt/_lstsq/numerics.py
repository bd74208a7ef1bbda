"""Norms, scales and products of tall matrices, arranged to suit each device."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

EPS64 = torch.finfo(torch.float64).eps


def cached_elements() -> int:
    """How many float64 numbers the CPU's threads keep in their caches."""
    return 2**16 * torch.get_num_threads()


def column_norms(matrix: Tensor) -> Tensor:
    if matrix.is_cpu and matrix.shape[1] > 1 and matrix.numel() > cached_elements():
        # Sum blocks of rows, since vector_norm walks down each column and misses the cache.
        blocks = matrix.split(max(16, cached_elements() // matrix.shape[1]))
        block_sums = [block.square().sum(0) for block in blocks]
        return torch.stack(block_sums).sum(0).sqrt()
    norms: Tensor = vector_norm(matrix, dim=0)
    return norms


def power_of_two(sizes: Tensor) -> Tensor:
    """A power of two near each size, and 1 for 0. Scaling by it is exact."""
    return torch.exp2(torch.where(sizes > 0, sizes, 1).log2().floor())


def has_full_float32(device: torch.device) -> bool:
    """False if the program lets float32 products round their operands, as TF32 does."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # PyTorch 2.9 added these settings. Once they are used, the older function may raise.
    settings = getattr(backend, "matmul", None)
    precision = getattr(settings, "fp32_precision", None) or torch.get_float32_matmul_precision()
    return precision in ("none", "ieee", "highest")


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right, for tall matrices."""
    group_rows = max(2048, 8 * right.shape[1])
    groups = len(left) // group_rows
    if not left.is_cuda or groups < 4 or right.shape[1] <= 1:
        return left.T @ right
    # A small result has too few tiles to fill a GPU, so multiply groups of rows as a batch.
    end = groups * group_rows
    left_groups = left[:end].unflatten(0, (groups, group_rows))
    right_groups = right[:end].unflatten(0, (groups, group_rows))
    total: Tensor = (left_groups.mT @ right_groups).sum(0)
    if end < len(left):
        total.addmm_(left[end:].T, right[end:])
    return total
