"""Rules: for one kind of operation, the per-sample gradients of its weight and its bias.

A rule gets the operation's input `x` and the gradient `delta` of its output, each as (samples,
rows, ...). A row is what the operation treats by itself, such as a token or an image.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sjlt._backend.operators import result_dtype
from sjlt._core.tokens import token_sums
from sjlt.attribution._capture.patches import Patches
from sjlt.attribution._capture.rows import Rows, padded_runs
from sjlt.attribution._methods.gradients import Blocks, Dense, Gradient, Lookup, Outer

MIN_FUSED_BYTES = 2**24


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


def _channel_sums(*factors: Tensor) -> Tensor:
    """Of the product of one or two (samples, rows, channels, ...) tensors."""
    if all(each.stride(2) == 1 for each in factors):
        return token_sums(*(each.movedim(2, -1).flatten(1, -2) for each in factors))
    terms = factors[0] * factors[1] if factors[1:] else factors[0]
    return terms.sum([1, *range(3, terms.dim())], dtype=result_dtype(terms, True))


class _ChannelsFirst(Rule):
    def of_bias(self, delta: Tensor) -> Tensor:
        return _channel_sums(delta)


class ChannelNorm(_ChannelsFirst):
    """Group normalisation, or with buffers that by running statistics. 0 groups means one each."""

    def __init__(self, row_dims: int, groups: int, eps: float) -> None:
        self.row_dims, self._groups, self._eps = row_dims, groups, eps

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        # That kernel multiplies without rounding. A small input gains less than the launches cost.
        if buffers and x.is_cuda and x.stride(2) == 1 and x.nbytes > MIN_FUSED_BYTES:
            mean, variance = (each.to(result_dtype(x, True)) for each in buffers)
            sums = _channel_sums(delta, x).addcmul_(_channel_sums(delta), mean, value=-1)
            return Dense(sums * (variance + self._eps).rsqrt())
        x = x.flatten(0, 1)
        if buffers:
            normalised = functional.batch_norm(x, buffers[0], buffers[1], eps=self._eps)
        else:
            normalised = torch.group_norm(x, self._groups or x.shape[1], eps=self._eps)
        return Dense(_channel_sums(delta, normalised.view_as(delta)))


class Convolution(_ChannelsFirst):
    def __init__(self, transposed: bool, *geometry: Any) -> None:
        self._transposed, self._patches = transposed, Patches(*geometry)
        self.row_dims = len(self._patches.kernel) + 1

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        return self._patches.gradient(*((delta, x) if self._transposed else (x, delta)))


class OneExpert(Linear):
    """A product with one matrix of a stack."""

    def __init__(self, input_dim: int, place: int) -> None:
        self.input_dim, self._place = input_dim, place

    def of_weight(self, x: Tensor, delta: Tensor, shape: torch.Size, *buffers: Tensor) -> Gradient:
        rows, columns = (delta, x) if self.input_dim else (x, delta)
        return Blocks(
            rows.flatten(0, 1), columns.flatten(0, 1), {self._place: x.shape[1]}, shape[0]
        )


class Experts(Linear):
    """A grouped product: the rows are sorted by the matrix that they meet."""

    def of_rows(self, rows: Rows, x: Tensor, delta: Tensor, ends: Tensor) -> Gradient:
        samples, count = rows.samples, len(ends)
        numbers = rows.of_gradient(torch.arange(1, len(x) + 1, device=x.device), 1).flatten() - 1
        experts = torch.bucketize(numbers, ends, right=True).where(numbers >= 0, count)
        # Each sample's rows for one expert make a run, which is padded to that expert's longest.
        owners = torch.arange(samples, device=x.device)[:, None]
        runs, places = (experts.view(samples, -1) * samples + owners).flatten().sort(stable=True)
        sizes = torch.searchsorted(runs, torch.arange(count * samples + 1, device=x.device)).diff()
        lengths = sizes.view(count, samples).amax(1).clamp_min(1)
        order, all_lengths = numbers[places], lengths.repeat_interleave(samples)
        tokens = dict(enumerate(lengths.tolist()))  # the only wait for the GPU
        padded = Rows(1, 1, padded_runs(order, sizes, all_lengths, samples * sum(tokens.values())))
        # Zeros in either factor cancel the padding. The narrower one is quicker to fill.
        both = (delta, x) if self.input_dim else (x, delta)
        narrow = min(both, key=lambda each: each.shape[1])
        left, right = ((padded.of_gradient if y is narrow else padded.of_input)(y, 1) for y in both)
        return Blocks(left[0], right[0], tokens, count)


_RULES = Linear, OneExpert, Experts, Embedding, Repeat, Scale, FeatureNorm, ChannelNorm, Convolution
RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in _RULES}
