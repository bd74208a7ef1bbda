"""Inputs and modules that many tests share."""

import pytest
import torch
from reference import Matrix

from sjlt import SJLTProjection

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make(form, d, k, c, device, seed=7):
    """A module and its oracle. The tables are independent draws, so rows repeat in a column."""
    if form == "seeded":
        return SJLTProjection(d, k, c, device=device, seed=seed), Matrix.seeded(d, k, c, seed)
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(k, (d, c), generator=generator)
    signs = torch.randint(2, (d, c), generator=generator, dtype=torch.int8) * 2 - 1
    module = SJLTProjection.from_tables(indices.to(device), signs.to(device), k)
    return module, Matrix(indices, signs, k)


def normal(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Nonzero values whose sums are exact, so that one misplaced term shows."""
    return (torch.randint(-2, 2, shape) * 2 + 1).to(device, dtype)


def guarded(tensor, layout):
    """The values of a matrix in another layout, with NaN in the memory around them."""
    rows, width = tensor.shape

    def space(*shape):
        return tensor.new_full(shape, torch.nan)

    view = {
        "contiguous": lambda: space(rows, width),
        "unaligned": lambda: space(rows, width + 3)[:, 1:-2],
        "strided": lambda: space(rows, 2 * width)[:, ::2],
        "transposed": lambda: space(width, rows).T,
        "transposed_unaligned": lambda: space(width, rows + 1)[:, 1:].T,
    }[layout]()
    return view.copy_(tensor)


LAYOUTS = ["contiguous", "unaligned", "strided", "transposed", "transposed_unaligned"]
