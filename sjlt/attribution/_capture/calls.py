"""Reads the calls of PyTorch functions that have a rule.

Each reader has its function's signature, and returns None for arguments that no rule covers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sjlt.attribution._capture import rules


class Call(NamedTuple):
    rule: rules.Rule
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    buffers: tuple[Tensor, ...] = ()  # other tensors that the rule needs


Reader = Callable[..., Call | None]
Sizes = int | Sequence[int]

READERS: dict[Any, Reader] = {}


def reads(*functions: Any) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        for function in functions:
            READERS[function] = reader
        return reader

    return register


# The commonest rules are made once.
_WEIGHT_BY_ROWS = rules.Linear(1)
_WEIGHT_BY_COLUMNS = rules.Linear(0)


@reads(functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return Call(_WEIGHT_BY_ROWS, input, weight, bias)


@reads(torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
@reads(torch.bmm, Tensor.bmm)
def _matmul(input: Tensor, other: Tensor | None = None, *rest: Any, **options: Any) -> Call | None:
    if other is None or rest or options:
        return None
    if other.dim() == 2:
        return Call(_WEIGHT_BY_COLUMNS, input, other)
    if other.dim() == 3 and input.dim() > 1:
        return Call(rules.Batched(0, int(other.shape[0]), -3), input, other)
    return None


def with_weight_first(call: Call) -> Call | None:
    """The other reading of a batched product of two stacks. A reader cannot tell which is meant."""
    if call.weight is None or call.x.dim() != 3 or call.bias is not None:
        return None
    rule = rules.Batched(1, int(call.x.shape[0]), -3, has_columns=True)
    return Call(rule, call.weight, call.x)


@reads(torch.baddbmm, Tensor.baddbmm)
def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *rest: Any, **options: Any
) -> Call | None:
    matrices, _, width = batch2.shape
    if input.shape != (matrices, 1, width) or rest or options:
        return None
    return Call(rules.Batched(0, int(matrices), -3), batch1, batch2, input)


@reads(torch.einsum)
def _einsum(equation: Any, *operands: Any) -> Call | None:
    """Only a batched product in which the rows keep their order, as in `ecd,edf->ecf`."""
    subscripts = read_subscripts(equation, operands)
    if subscripts is None:
        return None
    of_first, of_second, of_output = subscripts
    first, second = operands
    call = _batched_einsum(first, of_first, second, of_second, of_output)
    return call or _batched_einsum(second, of_second, first, of_first, of_output)


def read_subscripts(equation: Any, operands: Sequence[Any]) -> tuple[str, str, str] | None:
    """Those of an einsum's two operands and of its output, if each is distinct letters."""
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    of_operands, _, of_output = equation.replace(" ", "").partition("->")
    of_first, _, of_second = of_operands.partition(",")
    for letters in (of_first, of_second, of_output):
        if not letters.isalpha() or len(set(letters)) < len(letters):
            return None
    return of_first, of_second, of_output


def _batched_einsum(
    x: Tensor, of_x: str, weight: Tensor, of_weight: str, of_output: str
) -> Call | None:
    of_stack, of_matrix, of_rows = of_weight[0], of_weight[1:], of_output[:-1]
    of_features = of_x[-1] + of_output[-1]
    if of_matrix not in (of_features, of_features[::-1]) or of_stack not in of_rows:
        return None
    if of_x[:-1] not in (of_rows, of_rows.replace(of_stack, "")) or of_x[-1] in of_output:
        return None
    input_dim = of_matrix.index(of_x[-1])
    if x.shape[-1] != weight.shape[1 + input_dim]:  # einsum would broadcast it
        return None
    stack_dim = of_output.index(of_stack) - len(of_output)
    return Call(rules.Batched(input_dim, int(weight.shape[0]), stack_dim), x, weight)


@reads(torch.addmm, Tensor.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Call | None:
    if input.shape != mat2.shape[1:] or rest or options:
        return None
    return Call(_WEIGHT_BY_COLUMNS, mat1, mat2, input)


def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call | None:
    if input.dim() != 2 or mat2.dim() != 3 or offs is None or bias is not None:
        return None
    return Call(rules.Experts(0, int(mat2.shape[0])), input, mat2, buffers=(offs,))


# By name, as older versions of PyTorch lack the first, and transformers defines the second.
NAMED_READERS: dict[str, Reader] = {"_grouped_mm": _grouped_mm, "grouped_mm_fallback": _grouped_mm}


@reads(torch.mul, Tensor.mul, Tensor.__mul__)
def _scale(input: Any, other: Any = None, *rest: Any, **options: Any) -> Call | None:
    operands = None if rest or options else _rows_and_vector(input, other)
    if operands is None:
        return None
    return Call(rules.Scale(), operands[0], weight=operands[1])


@reads(torch.add, Tensor.add, Tensor.__add__)
def _shift(input: Any, other: Any = None, *rest: Any, **options: Any) -> Call | None:
    operands = None if rest or options else _rows_and_vector(input, other)
    if operands is None:
        return None
    return Call(rules.Repeat(1), operands[0], weight=None, bias=operands[1])


def _rows_and_vector(first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
    """The operands of a scale or a shift along the last dimension, as in hand-written norms."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    x, vector = (second, first) if first.dim() == 1 else (first, second)
    # A matrix that needs no gradient may well be a constant, with no rows of samples.
    min_dims = 2 if x.requires_grad else 3
    if x.dim() < min_dims or not x.is_floating_point() or x.shape[-1:] != vector.shape:
        return None
    return x, vector


@reads(functional.embedding)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Call | None:
    if scale_grad_by_freq:
        return None
    padding_idx = None if padding_idx is None else int(padding_idx)
    return Call(rules.Embedding(int(weight.shape[0]), padding_idx), input, weight)


@reads(Tensor.__getitem__)
def _index(table: Tensor, ids: Any) -> Call | None:
    is_lookup = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)
    if not is_lookup or table.dim() != 2:
        return None
    height = int(table.shape[0])
    return Call(rules.Embedding(height, None), ids.to(table.device) % height, table)


@reads(functional.layer_norm, torch.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Call:
    rule = rules.FeatureNorm("layer_norm", len(normalized_shape), float(eps))
    return Call(rule, input, weight, bias)


@reads(functional.rms_norm, torch.rms_norm)
def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call:
    eps = None if eps is None else float(eps)
    return Call(rules.FeatureNorm("rms_norm", len(normalized_shape), eps), input, weight)


@reads(functional.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call:
    rule = rules.ChannelNorm(input.dim() - 1, int(num_groups), float(eps))
    return Call(rule, input, weight, bias)


@reads(functional.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if training or running_mean is None or running_var is None:
        return None
    rule = rules.ChannelNorm(input.dim() - 1, 0, float(eps))
    return Call(rule, input, weight, bias, (running_mean, running_var))


@reads(functional.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if use_input_stats:
        return _group_norm(input, 0, weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


@reads(torch.prelu, Tensor.prelu)  # functional.prelu is the first
def _prelu(input: Tensor, weight: Tensor) -> Call:
    if weight.numel() == 1:
        return Call(rules.SharedSlope(input.dim()), input, weight)
    return Call(rules.ChannelSlopes(input.dim() - 1), input, weight)


@reads(torch.conv1d, torch.conv2d, torch.conv3d)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Call:
    rule = _convolution_rule(False, weight, stride, padding, dilation, groups)
    return Call(rule, input, weight, bias)


@reads(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Call:
    rule = _convolution_rule(True, weight, stride, padding, dilation, groups)
    return Call(rule, input, weight, bias)


def _convolution_rule(
    is_transposed: bool,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> rules.Convolution:
    dims = weight.dim() - 2
    kernel = _for_each_dim(weight.shape[2:], dims)
    dilations = _for_each_dim(dilation, dims)
    if padding == "same":
        padding = [step * (size - 1) // 2 for step, size in zip(dilations, kernel, strict=True)]
    elif isinstance(padding, str):  # "valid"
        padding = 0
    strides = _for_each_dim(stride, dims)
    paddings = _for_each_dim(padding, dims)
    return rules.Convolution(is_transposed, kernel, strides, paddings, dilations, int(groups))


def _for_each_dim(sizes: Any, dims: int) -> tuple[int, ...]:
    """PyTorch takes a size for each dimension, or one for all."""
    if not isinstance(sizes, (tuple, list)):
        return (int(sizes),) * dims
    if len(sizes) == 1:
        return (int(sizes[0]),) * dims
    return tuple(map(int, sizes))
