"""Inputs and modules that many tests share."""

import pytest
import torch
from reference import Matrix
from torch.profiler import ProfilerActivity, profile

from sjlt import _C, SJLTProjection

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


# Multiprocessors, threads and shared memory for each, shared memory for a block, MHz and GB/s.
GPUS = {
    "T4": (40, 1024, 65536, 65536, 1590, 320),
    "A100": (108, 2048, 167936, 166912, 1410, 1555),
    "RTX 4090": (128, 1536, 102400, 101376, 2520, 1008),
    "H100": (132, 2048, 233472, 232448, 1980, 3352),
}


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


def concatenated(tensors):
    return torch.cat([tensor[..., None].flatten(1) for tensor in tensors], 1)


def sparse_matrix(kind, rows, columns, values, shape, device, index_dtype=torch.int64):
    """Keeps repeats, and the order within a line. Also gives the dense form, if that is small."""
    dense = None
    if shape[0] * shape[1] < 2**26:
        dense = torch.zeros(shape, dtype=torch.float64)
        dense.index_put_((rows, columns), values.double(), accumulate=True)
        dense = dense if values.dtype == torch.float64 else dense.float()
    if kind in ("coo", "coalesced"):
        x = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape)
        return (x if kind == "coo" else x.coalesce()).to(device), dense
    lines, places, count = (rows, columns, shape[0]) if kind == "csr" else (columns, rows, shape[1])
    lines, order = lines.sort(stable=True)
    starts = torch.searchsorted(lines, torch.arange(count + 1))
    indices = (each.to(device, index_dtype) for each in (starts, places[order]))
    layout = getattr(torch, f"sparse_{kind}")
    return torch.sparse_compressed_tensor(
        *indices, values[order].to(device), shape, layout=layout
    ), dense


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


def kind_of(plan):
    counts = [
        plan.get(key, 0) > 1 for key in ("splits", "windows", "teams", "replicas", "copied_samples")
    ]
    return *(
        plan.get(key)
        for key in (
            "kernel",
            "is_ragged",
            "merges",
            "interleaved",
            "samples",
            "items",
            "packed",
            "stages",
        )
    ), *counts


def each_plan(call, seen, pieces=1):
    """Forces each candidate in turn. Given a set, it skips the kinds of plan that are in it."""
    try:
        for index, plan in enumerate(_C._plans(*call, _C._gpu_limits(), pieces)):
            kind = kind_of(plan), *call[-2:]
            if seen is None or kind not in seen:
                _C._force_plan(index)
                yield plan
            if seen is not None:
                seen.add(kind)
    finally:
        _C._force_plan(-1)


def check_and_poison(expected, result, plan):
    expected.check(result, plan)
    # The next plan gets this memory back, and must not pass by leaving it alone.
    result.fill_(torch.nan)


def peak_bytes(call, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())
