"""Lists, sparse input and backward passes under torch.compile."""

import pytest
import torch
from reference import Matrix
from support import concatenated, make, normal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import sjlt

D, K, C = 11, 8, 3


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def one_graph(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_inside_a_custom_backward_pass(device, form):
    proj, matrix = make(form, D, K, C, device)
    grass = sjlt.GraSSProjection(D, K, device=device)

    class Compress(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            pieces = [gradient[:, :4], gradient[:, 4:]]
            y = sjlt.project(gradient, K, C, seed=1) + proj(gradient) + proj(pieces) + grass(pieces)
            return sjlt.transpose(y, D, C, seed=1) + proj.transpose(y)

    x, weights = (normal(2, D, dtype=torch.float64, device=device) for _ in range(2))
    one_graph(lambda x: Compress.apply(x))(x.requires_grad_()).backward(weights)
    seeded, own = Matrix.seeded(D, K, C, 1).dense(device), matrix.dense(device)
    assert_close(x.grad, (weights @ (seeded + 2 * own).T + grass(weights)) @ (seeded + own))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_grass_on_a_list(device, requires_grad):
    grass = sjlt.GraSSProjection(D, K, C, mask=6, rescale=True, device=device, seed=1)
    grads = [
        normal(2, *shape, dtype=torch.float64, device=device).requires_grad_(requires_grad)
        for shape in ((3, 2), (), (4,))
    ]
    dense = Matrix.seeded(6, K, C, 1).dense(device) * (D / 6) ** 0.5
    results = one_graph(grass)(grads), concatenated(grads)[:, grass.mask] @ dense.T
    assert_close(*results)
    if requires_grad:
        assert_close(*(torch.autograd.grad(result.sum(), grads) for result in results))


def test_code_that_reads_the_buffers_itself(device):
    proj, matrix = make("tables", D, K, C, device)

    def transpose(y):
        terms = y[:, proj.rand_indices] * proj.rand_signs.to(y)
        return terms.sum(-1)[:, : len(proj.rand_signs[:, 0])] * proj.rand_indices.shape[1] ** -0.5

    y = normal(2, K, dtype=torch.float64, device=device)
    assert_close(one_graph(transpose)(y), y @ matrix.dense(device))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_buffers_and_compiles(device, form, strict):
    (proj, _), (other, matrix) = (make(form, D, K, C, device, seed) for seed in (1, 2))
    x = normal(2, D, device=device)
    module = torch.export.export(proj, (x,), strict=strict).run_decompositions().module()
    module.load_state_dict(other.state_dict(), strict=False)  # an unused seed may be gone
    matrix.project(x).check(one_graph(module)(x))


def test_a_state_as_an_argument(device, form):
    (proj, _), (other, matrix) = (make(form, D, K, C, device, seed) for seed in (1, 2))
    call = one_graph(lambda state, x: torch.func.functional_call(proj, state, x))
    x = normal(2, D, device=device)
    for state in (dict(other.named_buffers()), other.state_dict()):
        matrix.project(x).check(call(state, x))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
def test_sparse_input_breaks_the_graph(device, layout):
    proj, matrix = make("seeded", D, K, C, device)
    dense, a = (normal(n, D, dtype=torch.float64, device=device).relu() for n in (3, D))

    def call(x, a):
        sampled = sjlt.sampled_matmul(x, a[:3].sin(), a).to_dense()
        return proj(x).sin(), sjlt.project([x], K, C, seed=7), proj(a.to_sparse()), sampled

    y = dense @ matrix.dense(device).T
    expected = y.sin(), y, a @ matrix.dense(device).T, a[:3].sin() @ a * (dense > 0)
    x = dense.to_sparse(layout=layout)
    assert_close(torch.compile(call, backend="aot_eager")(x, a), expected)


@pytest.mark.skipif(torch.__version__ < "2.8.dev0", reason="its interfaces came with PyTorch 2.8")
def test_compiled_autograd_after_an_eager_forward_pass(device, form):
    counter = CompileCounterWithBackend("aot_eager")
    for seed in (1, 2):
        proj, matrix = make(form, D, K, C, device, seed)
        own, seeded = matrix.dense(device), Matrix.seeded(D, K, C, seed, seed).dense(device)
        x = normal(2, D, dtype=torch.float64, device=device).requires_grad_()
        y = proj(x) + proj([x[:, :4], x[:, 4:]]) + sjlt.project(x, K, C, seed=seed, offset=seed)
        loss = proj.transpose(y).sin().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter)):
            loss.backward()
        expected = (x @ (2 * own + seeded).T @ own).sin().sum()
        assert_close(x.grad, torch.autograd.grad(expected, x)[0])
    assert counter.frame_count
