"""Lists and dicts of tensors give the projection of their concatenation."""

import pytest
import torch
from reference import Matrix
from support import (
    DTYPES,
    check_and_poison,
    concatenated,
    each_plan,
    integers,
    make,
    needs_cuda,
    normal,
)

import sjlt

SHAPES = [(40, 33), (40,), (), (0, 7), (5, 3, 3, 3), (1,), (300, 64), (10,)]


def gradients(batch, dtype, device, shapes=SHAPES):
    return {
        f"g{i}": integers(batch, *shape, dtype=dtype, device=device)
        for i, shape in enumerate(shapes)
    }


@pytest.mark.parametrize("batch", [0, 1, 5])
@pytest.mark.parametrize(("k", "c"), [(64, 1), (50, 3), (30_000, 2)])
def test_dicts_and_lists(device, dtype, form, batch, k, c):
    grads = gradients(batch, dtype, device)
    whole = concatenated(grads.values())
    proj, matrix = make(form, whole.shape[1], k, c, device)
    for x in (grads, list(grads.values()), tuple(grads.values()), grads.values()):
        y = proj(x)
        assert (y.dtype, y.device) == (dtype, device)
        matrix.project(whole, parts=len(grads)).check(y)


def test_views_and_mixed_dtypes(device):
    base = integers(6, 20, 30, device=device)
    grads = [base.mT, base[:, :, 1:], base[:, 3], base[:, :, 3], base[:1].expand(6, -1, -1)]
    grads += [base[..., ::2], torch._neg_view(base), base.half(), base.bfloat16(), base[:, 1:, 0]]
    whole = concatenated(grads)
    y = sjlt.project(grads, 100, 3, seed=1, offset=2**50)
    assert y.dtype == torch.float32
    Matrix.seeded(whole.shape[1], 100, 3, 1, 2**50).project(whole, parts=len(grads)).check(y)
    assert sjlt.project([base, base.double()], 8, seed=1).dtype == torch.float64


@pytest.mark.parametrize("batch", [1, 3])
def test_many_permuted_tensors(device, dtype, form, batch):
    shapes = [(70, 131), (3, 2000), (5, 7), (16, 16)] * 70
    grads = [each.mT for each in gradients(batch, dtype, device, shapes).values()]
    grads.insert(9, integers(batch, 50, dtype=dtype, device=device))
    grads.append(integers(batch, 5, 3, 3, 4, dtype=dtype, device=device).movedim(-1, 2))
    whole = concatenated(grads)
    proj, matrix = make(form, whole.shape[1], 300, 2, device)
    matrix.project(whole, parts=len(grads)).check(proj(grads))


def test_a_large_batch_of_thin_tensors(device, dtype, form):
    grads = gradients(390, dtype, device, [(17,), (64,), (130,), (20, 9), (1,)] * 4)
    grads = [each.mT if each.dim() == 3 else each for each in grads.values()]
    whole = concatenated(grads)
    proj, matrix = make(form, whole.shape[1], 300, 3, device)
    matrix.project(whole, parts=len(grads)).check(proj(grads))


@pytest.mark.parametrize(("k", "c"), [(1024, 1), (5003, 4), (70_001, 2)])
@pytest.mark.parametrize("dtypes", [DTYPES[:3], DTYPES[3:]], ids=["mixed", "float64"])
def test_one_plan_of_each_kind_for_short_pieces(device, dtypes, k, c):
    """They are given with gaps between them, as for a sharded model."""
    sizes = [1, 700, 31, 3000, 33, 512] * 50
    grads = [
        integers(3, size, dtype=dtypes[i % len(dtypes)], device=device)
        for i, size in enumerate(sizes)
    ]
    kept = [i for i in range(len(sizes)) if i % 11 != 2]
    offsets = [2**40 + sum(sizes[:i]) for i in kept]
    y = torch.ops.sjlt.project_list([grads[i] for i in kept], offsets, k, c, 5, None)
    whole = concatenated(each * (i in kept) for i, each in enumerate(grads))
    Matrix.seeded(sum(sizes), k, c, 5, 2**40).project(whole, parts=len(kept)).check(y)


@pytest.mark.parametrize("narrow", [torch.float32, torch.bfloat16], ids=str)
def test_one_float64_tensor_gives_all_its_accuracy(device, form, narrow):
    grads = [normal(3, 500, dtype=each, device=device) for each in (narrow, torch.float64, narrow)]
    grads.append(grads[0].to_sparse())
    whole = concatenated([each.to_dense() for each in grads])
    proj, matrix = make(form, 2000, 16, 2, device)
    matrix.project(whole, parts=4).check(proj(grads))
    matrix.project(whole, parts=4).check(proj([each.requires_grad_() for each in grads]))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_an_empty_float32_tensor_keeps_the_sums_from_being_rounded(device, form, narrow):
    grads = [normal(3, size, dtype=narrow, device=device) for size in (500, 300)]
    grads.append(torch.empty(3, 0, device=device))
    proj, matrix = make(form, 800, 16, 2, device)
    y = proj(grads)
    assert y.dtype == torch.float32
    matrix.project(concatenated(grads), parts=2).check(y)


@pytest.mark.parametrize("shapes", [[(900,)], [(900,), (40, 30)], SHAPES[:2]], ids=str)
@pytest.mark.parametrize("batch", [2, 300])
def test_the_operator_rounds_once_if_asked(device, dtype, batch, shapes):
    grads = list(gradients(batch, dtype, device, shapes).values())
    offsets = [5000 * number for number in range(len(grads))]
    arguments = grads, offsets, 16, 4, 7, None
    sums = torch.ops.sjlt.project_list(*arguments)
    assert sums.dtype == torch.promote_types(dtype, torch.float32)
    rounded = torch.ops.sjlt.project_list(*arguments, unrounded=False)
    torch.testing.assert_close(rounded, sums.to(dtype), rtol=0, atol=0)


def test_sparse_tensors_count(device, dtype, form):
    embedding = torch.nn.Embedding(20, 3, sparse=True, device=device, dtype=dtype)
    embedding(torch.tensor([4, 19, 4], device=device)).sum().backward()
    dense = integers(1, 6, 5, dtype=dtype, device=device).relu()
    sparse = [embedding.weight.grad[None], dense.to_sparse(), dense[:, 0].to_sparse_csr()]
    for grads in (sparse, [dense, *sparse[:2], dense, sparse[2]]):
        whole = concatenated([each.to_dense() for each in grads])
        proj, matrix = make(form, whole.shape[1], 16, 2, device)
        matrix.project(whole, parts=len(grads)).check(proj(grads))
        grass = sjlt.GraSSProjection(whole.shape[1], 16, device=device)
        torch.testing.assert_close(grass(grads), grass(whole))


def test_gradients(device, dtype, form):
    grads = list(gradients(3, dtype, device).values())
    grads[0], grads[4] = grads[0].mT, grads[4].cpu()
    proj, matrix = make(form, concatenated(each.cpu() for each in grads).shape[1], 50, 3, device)
    for index, each in enumerate(grads):
        each.requires_grad_(index != 5)
    weights = integers(3, 50, dtype=dtype, device=device)
    y = proj(grads)
    matrix.project(concatenated(each.cpu() for each in grads), parts=len(grads)).check(y)
    y.backward(weights)
    assert grads[5].grad is None
    expected = matrix.transpose(weights)
    frozen = sum(each[0].numel() for each in grads[:5])
    expected.value[:, frozen] = 0
    found = [torch.zeros_like(each) if each.grad is None else each.grad for each in grads]
    expected.check(concatenated(each.cpu() for each in found))


def test_gradients_around_a_sparse_tensor_and_at_an_offset(device):
    a, b, c = (normal(2, n, dtype=torch.float64, device=device).requires_grad_() for n in (3, 4, 2))

    def call(a, b, c):
        return sjlt.project([a, b.to_sparse(), c], 5, 2, seed=1, offset=77)

    assert torch.autograd.gradcheck(call, (a, b, c), nondet_tol=1e-14)
    assert torch.autograd.gradgradcheck(
        lambda a, c: call(a, b.detach(), c), (a, c), nondet_tol=1e-14
    )


def test_a_gradient_takes_one_call_each_way(device):
    grads = [normal(2, 8, device=device).requires_grad_() for _ in range(30)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = sjlt.project(grads, 16, seed=1)
        y.sum().backward()
    assert sum(event.name == "sjlt::transpose" for event in profile.events()) == 1
    assert [node.variable for node, _ in y.grad_fn.next_functions if node] == grads


def test_more_tensors_than_one_launch_takes(device, dtype):
    grads = [integers(3, 8 * (1 + i % 7), dtype=dtype, device=device) for i in range(600)]
    whole = concatenated(grads)
    Matrix.seeded(whole.shape[1], 37, 2, 1).project(whole, parts=len(grads)).check(
        sjlt.project(grads, 37, 2, seed=1)
    )


def test_out_and_out_dtype(device):
    grads = gradients(4, torch.bfloat16, device)
    whole = concatenated(grads.values())
    expected = Matrix.seeded(whole.shape[1], 64, 1, 1).project(whole)
    out = torch.zeros(4, 64, device=device)
    assert sjlt.project(grads, 64, seed=1, out=out) is out
    expected.check(out)
    expected.check(sjlt.project(grads, 64, seed=1, out_dtype=torch.float32))


def test_transforms(device, form):
    proj, matrix = make(form, 11, 4, 2, device)
    a, b = (normal(2, *shape, dtype=torch.float64, device=device) for shape in ((3, 2), (5,)))

    def call(a, b):
        return proj({"a": a, "b": b})

    expected = matrix.project(concatenated([a, b]), parts=2)
    expected.check(torch.vmap(call)(a[:, None], b[:, None])[:, 0])
    expected.check(torch.compile(call, fullgraph=True, backend="aot_eager")(a, b))
    inputs = a.requires_grad_(), b.requires_grad_()
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, nondet_tol=1e-14)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([], ValueError, "at least one tensor"),
        ({"w": None}, TypeError, r"x\['w'\] must be a torch.Tensor, but is NoneType.*zeros_like"),
        ([[1.0, 2.0]], TypeError, r"x\[0\] must be a torch.Tensor, but is list"),
        ([torch.ones(2, 3), torch.ones(3)], ValueError, r"x\[1\] must have a first dimension of 2"),
        ([torch.ones(2, 3).int()], TypeError, r"x\[0\] must be float16, .* torch.int32"),
        ([torch.tensor(1.0)], ValueError, "is a scalar"),
        ([torch.eye(2).to_sparse_bsr(1)], TypeError, r"call to_sparse_coo\(\)"),
        ([torch.ones(2, 3)], ValueError, r"original_dim \(4\), but is 3"),
    ],
)
def test_bad_lists(x, error, message):
    with pytest.raises(error, match=message):
        sjlt.SJLTProjection(4, 2)(x)


@needs_cuda
@pytest.mark.parametrize(("batch", "k", "c"), [(9, 50, 3), (8, 600, 1), (3, 17_000, 1)])
def test_one_plan_of_each_kind(dtype, batch, k, c):
    # Sizes differ by multiples of 8, so all share a launch, and none is aligned to 16 bytes.
    sizes = [3, 8003, 11, 803, 3, 40_003, 1003, 1_200_003]
    grads = [integers(batch, size, dtype=dtype, device="cuda") for size in sizes]
    whole = concatenated(grads)
    expected = Matrix.seeded(sum(sizes), k, c, 5, 12_345).project(whole).to("cuda")
    like = whole.as_strided(whole.shape, (3, 1))
    for plan in each_plan((like, k, 1, c, 0, False, False), set(), len(sizes)):
        check_and_poison(expected, sjlt.project(grads, k, c, seed=5, offset=12_345), plan)


@needs_cuda
def test_no_copy_and_few_launches():
    grads = [torch.ones(8, *shape, device="cuda") for shape in [(768, 768), (768,)] * 50]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sjlt.project(grads, 4096, seed=0)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before < 34e6
    assert 1 <= sum("sjlt::cuda" in event.name for event in profile.events()) <= 2
