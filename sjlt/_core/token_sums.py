"""Sums over each sample's tokens, which are the per-sample gradients of biases and scales."""

from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype


def token_sums(terms: Tensor, factors: Tensor | None = None) -> Tensor:
    """Σ_t terms[:, t] · factors[:, t] for (batch, tokens, ...) tensors, in at least float32."""
    if native._with_cuda and native._can_sum_tokens(terms, factors):
        return native._sum_tokens(terms, factors)
    products = terms if factors is None else terms * factors
    return products.sum(1, dtype=result_dtype(terms, True))
