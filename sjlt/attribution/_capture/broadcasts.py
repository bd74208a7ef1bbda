"""Operations that repeat a shared tensor for each sample, such as adding a position embedding.

The shared operand is computed again with a leading dimension, so that its taps see each sample.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from sjlt.attribution._capture import arguments, rules, sources
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.pure import EXACT_OPERATIONS
from sjlt.attribution._capture.sources import Parameter, Source, Tracked
from sjlt.attribution._capture.tap import apply_fork
from sjlt.attribution._capture.tapper import Tapper, mapped

Shape = tuple[int, ...]

_ELEMENTWISE = {
    *("add", "sub", "mul", "div"),
    *("__add__", "__sub__", "__mul__", "__div__", "__truediv__"),
    *("__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rtruediv__"),
    *("where", "addcmul", "lerp", "masked_fill", "maximum", "minimum"),
}
_IN_PLACE = {"add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__idiv__"}
_REPEATS = {"expand", "expand_as", "broadcast_to", "repeat"}


def run_broadcast(
    tapper: Tapper,
    func: Any,
    args: Args,
    kwargs: Kwargs,
    tensors: list[Tensor],
    tracked: list[Tracked],
) -> Tensor | None:
    """Returns None, having run nothing, if the call repeats no shared tensor for the samples."""
    if tapper.purpose.has_one_sample:
        return None
    name = arguments.name_of(func)
    has_tap = any([each.source.has_tap for each in tracked])
    if len(tracked) == len(tensors) and not has_tap and name not in _REPEATS:
        return None  # it computes with parameters alone
    operands, shape = _broadcast_operands(func, name, args, kwargs, tensors)
    tapper.guess_batch_size(shape)
    if not tapper.batch_size:
        return None
    differs_by_sample = len([each for each in tensors if each.requires_grad]) > len(tracked)

    old, new = [], []
    for operand in operands:
        shared = sources.find(tracked, operand)
        if shared is None:
            continue
        dims = _sample_dims(operand, shape, tapper.batch_size, differs_by_sample)
        if len(dims) == 0:
            continue
        try:
            new.append(_per_sample(tapper, shared, shape, dims, tensors))
        except RuntimeError:  # vmap cannot repeat it, so its gradient will be stray
            continue
        old.append(operand)

    if len(old) == 0:
        return None
    if name == "repeat":
        return new[0].expand(shape).clone()
    if name in _REPEATS:
        return new[0].expand(shape)
    output: Tensor = arguments.call_with(func, args, kwargs, old, new)
    return output


def _per_sample(
    tapper: Tapper, shared: Tracked, shape: Shape, dims: list[int], tensors: list[Tensor]
) -> Tensor:
    """The operand, with a copy for each place along `dims` of the call's result."""
    operand = shared.tensor
    sizes = tuple([shape[dim] for dim in dims])
    copies = _repeated(tapper, shared, sizes, {})
    # The new dimensions come first. Each takes the place of a dimension of size 1.
    other_sizes = [size for dim, size in enumerate(_padded(operand, shape)) if dim not in dims]
    copies = copies.reshape(*sizes, *other_sizes)
    copies = copies.movedim(list(range(len(dims))), dims)
    if tapper.keeps_weights() or not (is_compiling() or _is_exact(shared.source)):
        usual = operand if tapper.keeps_weights() else operand.detach()
        # Fully expanded, the ordinary gradient is summed in the usual order.
        copies = apply_fork(usual.expand(shape), copies.expand(shape), tapper.trainable)
    if operand.dim() == 0:  # a scalar has no say in the result's dtype
        for tensor in tensors:
            if tensor.dim() and tensor.is_floating_point():
                return copies.to(tensor.dtype)
    return copies


def _is_exact(source: Source) -> bool:
    """Whether its copies are sure to have the same value, so that no Fork need supply that."""
    if isinstance(source, Parameter):
        return True
    recipes = [source, *source.ancestors]
    return all(arguments.name_of(recipe.func) in EXACT_OPERATIONS for recipe in recipes)


def _repeated(tapper: Tapper, shared: Tracked, sizes: Shape, done: dict[Source, Tensor]) -> Tensor:
    """The tensor with these leading dimensions added, computed through taps that see them."""
    tensor, source = shared
    if source in done:
        return done[source]
    if isinstance(source, Parameter):
        copies = tensor.detach().expand(*sizes, *tensor.shape)
        output = tapper.add_tap(copies, rules.Repeat(tensor.dim()), None, shared, [], [])
    elif source.call is None:
        inputs = [_repeated(tapper, each, sizes, done) for each in source.inputs]
        output = mapped(source.run, len(sizes))(*inputs)
    else:
        shared_x = sources.find(source.inputs, source.call.x)
        x = None if shared_x is None else _repeated(tapper, shared_x, sizes, done)
        call = source.func, source.args, source.kwargs, source.call
        tapped = tapper.run(*call, source.inputs, sizes, x)
        assert tapped is not None
        output = tapped
    done[source] = output
    return output


def _broadcast_operands(
    func: Any, name: str, args: Args, kwargs: Kwargs, tensors: list[Tensor]
) -> tuple[list[Tensor], Shape]:
    """The arguments that a call broadcasts, if any, and the shape that it gives them."""
    if (name in _ELEMENTWISE or name in _IN_PLACE) and "out" not in kwargs:
        shape = tuple(torch.broadcast_shapes(*[each.shape for each in tensors]))
        if name in _IN_PLACE:
            return tensors[1:], shape
        if name == "masked_fill":  # its value can have no dimension
            return tensors[:1], shape
        return tensors, shape
    if name in _REPEATS:
        shape = tuple(func(args[0].detach(), *args[1:], **kwargs).shape)
        sizes = zip(_padded(args[0], shape), shape, strict=True)
        if all([old == 1 or old == new for old, new in sizes]):
            return [args[0]], shape
    if func is functional.scaled_dot_product_attention and len(args) > 1:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is not None:
            queries, keys = args[0], args[1]
            return [mask], (*queries.shape[:-1], keys.shape[-2])
    return [], ()


def _padded(operand: Tensor, shape: Shape) -> Shape:
    """The operand's shape, with as many dimensions as `shape`."""
    return (1,) * (len(shape) - operand.dim()) + tuple(operand.shape)


def _sample_dims(
    operand: Tensor, shape: Shape, batch_size: int, differs_by_sample: bool
) -> list[int]:
    """The dimensions along which `operand` is repeated, and that may hold the samples.

    This is a guess, on which only the speed depends.
    """
    if operand.numel() == 1 and len(shape) > 2 and differs_by_sample:
        return list(range(len(shape) - 1))  # texts may be packed in a row
    padded = _padded(operand, shape)
    repeated = [
        dim for dim, size in enumerate(shape) if padded[dim] == 1 and (size != 1 or dim == 0)
    ]
    of_batch_size = [dim for dim in repeated if shape[dim] == batch_size]
    if len(of_batch_size) > 0:
        return of_batch_size[:2]
    has_flattened_samples = 0 in repeated and shape[0] % batch_size == 0
    if differs_by_sample or has_flattened_samples:
        return repeated[:1]
    return []
