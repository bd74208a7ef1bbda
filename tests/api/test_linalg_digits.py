"""Hard least-squares problems by every route, beside LAPACK's QR and the exact solution."""

import functools
from fractions import Fraction

import numpy as np
import pytest
import torch
from support import normal

from sjlt.linalg import lstsq

pytestmark = pytest.mark.filterwarnings("error:A has .* columns")


def exact_solution(A, b):
    """Solves the normal equations in rational numbers."""
    scaled = torch.cat([A, b[:, None]], 1).double().numpy() * 2.0**256
    assert (scaled == scaled.round()).all()
    whole = np.frompyfunc(int, 1, 1)(scaled)
    rows = np.frompyfunc(Fraction, 1, 1)(whole[:, :-1].T @ whole)
    for i in range(len(rows)):
        pivot = rows[i] / rows[i, i]
        rows -= rows[:, i, None] * pivot
        rows[i] = pivot
    return torch.tensor(rows[:, -1].astype(float))


def qr_solution(A, b):
    return torch.linalg.lstsq(A, b[:, None], driver="gels").solution[:, 0]


def residual(A, x, b):
    return (A.double() @ x.cpu().double() - b.double()).norm()


def polynomial_fit(points, degree, dtype):
    t = torch.linspace(0, 1, points, dtype=torch.float64)
    noise = torch.randn(points, dtype=t.dtype, generator=torch.Generator().manual_seed(degree))
    return torch.linalg.vander(t, N=degree + 1).to(dtype), (torch.sin(6 * t) + noise).to(dtype)


@functools.cache
def solved_fit(degree, dtype):
    """Also QR's error. That is a matter of luck, so it is the median over orders of the rows."""
    A, b = polynomial_fit(3000, degree, dtype)
    exact = exact_solution(A, b)
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(len(A), generator=generator) for _ in range(5)]
    errors = torch.stack([(qr_solution(A[each], b[each]) - exact).norm() for each in orders])
    return A, b, exact, errors.median()


FITS = [(torch.float32, 4), (torch.float32, 8), *((torch.float64, each) for each in (5, 9, 12, 17))]


@pytest.mark.parametrize(("precision", "degree"), FITS, ids=str)
@pytest.mark.parametrize("tol", [None, 0])
def test_a_polynomial_fit_has_the_digits_of_qr(device, route, precision, degree, tol):
    A, b, exact, qr_error = solved_fit(degree, precision)
    for seed in range(4 if "sketch" in route else 1):
        result = lstsq(A.to(device), b.to(device), tol=tol, seed=seed)
        assert (result.solution.cpu() - exact).norm() <= 10 * qr_error


@pytest.mark.parametrize(
    ("precision", "degree"), [(torch.float32, 8), (torch.float64, 12)], ids=str
)
def test_so_has_a_sparse_fit(device, precision, degree):
    """Ten fits in one matrix, each with rows and columns of its own."""
    A, b, exact, qr_error = solved_fit(degree, precision)
    blocks = torch.block_diag(*[A] * 10).to_sparse_csr()
    result = lstsq(blocks.to(device), b.repeat(10).to(device))
    assert result.iterations > 0
    assert ((result.solution.cpu().view(10, -1) - exact).norm(dim=1) <= 10 * qr_error).all()


@functools.cache
def float32_problem(name):
    torch.manual_seed(0)
    if name == "long fit":
        A, b = polynomial_fit(250_000, 8, torch.float32)
    else:
        features = normal(5000, 200)
        A = torch.cat([1e4 + features, torch.ones(5000, 1)], 1)
        b = features @ normal(200) + 0.1 * normal(5000)
    return A, b, residual(A, qr_solution(A, b), b)


@pytest.mark.parametrize("name", ["long fit", "large means"])
def test_float32_reaches_the_residual_of_qr(device, route, name):
    A, b, least = float32_problem(name)
    result = lstsq(A.to(device), b.to(device))
    assert result.rank == A.shape[1]
    assert residual(A, result.solution, b) <= 1.001 * least
    torch.testing.assert_close(result.residual.cpu(), residual(A, result.solution, b).float())


@pytest.mark.parametrize(
    ("precision", "degree"), [(torch.float32, 13), (torch.float64, 25)], ids=str
)
def test_it_says_when_it_lowers_the_rank(device, route, precision, degree):
    A, b = polynomial_fit(3000, degree, precision)
    with pytest.warns(UserWarning, match=f"A has {degree + 1} columns, but rank") as caught:
        result = lstsq(A.to(device), b.to(device))
    assert f"rank {result.rank} " in str(caught[0].message)
    assert caught[0].filename == __file__
    # No more is lost than with a much lower degree.
    shorter = A[:, : degree * 2 // 3].double()
    least = residual(shorter, qr_solution(shorter, b.double()), b)
    assert residual(A, result.solution, b) <= 1.001 * least
