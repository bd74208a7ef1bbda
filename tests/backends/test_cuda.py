"""What only a GPU can show: streams, graphs, memory and sizes past 32 bits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import integers, make, needs_cuda, normal

import sjlt
from sjlt import SJLTProjection

pytestmark = needs_cuda


def needs_memory(gigabytes):
    enough = torch.cuda.is_available() and torch.cuda.mem_get_info()[1] > gigabytes * 1e9
    return pytest.mark.skipif(not enough, reason=f"needs {gigabytes} GB of GPU memory")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_side_stream_without_synchronisation(form):
    proj, matrix = make(form, 500_000, 100, 3, "cuda")
    source = normal(2, 500_000, device="cuda")
    proj(source)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # work on another stream would run ahead of its input
            x = source * 2
            y = proj(x)
            back = proj.transpose(y)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    matrix.project(x).check(y)
    matrix.transpose(y).check(back)


def test_graph_capture_and_replay(form):
    proj, _ = make(form, 500_000, 100, 3, "cuda")
    x = torch.zeros(2, 500_000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = proj(x)
        back = proj.transpose(y)
    for seed in (1, 2):
        other, matrix = make(form, 500_000, 100, 3, "cuda", seed)
        proj.load_state_dict(other.state_dict())
        x.normal_()
        graph.replay()
        matrix.project(x).check(y)
        matrix.transpose(y).check(back)


CAPTURE_IN_A_NEW_PROCESS = """
import torch, sjlt
x = torch.randint(-2, 3, (2**18, 256), device="cuda").bfloat16()
plans = sjlt._C._plans(x, 64, 1, 4, 0, False, False, sjlt._C._gpu_limits(), 1)
kernels = [plan["kernel"] for plan in plans]
if "dense" in kernels:
    sjlt._C._force_plan(kernels.index("dense"))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = sjlt.project(x, 64, 4, seed=0)
graph.replay()
assert torch.equal(y, sjlt.project(x, 64, 4, seed=0))
"""


def test_a_capture_before_any_use_of_cublas():
    """A new thread would not do, as it may get the handle of one that has ended."""
    subprocess.run([sys.executable, "-c", CAPTURE_IN_A_NEW_PROCESS], check=True)


def test_chained_calls_wait_for_each_other(form):
    proj, _ = make(form, 2_000_000, 4096, 1, "cuda")

    def chain(between):
        y = integers(4, 4096, dtype=torch.float64, device="cuda")
        for _ in range(4):
            x = proj.transpose(y)
            between()
            y = proj(x)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    torch.manual_seed(0)
    assert chain(lambda: None).equal(expected)


def test_threads_with_streams_of_their_own(form):
    cases = [make(form, 100_000, 1000 * n, n, "cuda") for n in range(1, 5)]
    x = normal(16, 100_000, device="cuda")
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [case[0](x) for _ in range(50)][-1].cpu()

    with ThreadPoolExecutor(4) as pool:
        for (_, matrix), y in zip(cases, pool.map(work, cases), strict=True):
            matrix.project(x).check(y)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_another_gpu(form):
    proj, matrix = make(form, 100_000, 100, 3, "cuda:1")
    x = normal(2, 100_000, device="cuda:1")
    matrix.project(x).check(proj(x))
    assert torch.cuda.current_device() == 0


def test_out_of_memory_is_pytorchs_own_and_passes():
    y = torch.ones(1, 8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        sjlt.transpose(y, 2**40, seed=0)
    assert sjlt.transpose(y, 16, seed=0).abs().sum() == 16


@pytest.mark.parametrize("shape", [(1, 2**27, 4096, 1), (64, 2**21, 65536, 4)], ids=str)
@pytest.mark.parametrize("view", ["x", "x[:, 1:]", "x.T"])
def test_memory_stays_within_the_bounds(shape, view):
    batch, d, k, c = shape
    x = {
        "x": lambda: torch.ones(batch, d, device="cuda"),
        "x[:, 1:]": lambda: torch.ones(batch, d + 1, device="cuda")[:, 1:],
        "x.T": lambda: torch.ones(d, batch, device="cuda").T,
    }[view]()
    before = torch.cuda.memory_allocated()
    proj = SJLTProjection(d, k, c)
    assert torch.cuda.memory_allocated() - before < 1000
    torch.cuda.reset_peak_memory_stats()
    y = proj(x)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes <= 34e6


@needs_memory(40)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("d", "k", "c"), [(2**21 + 1, 4096, 4), (2**21 + 1, 2**21, 1)])
def test_more_than_2_to_the_31_elements(form, dim, d, k, c):
    proj = SJLTProjection(d, k, c)
    if form == "tables":
        proj.rand_indices.random_(k)
    shape = (1032, d) if dim else (d, 1032)
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").random_(-2, 3)
    y = proj(x, dim)
    assert y.narrow(1 - dim, -1, 1).equal(proj(x.narrow(1 - dim, -1, 1).clone(), dim))
    del x
    last = proj.transpose(y.narrow(1 - dim, -1, 1).clone(), dim)
    assert proj.transpose(y, dim).narrow(1 - dim, -1, 1).equal(last)


@needs_memory(40)
def test_one_sample_and_tables_with_more_than_2_to_the_31_entries():
    d = 2**31 + 12345
    proj = SJLTProjection(d, 5000, seed=3)
    x = torch.zeros(1, d, dtype=torch.bfloat16, device="cuda")
    tail = x[:, -20_000:].random_(-2, 3)
    y = sjlt.project(tail, 5000, seed=3, offset=d - 20_000)
    back = sjlt.transpose(y, 20_000, seed=3, offset=d - 20_000)
    for _ in ("seeded", "tables"):
        assert proj(x).equal(y)
        assert proj.transpose(y)[:, -20_000:].equal(back)
        assert proj.rand_indices.shape == (d, 1)


@needs_memory(40)
def test_more_than_2_to_the_31_elements_in_a_list_a_factor_or_an_operand():
    x = torch.empty(1032, 2**21 + 8, dtype=torch.bfloat16, device="cuda").random_(-2, 3)
    last = x[-1:].clone()
    grass = sjlt.GraSSProjection(x.shape[1], 64)
    factgrass = sjlt.FactGraSSProjection(x.shape[1], x.shape[1], 64)
    for call in [
        lambda x: sjlt.project(x.split(2**19, 1), 4096, seed=0),
        lambda x: grass(x.split(2**19, 1)),
        lambda x: factgrass(x, x),
    ]:
        assert call(x)[-1:].equal(call(last))
    diagonal = torch.eye(1032, device="cuda").to_sparse_csr()
    squares = sjlt.sampled_matmul(diagonal, x, x.T).values()
    assert squares[-1] == last.float().square().sum().bfloat16()


@needs_memory(40)
def test_more_than_2_to_the_31_sparse_entries_and_results():
    rows, width = 2**19 + 1, 4096
    starts = torch.arange(rows + 1, device="cuda") * width
    columns = torch.arange(width, device="cuda").repeat(rows)
    values = torch.empty(rows * width, dtype=torch.bfloat16, device="cuda").random_(-2, 3)
    y = sjlt.project(torch.sparse_csr_tensor(starts, columns, values, (rows, width)), width, seed=0)
    assert y[-1].equal(sjlt.project(values[-width:], width, seed=0))


def test_out_of_memory_with_sparse_input():
    x = torch.eye(1000, device="cuda").to_sparse_csr()
    with pytest.raises(torch.OutOfMemoryError):
        sjlt.project(x, 2**30, seed=0)
    assert sjlt.project(x, 8, seed=0).abs().sum() == 1000
