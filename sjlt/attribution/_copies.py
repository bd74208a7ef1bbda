"""Copies a batch or a sample, which may be any nest of containers and objects.

`deepcopy` would copy all that a view is part of, and any model or corpus that the batch refers to.
It would also run the classes' own code, which often fails on a half-made object.
"""

import contextlib
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset

from sjlt.attribution._batch import is_flat

Array = Tensor | NDArray[Any]

# What lies deeper, or in a longer container, is shared.
MAX_DEPTH = 12
MAX_ITEMS = 2**14

NEVER_COPIED = str, bytes, int, float, type, ModuleType, FunctionType, nn.Module, Dataset
# A subclass is made blank as the first of these that fits, so that none of its own code runs.
BASES = OrderedDict, defaultdict, dict, list, tuple, SimpleNamespace, object


def is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and is_dense and not (tensor.is_conj() or tensor.is_neg())


def cloned(array: Array) -> Array:
    if isinstance(array, Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy()


def copied(value: Any, copy_array: Callable[[Array], Array] = cloned) -> Any:
    """New containers, with `copy_array` of each tensor and array. Other objects are shared."""
    return _Copier(copy_array).copy(value, 0)


class _Copier:
    def __init__(self, copy_array: Callable[[Array], Array]) -> None:
        self._copy_array = copy_array
        self._copies: dict[int, Any] = {}  # by id, so that what was one object stays one
        self._arrays_seen = 0

    def copy(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, NEVER_COPIED) or depth > MAX_DEPTH:
            return value
        is_array = isinstance(value, (Tensor, numpy.ndarray))
        if is_array:
            self._arrays_seen += 1
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # in case it contains itself
            copy = self._copy_array(value) if is_array else self._copy_object(value, depth)
            self._copies[id(value)] = copy
        return self._copies[id(value)]

    def _copy_object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        base: Any = next(each for each in BASES if issubclass(kind, each))
        is_long = issubclass(base, (dict, list, tuple)) and base.__len__(value) > MAX_ITEMS
        if is_long or hasattr(kind, "__del__"):  # a copy of the last might close what both hold
            return value
        arrays_before = self._arrays_seen
        try:
            result = self._new_with_items(value, base, depth)
        except TypeError:  # its class is written in C
            return value
        self._copy_attributes(value, result, depth)

        # Other objects, such as the members of an enum, may be known by their identity.
        is_container = issubclass(kind, (Mapping, Sequence, SimpleNamespace))
        is_record = dataclasses.is_dataclass(kind) or (depth == 0 and kind is not object)
        holds_arrays = self._arrays_seen > arrays_before
        return result if is_container or is_record or holds_arrays else value

    def _new_with_items(self, value: Any, base: Any, depth: int) -> Any:
        kind = type(value)
        if base in (list, tuple):
            items = list(base.__iter__(value))
            if not is_flat(items):
                items = [self.copy(item, depth + 1) for item in items]
            if base is tuple:
                return tuple.__new__(kind, items)
            result = base.__new__(kind)
            base.extend(result, items)
            return result
        result = base.__new__(kind)
        if issubclass(base, dict):
            for key, item in base.items(value):
                base.__setitem__(result, key, self.copy(item, depth + 1))
        return result

    def _copy_attributes(self, value: Any, result: Any, depth: int) -> None:
        kind = type(value)
        if kind in (dict, list, tuple):
            return
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            copies = {name: self.copy(item, depth + 1) for name, item in attributes.items()}
            object.__getattribute__(result, "__dict__").update(copies)
        for owner in kind.__mro__:
            if "__slots__" not in vars(owner) and owner is not defaultdict:
                continue
            for slot in vars(owner).values():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # it has no value
                        slot.__set__(result, self.copy(slot.__get__(value), depth + 1))
