"""Lets a loss move its batch to a GPU without waiting for the work that is queued there.

From ordinary memory, a large move waits for that work even with `non_blocking=True`. So the move
gets a pinned copy. The loss never sees that copy, as a write to it could overtake the move.
"""

from collections.abc import Container
from typing import Any

from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._copies import is_ordinary
from sjlt.attribution._pinning import pinned

MOVES = {Tensor.to, Tensor.cuda}


def run_non_blocking(func: Any, args: Args, kwargs: Kwargs, batch_ids: Container[int]) -> Any:
    """Only the batch's own tensors are pinned, as a loss may also move a whole model."""
    if func in MOVES and id(args[0]) in batch_ids and _is_plain_on_cpu(args[0]):
        tensor, *options = args
        empty = tensor.new_empty([0] * tensor.dim())  # to see where the call sends it
        if func(empty, *options, **kwargs).is_cuda:
            return func(pinned(tensor), *options, **kwargs)
    return func(*args, **kwargs)


def _is_plain_on_cpu(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_cpu and not tensor.requires_grad
