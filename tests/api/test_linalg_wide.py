"""Ridge regression with more columns than rows, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support import normal

from sjlt.linalg import lstsq

LAYOUTS = [torch.strided, torch.sparse_csr, torch.sparse_csc, torch.sparse_coo]
EPS64 = torch.finfo(torch.float64).eps


def exact_solution(A, b, ridge):
    """Aᵀ (A Aᵀ + ridge I)⁻¹ b, in fractions."""
    A, b = (np.vectorize(Fraction)(each.double().numpy()) for each in (A, b))
    system = np.column_stack([A @ A.T + np.diag([Fraction(ridge)] * len(A)), b])
    for row in range(len(A)):
        pivot_row = system[row] / system[row, row]
        system -= np.outer(system[:, row], pivot_row)
        system[row] = pivot_row
    return torch.tensor((A.T @ system[:, -1]).astype(float))


def stored_as(A, layout):
    return A if layout == torch.strided else A.to_sparse(layout=layout)


@pytest.mark.filterwarnings("error:A has")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("method", ["precondition", "sketch"])
@pytest.mark.parametrize("shape", [(20, 50), (1, 2), (5, 100_000), (270, 271)], ids=str)
def test_it_finds_the_one_solution(device, layout, precision, method, shape):
    m, n = shape
    A = normal(m, n, dtype=precision) * (torch.rand(m, n) < 0.1)
    A[0, -1] = 1
    b = normal(m, 3, dtype=precision)
    result = lstsq(stored_as(A, layout).to(device), b.to(device), ridge=0.5, method=method)
    A, b, x = A.double(), b.double(), result.solution.cpu().double()
    gram = A @ A.T + 0.5 * torch.eye(m)
    expected = A.T @ torch.linalg.solve(gram, b)
    # Both solves round in float64, and the result is rounded once more.
    tolerance = torch.finfo(precision).eps + 8 * n**0.5 * EPS64 * torch.linalg.cond(gram)
    assert ((x - expected).norm(dim=0) <= tolerance * expected.norm(dim=0)).all()
    torch.testing.assert_close(result.residual.cpu(), (A @ x - b).norm(dim=0).to(precision))
    assert (result.rank, result.solution.dtype) == (n, precision)


@pytest.mark.parametrize("ridge", [1e-30, 1e-8, 1.0, 1e20])
@pytest.mark.parametrize("kind", ["plain", "repeated rows", "huge columns", "all units"])
def test_it_keeps_the_digits_of_each_column(device, route, kind, ridge):
    A, b = normal(8, 20, dtype=torch.float64), normal(8, dtype=torch.float64)
    if kind == "repeated rows":
        A[[1, 5]] = A[0].clone()
    elif kind == "huge columns":  # with zeros where QR would look for its pivots
        A[:, [7, 13]] *= 1e18
        A[:3, [7, 13]] = 0
    elif kind == "all units":
        A *= torch.logspace(-12, 12, 20, dtype=A.dtype)
    expected = exact_solution(A, b, ridge)
    error = lstsq(A.to(device), b.to(device), ridge=ridge).solution.cpu() - expected
    # The rows are well conditioned, but for their repeats and the units. Mixing them may multiply
    # the rounding by some tens, as may the sums.
    for weights in (1, A.norm(dim=0)):
        assert (weights * error).norm() <= 4096 * EPS64 * (weights * expected).norm()


@pytest.mark.parametrize("m", [3, 20])
def test_a_tiny_ridge_does_not_fit_the_rounding_of_repeated_rows(device, m):
    for seed in range(40):
        distinct = normal(m - 1, 50, dtype=torch.float64)
        A, b = torch.cat([distinct, distinct[:1]]), normal(m, dtype=torch.float64)
        x = lstsq(A.to(device), b.to(device), ridge=1e-30, seed=seed).solution
        expected = torch.linalg.pinv(A, rtol=1e-10) @ b
        assert (x.cpu() - expected).norm() <= 4096 * EPS64 * expected.norm()


@pytest.mark.parametrize("shape", [(3, 100_000), (100, 150)], ids=str)
def test_a_matrix_whose_sums_all_round_one_way(device, shape):
    A = torch.full(shape, 0.1, dtype=torch.float64, device=device)
    b = torch.rand(shape[0], dtype=torch.float64, device=device)
    expected = A[0] * b.mean() / (0.01 * shape[1])
    error = lstsq(A, b, ridge=1e-30).solution - expected
    assert error.norm() <= A.numel() * EPS64 * expected.norm()


@pytest.mark.parametrize("entries", [0, 3])
def test_a_sparse_matrix_takes_no_room_for_its_empty_columns(device, entries):
    m, n = 300, 2**22  # which would take 10 GB
    indices = torch.tensor([[0, 7, 7], [5, n - 1, n - 1]])[:, :entries]
    A = torch.sparse_coo_tensor(indices, torch.ones(entries), (m, n), device=device)
    x = lstsq(A, torch.ones(m, device=device), ridge=1).solution.cpu()
    expected = torch.zeros(n)
    if entries:
        expected[[5, -1]] = torch.tensor([1 / 2, 2 / 5])
    torch.testing.assert_close(x, expected)


def test_a_solution_beyond_the_dtype_is_an_error(device):
    A, b = torch.full((1, 2), 1e-20, device=device), torch.full((1,), 1e30, device=device)
    with pytest.raises(torch.linalg.LinAlgError, match=r"too large for torch\.float32"):
        lstsq(A, b, ridge=1e-50)
