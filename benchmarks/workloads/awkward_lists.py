"""Lists of 300 gradients that the kernels cannot simply read one after the other."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.cases import TABLE_ENTRY_BYTES
from benchmarks.workloads.comparisons import Comparison, check, compare
from sjlt import SJLTProjection

# The parameters of 25 transformer blocks: 177 million in 300 tensors.
BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]
SHAPES = BLOCK * 25


def measure(
    name: str, grads: list[Tensor], k: int, target: str, c: int = 1, tables: bool = False
) -> Comparison:
    d = sum(each[0].numel() for each in grads)
    proj = SJLTProjection(d, k, c, seed=0)
    if tables:
        proj.rand_indices.random_(k)
    result = proj(grads).detach()
    whole = torch.cat([each.detach().flatten(1) for each in grads], 1)
    check(name, result, proj(whole), max(torch.finfo(result.dtype).eps, 1e-4))
    del whole
    moved = sum(each.nbytes for each in grads) + result.nbytes + tables * TABLE_ENTRY_BYTES * d * c
    return compare(name, f"{target} × floor", "cuda", {"sjlt": lambda: proj(grads)}, moved)


def awkward_lists(device: str) -> Iterator[Comparison]:
    grads = [torch.randn(4, *shape, dtype=torch.bfloat16, device=device) for shape in SHAPES]
    name = "300 tensors, batch 4, bfloat16"
    tracked = [each.detach().requires_grad_() for each in grads]
    yield measure(f"{name}, wanting a gradient, k = 262,144", tracked, 2**18, "1.5")
    swapped = [each.mT if each.dim() == 3 else each for each in grads]
    yield measure(f"{name}, transposed weights", swapped, 4096, "2.5")
    yield measure(f"{name}, under tables", grads, 4096, "1.5", tables=True)
    grads = [each.float() for each in grads]
    for c, target in ((1, "1.3"), (4, "1.8")):
        label = f"300 tensors, batch 4, float32, under tables, c = {c}"
        yield measure(label, grads, 4096, target, c, tables=True)
    dtypes = itertools.cycle(
        [torch.float32, torch.bfloat16, torch.float16, torch.float32, torch.bfloat16]
    )
    mixed = [each[:1].to(dtype) for each, dtype in zip(grads, dtypes, strict=False)]
    yield measure("300 tensors of mixed dtypes, batch 1, k = 1,048,576", mixed, 2**20, "3")
