"""Checks indices before an operation uses them.

A loss that gets a part of its batch may still hold indices for the whole. A CPU then raises an
error, but a GPU asserts, after which the process can no longer use it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._torch_private import TorchDispatchMode

aten = torch.ops.aten
# These take a tensor and a list with an index for each dimension, which may count from the end.
WITH_LIST = {aten.index, aten.index_put, aten.index_put_}
# These take a tensor, a dimension and an index.
ALONG_DIM = {
    *(aten.index_select, aten.gather),
    *(aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.index_reduce, aten.index_reduce_, aten.scatter, aten.scatter_),
    *(aten.scatter_add, aten.scatter_add_, aten.scatter_reduce, aten.scatter_reduce_),
}
LOSSES = {aten.nll_loss_forward, aten.nll_loss2d_forward}


def checking_indices(devices: list[torch.device]) -> contextlib.AbstractContextManager[Any]:
    is_on_cpu = all(device.type == "cpu" for device in devices)
    return contextlib.nullcontext() if is_on_cpu else CheckedIndices()


class CheckedIndices(TorchDispatchMode):
    supports_higher_order_operators = True  # which it passes on as they are

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        for index, allowed in _indices(getattr(func, "overloadpacket", None), args):
            if ((index < allowed.start) | (index >= allowed.stop)).any():
                raise IndexError(f"an index of {func} lies outside {allowed}")
        return func(*args, **(kwargs or {}))


def _indices(operation: Any, args: Args) -> Iterator[tuple[Tensor, range]]:
    if operation in WITH_LIST:
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, _from_either_end(args[0], dim)
            dim += index.dim() if is_mask else 1
    elif operation in ALONG_DIM:
        yield args[2], range(_from_either_end(args[0], args[1]).stop)
    elif operation in (aten.index_fill, aten.index_fill_):
        yield args[2], _from_either_end(args[0], args[1])
    elif operation is aten.take:
        yield args[1], range(-args[0].numel(), args[0].numel())
    elif operation is aten.embedding:
        yield args[1], range(len(args[0]))
    elif operation in LOSSES:
        scores, labels, _, _, ignored = args
        yield labels.where(labels != ignored, 0), range(scores.shape[min(1, scores.dim() - 1)])


def _from_either_end(tensor: Tensor, dim: int) -> range:
    size = tensor.shape[dim] if tensor.dim() else 1
    return range(-size, size)
