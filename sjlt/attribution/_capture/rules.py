"""Rules: for one kind of operation, the per-sample gradients of its weight and its bias.

A row is what the operation treats by itself, such as a token or an image. A rule gets a `Use`, with
the operation's input and the gradient of its output, each as (samples, rows of each, ...).
"""

import ast
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sjlt._core.tokens import both_channel_sums, both_token_sums, channel_sums, token_sums
from sjlt.attribution._capture.rows import Use, by_matrix
from sjlt.attribution._methods.gradients import Blocks, Convolved, Dense, Gradient, Lookup, Outer

# Of a convolution's patches and gradients at once. A GPU wants few launches, and a CPU its cache.
PATCH_BYTES_ON_GPU = 2**27
PATCH_BYTES_ON_CPU = 2**24

# Which matrices of a stack were taken: one, one for each of these ids, or the stack as it is.
Place = int | Tensor | None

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

    def for_view(self, is_transposed: bool, place: Place, matrices: int) -> "Rule | None":
        """The rule for a tensor, if the weight is its transpose or its matrices `place`."""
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
class Product(Rule):
    """The weight is a matrix or a stack of them, and its gradient is an Outer or Blocks."""

    input_dim: int  # the matrix's dimension that the input meets

    def factors(self, x: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the weight's rows and of its columns."""
        return (delta, x) if self.input_dim == 1 else (x, delta)

    def input_dim_of_view(self, is_transposed: bool) -> int:
        return 1 - self.input_dim if is_transposed else self.input_dim


@dataclass(frozen=True)
class Linear(Product):
    is_autocast = True

    def of_weight(self, use: Use) -> Gradient:
        return Outer(*self.factors(use.x, use.delta))

    def input_side(self) -> int:
        return self.input_dim

    def for_view(self, is_transposed: bool, place: Place, matrices: int) -> Rule:
        input_dim = self.input_dim_of_view(is_transposed)
        if isinstance(place, int):
            return OneExpert(input_dim, place, matrices)
        return Linear(input_dim)


@dataclass(frozen=True)
class OneExpert(Product):
    """A product with one matrix of a stack."""

    place: int
    matrices: int

    def of_weight(self, use: Use) -> Gradient:
        rows, columns = self.factors(use.x, use.delta)
        tokens = {self.place: rows.shape[1]}
        return Blocks(rows.flatten(0, 1), columns.flatten(0, 1), tokens, self.matrices)


@dataclass(frozen=True)
class StackProduct(Product):
    """Each row meets one matrix of a stack."""

    matrices: int

    def matrix_of_rows(self, delta: Tensor, buffers: list[Tensor]) -> Tensor:
        """A vector, with `matrices` for a row that meets none."""
        raise NotImplementedError

    def of_weight(self, use: Use) -> Gradient:
        x, delta, rows = use.ungrouped_x, use.ungrouped_delta, use.rows
        # A layer's products mostly route alike. The memo holds the buffers, so their ids last.
        routing = self, delta.shape[:-1], [id(each) for each in use.buffers]
        if rows.memo is None or rows.memo[0] != routing:
            matrix_of_row = self.matrix_of_rows(delta, use.buffers)
            rows.memo = routing, by_matrix(rows, matrix_of_row, self.matrices), use.buffers
        padded, tokens = rows.memo[1]
        x = padded.group(x, x.dim() - 1)
        delta = padded.group_with_zeros(delta, delta.dim() - 1)
        return Blocks(*self.factors(x[0], delta[0]), tokens, self.matrices)


@dataclass(frozen=True)
class Experts(StackProduct):
    """A grouped product: the rows are sorted by the matrix that they meet.

    Its buffer says where each matrix's rows end.
    """

    def matrix_of_rows(self, delta: Tensor, buffers: list[Tensor]) -> Tensor:
        numbers = torch.arange(len(delta), device=delta.device)
        return torch.bucketize(numbers, buffers[0], right=True)

    def for_view(self, is_transposed: bool, place: Place, matrices: int) -> Rule | None:
        if place is not None:
            return None
        return Experts(self.input_dim_of_view(is_transposed), matrices)


@dataclass(frozen=True)
class Batched(StackProduct):
    """A batched product: one dimension of the output counts the matrices.

    With a buffer, that dimension counts its ids, which chose the matrices from the stack.
    """

    stack_dim: int  # counted from the end
    has_columns: bool = False  # the weight comes first, so the site's rows are the input's columns

    is_autocast = True

    def matrix_of_rows(self, delta: Tensor, buffers: list[Tensor]) -> Tensor:
        places = self.places(delta)
        if buffers:
            ids = buffers[0].to(delta.device, torch.int64)
            places = ids[places % len(ids)]
        return places % self.matrices

    def of_bias(self, use: Use) -> Gradient:
        """It has a row for each matrix of the product."""
        delta = use.ungrouped_delta
        places = use.rows.group(self.places(delta), 1)
        return Dense(Lookup(places, use.delta, delta.shape[self.stack_dim]).dense())

    def for_view(self, is_transposed: bool, place: Place, matrices: int) -> Rule:
        input_dim = self.input_dim_of_view(is_transposed)
        return Batched(input_dim, matrices, self.stack_dim, self.has_columns)

    def places(self, delta: Tensor) -> Tensor:
        """Each row's place along `stack_dim`."""
        numbers = torch.arange(math.prod(delta.shape[:-1]), device=delta.device)
        rows_of_place = math.prod(delta.shape[self.stack_dim + 1 : -1])
        return numbers // rows_of_place % delta.shape[self.stack_dim]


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
        if self.function == "rms_norm":  # which has no bias
            return Dense(token_sums(use.delta, normalised))
        of_weight, use.of_bias = both_token_sums(use.delta, normalised)
        return Dense(of_weight)

    def of_bias(self, use: Use) -> Gradient:
        return Dense(token_sums(use.delta) if use.of_bias is None else use.of_bias)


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
        statistics = None
        if use.buffers:
            mean, variance = use.buffers
            statistics = mean, variance, self.eps
        else:
            groups = self.groups or x.shape[2]
            x = torch.group_norm(x.flatten(0, 1), groups, eps=self.eps).view_as(delta)
        of_weight, use.of_bias = both_channel_sums(delta, x, statistics)
        return Dense(of_weight)

    def of_bias(self, use: Use) -> Gradient:
        return Dense(channel_sums(use.delta) if use.of_bias is None else use.of_bias)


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
        x, delta = (use.delta, use.x) if self.is_transposed else (use.x, use.delta)
        geometry = self.kernel, self.stride, self.padding, self.dilation, self.groups
        if not x.is_cuda:
            return Convolved(x, delta, *geometry, PATCH_BYTES_ON_CPU, allows_tf32=False)
        allows_tf32 = x.dtype == torch.float32 and _convolves_in_tf32()
        return Convolved(x, delta, *geometry, PATCH_BYTES_ON_GPU, allows_tf32)

    def of_bias(self, use: Use) -> Gradient:
        return Dense(channel_sums(use.delta))


def _convolves_in_tf32() -> bool:
    """Whether autograd's own gradients of a convolution may be rounded in that way."""
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # from PyTorch 2.9 on, where reading the older setting can fail
        return bool(cudnn.enabled and cudnn.conv.fp32_precision == "tf32")
    return bool(cudnn.enabled and cudnn.allow_tf32)
