"""Marks the indexing that leaves each row in its place, as `logits[torch.arange(n), labels]` does.

The graph cannot tell this later, as a checkpoint may have dropped the indices.
"""

from typing import Any

from torch import Tensor

from sjlt.attribution._torch_private import version_of

KEEPS_ROWS = "sjlt_keeps_rows"  # in the metadata of a node
_COUNTS_UP = "_sjlt_counts_up"


def note_arange(args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> None:
    if args[:-1] in ((), (0,)) and kwargs.keys() <= {"device", "dtype"}:
        setattr(result, _COUNTS_UP, True)


def note_index(x: Tensor, index: Any, result: Tensor) -> None:
    node = result.grad_fn
    if node is None or type(index) is not tuple or node.name() != "IndexBackward0":
        return
    first, *rest = index
    arrays = [each for each in rest if not isinstance(each, (int, slice))]
    if isinstance(first, slice):
        keeps_rows = len(arrays) == 1
    elif all(isinstance(each, Tensor) and each.dim() <= 1 for each in arrays):
        is_later = first is ... and len(arrays) == 1 and len(rest) < x.dim()
        keeps_rows = is_later or _counts_to(first, len(x))
    else:
        keeps_rows = False
    if keeps_rows:
        metadata: Any = node.metadata
        metadata[KEEPS_ROWS] = True


def _counts_to(index: Any, length: int) -> bool:
    if isinstance(index, Tensor):
        return hasattr(index, _COUNTS_UP) and not version_of(index) and len(index) == length
    return isinstance(index, range) and index == range(length)
