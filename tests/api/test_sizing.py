"""The helper that chooses k."""

import math

import pytest
import scipy.stats
import torch
from support import normal

import sjlt


@pytest.mark.parametrize(("error", "confidence"), [(0.5, 0.9), (0.1, 0.95), (0.01, 0.999)])
def test_it_gives_the_least_k(error, confidence):
    def within(k):
        return scipy.stats.chi2.cdf(k * (1 + error), k) - scipy.stats.chi2.cdf(k * (1 - error), k)

    k = sjlt.proj_dim_for(error, confidence)
    assert within(k - 1) < confidence <= within(k)
    assert sjlt.proj_dim_for(error, confidence, 8) == math.ceil(k / 8) * 8
    proved = sjlt.proj_dim_for(error, confidence, proved=True)
    assert 0 <= proved - 2 / error**2 / (1 - confidence) + 1e-6 <= 1 + 1e-6


@pytest.mark.parametrize("c", [1, 4])
def test_the_error_is_as_promised(c):
    """Over 2,000 seeds, at a significance of 0.001."""
    k = sjlt.proj_dim_for(0.2, 0.9, c)
    x = torch.nn.functional.normalize(normal(1, 20_000))
    errors = torch.stack(
        [sjlt.project(x, k, c, seed=seed).square().sum() - 1 for seed in range(2000)]
    )
    assert scipy.stats.binomtest(int((errors.abs() > 0.2).sum()), 2000, 0.1).pvalue > 0.001


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "error must lie"), ((0.1, 1), "confidence must lie"), ((1e-9,), "above the limit")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sjlt.proj_dim_for(*arguments)
