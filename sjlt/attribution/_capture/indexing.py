"""Marks the indexing that leaves each row in its place, as `logits[torch.arange(n), labels]` does.

The graph cannot tell this later, as a checkpoint may have dropped the indices.
"""

from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._torch_private import version_of

KEEPS_ROWS = "sjlt_keeps_rows"  # in the metadata of a node
# With the channels last, these end by giving their result new strides.
POOLS = {torch.nn.functional.adaptive_avg_pool2d, torch.nn.functional.adaptive_avg_pool3d}
MARKED = POOLS | {torch.arange, Tensor.__getitem__}


def mark(func: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
    if func is torch.arange:
        starts_at_zero = len(args) == 1 or (len(args) == 2 and args[0] == 0)
        if starts_at_zero and kwargs.keys() <= {"device", "dtype"}:
            result.sjlt_counts_up = True
        return
    node = result.grad_fn
    if node is not None and (func in POOLS or _keeps_rows(node, *args)):
        node.metadata[KEEPS_ROWS] = True


def _keeps_rows(node: Any, x: Tensor, index: Any) -> bool:
    if type(index) is not tuple or node.name() != "IndexBackward0":
        return False
    first = index[0]
    later_arrays = [each for each in index[1:] if not isinstance(each, (int, slice))]
    if isinstance(first, slice):  # several arrays could move their dimension to the front
        return len(later_arrays) == 1
    if not all(isinstance(each, Tensor) and each.dim() <= 1 for each in later_arrays):
        return False
    if hasattr(first, "sjlt_counts_up"):
        is_unchanged = version_of(first) == 0
        return is_unchanged and len(first) == len(x)
    return first is ... and len(later_arrays) == 1 and len(index) <= x.dim()
