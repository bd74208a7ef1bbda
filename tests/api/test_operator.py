"""Derivatives, transforms and compilers, each against the dense matrix."""

import io

import pytest
import torch
from reference import Matrix
from support import make, normal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vmap
from torch.testing import assert_close

import sjlt
from sjlt import SJLTProjection

D, K, C = 30, 8, 3


@pytest.fixture(params=["project", "transpose"])
def linear(request, device, form):
    """One direction of one form, the same map as a dense product, and an input for both."""
    proj, matrix = make(form, D, K, C, device)
    call, dense = proj, matrix.dense(device)
    if request.param == "transpose":
        call, dense = proj.transpose, dense.T
    x = normal(4, 2, dense.shape[1], dtype=torch.float64, device=device)
    return call, lambda x: x @ dense.T, x


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dim", [0, -1])
def test_opcheck(device, dim):
    proj, _ = make("tables", D, K, C, device)
    spec, *tables = (buffer.clone() for buffer in proj.buffers())
    ops = torch.ops.sjlt
    x, y = (normal(n, n, device=device).requires_grad_() for n in (D, K))
    for operator, arguments in [
        (ops.project, (x, K, dim, C, 0, spec, 0, False)),
        (ops.project, (x.detach().half(), K, dim, C, -5, None, 77, True)),
        (ops.transpose, (y, D, dim, C, 5, None, 77, False)),
        (ops.project_tables, (x, K, dim, *tables, 0, False)),
        (ops.transpose_tables, (y, D - 2, dim, *tables, 2, False)),
        (ops.project_list, ([x, x[:, 1:].detach().half()], [0, 99], K, C, 0, spec)),
        (ops.tables, (spec, D, K, C)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("k", "c", "offset"),
    [(0, 1, 0), (2**31, 1, 0), (8, 0, 0), (8, 9, 0), (8, 1, -1), (8, 1, 2**63 - 2)],
)
def test_an_operator_called_directly_refuses_impossible_sizes(device, k, c, offset):
    x = normal(2, 3, device=device)
    message = f"original_dim=3, proj_dim={k}, c={c} and offset={offset}"
    with pytest.raises(ValueError, match=message):
        torch.ops.sjlt.project(x, k, 1, c, 0, None, offset, False)


def test_gradcheck(linear):
    call, _, x = linear
    x = x[:1].requires_grad_()
    options = {"check_batched_grad": True, "nondet_tol": 1e-14}
    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=True, **options)


def test_gradients_of_the_functions(device, dtype):
    matrix = Matrix.seeded(D, K, C, 1, offset=100)
    x = normal(D, 4, dtype=dtype, device=device).requires_grad_()
    wide = torch.promote_types(dtype, torch.float32)
    total = torch.zeros(K, 4, dtype=wide, device=device)
    sjlt.project(x, K, C, seed=1, dim=0, offset=100, out=total).sum().backward()
    matrix.transpose(torch.ones_like(total), 0).check(x.grad)


def test_forward_mode(linear):
    call, dense, x = linear
    tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(call(forward_ad.make_dual(x, tangent)))
    assert_close(tuple(result), (dense(x), dense(tangent)))


def loss_of(call):
    return lambda x: call(x).sin().sum()


TRANSFORMS = {
    "vmap": vmap,
    "vmap over a middle dimension": lambda call: vmap(call, in_dims=1, out_dims=2),
    "grad": lambda call: grad(loss_of(call)),
    "vmap(grad)": lambda call: vmap(grad(loss_of(call))),
    "jvp": lambda call: lambda x: jvp(call, (x,), (x.cos(),)),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda call: hessian(loss_of(call)),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(linear, transform):
    call, dense, x = linear
    assert_close(TRANSFORMS[transform](call)(x), TRANSFORMS[transform](dense)(x))


@pytest.mark.parametrize("transform", ["vmap", "vmap(grad)", "jvp"])
def test_compiled_transforms(linear, transform):
    call, dense, x = linear
    wrapped = TRANSFORMS[transform](lambda x: call(x))
    compiled = torch.compile(wrapped, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), TRANSFORMS[transform](dense)(x))


def test_vmap_is_one_call(device, form):
    proj, matrix = make(form, D, K, C, device)
    x = normal(D, 5, 6, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = vmap(lambda sample: proj(sample, dim=0), in_dims=2, out_dims=2)(x)
    matrix.project(x, 0).check(y)
    # Once on the way in, and once for the whole batch.
    assert sum(event.name.startswith("sjlt::") for event in profile.events()) <= 2


def test_vmap_over_an_ensemble(device, form):
    members = [make(form, D, K, C, device, seed) for seed in range(3)]
    _, buffers = stack_module_state([proj for proj, _ in members])
    x = normal(4, D, device=device)
    results = vmap(lambda state: functional_call(members[0][0], state, x))(buffers)
    for y, (_, matrix) in zip(results, members, strict=True):
        matrix.project(x).check(y)


def test_one_compilation_serves_every_batch_and_seed(device, form):
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, backend=counter)
    def round_trip(proj, x):
        return proj.transpose(proj(x).tanh())

    for batch, seed in [(4, 1), (7, 2), (33, 2**63 + 3)]:
        proj, matrix = make(form, D, K, C, device, seed)
        dense = matrix.dense(device)
        x = normal(batch, D, dtype=torch.float64, device=device).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        results = round_trip(proj, x), (x @ dense.T).tanh() @ dense
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))
    assert counter.frame_count == 1


def test_the_functions_compile_for_any_seed_and_offset(device):
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def project(x, seed, offset):
        return sjlt.project(x, 8, 3, seed=seed, offset=offset)

    for batch, seed, offset in [(4, 5, 100), (7, 2**62 + 6, 2**40), (9, 11, 12)]:
        x = normal(batch, D, device=device)
        Matrix.seeded(D, K, C, seed, offset).project(x).check(project(x, seed, offset))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, form, strict):
    proj, matrix = make(form, D, K, C, device)
    batch = {0: torch.export.Dim("batch")}
    example = (normal(4, D, device=device),)
    program = torch.export.export(proj, example, dynamic_shapes=(batch,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = normal(9, D, device=device)
    matrix.project(x).check(torch.export.load(file).module()(x))


def test_autocast_keeps_the_inputs_dtype(device, form):
    proj, matrix = make(form, D, K, C, device)
    layer = torch.nn.Linear(D, D, device=device)
    x = normal(4, D, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        hidden = layer(x)
        plain, reduced = proj(x), proj(hidden)
    assert (plain.dtype, reduced.dtype) == (torch.float32, torch.bfloat16)
    matrix.project(x).check(plain)
    matrix.project(hidden).check(reduced)
    reduced.sum().backward()
    expected = 4 * matrix.dense(device).sum(0).float()
    assert_close(layer.bias.grad, expected, rtol=2**-7, atol=0)


def test_inference_mode(linear):
    call, dense, x = linear
    with torch.inference_mode():
        assert_close(call(x.clone()), dense(x))


def test_meta_tensors(form):
    proj = make(form, D, K, C, "cpu")[0].to("meta")
    x = torch.empty(D, 5, device="meta", dtype=torch.half, requires_grad=True)
    y = proj(x, dim=0)
    y.sum().backward()
    assert (y.shape, y.dtype, x.grad.shape) == ((K, 5), torch.half, (D, 5))


def test_the_backward_pass_uses_the_matrix_of_its_forward_pass(device):
    proj, matrix = make("seeded", D, K, C, device)
    x = normal(4, D, device=device).requires_grad_()
    y = proj(x)
    proj.load_state_dict(SJLTProjection(D, K, C, seed=1234).state_dict())
    y.sum().backward()
    matrix.transpose(torch.ones_like(y)).check(x.grad)

    signs = proj.rand_signs
    y = proj(x)
    signs.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
