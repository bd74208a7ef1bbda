"""Reads the calls of PyTorch functions that have a rule.

Each reader has its function's signature, and returns None for arguments that no rule covers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Call(NamedTuple):
    rule: tuple[Any, ...]  # its name in RULES, and the arguments of its constructor
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    buffers: tuple[Tensor, ...] = ()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    is_usual = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return Call(("Linear", 1), input, weight, bias) if is_usual else None


def _matmul(input: Tensor, other: Tensor | None = None, *rest: Any, **options: Any) -> Call | None:
    is_usual = other is not None and other.dim() == 2 and not rest and not options
    return Call(("Linear", 0), input, other) if is_usual else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Call | None:
    is_usual = input.shape == mat2.shape[1:] and not rest and not options
    return Call(("Linear", 0), mat1, mat2, input) if is_usual else None


def _grouped(
    input: Tensor, mat2: Tensor, offs: Any = None, *rest: Any, **options: Any
) -> Call | None:
    is_usual = all([each is None for each in (*rest, *options.values())]) and offs is not None
    is_usual &= (input.dim(), mat2.dim()) == (2, 3)
    return Call(("Experts", 0), input, mat2, None, (offs,)) if is_usual else None


def _with_vector(input: Any, other: Any = None, **options: Any) -> tuple[Tensor, Tensor] | None:
    """A tensor and a vector along its last dimension, as in hand-written norms."""
    if options or not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return None
    x, vector = (other, input) if input.dim() == 1 else (input, other)
    has_rows = x.dim() > (1 if x.requires_grad else 2) and x.is_floating_point()
    return (x, vector) if has_rows and x.shape[-1:] == vector.shape else None


def _scale(*args: Any, **kwargs: Any) -> Call | None:
    operands = _with_vector(*args, **kwargs)
    return Call(("Scale",), *operands) if operands else None


def _shift(*args: Any, **kwargs: Any) -> Call | None:
    operands = _with_vector(*args, **kwargs) if len(args) == 2 else None
    return Call(("Repeat", 1), operands[0], None, operands[1]) if operands else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Call | None:
    padding = None if padding_idx is None else int(padding_idx)
    return None if scale_grad_by_freq else Call(("Embedding", padding), input, weight)


def _index(table: Tensor, ids: Any) -> Call | None:
    is_lookup = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)
    if not is_lookup or table.dim() != 2:
        return None
    return Call(("Embedding", None), ids.to(table.device) % len(table), table)


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Call:
    rule = "FeatureNorm", "layer_norm", len(normalized_shape), float(eps)
    return Call(rule, input, weight, bias)


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Call:
    return Call(
        ("FeatureNorm", "rms_norm", len(normalized_shape), eps and float(eps)), input, weight
    )


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call:
    return Call(("ChannelNorm", input.dim() - 1, int(num_groups), float(eps)), input, weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    rule = "ChannelNorm", input.dim() - 1, 0, float(eps)
    return None if training else Call(rule, input, weight, bias, (running_mean, running_var))


def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if use_input_stats:
        return _group_norm(input, 0, weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def _each_dim(value: Any, dims: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return tuple(int(each) for each in values * (dims // len(values)))


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call:
    dims = weight.dim() - 2
    kernel, stride, dilation = (
        _each_dim(each, dims) for each in (weight.shape[2:], stride, dilation)
    )
    if padding == "same":
        padding = [step * (size - 1) // 2 for step, size in zip(dilation, kernel, strict=True)]
    padding = _each_dim(0 if padding == "valid" else padding, dims)
    rule = "Convolution", False, kernel, stride, padding, dilation, int(groups)
    return Call(rule, input, weight, bias)


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Call:
    geometry = weight.shape[2:], stride, padding, dilation
    sizes = [_each_dim(each, weight.dim() - 2) for each in geometry]
    return Call(("Convolution", True, *sizes, int(groups)), input, weight, bias)


Reader = Callable[..., Call | None]
_FUNCTIONS: list[tuple[Reader, list[Any]]] = [
    (_linear, [functional.linear]),
    (_matmul, [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__]),
    (_addmm, [torch.addmm, Tensor.addmm]),
    (_scale, [torch.mul, Tensor.mul, Tensor.__mul__]),
    (_shift, [torch.add, Tensor.add, Tensor.__add__]),
    (_embedding, [functional.embedding]),
    (_index, [Tensor.__getitem__]),
    (_layer_norm, [functional.layer_norm, torch.layer_norm]),
    (_rms_norm, [functional.rms_norm, torch.rms_norm]),
    (_group_norm, [functional.group_norm]),
    (_batch_norm, [functional.batch_norm]),
    (_instance_norm, [functional.instance_norm]),
    (_convolution, [torch.conv1d, torch.conv2d, torch.conv3d]),
    (
        _transposed_convolution,
        [torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d],
    ),
]
READERS = {function: reader for reader, functions in _FUNCTIONS for function in functions}
# By name, as older versions of PyTorch lack the first, and transformers defines the second.
NAMED_READERS: dict[str, Reader] = {"_grouped_mm": _grouped, "grouped_mm_fallback": _grouped}
