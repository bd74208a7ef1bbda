"""GraSS and FactGraSS against their definitions, and the seeded masks against theirs."""

import copy
import pickle

import numpy as np
import pytest
import scipy.stats
import torch
from reference import Matrix, seeded_subset, splitmix64
from support import concatenated, integers, needs_cuda, normal

from sjlt import FactGraSSProjection, GraSSProjection
from sjlt._core import grass, matrix


def key(seed, stream):
    return int(splitmix64(seed, stream)[0])


@pytest.mark.parametrize(
    ("d", "size"), [(1, 1), (9, 4), (9, 5), (64, 32), (65, 65), (2**63 - 1, 40)]
)
def test_seeded_masks_follow_their_definition(d, size):
    for seed in (0, 1, 2, 2**64 - 1):
        mask = GraSSProjection(d, 4, mask=size, seed=seed).mask
        assert mask.tolist() == seeded_subset(d, size, key(seed, 2))


def test_default_masks():
    assert len(GraSSProjection(10**12, 100).mask) == 400
    assert len(GraSSProjection(300, 100).mask) == 300
    proj = FactGraSSProjection(500, 10, 50, bias=True, seed=3)
    assert proj.output_mask.tolist() == list(range(10))
    assert proj.input_mask.tolist() == seeded_subset(501, 15, key(3, 4))
    assert FactGraSSProjection(5, 99, 50, seed=3).output_mask.tolist() == seeded_subset(
        99, 15, key(3, 3)
    )


def test_seeded_subsets_are_uniform():
    """Over all 10 subsets, at a significance of 0.001."""
    masks = [GraSSProjection(5, 1, mask=2, device="cpu", seed=seed).mask for seed in range(1000)]
    counts = torch.stack(masks).unique(dim=0, return_counts=True)[1]
    assert len(counts) == 10
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("mask", [None, 7, [900, 3, 3, 0, 1230, 41]], ids=str)
def test_tensors_lists_and_dicts(device, dtype, mask):
    shapes = [(30, 40), (0,), (), (5, 2, 3)]
    grads = [integers(4, *shape, dtype=dtype, device=device) for shape in shapes]
    grads[0] = grads[0].mT
    whole = concatenated(grads)
    proj = GraSSProjection(1231, 20, 3, mask=mask, device=device, seed=5)
    expected = Matrix.seeded(len(proj.mask), 20, 3, 5).project(whole[:, proj.mask])
    for y in (proj(whole), proj(whole.T, 0).T, proj(grads), proj(dict(enumerate(grads)))):
        assert (y.dtype, y.device) == (dtype, device)
        expected.check(y)


def test_one_plan_of_each_kind_of_gather(device, dtype):
    grads = [integers(70, 1 + i % 5, 2, dtype=dtype, device=device)[..., 1] for i in range(600)]
    proj = GraSSProjection(1800, 20, mask=torch.randperm(1800)[:999], device=device)
    assert proj(grads).equal(proj(concatenated(grads)))


def test_masks_as_users_hold_them():
    flags = torch.zeros(10, dtype=torch.bool)
    flags[[2, 7]] = True
    forms = [flags, flags.numpy(), (2, 7), range(2, 8, 5), np.array([7, 2], np.uint16)[::-1]]
    for mask in [*forms, torch.tensor([2, 0, 7], dtype=torch.int32)[::2]]:
        assert GraSSProjection(10, 4, mask=mask).mask.tolist() == [2, 7]
    assert len(GraSSProjection(10, 4, mask=np.int64(3)).mask) == 3


def test_rescaling(device):
    x = integers(3, 1600, device=device)
    plain, scaled = (GraSSProjection(1600, 25, device=device, seed=1, rescale=on) for on in (0, 1))
    assert scaled(x).equal(4 * plain(x))
    plain, scaled = (
        FactGraSSProjection(16, 16, 4, device=device, seed=1, rescale=on) for on in (0, 1)
    )
    assert scaled(x[:, :16], x[:, :16]).equal(4 * plain(x[:, :16], x[:, :16]))


def test_cost_follows_the_mask(device):
    x = torch.ones((), device=device).expand(2, 2**20, 2**20)
    proj = GraSSProjection(2**40, 16, device=device, seed=0)
    expected = Matrix.seeded(64, 16, 1, 0).project(torch.ones(2, 64))
    expected.check(proj(x.flatten(1)))
    expected.check(proj([x]))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ([0, 10], IndexError, r"mask must lie in \[0, 10\), but holds 10"),
        ([-1], IndexError, "but holds -1"),
        ([], ValueError, "at least one index"),
        ([[1]], ValueError, "must be a vector"),
        ([0.5], TypeError, "integers or booleans"),
        ([0, 1] * 5, ValueError, "pass it as booleans"),
        ([True], ValueError, r"shape \[10\]"),
        (11, ValueError, "the size of mask must be at most 10"),
        (0.5, TypeError, "must be an integer"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        GraSSProjection(10, 4, mask=mask)


def expected_factgrass(proj, inputs, output_grads, seed):
    """Forms the whole gradient. Small integers keep that exact."""
    inputs, output_grads = (each.cpu().double() for each in (inputs, output_grads))
    inputs = torch.cat([inputs, torch.ones_like(inputs[..., :1])], -1)
    gradient = torch.einsum("b...o,b...i->boi", output_grads, inputs)
    kept = gradient[:, proj.output_mask.cpu()][:, :, proj.input_mask.cpu()].flatten(1)
    return Matrix.seeded(kept.shape[1], proj.proj_dim, proj.projection.c, seed).project(
        kept.float()
    )


@pytest.mark.parametrize(
    ("tokens", "k", "c"),
    [
        ((3, 70), 50, 3),
        ((2, 33), 4096, 1),
        ((200,), 16, 2),
        ((2, 5), 7, 7),
        ((2, 3, 5), 1, 1),
        ((2, 9), 5000, 4),
        ((0, 4), 8, 1),
        ((2, 0), 8, 1),
    ],
    ids=str,
)
def test_one_plan_of_each_kind_of_factgrass(device, dtype, tokens, k, c):
    inputs = integers(*tokens, 161, dtype=dtype, device=device)[..., 1:]
    output_grads = integers(*tokens, 300, dtype=dtype, device=device)[..., ::2]
    for options in (
        {},
        {"input_mask": [160, 3, 0, 3, 159], "output_mask": [149, 0, 17]},
        {"input_mask": 127, "output_mask": 90},
    ):
        proj = FactGraSSProjection(160, 150, k, c, bias=True, device=device, seed=2, **options)
        y = proj(inputs, output_grads)
        assert y.dtype == torch.promote_types(dtype, torch.float32)
        expected_factgrass(proj, inputs, output_grads, 2).check(y)


@pytest.mark.parametrize("offset", [0, 77])
def test_factgrass_with_an_integer_seed(device, offset):
    left, right = integers(3, 5, 9, device=device), integers(3, 5, 7, device=device)
    rows, columns = (torch.tensor(each, device=device) for each in ([8, 0, 3], [6, 1]))
    y = grass.factgrass(matrix.Matrix(4, 2, -5).shifted(offset), left, rows, right, columns)
    kept = (left[..., rows].mT @ right[..., columns]).flatten(1)
    Matrix.seeded(6, 4, 2, -5, offset).project(kept).check(y)


@needs_cuda
def test_the_usual_calls_reach_their_own_kernels():
    x, mask = integers(2, 5, 9, device="cuda"), torch.arange(4, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        FactGraSSProjection(9, 9, 4)(x, x)
        grass.factgrass(matrix.Matrix(4, 1, 5), x, mask, x, mask)
        GraSSProjection(90, 4)([x, x])
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert (names.count("project_factored_kernel"), names.count("gather_columns_kernel")) == (2, 1)


def test_padding_is_ignored_whatever_it_holds(device, dtype):
    inputs, output_grads = (
        integers(3, 40, 9, device=device),
        integers(3, 40, 7, dtype=dtype, device=device),
    )
    counted = (torch.arange(40) < torch.tensor([[40], [17], [0]])).long().to(device)
    proj = FactGraSSProjection(9, 7, 30, bias=True, device=device, seed=2)
    expected = expected_factgrass(proj, inputs, output_grads * counted[..., None], 2)
    inputs[counted == 0], output_grads[counted == 0] = torch.nan, torch.inf
    expected.check(proj(inputs, output_grads, counted))


def test_float16_products_do_not_overflow(device):
    x = torch.full((1, 64, 1), 300, dtype=torch.float16, device=device)
    with torch.autocast(device.type):
        assert FactGraSSProjection(1, 1, 1, device=device)(x, x).abs().item() == 64 * 300**2


def test_transforms(device):
    proj = FactGraSSProjection(4, 3, 2, bias=True, device=device, seed=2)
    a, delta = integers(2, 5, 4, device=device), integers(2, 5, 3, device=device)
    expected = expected_factgrass(proj, a, delta, 2)
    expected.check(torch.vmap(proj)(a[:, None], delta[:, None])[:, 0])
    expected.check(torch.compile(proj, fullgraph=True, backend="aot_eager")(a, delta))
    assert proj(a.requires_grad_(), delta).requires_grad
    assert torch.autograd.gradcheck(
        proj, (a.double(), delta.double().requires_grad_()), nondet_tol=1e-13
    )
    masked = GraSSProjection(20, 2, device=device)
    assert torch.autograd.gradcheck(lambda x: masked([x]), a.double(), nondet_tol=1e-13)


def test_bad_factors():
    proj = FactGraSSProjection(4, 3, 2)
    with pytest.raises(ValueError, match=r"but are \[2, 5, 4\] and \[2, 6, 3\]"):
        proj(torch.ones(2, 5, 4), torch.ones(2, 6, 3))
    with pytest.raises(ValueError, match=r"token_mask must have shape \[2, 5\]"):
        proj(torch.ones(2, 5, 4), torch.ones(2, 5, 3), torch.ones(5))
    with pytest.raises(IndexError, match=r"input_mask must lie in \[0, 4\)"):
        FactGraSSProjection(4, 3, 2, input_mask=[4])


def test_saving_and_moving(device):
    proj, other = (GraSSProjection(5000, 8, device=device, seed=seed) for seed in (1, 2))
    x = normal(2, 5000, device=device)
    other.load_state_dict(proj.state_dict())
    moved = torch.nn.Sequential(copy.deepcopy(proj)).type(torch.float16).cpu().to(device)
    with torch.device("meta"):
        empty, assigned = (GraSSProjection(5000, 8, device="meta", seed=seed) for seed in (1, 2))
    assigned.load_state_dict(proj.state_dict(), assign=True)
    for each in (
        other,
        moved,
        empty.to_empty(device=device),
        assigned,
        pickle.loads(pickle.dumps(proj)),
    ):
        assert each(x).equal(proj(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": torch.tensor([2, 100, 0, 0])}, "settings has format 2"),
        ({"settings": torch.tensor([1, 101, 0, 0])}, r"but \[100, 0, 0\] in the module"),
        ({"mask": torch.full((32,), 100)}, "but holds 100"),
        ({"mask": torch.arange(31)}, "size 31 in the state_dict"),
        ({"projection.sizes_and_seed": torch.tensor([1, 32, 9, 1, 0])}, r"\(32, 9, 1\)"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    proj = GraSSProjection(100, 8, seed=1)
    before = copy.deepcopy(proj.state_dict())
    with pytest.raises(RuntimeError, match=message):
        proj.load_state_dict(GraSSProjection(100, 8, seed=2).state_dict() | change)
    torch.testing.assert_close(proj.state_dict(), before)
