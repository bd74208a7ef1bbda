"""The label of a result that several operands may have gone into."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs, call_with, name_of
from sjlt.attribution._explaining.labels import (
    IN_ORDER,
    NOWHERE,
    Label,
    Stream,
    compact,
    varies_along,
    widened,
    without_ones,
)
from sjlt.attribution._explaining.operations import COPIES
from sjlt.attribution._torch_private import base_of

AnyCall = tuple[Any, Args, Kwargs]
Labelled = list[tuple[Tensor, Label]]


def entry_by_entry(labelled: Labelled, result: Tensor) -> Label | None:
    """The result takes the positions of an operand that is not broadcast, if there is one."""
    shape = result.shape
    if len(labelled) == 1 and labelled[0][0].shape == shape:
        return labelled[0][1]
    sizes = without_ones(shape)
    whole = []
    for tensor, label in labelled:
        is_aligned = tensor.shape == shape[max(0, len(shape) - tensor.dim()) :]
        if is_aligned and without_ones(tensor.shape) == sizes:
            whole.append(label)
        elif label.is_table and label.shape == (1,) and len(sizes) > 1:  # it serves all tokens
            label.shape = ()
    if not whole:
        return None
    best = max(whole, key=_preference)
    for label in whole:
        if label is not best and not label.stream.is_of_pairs:
            _align(label, best, has_many_rows=len(sizes) > 1)
    picks = best.picks.union(*[label.picks for label in whole])
    if picks != best.picks:
        best = dataclasses.replace(best, picks=picks)
    if best.ids is None:
        return best
    peers = [each for each in whole if _preference(each) == _preference(best)]
    all_ids = [each.ids for each in peers if each.ids is not None and each.shape == best.shape]
    ids = _common_ids(all_ids, math.prod(best.shape))
    if ids is best.ids and ids.shape == shape:
        return best
    return best.with_ids(ids.expand(shape))


def _common_ids(all_ids: list[Tensor], positions: int) -> Tensor:
    """Where rows of different positions meet, the result counts for an operand that has not moved.

    Failing that, it counts for the later position, as a recurrent layer's state does.
    """
    if len({_view_of(ids) for ids in all_ids}) == 1:
        return all_ids[0]
    for ids in all_ids:
        base = base_of(ids)
        if hasattr(base, IN_ORDER) and _without_repeats(ids).numel() == positions:
            return ids
    latest = _without_repeats(all_ids[0])
    for ids in all_ids[1:]:
        latest = latest.maximum(_without_repeats(ids).to(latest.device))
    return latest


def _view_of(ids: Tensor) -> tuple[int, ...]:
    strides = [stride for size, stride in zip(ids.shape, ids.stride(), strict=True) if size > 1]
    return ids.data_ptr(), *strides


def _without_repeats(ids: Tensor) -> Tensor:
    pairs = zip(ids.shape, ids.stride(), strict=True)
    sizes = [size if stride else min(size, 1) for size, stride in pairs]
    return ids.as_strided(sizes, ids.stride())


def _preference(label: Label) -> tuple[bool, ...]:
    has_positions = label.ids is not None and label.shape != ()
    return not label.stream.is_of_pairs, has_positions, not label.is_table, not label.is_lost


def _align(label: Label, other: Label, has_many_rows: bool) -> None:
    """The model has combined them entry by entry. For pooled tensors, that means nothing."""
    if has_many_rows or (label.is_table and other.is_table):
        other.stream.join(label.stream)
    is_repeated = other.shape != () and math.prod(label.shape) > math.prod(other.shape)
    has_moved = other.is_gathered or is_repeated
    if label.is_table and has_moved and label.ids is not None and other.ids is not None:
        # As the experts' biases, which were looked up for rows that are sorted or repeated.
        other.stream.join(label.stream)
        label.shape = other.shape
        label.ids = other.ids.reshape(label.ids.shape)


def with_new_positions(labelled: Labelled, result: Tensor) -> Label:
    first = labelled[0][1]
    if any([label.stream.root() is not first.stream.root() for _, label in labelled]):
        return Label(Stream())
    # Adding up each token's rows, say, gives the positions back.
    is_lost = first.is_lost and without_ones(result.shape[:-1]) != first.shape
    return Label(first.stream, first.shape, is_lost=is_lost)


def joined(
    call: AnyCall, operands: list[Tensor], labelled: Labelled, result: Tensor
) -> Label | None:
    parts = [each for each in operands if each.numel()]
    labelled = [(each, label) for each, label in labelled if each.numel()]
    if not labelled:
        return None
    tensor, first = labelled[0]
    labels = [label for _, label in labelled]
    all_ids = [label.ids for label in labels if label.ids is not None]
    if tensor.dim() == result.dim() and tensor.shape[:-1] == result.shape[:-1]:  # side by side
        if len(without_ones(result.shape)) > 1:
            for label in labels:
                first.stream.join(label.stream)
        if first.ids is None or varies_along(first.ids, -1):
            return None
        if len({_view_of(ids[..., 0]) for ids in all_ids}) > 1:
            return None
        return first.with_ids(widened(first.ids, result))

    _put_back(labels)
    frames = {(label.stream.root(), label.shape) for label in labels}
    if len(all_ids) != len(parts) or len(frames) > 1 or first.shape == () or "out" in call[2]:
        return None
    if any([ids.device != result.device for ids in all_ids]):
        return None
    empty = [each for each in operands if not each.numel()]
    ids = call_with(*call, parts + empty, all_ids + [each.int() for each in empty])
    return first.with_ids(compact(ids, all_ids[0]))


def scattered(call: AnyCall, target: Tensor, labelled: Labelled) -> Label:
    _put_back([label for each, label in labelled if each is not target])
    written = _written_to_buffer(call, target, labelled)
    if written is not None:
        return written
    source = labelled[-1][1]
    may_be_back = source.is_gathered and without_ones(target.shape[:-1]) == source.shape
    if labelled[0][0] is target:
        label = labelled[0][1]
        if label.is_buffer:  # its ids no longer say what it holds
            return Label(label.stream, label.shape, is_lost=True)
        if label.ids is None and may_be_back and _lands_elsewhere(call, target, source):
            return Label(label.stream, label.shape, is_lost=True)
        return label
    if source.ids is None and not source.is_lost:
        return Label(source.stream)
    is_back = may_be_back and not _lands_elsewhere(call, target, source)
    return Label(source.stream, source.shape, is_lost=not is_back)


def _lands_elsewhere(call: AnyCall, target: Tensor, source: Label) -> bool:
    """Whether a row is seen to go to another position's row, as into an expert's slot."""
    func, args, kwargs = call
    if source.ids is None or source.ids.device != target.device or target.dim() < 2:
        return False
    rows = target.shape[:-1]
    numbers = torch.arange(rows.numel(), dtype=source.ids.dtype, device=target.device)
    numbers = numbers.view(*rows, 1).expand(target.shape)
    arguments = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
    name = name_of(func)
    if name.startswith("index_put") and len(args) > 1:
        reached = numbers[tuple(args[1])]
    elif name.startswith(("index_add", "index_copy")):
        reached = numbers.index_select(arguments["dim"], arguments["index"])
    elif name.startswith("scatter"):
        reached = numbers.gather(arguments["dim"], arguments["index"])
    else:
        return False
    if reached.shape != source.ids.shape:
        return False
    return bool(((reached != source.ids) & (source.ids != NOWHERE)).any())


def _written_to_buffer(call: AnyCall, target: Tensor, labelled: Labelled) -> Label | None:
    """Rows that are copied whole into a new tensor keep their positions."""
    func, args, kwargs = call
    source, label = labelled[-1]
    if name_of(func) not in COPIES or kwargs or args[-1] is not source or source is target:
        return None
    if label.ids is None or label.is_lost or label.ids.device != target.device or target.dim() < 2:
        return None
    if labelled[0][0] is target:
        earlier = labelled[0][1]
        is_alike = earlier.stream.root() is label.stream.root() and earlier.shape == label.shape
        if not (earlier.is_buffer and is_alike) or earlier.ids is None:
            return None
        ids = earlier.ids.clone(memory_format=torch.contiguous_format)
    else:
        ids = label.ids.new_full(target.shape, NOWHERE)
    result = call_with(*call, [target, source], [ids, label.ids])
    ids = ids if result is None else result
    if not (ids == ids[..., :1]).all():
        return None
    ids = ids[..., :1].clone().expand(ids.shape)
    return Label(label.stream, label.shape, ids, is_gathered=True, is_buffer=True)


def _put_back(labels: list[Label]) -> None:
    for label in labels:
        for pick in label.picks:
            pick.is_put_back = True
