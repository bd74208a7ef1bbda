"""Least squares against LAPACK on the CPU, in float64."""

import pytest
import torch
from support import normal

from sjlt import project
from sjlt._lstsq import factors
from sjlt.linalg import lstsq

sketched = pytest.mark.parametrize("route", ["sketch"], indirect=True)
loses_rank = pytest.mark.filterwarnings("ignore:A has .* columns, but rank")


def conditioned(m, n, condition, coherent=False):
    left = normal(m, n, dtype=torch.float64)
    if coherent:  # a few rows hold all the leverage
        left[torch.randperm(m)[n:]] *= 1e-9
    left, right = (torch.linalg.qr(each).Q for each in (left, normal(n, n, dtype=torch.float64)))
    return left * condition ** -torch.linspace(0, 1, n, dtype=torch.float64) @ right


def direct(A, b, driver="gels"):
    return torch.linalg.lstsq(A.double(), b.double(), driver=driver).solution


def residuals(A, x, b):
    return (b.double() - A.double() @ x.cpu().double()).norm(dim=0)


@pytest.mark.parametrize("coherent", [False, True])
@pytest.mark.parametrize("noise", [0, 1e-8, 1])
@pytest.mark.parametrize(
    ("precision", "condition"),
    [
        (torch.float64, 1),
        (torch.float64, 1e5),
        (torch.float64, 1e10),
        (torch.float32, 1),
        (torch.float32, 1e3),
    ],
    ids=str,
)
def test_the_residual_matches_a_qr_solve(device, route, precision, condition, noise, coherent):
    A = conditioned(6000, 40, condition, coherent).to(precision)
    b = A @ normal(40, 3, dtype=precision) + noise * normal(6000, 3, dtype=precision)
    result = lstsq(A.to(device), b.to(device))
    exact = direct(A, b)
    # Either solution may be off by a backward error of a few epsilon.
    slack = 8 * torch.finfo(precision).eps * (exact.norm(dim=0) + b.norm(dim=0))
    slack += len(b) ** 0.5 * torch.finfo(torch.float64).eps * b.norm(dim=0)  # of the norms here
    assert (residuals(A, result.solution, b) <= residuals(A, exact, b) + slack).all()
    assert ((result.residual.cpu() - residuals(A, result.solution, b)).abs() <= slack).all()
    assert (result.rank, result.solution.dtype) == (40, precision)
    assert result.iterations < 100


@pytest.mark.parametrize(
    "layout", [torch.strided, torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str
)
@pytest.mark.parametrize("ridge", [0, 30.0])
@pytest.mark.parametrize(("m", "density"), [(40, 0.4), (200, 0.1), (5000, 0.1)])
def test_layouts_and_ridge(device, route, layout, ridge, m, density):
    A = normal(m, 20, dtype=torch.float64) * (torch.rand(m, 20) < density)
    b = normal(m, dtype=torch.float64)
    exact = torch.linalg.solve(A.T @ A + ridge * torch.eye(20), A.T @ b)
    stored = A if layout == torch.strided else A.to_sparse(layout=layout)
    result = lstsq(stored.to(device), b.to(device), ridge=ridge)
    torch.testing.assert_close(result.solution.cpu(), exact, rtol=0, atol=1e-9)
    torch.testing.assert_close(result.residual.cpu(), (A @ exact - b).norm())


@sketched
def test_a_very_tall_matrix_whose_leverage_is_in_runs_of_rows(device, route):
    A = conditioned(256, 256, 1e10)
    A = torch.cat([A.view(8, 32, 256), 1e-14 * normal(8, 8200, 256, dtype=A.dtype)], 1).flatten(
        0, 1
    )
    b = A @ normal(256, 1, dtype=A.dtype) + 1e-6 * normal(len(A), 1, dtype=A.dtype)
    result = lstsq(A.to(device), b.to(device))
    torch.testing.assert_close(
        result.residual.cpu(), residuals(A, direct(A, b), b), rtol=1e-9, atol=0
    )


def test_one_pass_is_nearly_optimal(device):
    A, b = conditioned(20_000, 30, 1e6), normal(20_000, dtype=torch.float64)
    result = lstsq(A.to(device), b.to(device), method="sketch")
    assert result.iterations == 0
    assert 1 < result.residual.cpu() / residuals(A, direct(A, b[:, None])[:, 0], b) < 1.1


@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
@loses_rank
def test_a_rank_deficient_matrix_gives_the_least_norm(device, route, precision):
    A, b = normal(4000, 12, dtype=precision), normal(4000, 2, dtype=precision)
    A[:, 3], A[:, 7], A[:, 9] = 0, 64 * A[:, 0], A[:, 1] + A[:, 2]
    result = lstsq(A.to(device), b.to(device))
    assert result.rank == 9
    exact = torch.linalg.pinv(A.double(), rtol=1e-6) @ b.double()
    tolerance = 1e-5 if precision == torch.float32 else 1e-9
    torch.testing.assert_close(result.solution.cpu().double(), exact, rtol=0, atol=tolerance)
    zero = lstsq(torch.zeros_like(A, device=device), b.to(device))
    assert (zero.rank, zero.solution.count_nonzero()) == (0, 0)


@loses_rank
def test_the_least_norm_among_large_columns(device, route):
    u = torch.rand(20_000, 3, device=device)
    A = torch.stack([1e6 * u[:, 0], 1e6 * u[:, 0], u[:, 1], torch.ones_like(u[:, 0])], 1)
    halves = 1e6 * lstsq(A, u.sum(1)).solution[:2]
    torch.testing.assert_close(halves.cpu(), torch.tensor([0.5, 0.5]), rtol=0, atol=0.02)


@pytest.mark.parametrize("first_year", [200, 1000, 2000])
def test_near_the_limit_of_float32(device, route, first_year):
    """A parabola through 20 years, which is worse conditioned the later they are."""
    years = first_year + 20 * torch.rand(20_000)
    A = torch.stack([years**0, years, years**2], 1)
    b = ((years[:, None] - first_year - 10) / 10) ** 2 + 0.01 * normal(20_000, 1)
    exact = direct(A, b)
    rounding = torch.finfo(A.dtype).eps / 2 * (A.double().norm(dim=0) @ exact.abs())
    result = lstsq(A.to(device), b.to(device))
    assert result.rank == 3
    assert residuals(A, result.solution, b) <= torch.hypot(residuals(A, exact, b), rounding)


@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("m", [250, 100_000])
def test_dependent_columns_whose_sums_all_round_one_way(device, route, precision, m):
    """One column for each class, beside an intercept."""
    labels, b = torch.arange(m) % 12, 3 + normal(m, dtype=precision)
    A = 0.1 * torch.cat([torch.eye(12)[labels], torch.ones(m, 1)], 1).to(precision)
    means = torch.stack([b[labels == each].double().mean() for each in range(12)]) / A[0, 0]
    intercept = means.sum(0, keepdim=True) / 13
    with pytest.warns(UserWarning, match="13 columns, but rank 12"):
        result = lstsq(A.to(device), b.to(device))
    exact = torch.cat([means - intercept, intercept]).to(precision)
    torch.testing.assert_close(result.solution.cpu(), exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [(256, 60), (30_000, 2)], ids=str)
def test_a_matrix_whose_rows_are_all_the_same(device, route, shape):
    row, b = torch.rand(shape[1], dtype=torch.float64), 1 + normal(shape[0], dtype=torch.float64)
    with pytest.warns(UserWarning, match="but rank 1 "):
        result = lstsq(row.to(device).expand(shape), b.to(device))
    torch.testing.assert_close(result.solution.cpu(), row * b.mean() / row.dot(row))


def test_a_huge_ridge_keeps_the_digits_of_a_tiny_solution(device, route):
    A, b = normal(3000, 10, dtype=torch.float64), normal(3000, dtype=torch.float64)
    result = lstsq(A.to(device), b.to(device), ridge=1e20)
    torch.testing.assert_close(1e20 * result.solution.cpu(), A.T @ b, rtol=1e-3, atol=0)


def test_a_long_one_hot_design_in_float32(device):
    classes = torch.nn.functional.one_hot(torch.randint(5, (10**6,))).float()
    A, b = torch.cat([torch.ones(10**6, 1), classes], 1), normal(10**6) + classes[:, 0]
    exact = torch.linalg.solve(A.double().T @ A.double() + torch.eye(6), A.double().T @ b.double())
    result = lstsq(A.to_sparse_csr().to(device), b.to(device), ridge=1)
    torch.testing.assert_close(result.solution.cpu(), exact.float(), rtol=0, atol=0.01)


def test_units_and_views_do_not_matter(device, route):
    A, b = normal(3000, 20, device=device)[:, ::2], normal(3000, 3, device=device)
    b[:, 1] = 0
    units = torch.logspace(-10, 10, 10, device=device)
    scaled = lstsq(A * units, b * 1e-25)
    assert scaled.rank == 10
    torch.testing.assert_close(
        scaled.solution * units[:, None] * 1e25, lstsq(A, b).solution, rtol=0, atol=1e-4
    )


@sketched
def test_failures_are_reported(device, route, monkeypatch):
    A, b = normal(3000, 10, device=device), normal(3000, device=device)
    with pytest.raises(torch.linalg.LinAlgError, match="did not converge in 2 iterations"):
        lstsq(A, b, max_iterations=2)

    def unlucky(x, *arguments, **options):
        return project(x, *arguments, **options).mul_((torch.arange(x.shape[1]) != 4).to(x))

    monkeypatch.setattr(factors, "project", unlucky)
    with pytest.raises(torch.linalg.LinAlgError, match="lower rank than A"):
        lstsq(A, b)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"A": torch.ones(5, 9)}, ValueError, "9 columns but only 5 rows.*give a ridge"),
        ({"A": torch.ones(5, 0)}, ValueError, r"n ≥ 1, but has shape \[5, 0\]"),
        ({"A": torch.full((5, 9), torch.inf), "ridge": 1}, ValueError, "must be finite"),
        ({"A": torch.full((5, 9), torch.nan), "ridge": 1}, ValueError, "must be finite"),
        ({"b": torch.ones(4)}, ValueError, r"b must be \(5,\)"),
        ({"b": torch.ones(5).double()}, TypeError, "torch.float32 and torch.float64"),
        ({"b": torch.full((5,), torch.nan)}, ValueError, "must be finite"),
        ({"A": torch.full((5, 2), torch.inf)}, ValueError, "must be finite"),
        ({"ridge": -1}, ValueError, "ridge must be finite and at least 0"),
        ({"method": "qr"}, ValueError, "but is 'qr'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        lstsq(**{"A": torch.eye(5, 2), "b": torch.ones(5)} | arguments)


class ProductsInTF32(torch.overrides.TorchFunctionMode):
    """Rounds the operands of float32 products to 11 bits, which only some processors would do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function.__name__ in ("matmul", "__matmul__", "mm", "bmm")
        if is_product and args[0].dtype == torch.float32 and args[0].is_cpu:
            args = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args]
        return function(*args, **kwargs or {})


@pytest.fixture
def _tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    with ProductsInTF32():
        yield
    assert torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision(before)


@pytest.mark.usefixtures("_tf32")
@pytest.mark.parametrize("condition", [1, 100])
@pytest.mark.parametrize("sides", [8, 80])
def test_tf32_does_not_loosen_the_tolerance(device, route, condition, sides):
    A, b = conditioned(20_000, 64, condition).float(), normal(20_000, sides)
    exact = direct(A, b)
    x = lstsq(A.to(device), b.to(device)).solution.cpu().double()
    assert ((A.double() @ (x - exact)).norm(dim=0) <= 1e-5 * residuals(A, exact, b)).all()


@pytest.mark.usefixtures("_tf32")
def test_tf32_does_not_blur_the_sketched_solution(device):
    A = conditioned(5000, 16, 1).float()
    x = normal(16, 40, dtype=torch.float64)
    found = lstsq(A.to(device), (A.double() @ x).float().to(device), method="sketch").solution
    # With no noise it is exact, but for float32 sums of about 5000 · 8 / 512 terms and a QR.
    assert ((found.cpu() - x).norm(dim=0) <= 80 * torch.finfo(A.dtype).eps * x.norm(dim=0)).all()
