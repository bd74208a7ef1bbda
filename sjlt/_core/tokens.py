"""Work on (batch, tokens, features) tensors, with a CUDA kernel for the usual, aligned ones."""

from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix

# The kernel size, stride, padding and dilation of an axis along which nothing is convolved.
_TRIVIAL_AXIS = (1, 1, 0, 1)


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
    axes = list(zip(*geometry, strict=True))
    if len(axes) == 1:  # the kernel takes a 1-D convolution as a 2-D one of height 1
        axes.insert(0, _TRIVIAL_AXIS)
    inputs = _as_channels_last_images(x)
    deltas = _as_channels_last_images(delta)
    if not native._can_sum_depthwise(inputs, deltas):
        return None
    sums = native._sum_depthwise(inputs, deltas, axes)
    per_sample = sums.view(len(x), -1, *sums.shape[2:]).sum(1)
    return per_sample.movedim(-1, 1).contiguous()


def _as_channels_last_images(tensor: Tensor) -> Tensor:
    """(batch, images, channels, [height,] width) as (batch · images, height, width, channels)."""
    images = tensor.flatten(0, 1).movedim(1, -1).contiguous()
    return images if images.dim() == 4 else images[:, None]


def project_tokens(tokens: Tensor, k: int, seed: int) -> Tensor:
    """Projects the last dimension with c = 1."""
    if native._with_cuda and native._can_project_tokens(tokens, k):
        return native._project_tokens(tokens, k, seed)
    return Matrix(k, 1, seed).project(tokens, -1, False)
