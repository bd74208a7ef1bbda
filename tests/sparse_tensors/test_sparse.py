"""Sparse input against the oracle on its dense form."""

import math

import pytest
import torch
from reference import Matrix, seeded_columns
from support import integers, make, normal, sparse_matrix

import sjlt

KINDS = ["csr", "csc", "coo", "coalesced"]


def random_sparse(kind, shape, entries, dtype=torch.float32, device="cpu", index_dtype=torch.int64):
    """Unsorted, with repeats, and with an empty last row. Also returns the dense form."""
    rows = torch.randint(max(1, shape[0] - 1), (entries,))
    columns = torch.randint(max(1, shape[1]), (entries,))
    return sparse_matrix(
        kind, rows, columns, integers(entries, dtype=dtype), shape, device, index_dtype
    )


def check_both_layouts(proj, matrix, x, dense, dim):
    expected = matrix.project(dense, dim)
    y = proj(x, dim)
    assert (y.dtype, y.device, y.is_contiguous()) == (x.dtype, x.device, True)
    expected.check(y)
    y = proj(x, dim, layout=torch.sparse_csr)
    assert (y.dtype, y.layout) == (x.dtype, torch.sparse_csr)
    parts = (each.cpu() for each in (y.crow_indices(), y.col_indices(), y.values()))
    # The invariants include sorted and distinct columns.
    expected.check(torch.sparse_csr_tensor(*parts, y.shape, check_invariants=True).to_dense())
    assert y._nnz() <= x._nnz() * proj.c


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_layouts(device, dtype, form, kind, dim):
    for k, c, index_dtype in [(64, 1, torch.int32), (1051, 3, torch.int64)]:
        x, dense = random_sparse(kind, (70, 90), 2000, dtype, device, index_dtype)
        check_both_layouts(*make(form, x.shape[dim], k, c, device), x, dense, dim)


@pytest.mark.parametrize(
    ("shape", "entries", "k", "c"),
    [
        ((5, 100), 0, 8, 2),
        ((0, 100), 0, 8, 2),
        ((1, 1), 1, 1, 1),
        ((70_000, 20), 100_000, 8, 2),
        ((33, 500), 3000, 96, 96),
        ((3, 5000), 9000, 30_001, 17),
        ((3, 5000), 9000, 2**20, 2),
        ((40, 5000), 40, 70_000, 1),
    ],
    ids=str,
)
def test_shapes(device, form, shape, entries, k, c):
    for kind in ("csr", "coo"):
        x, dense = random_sparse(kind, shape, entries, device=device)
        check_both_layouts(*make(form, shape[1], k, c, device), x, dense, 1)


@pytest.mark.parametrize("k", [7, 512, 13_000])
def test_one_plan_of_each_kind_of_long_line(device, dtype, form, k):
    """Lines that hold whole chunks, beside short and empty ones."""
    counts = torch.tensor(
        [4096, 5, 0, 13_000, 150_000, 9000, 0, 4095, 8192, 1] + [2] * 3000 * (k < 1000)
    )
    rows = torch.repeat_interleave(counts)
    values = integers(len(rows), dtype=dtype)
    shape = len(counts), 3000
    x, dense = sparse_matrix("csr", rows, torch.randint(3000, rows.shape), values, shape, device)
    check_both_layouts(*make(form, 3000, k, 2, device), x, dense, 1)
    if k == 7:
        check_both_layouts(*make(form, len(counts), k, 2, device), x, dense, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [None, torch.sparse_csr], ids=str)
def test_2_to_the_40_columns(device, kind, layout):
    columns = torch.randint(2**40, (500,)).unique()
    rows, values = torch.randint(6, columns.shape), integers(len(columns))
    _, compact = sparse_matrix("coo", rows, torch.arange(len(rows)), values, (6, len(rows)), "cpu")
    expected = Matrix(*seeded_columns(columns.numpy() + 5, 50, 3, 1), 50).project(compact)
    # A compressed dimension of that size would not fit in memory.
    dim = 0 if kind == "csc" else 1
    where, shape = ((rows, columns), (6, 2**40)) if dim else ((columns, rows), (2**40, 6))
    x, _ = sparse_matrix(kind, *where, values, shape, device)
    y = sjlt.project(x, 50, 3, seed=1, dim=dim, offset=5, layout=layout).to_dense()
    expected.check(y if dim else y.T)


def test_the_largest_k_as_csr(device):
    x = torch.eye(3, device=device).to_sparse_csr()
    y = sjlt.project(x, 2**31 - 1, 4, seed=1, layout=torch.sparse_csr)
    rows, signs = seeded_columns(range(3), 2**31 - 1, 4, 1)
    assert y.col_indices().cpu().equal(rows.flatten())
    assert y.values().cpu().equal(signs.flatten() / 2)


def test_a_vector_expanded_values_and_out(device):
    indices = torch.tensor([[5, 99, 5, 0]], device=device)
    x = torch.sparse_coo_tensor(indices, torch.ones((), device=device).half().expand(4), (100,))
    expected = Matrix.seeded(100, 16, 3, 1).project(x.cpu().float().to_dense())
    expected.check(sjlt.project(x, 16, 3, seed=1))
    expected.check(sjlt.project(x, 16, 3, seed=1, out=torch.zeros(16, device=device)))
    starts = torch.tensor([0, 4], device=device)
    x = torch.sparse_csr_tensor(starts, indices[0], x._values(), (1, 100))
    for layout in (None, torch.sparse_csr):
        y = sjlt.project(x, 16, 3, seed=1, out_dtype=torch.float32, layout=layout)
        expected.check(y.to_dense()[0])


def test_a_table_of_ones_sums_rows_by_label(device):
    x, dense = random_sparse("csr", (200, 300), 4000, device=device)
    labels = torch.randint(20, (200,))
    proj = sjlt.SJLTProjection.from_tables(labels[:, None].to(device), torch.ones(200, 1), 20)
    assert proj(x, 0).cpu().equal(torch.zeros(20, 300).index_add(0, labels, dense.float()))


@pytest.mark.parametrize("kind", ["csr", "coo"])
def test_hard_values(device, form, kind):
    proj, matrix = make(form, 300, 50, 3, device)
    rows, columns = torch.tensor([2, 0, 1, 3]), torch.tensor([7, 8, 9, 10])
    values = torch.tensor([1e-40, math.nan, math.inf, -0.0])
    x, dense = sparse_matrix(kind, rows, columns, values, (4, 300), device)
    touched = torch.tensor(matrix.counts.toarray()[:, 8:10].T > 0)
    for layout in (None, torch.sparse_csr):
        y = proj(x, layout=layout).cpu().to_dense()  # on CUDA it would flush subnormals
        assert (~y[:2].isfinite()).equal(touched)
        matrix.project(dense[2:].float()).check(y[2:])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_a_million_same_signed_terms_keep_float32_accuracy(device, half, kind):
    zeros, term = torch.zeros(10**6, dtype=torch.int64), torch.tensor(0.0517, dtype=half)
    x, _ = sparse_matrix(kind, zeros, zeros, term.repeat(10**6), (1, 1), device)
    assert sjlt.project(x, 1, seed=0).abs().item() == (10**6 * term.double()).to(half).item()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [None, torch.sparse_csr], ids=str)
def test_gradients_reach_the_stored_values(device, dtype, form, kind, dim, layout):
    cells = torch.randperm(20 * 30)[:100].sort().values
    x, dense = sparse_matrix(
        kind, cells // 30, cells % 30, integers(100, dtype=dtype), (20, 30), device
    )
    proj, matrix = make(form, x.shape[dim], 8, 2, device)
    y = proj(x.requires_grad_(), dim, layout=layout)
    weights = integers(*y.shape, dtype=dtype, device=device)
    (gradient,) = torch.autograd.grad(y.to_dense(), x, weights)
    assert (gradient.layout, gradient._nnz()) == (x.layout, 100)
    expected = matrix.transpose(weights, dim)
    expected.value *= dense != 0
    expected.check(gradient.to_dense())


@pytest.mark.parametrize("kind", KINDS)
def test_a_sparse_result_shares_no_memory_with_the_input(device, kind):
    x, dense = random_sparse(kind, (5, 30), 20, device=device)
    y = sjlt.project(x, 1000, seed=1, layout=torch.sparse_csr)
    for part in (y.crow_indices(), y.col_indices(), y.values()):
        part.zero_()
    assert torch.equal(x.to_dense().cpu(), dense)


def test_indices_that_change_before_the_backward_pass(device):
    x = random_sparse("csr", (5, 30), 20, device=device)[0].requires_grad_()
    y = sjlt.project(x, 8, seed=1)
    x.col_indices().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_never_become_dense(device):
    indices = torch.tensor([[0, 1, 1], [2**40 - 1, 7, 7]], device=device)
    values = normal(3, dtype=torch.float64, device=device).requires_grad_()

    def call(values, layout):
        x = torch.sparse_coo_tensor(indices, values, (2, 2**40))
        y = sjlt.project(x, 2**31 - 1 if layout else 8, 2, seed=0, layout=layout)
        return y.values() if layout else y

    for layout in (None, torch.sparse_csr):
        assert torch.autograd.gradcheck(call, (values, layout), nondet_tol=1e-14)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_mode_repeats(device, form, kind):
    where = torch.randint(30, (2, 50_000))
    x, dense = sparse_matrix(kind, *where, normal(50_000), (30, 30), device)
    proj, matrix = make(form, 30, 8, 2, device)
    for layout in (None, torch.sparse_csr):
        first, *others = (proj(x, layout=layout).to_dense() for _ in range(4))
        assert all(other.equal(first) for other in others)
        torch.testing.assert_close(
            first.cpu().double(), matrix.project(dense).value, atol=1e-3, rtol=0
        )


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("kind", ["csr", "coo"])
def test_the_cpu_gives_the_same_bits_on_any_threads(kind):
    where = (torch.rand(2, 200_000) ** 4 * 300).long()
    x, _ = sparse_matrix(kind, *where, normal(200_000), (300, 300), "cpu")
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        results.append(sjlt.project(x, 64, 2, seed=0))
    assert results[0].equal(results[1])


@pytest.mark.usefixtures("without_native_functions")
@pytest.mark.parametrize("kind", KINDS)
def test_devices_without_a_kernel(device, form, kind):
    x, dense = random_sparse(kind, (70, 90), 2000, torch.bfloat16, device)
    for dim in (0, 1):
        check_both_layouts(*make(form, x.shape[dim], 50, 3, device), x, dense, dim)


@pytest.mark.parametrize(
    ("starts", "columns", "error", "message"),
    [
        ([0, 2, 3], [0, 5, 1], IndexError, r"col_indices must lie in \[0, 5\), but holds 5"),
        ([0, 2, 3], [0, -(2**40), 1], IndexError, "but holds -1099511627776"),
        ([1, 2, 3], [0, 1, 1], ValueError, "crow_indices must rise from 0 to its 3 entries"),
        ([0, 2, 2**40], [0, 1, 1], ValueError, "must rise"),
        ([0, 2**40, 3], [0, 1, 1], ValueError, "must rise"),
        ([0, -9, 3], [0, 1, 1], ValueError, "must rise"),
    ],
)
def test_one_plan_of_each_kind_refuses_malformed_csr(device, form, starts, columns, error, message):
    parts = (torch.tensor(each, device=device) for each in (starts, columns, [1.0, 2.0, 3.0]))
    x = torch.sparse_csr_tensor(*parts, (2, 5), check_invariants=False)
    for dim in (0, 1):
        for layout in (None, torch.sparse_csr):
            with pytest.raises(error, match=message):
                make(form, x.shape[dim], 4, 2, device)[0](x, dim, layout=layout)


@pytest.mark.parametrize("indices", [[[0, 2], [0, 1]], [[-1, 1], [0, 1]], [[1, 0], [2**40, 1]]])
@pytest.mark.parametrize("tracked", [False, True])
def test_malformed_coo(device, indices, tracked):
    parts = torch.tensor(indices, device=device), torch.ones(2, device=device)
    x = torch.sparse_coo_tensor(*parts, (2, 5), check_invariants=False).requires_grad_(tracked)
    for dim in (0, 1):
        with pytest.raises(IndexError, match=r"indices\(\)\[.\] must lie in"):
            sjlt.project(x, 4, seed=0, dim=dim)


def test_a_table_row_out_of_range(device):
    proj, _ = make("tables", 5, 4, 2, device)
    proj.rand_indices[3, 1] = 4
    for x in (torch.ones(5, 5).to_sparse_csr(), torch.ones(5, 5).to_sparse_csc()):
        for layout in (None, torch.sparse_csr):
            with pytest.raises(IndexError, match="but holds 4"):
                proj(x, layout=layout)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.eye(4).to_sparse_bsr(2), TypeError, "CSR, CSC or COO, but is torch.sparse_bsr"),
        (torch.eye(4).int().to_sparse(), TypeError, "but is torch.int32"),
        (torch.eye(4).to_sparse(1), ValueError, "no dense dimensions"),
        (torch.ones(2, 4, 4).to_sparse_csr(), ValueError, r"a matrix.* \[2, 4, 4\]"),
        (torch.eye(3).to_sparse(), ValueError, r"original_dim \(4\), but is 3"),
    ],
    ids=range(5),
)
def test_tensors_that_are_refused(x, error, message):
    with pytest.raises(error, match=message):
        sjlt.SJLTProjection(4, 2)(x)
