"""Sums and projections of tokens, which on CUDA have kernels for aligned input."""

import itertools

import pytest
import torch
from reference import Matrix
from support import integers, normal

from sjlt._core.tokens import (
    Side,
    both_channel_sums,
    both_token_sums,
    channel_sums,
    finished,
    shrunk,
    token_sums,
)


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
    of_products, of_terms = both_token_sums(terms, factors)
    assert of_products.double().equal((terms.double() * factors).sum(1))
    assert of_terms.double().equal(terms.double().sum(1))


def test_rows_of_any_rank(device):
    for shape in [(3, 5), (3, 5, 2, 8), (3, 1, 1, 1)]:
        terms, factors = integers(2, *shape, device=device)
        assert token_sums(terms, factors).equal((terms * factors).sum(1))


@pytest.mark.parametrize(
    "shape",
    [
        (3, 1, 16, 5, 7),
        (2, 2, 72, 13, 11),
        (5, 1, 3, 2),
        (1, 1, 2, 70, 71),
        (3, 2, 7, 3, 20, 25),
        (4, 3, 520),
        (3, 1, 8, 1, 1),
        (2, 1, 1, 9),
    ],
)
def test_sums_by_channel_of_small_integers_are_exact(device, dtype, shape):
    def with_channels_last(tensor):
        return tensor.movedim(2, -1).contiguous().movedim(-1, 2)

    def summed(values):
        return values.sum([1, *range(3, len(shape))])

    channels = shape[2]
    terms, factors = integers(2, *shape, dtype=dtype, device=device)
    wide = torch.promote_types(dtype, torch.float32)
    mean = integers(channels, dtype=wide, device=device)
    deviation = 2.0 ** torch.randint(1, 3, (channels,), device=device)
    variance = deviation.square().to(wide) - 0.5
    centred = factors.double().movedim(2, -1) - mean
    normalised = (centred / deviation).movedim(-1, 2)
    for first, second in itertools.product([torch.clone, with_channels_last], repeat=2):
        pair = first(terms), second(factors)
        assert channel_sums(pair[0]).double().equal(summed(terms.double()))
        assert channel_sums(*pair).double().equal(summed(terms.double() * factors))
        for kind in {dtype, wide}:
            found = both_channel_sums(*pair, (mean.to(kind), variance.to(kind), 0.5))
            assert found[0].dtype == wide
            assert found[0].double().equal(summed(terms * normalised))
            assert found[1].double().equal(summed(terms.double()))


@pytest.mark.parametrize(
    ("d", "k"), [(8, 8), (256, 8), (264, 8), (768, 512), (2048, 512), (4168, 520), (515, 512)]
)
def test_projections(device, dtype, d, k):
    for seed, shape in enumerate([(d,), (3, 7, d), (64, d)]):
        x = normal(*shape, dtype=dtype, device=device)
        side = Side(d, k, seed, None)
        if d == k:
            assert shrunk(x, side).equal(x)
        else:
            Matrix.seeded(d, k, 1, seed).project(x).check(shrunk(x, side))
    x[5, -1] = torch.nan
    assert shrunk(x, side).isnan().sum() == 1


@pytest.mark.parametrize(("d", "k"), [(264, 8), (768, 512), (4168, 520), (515, 512)])
def test_a_side_has_its_factors_once(device, dtype, d, k):
    x = normal(3, 7, d, dtype=dtype, device=device)
    factors = 2.0 ** torch.randint(3, (d,), device=device).to(dtype)
    side = Side(d, k, 5, factors)
    result = shrunk(x, side)
    Matrix.seeded(d, k, 1, 5).project(x * factors).check(result)
    assert finished(x, side).equal(result)
    assert finished(result, side).equal(result)
    kept = Side(d, d, 5, factors)
    assert finished(shrunk(x, kept), kept).equal(x * factors)
