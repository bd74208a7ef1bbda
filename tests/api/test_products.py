"""Both directions and both forms against the oracle, over shapes, layouts and values."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import Matrix
from support import DTYPES, LAYOUTS, guarded, integers, make, normal

import sjlt
from sjlt import SJLTProjection

SHAPES = [  # batch, d, k, c
    (100, 1024, 128, 4),
    (3, 5000, 340, 17),
    (2, 3000, 200, 64),
    (2, 300, 96, 96),
    (5, 1000, 1, 1),
    (33, 12345, 50, 3),
    (4, 100, 1000, 2),
    (3, 1, 8, 2),
    (0, 100, 16, 2),
    (1, 300_001, 513, 1),
    (70_000, 20, 8, 2),
    (2, 1_200_000, 2**20, 1),
    (9, 70_001, 20_001, 4),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, dtype, form, shape):
    batch, d, k, c = shape
    proj, matrix = make(form, d, k, c, device)
    x = normal(batch, d, dtype=dtype, device=device)
    y = proj(x)
    back = proj.transpose(y)
    for result in (y, back):
        assert (result.dtype, result.device, result.is_contiguous()) == (dtype, device, True)
    matrix.project(x).check(y)
    matrix.transpose(y).check(back)


VIEWS = {
    "transposed": lambda x: x[0].T,
    "every other": lambda x: x[..., ::2],
    "from the second": lambda x: x[..., 1:],
    "expanded samples": lambda x: x[0, :1].expand(12, -1),
    "expanded columns": lambda x: x[0, :, :1].expand(-1, 40),
    "gradient of a sum": lambda x: x[0, 0, 0].expand(9, 40),
    "sliced samples": lambda x: x[:, 1:-1],
    "permuted": lambda x: x.permute(2, 0, 1),
    "heads before tokens": lambda x: x.view(8, 4, 6, 40).transpose(1, 2),
    "too many strides": lambda x: x.view(2, 4, 24, 2, 20)[:, :3, ::5, :, :19],
    "copied in words": lambda x: x.view(2, 4, 24, 2, 20)[:, :3, ::5, :, 2:18],
    "negated and copied": lambda x: torch._neg_view(x).view(2, 4, 24, 2, 20)[:, :3, ::5, :, :8],
    "windows": lambda x: x[0, 0].unfold(0, 20, 1),
    "lazily negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_along_every_dimension(device, dtype, form, view):
    x = VIEWS[view](integers(8, 24, 40, dtype=dtype, device=device))
    for dim in range(-1, x.dim() - 1):
        size = x.shape[dim]
        for k in (7, 8):
            proj, matrix = make(form, size, k, 2, device)
            y = proj(x, dim=dim)
            assert y.is_contiguous()
            matrix.project(x, dim).check(y)
        proj, matrix = make(form, 37, size, 2, device)
        matrix.transpose(x, dim).check(proj.transpose(x, dim=dim))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    batch=st.integers(1, 40),
    d=st.integers(1, 20_000),
    width=st.integers(1, 70) | st.integers(1, 3000),
    c=st.integers(1, 9),
    taller=st.integers(0, 8),
    offset=st.integers(0, 5000) | st.integers(0, 2**62),
    seed=st.integers(0, 2**64 - 1),
    element=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_random_cases(device, batch, d, width, c, taller, offset, seed, element, layout):
    k = width * c + taller % c
    matrix = Matrix.seeded(d, k, c, seed, offset)
    x = guarded(integers(batch, d, dtype=element, device=device), layout)
    y = guarded(integers(batch, k, dtype=element, device=device), layout)
    matrix.project(x).check(sjlt.project(x, k, c, seed=seed, offset=offset))
    matrix.transpose(y).check(sjlt.transpose(y, d, c, seed=seed, offset=offset))
    matrix.project(x.T, 0).check(sjlt.project(x.T, k, c, seed=seed, offset=offset, dim=0))
    matrix.transpose(y.T, 0).check(sjlt.transpose(y.T, d, c, seed=seed, offset=offset, dim=0))


def test_one_shape_at_many_offsets(device):
    x = integers(3, 1000, device=device)
    for offset in (0, 7, 16 * 32 + 7, 16 * 33 + 15, 16 * 32 * 2**40 + 7):
        matrix = Matrix.seeded(1000, 50, 3, 1, offset)
        y = sjlt.project(x, 50, 3, seed=1, offset=offset)
        matrix.project(x).check(y)
        matrix.transpose(y).check(sjlt.transpose(y, 1000, 3, seed=1, offset=offset))


def test_chunks_stream_into_one_sum(device, dtype):
    x = integers(5, 9000, dtype=dtype, device=device)
    total = torch.zeros(5, 200, device=device, dtype=torch.promote_types(dtype, torch.float32))
    offset = 0
    for chunk in x.split([1, 4096, 77, 4826], dim=1):
        assert sjlt.project(chunk, 200, 4, seed=1, offset=offset, out=total) is total
        offset += chunk.shape[1]
    Matrix.seeded(9000, 200, 4, 1).project(x).check(total)


@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
def test_out_dtype_rounds_once(device, dtype, out_dtype):
    x = normal(3, 4000, dtype=dtype, device=device)
    y = sjlt.project(x, 64, 3, seed=1, out_dtype=out_dtype)
    assert y.dtype == out_dtype
    Matrix.seeded(4000, 64, 3, 1).project(x).check(y)


def test_out_may_be_a_view(device):
    x = integers(6, 500, device=device)
    whole = torch.ones(32, 12, device=device)
    sjlt.project(x, 32, seed=1, out=whole[:, ::2].T)
    assert whole[:, ::2].T.equal(1 + sjlt.project(x, 32, seed=1))
    assert (whole[:, 1::2] == 1).all()


def test_float16_transpose_scales_before_it_rounds(device):
    proj, matrix = make("seeded", 500, 16, 4, device)
    y = torch.full((1, 16), 30000, dtype=torch.float16, device=device)
    x = proj.transpose(y)
    assert x.abs().max() == 60000
    matrix.transpose(y).check(x)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_a_million_same_signed_terms_keep_float32_accuracy(device, form, half):
    proj, matrix = make(form, 10**6, 1, 1, device)
    term = torch.tensor(0.0517, dtype=half)
    x = (matrix.dense() * term).to(device, half)
    assert proj(x).item() == (10**6 * term.double()).to(half).item()


@pytest.mark.parametrize("k", [64, 2**20])
def test_subnormals_are_kept(device, form, k):
    proj, matrix = make(form, 3000, k, 4, device)
    x = torch.full((4, 3000), 1e-40, device=device)
    y = proj(x)
    matrix.project(x).check(y)
    matrix.transpose(y).check(proj.transpose(y))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_agree_with_pytorch_for_every_16_bit_value(device, half):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(half)
    scale = torch.tensor(3**-0.5, device=device)
    signs = Matrix.seeded(1, 3, 3, 0).dense(device).sign().float().T
    for x in (values[:, None], values[None].T):
        y = sjlt.project(x, 3, 3, seed=0)
        expected = (x.float() * signs * scale).to(half)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 15, 16, 2999])
def test_one_bad_value_reaches_only_its_own_outputs(device, dtype, form, poison, column):
    proj, matrix = make(form, 3000, 50, 3, device)
    x = normal(9, 3000, dtype=dtype, device=device)
    x[4, column] = poison
    touched = torch.zeros(9, 50, dtype=torch.bool)
    touched[4] = torch.tensor(matrix.counts.toarray()[:, column] > 0)
    assert (~proj(x).isfinite()).cpu().equal(touched)


def test_the_same_call_gives_the_same_bits(device, dtype):
    proj = SJLTProjection(500_000, 1000, 3, device=device)
    x = normal(3, 500_000, dtype=dtype, device=device)
    y = proj(x)
    back = proj.transpose(y)
    for _ in range(5):
        assert proj(x).equal(y)
        assert proj.transpose(y).equal(back)


def test_more_than_2_to_the_31_input_elements(device):
    # Overlapping samples give that many elements without the memory.
    d = 2**21
    x = integers(d + 1030, dtype=torch.bfloat16, device=device).unfold(0, d, 1)
    assert x.numel() > 2**31
    assert sjlt.project(x, 4096, seed=1)[-1].equal(sjlt.project(x[-1], 4096, seed=1))
