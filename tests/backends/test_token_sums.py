"""The sums over tokens, which on CUDA have a kernel for aligned input."""

import pytest
import torch
from support import integers

from sjlt._core.token_sums import token_sums


@pytest.mark.parametrize("shape", [(1, 1, 8), (3, 129, 72), (2, 300, 200), (5, 33, 7)])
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
