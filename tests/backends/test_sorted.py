"""The CUDA kernels that sort the tables, on tables of every kind."""

import pytest
import torch
from reference import Matrix
from support import (
    check_and_poison,
    concatenated,
    each_plan,
    guarded,
    integers,
    make,
    needs_cuda,
    normal,
)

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
    [
        (8, 40_003, 1000, 1),
        (5, 40_003, 9001, 3),
        (2, 40_003, 70_001, 2),
        (67, 300, 20, 3),
        (37, 9001, 70_001, 2),
    ],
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


@pytest.mark.parametrize(("batch", "k", "c"), [(9, 50, 3), (3, 17_000, 1), (19, 4100, 2)])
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


def copying_plans(x, k, c, pieces=1):
    plans = each_plan((x, k, 1, c, 0, False, True), None, pieces)
    return (plan for plan in plans if plan.get("copied_samples"))


@pytest.mark.parametrize("d", [100_003, 1_100_003])
def test_samples_that_are_copied_in_several_turns(d):
    batch, k, c = 20_000_000 // d + 1, 70_001, 2
    proj, matrix = make("tables", d, k, c, "cuda")
    x = integers(batch, d, device="cuda")
    expected = matrix.project(x).to("cuda")
    turns = []
    for plan in copying_plans(x, k, c):
        turns.append(batch / plan["copied_samples"])
        check_and_poison(expected, proj(x), plan)
    assert max(turns) > 1


def test_one_plan_for_copied_pieces_with_gaps_and_overlaps(dtype):
    batch, d, k, c = 19, 60_000, 4100, 2
    proj, matrix = make("tables", d, k, c, "cuda")
    spans = [(40_000, 9000), (7, 5000), (6000, 5001), (9000, 8000), (17_000, 4500)]
    pieces = [integers(batch, width, dtype=dtype, device="cuda") for _, width in spans]
    whole = torch.zeros(batch, d, dtype=dtype, device="cuda")
    for piece, (start, width) in zip(pieces, spans, strict=True):
        whole[:, start : start + width] += piece
    expected = matrix.project(whole, parts=len(spans)).to("cuda")
    arguments = [start for start, _ in spans], k, c, 0, None, proj.rand_indices, proj.rand_signs
    results = [
        torch.ops.sjlt.project_list(pieces, *arguments)
        for _ in copying_plans(concatenated(pieces), k, c, len(spans))
    ]
    assert results
    for result in results:
        expected.check(result)


@pytest.mark.parametrize("k", [1000, 9001])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_nan_reaches_only_its_own_rows(k, layout):
    proj, _ = make("tables", 50_000, k, 3, "cuda")
    x = guarded(normal(5, 50_000, device="cuda"), layout)
    x[1, 777] = torch.nan
    own = [[1, row] for row in proj.rand_indices[777].unique().tolist()]
    for _ in each_plan((x, k, 1, 3, 0, False, True), set()):
        assert proj(x).isnan().nonzero().tolist() == own


@pytest.mark.parametrize("k", [512, 100_000])
def test_unseen_writes_reach_the_next_call_and_the_next_replay(k):
    d, c = 300_000, 2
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
