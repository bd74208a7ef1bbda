"""Reads the calls of PyTorch functions that have a rule.

Each reader has its function's signature, and returns None for arguments that no rule covers.
"""

from collections.abc import Callable
from functools import partial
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


def _grouped(input: Tensor, mat2: Tensor, *rest: Any, **named: Any) -> Call | None:
    given = _given(rest, named, offs=None, bias=None)
    is_usual = (input.dim(), mat2.dim()) == (2, 3) and given["bias"] is None
    return Call(("Experts", 0), input, mat2, None, (given["offs"],)) if is_usual else None


def _with_vector(rule: Any, input: Any, other: Any = None, *rest: Any, **named: Any) -> Call | None:
    """A scale or a shift along the last dimension, as in hand-written norms."""
    if rest or named or not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return None
    x, vector = (other, input) if input.dim() == 1 else (input, other)
    has_rows = x.dim() > (1 if x.requires_grad else 2) and x.is_floating_point()
    if not has_rows or x.shape[-1:] != vector.shape:
        return None
    return Call(rule, x, vector) if rule[0] == "Scale" else Call(rule, x, None, vector)


def _embedding(input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Call | None:
    given = _given(rest, named, padding_idx=None, max_norm=0, norm_type=2, scale_grad_by_freq=False)
    padding = None if given["padding_idx"] is None else int(given["padding_idx"])
    return None if given["scale_grad_by_freq"] else Call(("Embedding", padding), input, weight)


def _index(table: Tensor, ids: Any) -> Call | None:
    is_lookup = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)
    if not is_lookup or table.dim() != 2:
        return None
    return Call(("Embedding", None), ids.to(table.device) % len(table), table)


def _layer_norm(input: Tensor, normalized_shape: Any, *rest: Any, **named: Any) -> Call:
    given = _given(rest, named, weight=None, bias=None, eps=1e-5)
    rule = "FeatureNorm", "layer_norm", len(normalized_shape), float(given["eps"])
    return Call(rule, input, given["weight"], given["bias"])


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Call:
    rule = "FeatureNorm", "rms_norm", len(normalized_shape), eps and float(eps)
    return Call(rule, input, weight)


def _group_norm(input: Tensor, num_groups: int, *rest: Any, **named: Any) -> Call:
    given = _given(rest, named, weight=None, bias=None, eps=1e-5)
    rule = "ChannelNorm", input.dim() - 1, int(num_groups), float(given["eps"])
    return Call(rule, input, given["weight"], given["bias"])


def _channel_norm(flag: str, input: Tensor, *rest: Any, **named: Any) -> Call | None:
    """Batch or instance normalisation. The argument `flag` asks for the input's own statistics."""
    defaults = dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
    given = _given(rest, named, **defaults, **{flag: flag != "training"}, momentum=0, eps=1e-5)
    call = _group_norm(input, 0, given["weight"], given["bias"], given["eps"])
    if given[flag]:
        return None if flag == "training" else call
    return Call(*call[:4], (given["running_mean"], given["running_var"]))


def _convolution(transposed: bool, input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Call:
    last = ["output_padding", "groups", "dilation"] if transposed else ["dilation", "groups"]
    given = _given(rest, named, bias=None, stride=1, padding=0, **dict.fromkeys(last, 1))
    dims, sizes = weight.dim() - 2, (weight.shape[2:], given["stride"], given["dilation"])
    kernel, stride, dilation = (_each_dim(each, dims) for each in sizes)
    padding = 0 if given["padding"] == "valid" else given["padding"]
    if padding == "same":
        padding = [step * (size - 1) // 2 for step, size in zip(dilation, kernel, strict=True)]
    geometry = kernel, stride, _each_dim(padding, dims), dilation, int(given["groups"])
    return Call(("Convolution", transposed, *geometry), input, weight, given["bias"])


def _given(args: tuple[Any, ...], kwargs: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The arguments by name. `defaults` are in the order of the function's signature."""
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _each_dim(value: Any, dims: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return tuple(int(each) for each in values * (dims // len(values)))


Reader = Callable[..., Call | None]
_FUNCTIONS: list[tuple[Reader, list[Any]]] = [
    (_linear, [functional.linear]),
    (_matmul, [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__]),
    (_addmm, [torch.addmm, Tensor.addmm]),
    (partial(_with_vector, ("Scale",)), [torch.mul, Tensor.mul, Tensor.__mul__]),
    (partial(_with_vector, ("Repeat", 1)), [torch.add, Tensor.add, Tensor.__add__]),
    (_embedding, [functional.embedding]),
    (_index, [Tensor.__getitem__]),
    (_layer_norm, [functional.layer_norm, torch.layer_norm]),
    (_rms_norm, [functional.rms_norm, torch.rms_norm]),
    (_group_norm, [functional.group_norm]),
    (partial(_channel_norm, "training"), [functional.batch_norm]),
    (partial(_channel_norm, "use_input_stats"), [functional.instance_norm]),
    (partial(_convolution, False), [torch.conv1d, torch.conv2d, torch.conv3d]),
    (partial(_convolution, True), [getattr(torch, f"conv_transpose{n}d") for n in (1, 2, 3)]),
]
READERS = {function: reader for reader, functions in _FUNCTIONS for function in functions}
# By name, as older versions of PyTorch lack the first, and transformers defines the second.
NAMED_READERS: dict[str, Reader] = {"_grouped_mm": _grouped, "grouped_mm_fallback": _grouped}
