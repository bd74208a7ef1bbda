"""The CUDA kernels that sort the tables, on tables of every kind."""

import pytest
import torch
from reference import Matrix
from support import check_and_poison, concatenated, each_plan, integers, make, needs_cuda, normal

from sjlt import SJLTProjection

pytestmark = [needs_cuda, pytest.mark.usefixtures("deterministic")]


def tables(kind, d, k, c):
    indices = torch.randint(k, (d, c))
    signs = torch.randint(2, (d, c), dtype=torch.int8) * 2 - 1
    if kind == "one row":
        indices.fill_(k - 1)
    elif kind == "labels":
        indices %= 10
    elif kind == "sorted":
        indices = indices.flatten().sort().values.view(d, c)
    elif kind == "skewed":
        indices = (torch.rand(d, c) ** 8 * k).long()
    elif kind == "other signs":
        signs[::1000] = torch.randint(-128, 128, signs[::1000].shape)
    return indices, signs


@pytest.mark.parametrize("kind", ["one row", "labels", "sorted", "skewed", "other signs"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("batch", "d", "k", "c"),
    [(8, 40_003, 1000, 1), (5, 40_003, 9001, 3), (2, 40_003, 70_001, 2), (67, 300, 20, 3)],
)
def test_one_plan_of_each_kind(dtype, kind, dim, batch, d, k, c):
    indices, signs = tables(kind, d, k, c)
    x = integers(*((batch, d) if dim else (d, batch)), dtype=dtype, device="cuda")
    if dtype == torch.float16:
        x /= 64  # or long rows overflow
    expected = Matrix(indices, signs, k).project(x, dim).to("cuda")
    arguments = x, k, dim, indices.cuda(), signs.cuda(), 0, False
    for plan in each_plan((x, k, dim, c, 0, False, True), set()):
        assert plan["kernel"].startswith(("sorted", "small"))
        check_and_poison(expected, torch.ops.sjlt.project_tables(*arguments), plan)


@pytest.mark.parametrize(("k", "dim"), [(4096, 1), (4096, 0), (100_000, 1)])
def test_several_rounds_repeat_bit_for_bit(k, dim):
    d, c = 9_000_001, 4
    proj, matrix = make("tables", d, k, c, "cuda")
    x = normal(*((4, d) if dim else (d, 4)), device="cuda")
    expected = matrix.project(x, dim).to("cuda")
    for plan in each_plan((x, k, dim, c, 0, False, True), set()):
        assert plan["columns_per_round"] < d
        y = proj(x, dim)
        assert proj(x, dim).equal(y), plan
        check_and_poison(expected, y, plan)


@pytest.mark.parametrize(("batch", "k", "c"), [(9, 50, 3), (3, 17_000, 1)])
def test_one_plan_of_each_kind_for_a_list(dtype, batch, k, c):
    torch.use_deterministic_algorithms(False)  # so that the scatter is among them
    # Few are thin, or they would be joined.
    sizes = [3, 8001, 11, 800, 1, 40_003, 1002] + [k + 513] * 70
    grads = [integers(batch, size, dtype=dtype, device="cuda") for size in sizes]
    whole = concatenated(grads)
    proj, matrix = make("tables", sum(sizes), k, c, "cuda")
    expected = matrix.project(whole).to("cuda")
    for plan in each_plan((whole, k, 1, c, 0, False, True), set(), len(sizes)):
        check_and_poison(expected, proj(grads), plan)


def test_a_nan_reaches_only_its_own_rows():
    proj, _ = make("tables", 50_000, 1000, 3, "cuda")
    x = normal(4, 50_000, device="cuda")
    x[1, 777] = torch.nan
    own = [[1, row] for row in proj.rand_indices[777].unique().tolist()]
    for _ in each_plan((x, 1000, 1, 3, 0, False, True), set()):
        assert proj(x).isnan().nonzero().tolist() == own


def test_unseen_writes_reach_the_next_call_and_the_next_replay():
    d, k, c = 300_000, 512, 2
    proj = SJLTProjection.from_tables(*(each.cuda() for each in tables("random", d, k, c)), k)
    x = integers(16, d, device="cuda")
    proj(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = proj(x)
    for kind in ("labels", "random"):
        indices, signs = tables(kind, d, k, c)
        proj.rand_indices.data.copy_(indices)
        proj.rand_signs.data.copy_(signs)
        graph.replay()
        for y in (replayed, proj(x)):
            Matrix(indices, signs, k).project(x).check(y)


def test_the_scatter_serves_where_sorting_finds_no_memory():
    d = 2**24
    proj, matrix = make("tables", d, 4096, 4, "cuda")
    x = integers(1, d, device="cuda").expand(64, d)
    torch.use_deterministic_algorithms(False)
    proj(x)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 36e6
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        y = proj(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    matrix.project(x[:1]).check(y[-1:])
