"""Finds where a tensor that all samples share is repeated for each of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ARITHMETIC = ("add", "sub", "mul", "div")
_ELEMENTWISE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__")),
    *("__iadd__", "__isub__", "__imul__", "__idiv__", "__truediv__", "__rtruediv__"),
    *("where", "addcmul", "lerp", "masked_fill", "maximum", "minimum"),
}
REPEATS = ("expand", "expand_as", "broadcast_to", "repeat")


def broadcast_operands(
    func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The arguments that a call broadcasts, if any, and the shape that it gives them."""
    if name in _ELEMENTWISE and "out" not in kwargs:
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        shape = torch.broadcast_shapes(*[each.shape for each in tensors])
        return tensors[1:] if is_in_place else tensors, tuple(shape)
    if name in REPEATS:
        shape = func(args[0].detach(), *args[1:], **kwargs).shape
        pairs = zip(args[0].shape[::-1], shape[::-1], strict=False)
        if all([old == 1 or old == new for old, new in pairs]):
            return [args[0]], tuple(shape)
    if func is functional.scaled_dot_product_attention and len(args) > 1:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is not None:
            return [mask], (*args[0].shape[:-1], args[1].shape[-2])
    return [], ()


def sample_dims(operand: Tensor, shape: tuple[int, ...], batch: int, is_needed: bool) -> list[int]:
    """The dimensions along which `operand` is repeated, and that may hold the samples.

    This is a guess, on which only the speed depends. `is_needed` says that the result is known to
    differ between samples.
    """
    padded = (1,) * (len(shape) - operand.dim()) + tuple(operand.shape)
    repeated = [
        dim for dim, size in enumerate(shape) if padded[dim] == 1 and (size != 1 or dim == 0)
    ]
    matching = [dim for dim in repeated if shape[dim] == batch]
    if matching:
        return matching[:2]
    return [0] if 0 in repeated and (is_needed or shape[0] % batch == 0) else []
