"""The CUDA planner: its limits on any machine, and each of its candidates where there is a GPU."""

import os
import re
import subprocess
import sys
from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Matrix
from support import DTYPES, GPUS, check_and_poison, each_plan, guarded, integers, make, needs_cuda

import sjlt
from sjlt import _C, SJLTProjection


def powers(most):
    return st.integers(0, most).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))


@given(
    gpu=st.sampled_from(list(GPUS.values())),
    batch=powers(17),
    d=powers(34),
    k=powers(30),
    c=powers(7),
    element=st.sampled_from(DTYPES),
    dim=st.sampled_from([0, 1]),
    transposed=st.booleans(),
    tables=st.booleans(),
)
def test_plans_respect_the_limits(gpu, batch, d, k, c, element, dim, transposed, tables):
    batch = min(batch, 2**36 // max(d, k))
    size, width = (d, k) if transposed else (k, d)
    x = torch.empty((batch, width) if dim else (width, batch), dtype=element, device="meta")
    plans = _C._plans(x, size, dim, min(c, k), 12345, transposed, tables, gpu, 1)
    assert plans
    for plan in plans:
        assert 1 <= plan["blocks"] < 2**31
        assert plan["threads"] in range(32, 1025, 32)
        assert plan["shared_bytes"] <= gpu[3]
        sorted_bytes = plan["scratch_bytes"] - plan.get("partial_bytes", plan["scratch_bytes"])
        copied_bytes = plan.get("copied_samples", 0) * plan.get("columns_per_round", 0) * x.itemsize
        assert copied_bytes <= 32e6
        assert sorted_bytes - copied_bytes <= 2**26 + 256 + 4 * k * (k > 2**20)
        assert plan["scratch_bytes"] - sorted_bytes <= max(32e6, (8 * batch * k + 128) * tables)
        assert 0 < plan["cost"] < float("inf")


def test_the_largest_c_has_a_valid_plan():
    assert cheapest(1, 1, 2**31 - 1, 2**31 - 1)["blocks"] == 2**24


def cheapest(batch, d, k, c):
    plans = _C._plans(
        torch.empty(batch, d, device="meta"), k, 1, c, 0, False, False, GPUS["H100"], 1
    )
    return min(plans, key=lambda plan: plan["cost"])


@pytest.mark.parametrize("shape", [(100, 1024, 128, 4), (4, 16384, 4096, 1)], ids=str)
def test_small_calls_take_one_launch(shape):
    assert cheapest(*shape)["splits"] == 1


def test_one_long_sample_fills_the_gpu():
    assert cheapest(1, 2**30, 4096, 1)["blocks"] >= 128


@pytest.mark.parametrize(
    ("entries", "k", "to_csr", "on_cuda", "expected"),
    [
        (10**7, 4096, False, True, True),
        (10**7, 2**20, False, True, False),  # each line would be hashed 128 times
        (10**7, 2**20, False, False, True),
        (10**7, 4096, True, True, True),
        (1000, 4096, True, False, False),  # 4096 sums for each term
        (10**7, 2**20, True, False, False),
    ],
)
def test_when_sparse_input_goes_line_by_line(entries, k, to_csr, on_cuda, expected):
    assert _C._prefers_lines(1000, entries, k, 1, to_csr, on_cuda) == expected


SHAPES = [  # batch, d, k, c, offset
    (9, 40_001, 256, 1, 0),
    (16, 30_000, 50, 3, 12_345),
    (1, 200_003, 4096, 4, 2**40 + 5),
    (8, 9_001, 17, 17, 3),
    (5, 150_001, 40_001, 2, 77_777),
    (40, 70_000, 5_003, 5, 0),
    (3, 3, 9_000, 1, 8_999),
    (3, 100_003, 2_051, 4, 2**62 + 1),
    (301, 5_000, 70, 3, 11),
    (131, 777, 301, 5, 1_000),
    (2, 300_001, 70_001, 3, 1),
    (1100, 4096, 64, 3, 5),
    (1, 300_007, 31, 4, 2**40 + 3),
    (2, 100_001, 64, 3, 700),
    (13, 20_011, 512, 4, 0),
    (37, 9_001, 130, 4, 33),
    (70, 20_001, 9_000, 2, 0),
]
LAYOUTS = [("contiguous", 1), ("unaligned", 1), ("transposed", 1), ("transposed", 0)]


def operands(batch, d, k, dtype, layout, dim):
    pair = [guarded(integers(batch, n, dtype=dtype, device="cuda"), layout) for n in (d, k)]
    return pair if dim else [each.T for each in pair]


def calls_and_oracle(form, d, k, c, offset):
    """Only a seed takes the offset."""
    if form == "tables":
        proj, matrix = make(form, d, k, c, "cuda")
        return proj, proj.transpose, matrix
    project = partial(sjlt.project, proj_dim=k, c=c, seed=5, offset=offset)
    transpose = partial(sjlt.transpose, original_dim=d, c=c, seed=5, offset=offset)
    return project, transpose, Matrix.seeded(d, k, c, 5, offset)


def check_plans(form, dtype, shape, layout, dim, seen=None):
    batch, d, k, c, offset = shape
    offset = offset if form == "seeded" else 0
    project, transpose, matrix = calls_and_oracle(form, d, k, c, offset)
    x, y = operands(batch, d, k, dtype, layout, dim)
    expected = matrix.project(x, dim).to("cuda")
    for plan in each_plan((x, k, dim, c, offset, False, form == "tables"), seen):
        check_and_poison(expected, project(x, dim=dim), plan)
    expected = matrix.transpose(y, dim).to("cuda")
    for plan in each_plan((y, d, dim, c, offset, True, form == "tables"), seen):
        check_and_poison(expected, transpose(y, dim=dim), plan)


@needs_cuda
@pytest.mark.parametrize(("layout", "dim"), LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_plan(form, dtype, shape, layout, dim):
    check_plans(form, dtype, shape, layout, dim)


@needs_cuda
def test_one_plan_of_each_kind(form, dtype):
    """Small enough to run under compute-sanitizer."""
    seen = set()
    for shape in [
        (9, 3001, 50, 3, 123),
        (9, 9001, 600, 1, 0),
        (70, 333, 45, 5, 9),
        (5, 70_001, 17_000, 1, 77),
    ]:
        check_plans(form, dtype, shape, "contiguous", 1, seen)
    for shape in [(24, 9001, 1100, 4, 5), (3, 20_001, 1100, 3, 5), (3, 9001, 600, 1, 7)]:
        check_plans(form, dtype, shape, "transposed", 0, seen)
    check_plans(form, dtype, (11, 901, 100, 2, 0), "transposed", 0, set())
    check_plans(form, dtype, (1, 9001, 31, 4, 3), "unaligned", 1, seen)
    for layout, dim in [("unaligned", 1), ("transposed", 0)]:
        check_plans(form, dtype, (19, 5001, 4100, 2, 0), layout, dim, seen)
    assert SJLTProjection(1001, 50, 3).to_dense().count_nonzero() == 3003


@needs_cuda
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1, 10_000_000, 300_001, 3, 2**33), 1),  # the signs of more tiles than one round holds
        ((3, 4_000_000, 100_001, 3, 5), 0),
        ((37, 300_001, 300_001, 2, 0), 1),  # more samples than one round holds
        ((37, 300_001, 300_001, 2, 0), 0),
    ],
    ids=str,
)
def test_transposes_of_several_rounds(shape, dim):
    batch, d, k, c, offset = shape
    y = integers(*((batch, k) if dim else (k, batch)), device="cuda")
    expected = Matrix.seeded(d, k, c, 5, offset).transpose(y, dim).to("cuda")
    for plan in each_plan((y, d, dim, c, offset, True, False), set()):
        check_and_poison(expected, sjlt.transpose(y, d, c, seed=5, offset=offset, dim=dim), plan)


@needs_cuda
@pytest.mark.parametrize("element", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "k", "c"), [(1, 31, 4), (1, 1259, 4), (3, 130, 3)])
def test_pairs_keep_a_nan_to_its_own_outputs(element, batch, k, c):
    """Its neighbour in a word, and the zeros of a seam, must stay as they are."""
    d = 20_001
    project, transpose, matrix = calls_and_oracle("seeded", d, k, c, 9)
    for transposed, width, size in [(False, d, k), (True, k, d)]:
        call, reference = (transpose, matrix.transpose) if transposed else (project, matrix.project)
        x = integers(width, batch, dtype=element, device="cuda")
        x[0, 0], x[k // c - 10, 0], x[-1, -1] = torch.inf, torch.nan, -torch.inf
        expected = reference(x, 0).value.to(element)
        seen = set()
        for _ in each_plan((x, size, 0, c, 9, transposed, False), seen):
            torch.testing.assert_close(call(x, dim=0).cpu(), expected, equal_nan=True)
        assert any("paired" in kind for kind, *_ in seen)


def test_slow_float64_keeps_a_dense_product_from_being_chosen():
    x = torch.empty(2**18, 256, dtype=torch.float64, device="meta")

    def chosen(slowdown):
        plans = _C._plans(x, 32, 1, 8, 0, False, False, GPUS["H100"], 1, slowdown)
        return min(plans, key=lambda plan: plan["cost"])["kernel"]

    assert chosen(2) == "dense"
    assert chosen(64) != "dense"


def on_the_tensor_cores(call, x, size, dim, *rest):
    plans = each_plan((x, size, dim, *rest), None)
    if not (results := [call(x, dim=dim) for plan in plans if plan["kernel"] == "dense"]):
        pytest.skip("this GPU has no such plan")
    return results[0]


@needs_cuda
@pytest.mark.parametrize(
    ("element", "transposed"),
    list(product([torch.bfloat16, torch.float16, torch.float64], [False, True])),
    ids=str,
)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("batch", "d", "k", "c"),
    [
        (20_008, 264, 40, 3),
        (20_008, 2048, 8, 2),
        (20_002, 262, 22, 3),
        (1002, 8190, 20, 2),
        (20_001, 263, 16, 3),
    ],
)
def test_one_plan_on_the_tensor_cores(form, element, dim, transposed, batch, d, k, c):
    """A NaN or an infinity must reach only its own outputs, and a sum is rounded once."""
    x = torch.randn(batch + 3 * dim, k if transposed else d, device="cuda").to(element)
    x[5, 3], x[6, 0], x[-1, -1], x[-1, -2] = torch.nan, torch.inf, torch.inf, -torch.inf
    project, transpose, matrix = calls_and_oracle(form, d, k, c, 77)
    call, reference = (transpose, matrix.transpose) if transposed else (project, matrix.project)
    laid_out, size = x.movedim(1, dim).contiguous(), d if transposed else k
    job = laid_out, size, dim, c, 77, transposed, form == "tables"
    result, again = (on_the_tensor_cores(call, *job) for _ in range(2))
    assert result.view(torch.int16).equal(again.view(torch.int16))
    result = result.movedim(dim, 1)
    reference(x[7:1000]).check(result[7:1000])
    expected = reference(x[[5, 6, -1]]).value.to(element)
    torch.testing.assert_close(result[[5, 6, -1]].cpu(), expected, equal_nan=True)


@needs_cuda
@pytest.mark.parametrize("transposed", [False, True])
def test_one_plan_on_the_tensor_cores_with_sums_of_signs_that_16_bits_cannot_hold(transposed):
    proj, _ = make("tables", 64, 16, 3, "cuda")
    proj.rand_indices[9], proj.rand_signs.data[9] = 2, 127
    matrix = Matrix(proj.rand_indices.cpu(), proj.rand_signs.cpu(), 16)
    x = integers(20_000, 16 if transposed else 64, dtype=torch.bfloat16, device="cuda")
    call, reference = (proj.transpose, matrix.transpose) if transposed else (proj, matrix.project)
    result = on_the_tensor_cores(call, x, 64 if transposed else 16, 1, 3, 0, transposed, True)
    reference(x).check(result)


@needs_cuda
def test_sums_stay_in_float32_when_matmuls_may_use_float16(form, monkeypatch):
    if not hasattr(torch._C, "_get_cublas_allow_fp16_accumulation"):
        pytest.skip("this PyTorch has no such setting")
    proj, matrix = make(form, 1536, 64, 8, "cuda")
    x = torch.randn(100_000, 1536, device="cuda", dtype=torch.float16)
    proj(x)  # the plan that this remembers must not serve again
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    matrix.project(x[:500]).check(proj(x)[:500])


@needs_cuda
def test_a_variable_prints_the_chosen_plan():
    code = "import sjlt, torch; sjlt.project(torch.ones(3, 100, device='cuda'), 10, seed=0)"
    options = {"env": os.environ | {"SJLT_PRINT_PLANS": "1"}, "capture_output": True, "text": True}
    printed = subprocess.run([sys.executable, "-c", code], check=True, **options).stderr
    assert re.search(r"for 3 samples, d = 100, k = 10 and c = 1, the \w+ kernel", printed)
