"""Marks the nodes of indexing and of attention with what they do to rows.

`logits[torch.arange(n), labels]`, for one, leaves each row in its place. The graph cannot tell this
later, as a checkpoint may have dropped the indices.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._torch_private import version_of

# In the metadata of a node.
KEEPS_ROWS = "sjlt_keeps_rows"
MOVES_ROWS = "sjlt_moves_rows"  # with the vector that indexes the first dimension
MASK = "sjlt_mask"  # with attention's boolean mask

# Layers mostly share a mask. Keeping one for each layer would undo what checkpoints save.
MAX_MASKS = 4

GATHERS = {"IndexBackward0", "IndexSelectBackward0"}
_SCATTERS = {"IndexAddBackward0", "IndexCopyBackward0", "IndexPutBackward0"}

# With the channels last, these end by giving their result new strides.
POOLS = {functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d}
# These take a tensor, a dimension and an index.
_ALONG_DIM = {
    *(torch.index_select, torch.index_add, torch.index_copy),
    *(Tensor.index_select, Tensor.index_add, Tensor.index_copy),
    *(Tensor.index_add_, Tensor.index_copy_),
}
_WITH_INDICES = {Tensor.__getitem__, Tensor.index_put}
MARKED = (
    POOLS | _ALONG_DIM | _WITH_INDICES | {torch.arange, functional.scaled_dot_product_attention}
)


class Notes:
    """The tensors that marks refer to. In a node, they would last as long as the user's graph."""

    def __init__(self) -> None:
        self._tensors: dict[object, tuple[Tensor, int]] = {}
        self._masks: set[int] = set()  # their ids

    def add(self, node: Any, key: str, tensor: Tensor) -> None:
        if key == MASK:
            if len(self._masks) == MAX_MASKS and id(tensor) not in self._masks:
                return
            self._masks.add(id(tensor))
        node.metadata[key] = ticket = object()
        self._tensors[ticket] = tensor, version_of(tensor)

    def get(self, node: Any, key: str) -> Tensor | None:
        """None if it has changed since."""
        tensor, version = self._tensors.get(node.metadata.get(key), (None, 0))
        return tensor if version_of(tensor) == version else None


def mark(func: Any, args: Args, kwargs: Kwargs, result: Any, notes: Notes) -> None:
    if func is torch.arange:
        starts_at_zero = len(args) == 1 or (len(args) == 2 and args[0] == 0)
        if starts_at_zero and kwargs.keys() <= {"device", "dtype"}:
            result.sjlt_counts_up = True
        return
    node = result.grad_fn
    if node is None:
        return
    if func is functional.scaled_dot_product_attention:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if type(mask) is Tensor and mask.dtype == torch.bool:
            notes.add(node, MASK, mask)
    elif func in POOLS or (func is Tensor.__getitem__ and _keeps_rows(node, *args)):
        node.metadata[KEEPS_ROWS] = True
    elif node.name() in GATHERS or node.name() in _SCATTERS:
        index = _index_of_rows(func, args)
        if index is not None:
            notes.add(node, MOVES_ROWS, index)


def _index_of_rows(func: Any, args: Args) -> Tensor | None:
    if func in _ALONG_DIM:
        is_along_rows = len(args) > 2 and args[1] == 0 and args[0].dim() > 0
        return args[2] if is_along_rows and _is_vector_of_ids(args[2]) else None
    if len(args) < 2:
        return None
    first, *others = args[1] if type(args[1]) is tuple and args[1] else (args[1],)
    if not _is_vector_of_ids(first):
        return None
    for other in others:
        is_alongside = _is_vector_of_ids(other) and other.shape == first.shape
        if not (is_alongside or other is None or type(other) in (int, slice)):
            return None
    index: Tensor = first
    return index


def _is_vector_of_ids(index: Any) -> bool:
    return type(index) is Tensor and index.dim() == 1 and index.dtype in (torch.int64, torch.int32)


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
