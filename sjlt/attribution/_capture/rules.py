"""Rules: for one kind of operation, the per-sample gradients of its weight and its bias.

A rule gets the operation's input `x` and the gradient `delta` of its output, each as (samples,
rows, ...). A row is what the operation treats by itself, such as a token or an image.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sjlt._backend.operators import result_dtype
from sjlt._core.tokens import token_sums
from sjlt.attribution._methods.gradients import Dense, Gradient, Lookup, Outer


class Rule:
    """Its constructor's arguments are constants, so that compiled code can name it in a string."""

    row_dims = 1  # how many of the output's last dimensions make one row

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        raise NotImplementedError

    def of_bias(self, delta: Tensor) -> Tensor:
        return token_sums(delta)


class Linear(Rule):
    def __init__(self, input_dim: int) -> None:
        self.input_dim = input_dim  # the weight's dimension that the input meets

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        return Outer(delta, x) if self.input_dim else Outer(x, delta)


class Embedding(Rule):
    def __init__(self, padding_idx: int | None) -> None:
        self._padding = padding_idx

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        if self._padding is not None:
            delta = delta.masked_fill(x[..., None] == self._padding % shape[0], 0)
        return Lookup(x, delta, shape[0])


class Repeat(Rule):
    """Gives each row the whole parameter, which thus acts as a bias."""

    def __init__(self, row_dims: int) -> None:
        self.row_dims = row_dims


class Scale(Rule):
    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        return Dense(token_sums(delta, x))


class FeatureNorm(Rule):
    """Layer or RMS normalisation."""

    def __init__(self, name: str, row_dims: int, eps: float | None) -> None:
        self._function, self.row_dims, self._eps = getattr(torch, name), row_dims, eps

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        normalised = self._function(x, x.shape[-self.row_dims :], eps=self._eps)
        return Dense(token_sums(delta, normalised))


class _ChannelsFirst(Rule):
    def of_bias(self, delta: Tensor) -> Tensor:
        return delta.sum([1, *range(3, delta.dim())], dtype=result_dtype(delta, True))


class ChannelNorm(_ChannelsFirst):
    """Group normalisation, or with buffers that by running statistics. 0 groups means one each."""

    def __init__(self, row_dims: int, groups: int, eps: float) -> None:
        self.row_dims, self._groups, self._eps = row_dims, groups, eps

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        x = x.flatten(0, 1)
        if buffers:
            normalised = functional.batch_norm(x, buffers[0], buffers[1], eps=self._eps)
        else:
            normalised = torch.group_norm(x, self._groups or x.shape[1], eps=self._eps)
        return Dense(self.of_bias(normalised.view_as(delta) * delta))


class Convolution(_ChannelsFirst):
    def __init__(
        self,
        kernel: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, ...],
        extra: tuple[
            int, ...
        ],  # more padding at the end: of the input, or if transposed the output
        dilation: tuple[int, ...],
        transposed: bool,
        groups: int,
    ) -> None:
        self.row_dims = len(kernel) + 1
        self._kernel, self._groups = kernel, groups
        zeros = (0,) * len(kernel)
        self._end_padding = [] if transposed else [n for end in extra[::-1] for n in (0, end)]
        self._geometry = stride, padding, dilation, transposed, extra if transposed else zeros
        ones = (1,) * len(kernel)
        self._takes_patches = groups == 1 and self._geometry == (kernel, zeros, ones, False, zeros)

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        x, samples = self._padded(x), len(x)
        if self._takes_patches:  # they do not overlap, so this is a linear layer on them
            for dim, size in enumerate(self._kernel, 3):
                x = x.unfold(dim, size, size)
            patches = x.movedim(2, delta.dim() - 1).reshape(samples, -1, shape[1:].numel())
            return Outer(delta.movedim(2, -1).reshape(samples, -1, shape[0]), patches)
        # With the samples side by side as groups of channels, each gets a weight of its own.
        x, delta = (each.transpose(0, 1).flatten(1, 2) for each in (x, delta))
        weights = x.new_empty(samples * shape[0], *shape[1:])
        _, values, _ = torch.ops.aten.convolution_backward(
            delta, x, weights, None, *self._geometry, samples * self._groups, (False, True, False)
        )
        return Dense(values.reshape(samples, *shape))

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, self._end_padding) if any(self._end_padding) else x


RULES: dict[str, type[Rule]] = {
    rule.__name__: rule
    for rule in (Linear, Embedding, Repeat, Scale, FeatureNorm, ChannelNorm, Convolution)
}
