"""Rules: for one kind of operation, the per-sample gradients of its weight and its bias.

A row is what the operation treats by itself, such as a token or an image. A rule gets a `Use`, with
the operation's input and the gradient of its output, each as (samples, rows of each, ...).
"""

import ast
import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from sjlt._backend.operators import result_dtype
from sjlt._core.tokens import token_sums
from sjlt.attribution._capture.patches import Patches
from sjlt.attribution._capture.rows import Rows, Use, padded_runs
from sjlt.attribution._methods.gradients import Blocks, Dense, Gradient, Lookup, Outer

MIN_FUSED_BYTES = 2**24

_RULES: dict[str, type["Rule"]] = {}


@dataclass(frozen=True)
class Rule:
    """A subclass is a frozen dataclass. Its fields are constants: numbers, strings and tuples."""

    # For a plain multiplication or addition alone. It then gets no tap in compiled code or on a
    # shared input. The broadcast of its weight gets one, which the compiler can fuse.
    is_left_to_compiler: ClassVar[bool] = False
    # Whether it only repeats a parameter. Then its rows need not be those of the model's input.
    is_repetition: ClassVar[bool] = False
    # Whether autocast runs the operation in 16 bits.
    is_autocast: ClassVar[bool] = False
    # Whether the input holds ids.
    is_lookup: ClassVar[bool] = False
    # Whether the operation's backward pass wants a gradient with the strides of its output.
    wants_output_strides: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        _RULES[cls.__name__] = cls

    def row_dims(self) -> int:
        """How many of the output's last dimensions make one row."""
        return 1

    def of_weight(self, use: Use) -> Gradient:
        raise NotImplementedError

    def of_bias(self, use: Use) -> Gradient:
        return Dense(token_sums(use.delta))

    def input_side(self) -> int | None:
        """If the weight's gradient is the product of the input and delta: the input's dimension."""
        return None

    def for_view(self, is_transposed: bool, place: int | None, matrices: int) -> "Rule | None":
        """The rule for a parameter, if the weight is its transpose or its matrix `place`."""
        return None

    def as_text(self) -> str:
        """Compiled code can pass only tensors and constants to an operator."""
        names: tuple[str, ...] = self.__match_args__
        fields = [getattr(self, name) for name in names]
        return repr((type(self).__name__, *fields))


@functools.cache
def rule_from_text(text: str) -> Rule:
    name, *fields = ast.literal_eval(text)
    return _RULES[name](*fields)


@dataclass(frozen=True)
class _Product(Rule):
    input_dim: int  # the weight's dimension that the input meets

    def factors(self, x: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the weight's rows and of its columns."""
        return (delta, x) if self.input_dim == 1 else (x, delta)


@dataclass(frozen=True)
class Linear(_Product):
    is_autocast = True

    def of_weight(self, use: Use) -> Gradient:
        return Outer(*self.factors(use.x, use.delta))

    def input_side(self) -> int:
        return self.input_dim

    def for_view(self, is_transposed: bool, place: int | None, matrices: int) -> Rule:
        input_dim = 1 - self.input_dim if is_transposed else self.input_dim
        if place is None:
            return Linear(input_dim)
        return OneExpert(input_dim, place, matrices)


@dataclass(frozen=True)
class OneExpert(_Product):
    """A product with one matrix of a stack."""

    place: int
    matrices: int

    def of_weight(self, use: Use) -> Gradient:
        rows, columns = self.factors(use.x, use.delta)
        tokens = {self.place: rows.shape[1]}
        return Blocks(rows.flatten(0, 1), columns.flatten(0, 1), tokens, self.matrices)


@dataclass(frozen=True)
class Experts(_Product):
    """A grouped product: the rows are sorted by the matrix that they meet.

    Its buffer says where each matrix's rows end.
    """

    def of_weight(self, use: Use) -> Gradient:
        (ends,) = use.buffers
        x, delta = use.ungrouped_x, use.ungrouped_delta
        padded, tokens = _by_expert_and_sample(use.rows, len(x), ends)
        # Zeros in either factor cancel the padding. The narrower one is quicker to fill.
        if x.shape[1] < delta.shape[1]:
            x = padded.group_with_zeros(x, 1)
            delta = padded.group(delta, 1)
        else:
            x = padded.group(x, 1)
            delta = padded.group_with_zeros(delta, 1)
        return Blocks(*self.factors(x[0], delta[0]), tokens, len(ends))

    def for_view(self, is_transposed: bool, place: int | None, matrices: int) -> Rule:
        return Experts(1 - self.input_dim) if is_transposed else self


def _by_expert_and_sample(rows: Rows, count: int, ends: Tensor) -> tuple[Rows, dict[int, int]]:
    """Sorts the rows into runs, each of one sample's rows for one expert.

    An expert's runs are padded to the longest, whose length is given for each expert.
    """
    groups, experts, device = rows.groups, len(ends), ends.device
    # Each group's rows by number, with -1 for padding, which goes to an expert past the last.
    numbers = rows.group_with_zeros(torch.arange(1, count + 1, device=device), 1).flatten() - 1
    expert_of_row = torch.bucketize(numbers, ends, right=True).where(numbers >= 0, experts)
    group_of_row = torch.arange(groups, device=device)[:, None]
    run_of_row = expert_of_row.view(groups, -1) * groups + group_of_row
    sorted_runs, places = run_of_row.flatten().sort(stable=True)
    run_starts = torch.searchsorted(sorted_runs, torch.arange(experts * groups + 1, device=device))
    sizes = run_starts.diff()
    longest = sizes.view(experts, groups).amax(1).clamp_min(1)
    order = numbers[places]
    lengths = longest.repeat_interleave(groups)
    tokens = dict(enumerate(longest.tolist()))  # the only wait for the GPU
    total = groups * sum(tokens.values())
    return Rows(1, order=padded_runs(order, sizes, lengths, total)), tokens


@dataclass(frozen=True)
class Embedding(Rule):
    height: int
    padding_idx: int | None

    is_lookup = True

    def of_weight(self, use: Use) -> Gradient:
        delta = use.delta
        if self.padding_idx is not None:
            is_padding = use.x == self.padding_idx % self.height
            delta = delta.masked_fill(is_padding[..., None], 0)
        return Lookup(use.x, delta, self.height)


@dataclass(frozen=True)
class Repeat(Rule):
    """Gives each row the whole parameter, which thus acts as a bias."""

    parameter_dims: int

    is_left_to_compiler = True
    is_repetition = True

    def row_dims(self) -> int:
        return self.parameter_dims


@dataclass(frozen=True)
class Scale(Rule):
    is_left_to_compiler = True

    def of_weight(self, use: Use) -> Gradient:
        return Dense(token_sums(use.delta, use.x))


@dataclass(frozen=True)
class FeatureNorm(Rule):
    function: str  # "layer_norm" or "rms_norm"
    normalised_dims: int
    eps: float | None

    def row_dims(self) -> int:
        return self.normalised_dims

    def of_weight(self, use: Use) -> Gradient:
        shape = use.x.shape[-self.normalised_dims :]
        normalised = getattr(torch, self.function)(use.x, shape, eps=self.eps)
        return Dense(token_sums(use.delta, normalised))


def channel_sums(terms: Tensor, factors: Tensor | None = None) -> Tensor:
    """Sums (samples, rows, channels, ...) terms, each times its factor, to (samples, channels)."""
    given = [terms] if factors is None else [terms, factors]
    if all(each.stride(2) == 1 for each in given):  # the channels are last
        return token_sums(*(each.movedim(2, -1).flatten(1, -2) for each in given))
    products = terms if factors is None else terms * factors
    other_dims = [1, *range(3, products.dim())]
    return products.sum(other_dims, dtype=result_dtype(products, True))


@dataclass(frozen=True)
class ChannelNorm(Rule):
    """Group normalisation, or with buffers that by running statistics."""

    image_dims: int  # with the channels
    groups: int  # 0 for one each
    eps: float

    def row_dims(self) -> int:
        return self.image_dims

    def of_weight(self, use: Use) -> Gradient:
        x, delta = use.x, use.delta
        if not use.buffers:
            groups = self.groups or x.shape[2]
            normalised = torch.group_norm(x.flatten(0, 1), groups, eps=self.eps)
            return Dense(channel_sums(delta, normalised.view_as(delta)))
        # The kernel multiplies without rounding. A small input gains less than the launches cost.
        if x.is_cuda and x.stride(2) == 1 and x.nbytes > MIN_FUSED_BYTES:
            mean, variance = (each.to(result_dtype(x, True)) for each in use.buffers)
            centred = channel_sums(delta, x).addcmul_(channel_sums(delta), mean, value=-1)
            return Dense(centred * (variance + self.eps).rsqrt())
        mean, variance = use.buffers
        normalised = functional.batch_norm(x.flatten(0, 1), mean, variance, eps=self.eps)
        return Dense(channel_sums(delta, normalised.view_as(delta)))

    def of_bias(self, use: Use) -> Gradient:
        return Dense(channel_sums(use.delta))


@dataclass(frozen=True)
class SharedSlope(Rule):
    """PReLU with one slope. Its rows are short, as the samples need not come first."""

    input_dims: int

    is_autocast = True

    def row_dims(self) -> int:
        # A vector may hold one number for each sample.
        return 1 if self.input_dims > 1 else 0

    def of_weight(self, use: Use) -> Gradient:
        negative_part = use.x.clamp(max=0)
        sums = token_sums(use.delta, negative_part)
        return Dense(sums.reshape(len(sums), -1).sum(1, keepdim=True))


@dataclass(frozen=True)
class ChannelSlopes(Rule):
    """PReLU with a slope for each channel."""

    image_dims: int  # with the channels

    is_autocast = True

    def row_dims(self) -> int:
        return self.image_dims

    def of_weight(self, use: Use) -> Gradient:
        negative_part = use.x.clamp(max=0)
        return Dense(channel_sums(use.delta, negative_part))


@dataclass(frozen=True)
class Convolution(Rule):
    is_transposed: bool
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # at the start
    dilation: tuple[int, ...]
    groups: int

    is_autocast = True
    wants_output_strides = True

    def row_dims(self) -> int:
        return len(self.kernel) + 1

    def of_weight(self, use: Use) -> Gradient:
        patches = Patches(self.kernel, self.stride, self.padding, self.dilation, self.groups)
        if self.is_transposed:
            return patches.gradient(use.delta, use.x)
        return patches.gradient(use.x, use.delta)

    def of_bias(self, use: Use) -> Gradient:
        return Dense(channel_sums(use.delta))
