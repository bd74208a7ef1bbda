"""Work on (batch, tokens, features) tensors, with a CUDA kernel for the usual, aligned ones."""

from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix


def token_sums(terms: Tensor, factors: Tensor | None = None) -> Tensor:
    """Σ_t terms[:, t] · factors[:, t] for (batch, tokens, ...) tensors, in at least float32."""
    if native._with_cuda and native._can_sum_tokens(terms, factors):
        return native._sum_tokens(terms, factors)
    products = terms if factors is None else terms * factors
    return products.sum(1, dtype=result_dtype(terms, True))


def depthwise_sums(x: Tensor, delta: Tensor, *geometry: tuple[int, ...]) -> Tensor | None:
    """Each sample's gradient of a depthwise convolution's weight, or None if no kernel suits.

    It takes (batch, images, channels, ...) tensors, and the kernel, stride, padding and dilation.
    """
    if not (native._with_cuda and x.is_cuda) or x.dim() > 5:
        return None
    axes = [(1, 1, 0, 1), *zip(*geometry, strict=True)][-2:]
    images = (each.flatten(0, 1).movedim(1, -1).contiguous() for each in (x, delta))
    inputs, deltas = (each if each.dim() == 4 else each[:, None] for each in images)
    if not native._can_sum_depthwise(inputs, deltas):
        return None
    sums = native._sum_depthwise(inputs, deltas, axes)
    return sums.view(len(x), -1, *sums.shape[2:]).sum(1).movedim(-1, 1).contiguous()


def project_tokens(tokens: Tensor, k: int, seed: int) -> Tensor:
    """Projects the last dimension with c = 1."""
    if native._with_cuda and native._can_project_tokens(tokens, k):
        return native._project_tokens(tokens, k, seed)
    return Matrix(k, 1, seed).project(tokens, -1, False)
