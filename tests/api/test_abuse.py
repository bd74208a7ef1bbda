"""Long runs, concurrency and huge sizes, on every kind of call."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import integers, needs_cuda
from torch.utils.data import DataLoader

import sjlt


def calls_on(x):
    """Functions of what the (8, n) matrix x holds now. Integers make their results exact."""
    d, device = x.shape[1], x.device
    proj, tables = (sjlt.SJLTProjection(d, 16, 4, device=device, seed=0) for _ in range(2))
    tables.rand_indices.random_(16)
    grass = sjlt.GraSSProjection(d, 4, device=device, seed=0)
    factgrass = sjlt.FactGraSSProjection(d, d, 16, device=device, seed=0)
    full, pattern = torch.ones_like(x).to_sparse_csr(), torch.eye(8, device=device).to_sparse_csr()
    csr = torch.sparse_csr_tensor(full.crow_indices(), full.col_indices(), x.view(-1), x.shape)
    return {
        "dense": lambda: proj(x),
        "transpose": lambda: proj.transpose(x[:, :16]),
        "tables": lambda: tables(x),
        "list": lambda: proj(x.split(8, 1)),
        "GraSS": lambda: grass(x.split(8, 1)),
        "FactGraSS": lambda: factgrass(x[None], x[None]),
        "CSR": lambda: proj(csr),
        "CSC": lambda: proj(csr.t(), 0),
        "scatter": lambda: sjlt.project(csr, 4, seed=0, dim=0),
        "sampled": lambda: sjlt.sampled_matmul(pattern, x, x.T).values(),
    }


KINDS = list(calls_on(torch.ones(8, 16)))


def memory_in_use(device):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident, torch.cuda.memory_allocated() if device.type == "cuda" else 0


def test_100_000_calls_grow_no_memory(device):
    x = integers(8, 24, device=device)
    wide = integers(2, 6000, device=device).requires_grad_()
    calls = list(calls_on(x).values())

    def run(count):
        for number in range(count // (len(calls) + 1)):
            for call in calls:
                call()
            # More shapes than the planner remembers, and a graph that is never used.
            sjlt.project(wide[:, : 1 + number % 6000], 8, seed=number, offset=number)

    run(25_000)
    resident, allocated = memory_in_use(device)
    run(100_001 + len(calls))
    resident_after, allocated_after = memory_in_use(device)
    assert allocated_after == allocated
    assert resident_after - resident < 2e6  # 20 bytes for each call


def test_threads_at_once(device):
    inputs = [integers(8, 2000 * n, device=device) for n in range(1, 5)]
    calls = [calls_on(x) for x in inputs]
    expected = [{kind: call().cpu() for kind, call in each.items()} for each in calls]

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return all(
                call().cpu().equal(expected[number % 4][kind])
                for _ in range(5)
                for kind, call in calls[number % 4].items()
            )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_workers():
    calls = calls_on(integers(8, 40_000))
    expected = [call() for call in calls.values()]  # starts the threads that a fork leaves behind
    loader = DataLoader(
        KINDS,
        batch_size=None,
        collate_fn=lambda kind: calls[kind](),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_side_stream_and_a_graph(kind):
    x = integers(8, 4000, device="cuda")
    call = calls_on(x)[kind]
    expected = call()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # work on another stream would run ahead of its input
        x.mul_(2)
        doubled = call()
    stream.synchronize()
    factor = 4 if kind in ("FactGraSS", "sampled") else 2
    assert doubled.equal(factor * expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = call()
    x.div_(2)
    graph.replay()
    assert replayed.equal(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sjlt.SJLTProjection(2**63, 8), "original_dim must be at most"),
        (lambda x: sjlt.project(x, 2**31, seed=0), "proj_dim must be at most 2147483647"),
        (
            lambda x: sjlt.project([x.T.expand(3, -1, -1)], 2**31, seed=0),
            "proj_dim must be at most",
        ),
        (lambda x: sjlt.project([x, x], 8, seed=0, offset=2**63 - 2**41 + 1), r"below 2\*\*63"),
        (
            lambda x: sjlt.project(x[:, :2].to_sparse(), 8, seed=0, offset=2**63 - 1),
            r"below 2\*\*63",
        ),
        (lambda x: sjlt.transpose(x, 8, seed=0), "proj_dim must be at most"),
        (lambda x: sjlt.transpose(x[:, :8], 2**63, seed=0), "original_dim must be at most"),
        (lambda x: sjlt.GraSSProjection(2**40, 8, mask=2**31), "the size of mask must be at most"),
        (lambda x: sjlt.GraSSProjection(2**40, 2**30), "the size of mask must be at most"),
        (lambda x: sjlt.FactGraSSProjection(2**40, 2**40, 2**31), "proj_dim must be at most"),
    ],
    ids=range(10),
)
def test_sizes_past_the_limits_are_refused_before_any_allocation(device, call, message):
    # Any copy of this would take terabytes.
    x = torch.ones((), device=device).expand(2, 2**40)
    with pytest.raises(ValueError, match=message):
        call(x)
