"""Looks into a batch, which may be any nest of containers, and splits or copies it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset

from sjlt.attribution._torch_private import pytree

Array = Tensor | NDArray[Any]

MAX_MIXED_ITEMS = 16  # a longer list that starts with a number or a text holds nothing else


def tensors_of(batch: Any) -> list[Tensor]:
    """Also those in a mapping that pytree does not know, such as a tokenizer's result."""
    found = []
    for leaf in pytree.tree_leaves(batch, is_leaf=_is_flat):
        if isinstance(leaf, Mapping):
            found += tensors_of(dict(leaf))
        elif isinstance(leaf, Tensor) and leaf.dim() and not leaf.is_nested:
            found.append(leaf)
    return found


def _is_flat(value: Any) -> bool:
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
    shape = getattr(value, "shape", ())
    return shape[dim] if dim < len(shape) else None


def cloned(array: Array) -> Array:
    if isinstance(array, Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy()


def copied(batch: Any, copy_array: Callable[[Array], Array] = cloned) -> Any:
    """New containers, with `copy_array` of each tensor and array. Other objects are shared.

    `deepcopy` would copy all that a view is part of, and any model that the batch refers to.
    """
    copies: dict[int, Any] = {}  # by id, so that what was one object stays one

    def visit(value: Any) -> Any:
        if isinstance(value, (str, int, float)):
            return value
        if id(value) not in copies:
            copies[id(value)] = value  # in case it contains itself
            copies[id(value)] = make_copy(value)
        return copies[id(value)]

    def make_copy(value: Any) -> Any:
        if isinstance(value, (Tensor, numpy.ndarray)):
            return copy_array(value)
        if type(value) in (list, tuple):
            return type(value)(value if _is_flat(value) else map(visit, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):  # a named tuple
            return tuple.__new__(type(value), map(visit, value))
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, item in value.items():
                result[key] = visit(item)
            return result
        names = _attributes_with_data(value)
        if not names:
            return value
        result = copy.copy(value)
        for name in names:  # also of a frozen dataclass
            object.__setattr__(result, name, visit(object.__getattribute__(value, name)))
        return result

    return visit(batch)


def _attributes_with_data(value: Any) -> list[str]:
    """All those of an object that holds a batch's fields, and none of any other."""
    if isinstance(value, (type, ModuleType, FunctionType, nn.Module, Dataset)):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, (Mapping, SimpleNamespace)) or any(map(_holds_array, attributes.values())):
        return list(attributes)
    return []


def _holds_array(value: Any) -> bool:
    items = value.values() if isinstance(value, MutableMapping) else [value]
    return any(isinstance(item, (Tensor, numpy.ndarray)) for item in items)
