"""The sampled product against the dense one in float64."""

import io

import pytest
import torch
from reference import Expected, Matrix
from support import guarded, normal, sparse_matrix
from torch.autograd import forward_ad
from torch.testing import assert_close

from sjlt import _C, project, sampled_matmul

H100 = (132, 2048, 233472, 232448, 1980, 3352)


def random_pattern(kind, shape, density, device, index_dtype=torch.int64):
    mask = torch.rand(shape) < density
    mask[-1:] = False
    where = mask.nonzero()[torch.randperm(int(mask.sum()))].T
    return sparse_matrix(kind, *where, torch.zeros(where.shape[1]), shape, device, index_dtype)[
        0
    ], mask


def check(result, mask, a, b):
    assert (result.dtype, result.device) == (a.dtype, a.device)
    eps = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps
    a, b = (each.detach().cpu().double() for each in (a, b))
    slack = (a.shape[-1] + 1) * eps * (a.abs() @ b.abs())
    Expected(a @ b * mask, slack * mask).check(result.cpu().to_dense())


@pytest.mark.parametrize("inner", [0, 1, 7, 32, 200])
@pytest.mark.parametrize("kind", ["csr", "coo", "coalesced"])
def test_inner_sizes_and_views(device, dtype, kind, inner):
    pattern, mask = random_pattern(kind, (50, 70), 0.1, device, torch.int32)
    a, b = (
        normal(50, inner, dtype=dtype, device=device),
        normal(inner, 70, dtype=dtype, device=device),
    )
    for layouts in [
        ("contiguous", "transposed"),
        ("unaligned", "contiguous"),
        ("transposed", "strided"),
    ]:
        result = sampled_matmul(pattern, *map(guarded, (a, b), layouts))
        assert result.layout == pattern.layout
        check(result, mask, a, b)


@pytest.mark.parametrize(("density", "in_panels"), [(0.002, False), (0.5, True)])
@pytest.mark.parametrize("inner", [20, 530])
def test_one_plan_of_each_kind(device, dtype, density, in_panels, inner):
    pattern, mask = random_pattern("csr", (1100, 500), density, device)
    assert _C._uses_panels(1100, 500, pattern._nnz(), inner, H100) == in_panels
    a, b = (
        normal(2, *shape, dtype=dtype, device=device) for shape in ((1100, inner), (inner, 500))
    )
    for each in (pattern, mask.to_sparse_csr().to(device)):  # unsorted, and sorted
        check(sampled_matmul(each, a, b), mask, a, b)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("batches", [((3,), (3,)), ((), (2,)), ((2, 1), (3,))], ids=str)
@pytest.mark.parametrize("shared", [True, False])
def test_batches(device, layout, batches, shared):
    a, b = normal(*batches[0], 6, 5, device=device), normal(*batches[1], 5, 8, device=device)
    batch = () if shared else torch.broadcast_shapes(*batches)
    mask = (torch.rand(*batch, 48).argsort() < 11).view(*batch, 6, 8)
    check(sampled_matmul(mask.to_sparse(layout=layout).to(device), a, b), mask, a, b)


def test_empty_patterns_and_batches(device):
    a, b = normal(4, 3, device=device), normal(3, 5, device=device)
    for pattern in (torch.zeros(4, 5).to_sparse_csr(), torch.zeros(4, 5).to_sparse()):
        check(sampled_matmul(pattern.to(device), a, b), 0, a, b)
    for pattern in (torch.ones(4, 5).to_sparse_csr(), torch.ones(4, 5).to_sparse()):
        assert sampled_matmul(pattern.to(device), a.expand(0, 4, 3), b).shape == (0, 4, 5)


def test_repeated_coordinates_count_once(device):
    pattern = torch.sparse_coo_tensor([[1, 0, 1], [1, 0, 1]], [1, 1, -1], (2, 2), device=device)
    a = normal(2, 2, device=device)
    check(sampled_matmul(pattern, a, a), torch.eye(2), a, a)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_gradients(device, layout, batch):
    mask = (torch.rand(*batch, 12).argsort() < 5).view(*batch, 3, 4)
    pattern = mask.to_sparse(layout=layout).to(device)
    a, b = (normal(*shape, dtype=torch.float64, device=device) for shape in ((2, 3, 2), (2, 4)))
    inputs = a.requires_grad_(), b.requires_grad_()
    # PyTorch cannot differentiate to_dense() of a batch of CSR matrices.
    for read in [torch.Tensor.values] + [torch.Tensor.to_dense] * (layout == torch.sparse_coo):
        assert torch.autograd.gradcheck(
            lambda a, b, read=read: read(sampled_matmul(pattern, a, b)), inputs, nondet_tol=1e-13
        )


def small_problem(layout, batch, device):
    mask = (torch.rand(*batch, 12).argsort() < 5).view(*batch, 3, 4).to(device)
    a, b = (normal(*shape, dtype=torch.float64, device=device) for shape in ((3, 2), (2, 4)))
    return mask.cpu().to_sparse(layout=layout).to(device), mask, a, b


def three_derivatives(call, a, b):
    inputs, found = (a.clone().requires_grad_(), b.clone().requires_grad_()), []
    loss = call(*inputs).sin().sum()
    for _ in range(3):
        found.append(torch.autograd.grad(loss, inputs, create_graph=True))
        loss = sum(each.sin().sum() for each in found[-1])
    return found


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_higher_derivatives_through_the_values(device, layout, batch):
    pattern, mask, a, b = small_problem(layout, batch, device)
    expected = three_derivatives(lambda a, b: a @ b * mask, a, b)
    for read in (lambda result: result.values(), torch.Tensor.values):
        found = three_derivatives(lambda a, b, f=read: f(sampled_matmul(pattern, a, b)), a, b)
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["scaled", "transposed", "projected", "to CSR"])
def test_higher_derivatives_through_later_operations(device, name):
    pattern, mask, a, b = small_problem(torch.sparse_csr, (), device)
    S = Matrix.seeded(4, 3, 2, 0).dense(device)
    sparse, dense = {
        "scaled": (lambda x: (x * 2).values(), lambda x: x * 2),
        "transposed": (lambda x: x.t().values(), lambda x: x),
        "projected": (lambda x: project(x, 3, 2, seed=0), lambda x: x @ S.T),
        "to CSR": (
            lambda x: project(x, 3, 2, seed=0, layout=torch.sparse_csr).values(),
            lambda x: x @ S.T,
        ),
    }[name]
    found = three_derivatives(lambda a, b: sparse(sampled_matmul(pattern, a, b)), a, b)
    assert_close(found, three_derivatives(lambda a, b: dense(a @ b * mask), a, b))


def test_the_gradient_of_summed_values_is_contiguous(device):
    pattern, _, a, b = small_problem(torch.sparse_csr, (), device)
    result = sampled_matmul(pattern, a.requires_grad_(), b)
    assert torch.autograd.grad(result.values().sum(), result)[0].values().is_contiguous()


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
def test_a_second_derivative_through_two_readers(device, layout):
    pattern, _, a, b = small_problem(layout, (), device)

    def call(a, b):
        result = sampled_matmul(pattern, a, b)
        return result.to_dense() * result.values().sum()

    inputs = a.requires_grad_(), b.requires_grad_()
    assert torch.autograd.gradgradcheck(call, inputs, nondet_tol=1e-13)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str)
def test_higher_derivatives_of_a_projection_of_the_callers_own_tensor(device, layout):
    _, mask, a, b = small_problem(torch.sparse_csr, (), device)
    S = Matrix.seeded(4, 3, 2, 0).dense(device)
    found = three_derivatives(
        lambda a, b: project((a @ b * mask).to_sparse(layout=layout), 3, 2, seed=0), a, b
    )
    assert_close(found, three_derivatives(lambda a, b: (a @ b * mask) @ S.T, a, b))


def test_a_result_with_a_gradient_is_saved_as_a_plain_tensor(device):
    pattern, mask, a, b = small_problem(torch.sparse_csr, (), device)
    file = io.BytesIO()
    torch.save(sampled_matmul(pattern, a.requires_grad_(), b), file)
    file.seek(0)
    check(torch.load(file, weights_only=True), mask.cpu(), a, b)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_the_result_shares_no_memory_with_the_pattern(device, layout, batch):
    _, mask, a, b = small_problem(layout, batch, device)
    pattern = mask.to(a).cpu().to_sparse(layout=layout).to(device)
    if not batch:
        sampled_matmul(pattern, a, b).add_((~mask).to(a).to_sparse(layout=layout))
    sampled_matmul(pattern, a, b).zero_()
    result = sampled_matmul(pattern, a, b)
    (result.indices() if layout == torch.sparse_coo else result.col_indices()).zero_()
    assert_close(pattern, mask.to(a).cpu().to_sparse(layout=layout).to(device))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("per_row", [1, 3])
@pytest.mark.parametrize("rows", [4095, 4096, 4097])
def test_the_result_has_all_the_indices(device, index_dtype, per_row, rows):
    """A GPU copies them in blocks, and there is one more start than there are rows."""
    starts = per_row * torch.arange(rows + 1, dtype=index_dtype, device=device)
    columns = torch.rand(rows, 9).argsort()[:, :per_row].sort().values.flatten().to(starts)
    values = torch.zeros(len(columns), device=device)
    pattern = torch.sparse_csr_tensor(starts, columns, values, (rows, 9), check_invariants=True)
    result = sampled_matmul(pattern, values.new_ones(rows, 2), values.new_ones(2, 9))
    assert_close(result.crow_indices(), starts)
    assert_close(result.col_indices(), columns)
    assert_close(result.values(), values + 2)


def test_a_pattern_that_changes_before_the_backward_pass(device):
    pattern, _, a, b = small_problem(torch.sparse_csr, (), device)
    values = sampled_matmul(pattern, a.requires_grad_(), b).values()
    pattern.col_indices().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values.sum().backward()


def forward_mode(call):
    def tangent(a, b):
        with forward_ad.dual_level():
            duals = (forward_ad.make_dual(each, each.cos()) for each in (a, b))
            return forward_ad.unpack_dual(call(*duals)).tangent

    return tangent


TRANSFORMS = {
    "forward_ad": forward_mode,
    "jvp": lambda call: lambda a, b: torch.func.jvp(call, (a, b), (a.cos(), b.cos())),
    "jacfwd": lambda call: torch.func.jacfwd(call, (0, 1)),
    "jacrev": lambda call: torch.func.jacrev(call, (0, 1)),
    "hessian": lambda call: torch.func.hessian(lambda a, b: call(a, b).sin().sum()),
    "vmap": lambda call: lambda a, b: torch.vmap(call, (0, None))(torch.stack([a, a.cos()]), b),
}


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, layout, batch, name):
    pattern, mask, a, b = small_problem(layout, batch, device)
    where = mask.flatten().nonzero()[:, 0]
    for sampled, dense in [
        (lambda a, b: sampled_matmul(pattern, a, b).to_dense(), lambda a, b: a @ b * mask),
        (
            lambda a, b: sampled_matmul(pattern, a, b).values().flatten(),
            lambda a, b: (a @ b * mask).flatten()[where],
        ),
    ]:
        assert_close(TRANSFORMS[name](sampled)(a, b), TRANSFORMS[name](dense)(a, b))


def test_a_tangent_is_never_dropped(device):
    pattern, mask, a, b = small_problem(torch.sparse_csr, (), device)
    tangent = forward_mode(lambda a, b: sampled_matmul(pattern, a, b))(a, b)
    assert_close(tangent.to_dense(), (a.cos() @ b + a @ b.cos()) * mask)
    with pytest.raises(NotImplementedError, match=r"call values\(\) or to_dense\(\)"):
        forward_mode(lambda a, b: sampled_matmul(pattern, a, b) @ b.T)(a, b)


def test_gradients_in_every_dtype(device, dtype):
    pattern, mask = random_pattern("csr", (30, 20), 0.3, device)
    a, b = (
        normal(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((30, 9), (9, 20))
    )
    sampled_matmul(pattern, a, b).to_dense().sum().backward()
    weights = mask.to(a)
    check(a.grad, 1, weights, b.T)
    check(b.grad, 1, a.T, weights)


@pytest.mark.usefixtures("without_native_functions")
def test_devices_without_a_kernel(device, dtype):
    pattern, mask = random_pattern("csr", (50, 70), 0.1, device)
    a, b = normal(2, 50, 9, dtype=dtype, device=device), normal(9, 70, dtype=dtype, device=device)
    check(sampled_matmul(pattern, a, b), mask, a, b)


def test_malformed_patterns(device):
    a, ones = torch.ones(2, 2, device=device), torch.ones(2, device=device)

    def csr(starts, columns):
        parts = (torch.tensor(each, device=device) for each in (starts, columns))
        return torch.sparse_csr_tensor(*parts, ones, (2, 2), check_invariants=False)

    with pytest.raises(IndexError, match="but holds 1099511627776"):
        sampled_matmul(csr([0, 1, 2], [0, 2**40]), a, a)
    with pytest.raises(ValueError, match="must rise"):
        sampled_matmul(csr([0, 2**40, 2], [0, 1]), a, a)
    indices = torch.tensor([[0, 2], [0, 1]], device=device)
    with pytest.raises(IndexError, match="but holds 2"):
        sampled_matmul(torch.sparse_coo_tensor(indices, ones, (2, 2), check_invariants=False), a, a)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"pattern": torch.eye(2)}, TypeError, "CSR or COO tensor, but is torch.strided"),
        ({"a": torch.ones(2, 3).half()}, TypeError, "torch.float16 and torch.float32"),
        ({"a": torch.ones(2, 3).int()}, TypeError, "a must be float16"),
        ({"b": torch.ones(4, 2)}, ValueError, r"\[2, 2\], \[2, 3\] and \[4, 2\]"),
        ({"b": torch.ones(3)}, ValueError, r"\[2, 3\] and \[3\]"),
        ({"b": torch.ones(3, 2, device="meta")}, ValueError, "one device"),
        (
            {"pattern": torch.ones(1, 2, 2).to_sparse(), "b": torch.ones(4, 3, 2)},
            ValueError,
            r"batch dimensions must be \[4\] or none",
        ),
    ],
    ids=range(7),
)
def test_bad_arguments(arguments, error, message):
    good = {"pattern": torch.eye(2).to_sparse(), "a": torch.ones(2, 3), "b": torch.ones(3, 2)}
    with pytest.raises(error, match=message):
        sampled_matmul(**good | arguments)


def test_a_write_to_a_result_of_forward_mode_is_not_lost():
    a = torch.ones(2, 2)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a, a)
        result = sampled_matmul(torch.eye(2).to_sparse(), dual, a)
    with pytest.raises(NotImplementedError, match="not in place"):
        result *= 2
    assert torch.equal((result * 2).to_dense(), 4 * torch.eye(2))
