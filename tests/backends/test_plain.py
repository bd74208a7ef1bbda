"""The path for devices without a native kernel, forced onto devices that have one."""

import warnings

import pytest
import torch
from reference import Matrix
from support import make, normal

import sjlt
from sjlt._backend import fallback, plain

pytestmark = pytest.mark.filterwarnings("ignore:sjlt has no native kernel")


@pytest.fixture(autouse=True)
def _without_native_kernels(device, monkeypatch):
    monkeypatch.setattr(plain, "TERMS_PER_PIECE", 1000)
    fallback.warn_once.cache_clear()
    with torch.library._scoped_library("sjlt", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overriding a kernel
            for name, kernel in fallback.KERNELS.items():
                library.impl(name, kernel, device.type.upper())
        yield


@pytest.mark.parametrize("shape", [(2, 700, 3), (0, 700, 1), (700,)], ids=str)
def test_both_directions(device, dtype, form, shape):
    proj, matrix = make(form, 700, 50, 3, device, seed=2**64 - 3)
    x = normal(*shape, dtype=dtype, device=device).requires_grad_()
    dim = shape.index(700)
    y = proj(x, dim)
    y.backward(y)
    assert (y.dtype, y.is_contiguous()) == (dtype, True)
    matrix.project(x, dim).check(y)
    matrix.transpose(y, dim).check(x.grad)


def test_offsets_wide_output_and_tables(device):
    x = normal(3, 700, dtype=torch.bfloat16, device=device)
    y = sjlt.project(x, 50, 3, seed=-9, offset=2**63 - 700, out_dtype=torch.float32)
    Matrix.seeded(700, 50, 3, -9, 2**63 - 700).project(x).check(y)
    proj, matrix = make("seeded", 700, 50, 3, device)
    torch.testing.assert_close(proj.to_dense(torch.float64), matrix.dense(device))


def test_a_row_out_of_range(device):
    proj, _ = make("tables", 700, 50, 3, device)
    proj.rand_indices[5, 1] = -1
    with pytest.raises(IndexError, match="but holds -1"):
        proj.transpose(normal(2, 50))


def test_it_warns_once(device):
    with pytest.warns(UserWarning, match=f"no native kernel for {device.type}") as caught:
        for seed in range(3):
            sjlt.project(normal(2, 10, device=device), 4, seed=seed)
    assert len(caught) == 1
