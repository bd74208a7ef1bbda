"""Sums and projections of tokens, which on CUDA have kernels for aligned input."""

import pytest
import torch
from reference import Matrix
from support import integers, needs_cuda, normal

from sjlt._core.tokens import depthwise_sums, project_tokens, token_sums


@pytest.mark.parametrize(
    "shape", [(1, 1, 8), (3, 129, 72), (2, 300, 200), (5, 33, 7), (3, 2, 4104), (2, 21, 600)]
)
@pytest.mark.parametrize("margin", [0, 1, 8])
def test_sums_of_small_integers_are_exact(device, dtype, shape, margin):
    samples, tokens, features = shape
    space = torch.full((2, tokens, samples, features + 2 * margin), torch.nan, dtype=dtype)
    terms, factors = space.to(device).transpose(1, 2)[..., margin : margin + features]
    terms.copy_(integers(*shape)), factors.copy_(integers(*shape))
    for other in (None, factors, factors[:1].expand(shape)):
        result = token_sums(terms, other)
        assert result.dtype == torch.promote_types(dtype, torch.float32)
        assert result.double().equal((terms.double() * (1 if other is None else other)).sum(1))


@pytest.mark.parametrize(
    ("d", "k"), [(8, 8), (256, 8), (264, 8), (768, 512), (2048, 512), (4168, 520), (515, 512)]
)
def test_projections(device, dtype, d, k):
    for seed, shape in enumerate([(d,), (3, 7, d), (64, d)]):
        x = normal(*shape, dtype=dtype, device=device)
        Matrix.seeded(d, k, 1, seed).project(x).check(project_tokens(x, k, seed))
    x[5, -1] = torch.nan
    assert project_tokens(x, k, 0).isnan().sum() == 1


@needs_cuda
@pytest.mark.parametrize(
    ("size", "geometry"),  # the kernel, stride, padding and dilation
    [
        ((9, 19), ((7, 7), (1, 1), (3, 3), (1, 1))),
        ((8, 8), ((3, 3), (1, 1), (1, 1), (1, 1))),
        ((12, 21), ((5, 3), (2, 2), (0, 1), (1, 1))),
        ((7, 30), ((2, 9), (1, 3), (2, 4), (3, 2))),
        ((70,), ((31,), (1,), (15,), (1,))),
    ],
)
def test_depthwise_sums_of_small_integers_are_exact(dtype, size, geometry):
    x = integers(6, 70, *size).double()
    weights = torch.zeros(70, 1, *geometry[0], dtype=torch.float64, requires_grad=True)
    y = getattr(torch, f"conv{len(size)}d")(x, weights, None, *geometry[1:], 70)
    delta = integers(*y.shape).double().unflatten(0, (3, 2))
    expected = [
        torch.autograd.grad(own, weights, each, retain_graph=True)[0]
        for own, each in zip(y.split(2), delta, strict=True)
    ]
    both = x.unflatten(0, (3, 2)).to("cuda", dtype), delta.to("cuda", dtype)
    assert (
        depthwise_sums(*both, *geometry)
        .cpu()
        .double()
        .flatten()
        .equal(torch.cat(expected).flatten())
    )
