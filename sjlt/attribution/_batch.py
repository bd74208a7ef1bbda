"""Looks into a batch, which may be any nest of containers, and splits it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sjlt.attribution._torch_private import pytree

MAX_MIXED_ITEMS = 16  # a longer list that starts with a number or a text holds nothing else


def tensors_of(batch: Any) -> list[Tensor]:
    """Also those in a mapping that pytree does not know, such as a tokenizer's result."""
    found = []
    for leaf in pytree.tree_leaves(batch, is_leaf=is_flat):
        if isinstance(leaf, Mapping):
            found += tensors_of(dict(leaf))
        elif isinstance(leaf, Tensor) and leaf.dim() and not leaf.is_nested:
            found.append(leaf)
    return found


def is_flat(value: Any) -> bool:
    """Such a list, as of token ids, would take long to look through."""
    if type(value) not in (list, tuple) or len(value) <= MAX_MIXED_ITEMS:
        return False
    return isinstance(value[0], (str, int, float))


def part_of(batch: Any, samples: int, dim: int, span: slice) -> Any:
    """A batch of some of the samples, which are taken to lie along `dim`.

    The part shares whatever has another length. It is None if nothing can be split.
    """
    was_split = False

    def has_samples(value: Any) -> bool:
        if isinstance(value, list):  # as of texts, but not a DataLoader's list of fields
            holds_fields = any(_length(item, 0) == samples for item in value)
            return len(value) == samples and not holds_fields
        return _length(value, dim) == samples

    def take(value: Any) -> Any:
        nonlocal was_split
        if has_samples(value):
            was_split = True
            if dim and isinstance(value, Tensor):
                return value[:, span].contiguous()
            return value[span]
        if isinstance(value, Mapping):  # of a kind that pytree does not know
            return type(value)(take_all(dict(value)))  # type: ignore[call-arg]
        return value

    def take_all(value: Any) -> Any:
        return pytree.tree_map(take, value, is_leaf=has_samples)

    try:
        part = take_all(batch)
    except TypeError:  # a mapping that cannot be made from a dict
        return None
    return part if was_split else None


def _length(value: Any, dim: int) -> int | None:
    shape = value.shape if hasattr(type(value), "shape") else ()  # `__getattr__` may raise anything
    return shape[dim] if dim < len(shape) else None
