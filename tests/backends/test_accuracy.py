"""Statistics over seeds: norms and inner products are unbiased, and vary no more than they would
under independent rows.

Seeds are fixed. Each comparison allows 4.5 standard errors, so by the normal approximation a right
matrix fails one with probability 7e-6, and any of the 80 here with less than 1e-3.
"""

import pytest
import torch

import sjlt

D, K, SEEDS, STANDARD_ERRORS = 4096, 64, 3000, 4.5


def vector(kind):
    x = torch.zeros(D, dtype=torch.float64)
    if kind == "dense":
        x.normal_()
    elif kind == "constant":
        x.fill_(1)
    elif kind == "spiky":
        x[torch.randperm(D)[:12]] = 1 + torch.rand(12, dtype=x.dtype)
    elif kind == "strided":  # the same position in every tile
        x[::K] = 1
    else:
        x = torch.outer(torch.randn(64), torch.rand(64) ** 4).flatten().double()
    return x / x.norm()


def independent_variance(u, v):
    """Of ⟨Su, Sv⟩, if every column drew its row in each band independently."""
    return (u.dot(u) * v.dot(v) + u.dot(v) ** 2 - 2 * (u * v).square().sum()) / K


@pytest.mark.parametrize("c", [1, 4])
@pytest.mark.parametrize("kind", ["dense", "constant", "spiky", "strided", "outer product"])
def test_norms_and_inner_products(device, kind, c):
    u = vector(kind)
    v = u * torch.randn(D).double().add(0.5) + vector(kind)
    pair = torch.stack([u, v]).to(device)
    y = torch.stack([sjlt.project(pair, K, c, seed=seed) for seed in range(SEEDS)]).cpu()
    for index, other in enumerate((u, v)):
        errors = (y[:, 0] * y[:, index]).sum(1) - u.dot(other)
        variance = independent_variance(u, other)
        assert errors.mean().abs() <= STANDARD_ERRORS * (variance / SEEDS).sqrt()
        squares = errors.square()
        assert squares.mean() <= variance + STANDARD_ERRORS * squares.std() / SEEDS**0.5
