"""Runs a call whose arguments have sources: it adds taps, and gives the result its recipe."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sjlt.attribution._capture import arguments, sources
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.broadcasts import run_broadcast
from sjlt.attribution._capture.calls import NAMED_READERS, READERS, Call, with_weight_first
from sjlt.attribution._capture.pure import OUT_OF_PLACE, is_pure
from sjlt.attribution._capture.rules import Batched
from sjlt.attribution._capture.sources import Recipe, Tracked
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._torch_private import in_transform


def run_tracked(
    tapper: Tapper, func: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]
) -> Any:
    trainable = tapper.trainable
    tracked: list[Tracked] = []
    is_shared = True  # no argument that needs a gradient differs between samples
    for tensor in tensors:
        if tensor.requires_grad:
            source = trainable.source_of(tensor)
            if source is not None and source.describes(tensor):
                tracked.append(Tracked(tensor, source))
            else:
                is_shared = False
    name = arguments.name_of(func)
    is_followed = len(tracked) > 0 and torch.is_grad_enabled() and not in_transform()

    if is_followed:
        reader = READERS.get(func) or NAMED_READERS.get(name)
        call = None if reader is None else reader(*args, **kwargs)
        if call is not None and isinstance(call.rule, Batched) and name != "einsum":
            call = _facing_weight(call, tracked)
        output = None if call is None else tapper.run(func, args, kwargs, call, tracked)
        if call is not None and output is not None:
            if is_shared and _may_be_shared(tapper, call, tracked):
                _give_recipe(trainable, output, Recipe(func, args, kwargs, tracked, call=call))
            return output
        output = run_broadcast(tapper, func, args, kwargs, tensors, tracked)
        if output is not None:
            if output is tensors[0]:  # it worked in place
                _spoil(trainable, output)
            return output

    result = func(*args, **kwargs)
    if is_followed and is_shared and _can_follow_in_place(name, args, kwargs, tracked):
        _give_recipe(trainable, result, _out_of_place(name, args, kwargs, tracked))
    elif arguments.changes_in_place(name, args, kwargs, result):
        for tensor in [tensors[0], *arguments.tensors_in((kwargs.get("out"),))]:
            _spoil(trainable, tensor)
    elif is_followed and is_shared and is_pure(func, args, kwargs):
        if isinstance(result, Tensor):
            _give_recipe(trainable, result, Recipe(func, args, kwargs, tracked))
        elif type(result) in (list, tuple):
            for number, item in enumerate(result):
                _give_recipe(trainable, item, Recipe(func, args, kwargs, tracked, number))
    return result


def _facing_weight(call: Call, tracked: list[Tracked]) -> Call | None:
    if sources.find(tracked, call.x) is not None and sources.find(tracked, call.weight) is None:
        return with_weight_first(call)
    return call


def _can_follow_in_place(name: str, args: Args, kwargs: Kwargs, tracked: list[Tracked]) -> bool:
    """As in `(b @ a).mul_(scale)`. The tensor's version outdates the recipes that relied on it."""
    if name not in OUT_OF_PLACE or is_compiling() or len(args) != 2:
        return False
    target, other = args
    first = tracked[0]
    if first.tensor is not target or not isinstance(first.source, Recipe):
        return False
    if first.source.depth >= sources.MAX_DEPTH or kwargs:
        return False
    if not isinstance(other, Tensor):
        return True
    if other.dtype != target.dtype or {other.layout, target.layout} != {torch.strided}:
        return False
    return other.untyped_storage() is not target.untyped_storage()


def _out_of_place(name: str, args: Args, kwargs: Kwargs, tracked: list[Tracked]) -> Recipe:
    target, other = args
    # It only stands for the earlier value, which its recipe gives.
    earlier = target.new_empty(()).expand(target.shape)
    inputs = [Tracked(earlier, tracked[0].source), *tracked[1:]]
    return Recipe(OUT_OF_PLACE[name], (earlier, other), kwargs, inputs)


def _give_recipe(trainable: Trainable, output: Any, recipe: Recipe) -> None:
    if not isinstance(output, Tensor) or not output.requires_grad:
        return
    unchanged_input = sources.find(recipe.inputs, output)
    if unchanged_input is not None:
        if is_compiling():  # which takes it for another object
            trainable.set_source(output, unchanged_input.source)
    elif recipe.depth > sources.MAX_DEPTH:
        recipe.spoil()  # a change to the output may change its inputs, and would go unseen
    else:
        recipe.note_output(output)
        trainable.set_source(output, recipe)


def _spoil(trainable: Trainable, tensor: Tensor) -> None:
    source = trainable.source_of(tensor)
    if source is not None:
        source.spoil()


def _may_be_shared(tapper: Tapper, call: Call, tracked: list[Tracked]) -> bool:
    """Whether the output of a site may be one that all samples share, and can be repeated."""
    batch_size, shape = tapper.batch_size, tuple(call.x.shape)
    if batch_size <= 1 or tapper.purpose.has_one_sample:
        return False
    has_samples_first = len(shape) > 0 and shape[0] == batch_size
    # With as many tokens as samples, positions look like the samples' own ids.
    may_be_positions = call.rule.is_lookup and (len(shape) < 2 or shape[1] == batch_size)
    has_shared_input = sources.find(tracked, call.x) is not None
    if has_samples_first and not (may_be_positions or has_shared_input):
        return False
    operands = [each.tensor for each in tracked if each.tensor is not call.x]
    return all([tapper.target_of(tracked, operand) is not None for operand in operands])
