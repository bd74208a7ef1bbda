"""Operations that repeat a shared tensor for each sample, such as adding a position embedding.

The shared operand is computed again with a leading dimension, so that its taps see each sample.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.sources import Parameter, Tracked
from sjlt.attribution._capture.tap import Fork
from sjlt.attribution._capture.tapper import Tapper

_ARITHMETIC = ("add", "sub", "mul", "div")
_ELEMENTWISE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__")),
    *("__iadd__", "__isub__", "__imul__", "__idiv__", "__truediv__", "__rtruediv__"),
    *("where", "addcmul", "lerp", "masked_fill", "maximum", "minimum"),
}
_REPEATS = ("expand", "expand_as", "broadcast_to", "repeat")


def run_broadcast(
    tapper: Tapper, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], tracked: list[Tracked]
) -> Tensor | None:
    """Returns None, having run nothing, if the call repeats no shared tensor for the samples."""
    name = sources.name_of(func)
    of_parameters = len(tracked) == len(tensors) and not any([each.has_tap for _, each in tracked])
    if of_parameters and name not in _REPEATS:
        return None
    operands, shape = _operands(func, name, args, kwargs, tensors)
    if len(shape) > 0 and not tapper.batch:
        tapper.batch = shape[0]
    old, new, is_needed = [], [], sum([each.requires_grad for each in tensors]) > len(tracked)
    for operand in operands if tapper.batch else []:
        own = sources.find(tracked, operand)
        dims = _sample_dims(operand, shape, tapper.batch, is_needed) if own else []
        if own and dims:
            try:
                new.append(_per_sample(tapper, own, shape, dims, tensors))
            except RuntimeError:  # vmap cannot repeat it, so its gradient will be stray
                continue
            old.append(operand)
    if not old:
        return None
    if name in _REPEATS:
        return new[0].expand(shape).clone() if name == "repeat" else new[0].expand(shape)
    output: Tensor = sources.call_with(func, args, kwargs, old, new)
    return output


def _per_sample(
    tapper: Tapper, tracked: Tracked, shape: tuple[int, ...], dims: list[int], tensors: list[Tensor]
) -> Tensor:
    operand = tracked[0]
    padded = [1] * (len(shape) - operand.dim()) + list(operand.shape)
    copies = _repeated(tapper, tracked, tuple([shape[dim] for dim in dims]))
    # The new dimensions come first. Each takes the place of a dimension of size 1.
    others = [size for dim, size in enumerate(padded) if dim not in dims]
    copies = copies.reshape(*copies.shape[: len(dims)], *others)
    copies = copies.movedim(list(range(len(dims))), dims)
    if tapper.keeps_gradients:
        # Fully expanded, the usual gradient is summed in the usual order.
        copies = Fork.apply(operand.expand(shape), copies.expand(shape), tapper)
    if operand.dim() == 0:  # a scalar has no say in the result's dtype
        dtypes = [each.dtype for each in tensors if each.dim() and each.is_floating_point()]
        return copies.to(dtypes[0]) if dtypes else copies
    return copies


def _repeated(tapper: Tapper, tracked: Tracked, sizes: tuple[int, ...]) -> Tensor:
    """The tensor with these leading dimensions added, computed through taps that see them."""
    tensor, source = tracked
    if isinstance(source, Parameter):
        copies = tensor.detach().expand(*sizes, *tensor.shape)
        return tapper.add_tap(copies, ("Repeat", tensor.dim()), [None, tracked], [])
    if source.call is None:
        inputs = [_repeated(tapper, each, sizes) for each in source.inputs]
        return sources.mapped(source.run, sizes)(*inputs)
    shared = sources.find(source.inputs, source.call.x)
    x = _repeated(tapper, shared, sizes) if shared else None
    output = tapper.run(
        source.func, source.args, source.kwargs, source.call, source.inputs, sizes, x
    )
    assert output is not None
    return output


def _operands(
    func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The arguments that a call broadcasts, if any, and the shape that it gives them."""
    if name in _ELEMENTWISE and "out" not in kwargs:
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        shape = torch.broadcast_shapes(*[each.shape for each in tensors])
        operands = tensors[:1] if name == "masked_fill" else tensors  # its value has no dimension
        return operands[1:] if is_in_place else operands, tuple(shape)
    if name in _REPEATS:
        shape = func(args[0].detach(), *args[1:], **kwargs).shape
        pairs = zip(args[0].shape[::-1], shape[::-1], strict=False)
        if all([old == 1 or old == new for old, new in pairs]):
            return [args[0]], tuple(shape)
    if func is functional.scaled_dot_product_attention and len(args) > 1:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is not None:
            return [mask], (*args[0].shape[:-1], args[1].shape[-2])
    return [], ()


def _sample_dims(operand: Tensor, shape: tuple[int, ...], batch: int, is_needed: bool) -> list[int]:
    """The dimensions along which `operand` is repeated, and that may hold the samples.

    This is a guess, on which only the speed depends. `is_needed` says that the result is known to
    differ between samples.
    """
    padded = (1,) * (len(shape) - operand.dim()) + tuple(operand.shape)
    repeated = [
        dim for dim, size in enumerate(shape) if padded[dim] == 1 and (size != 1 or dim == 0)
    ]
    if operand.numel() == 1 and len(shape) > 2 and is_needed:  # texts may be packed in a row
        return list(range(len(shape) - 1))
    matching = [dim for dim in repeated if shape[dim] == batch]
    if matching:
        return matching[:2]
    return repeated[:1] if is_needed or (0 in repeated and shape[0] % batch == 0) else []
