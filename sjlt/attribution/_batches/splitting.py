"""The ways in which a batch might be split into its samples."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

MAX_SPLITS = 16

# For each array in a batch, the dimension that holds the samples, or None if they share the array.
Split = tuple[int | None, ...]


def _map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """An array is anything with a shape, or a list of plain values such as texts."""
    if hasattr(batch, "shape"):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: _map_arrays(function, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        mapped = copy.copy(batch)
        for key, value in items.items():
            mapped[key] = value
        return mapped
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = (each.name for each in dataclasses.fields(batch) if each.init)
        return dataclasses.replace(
            batch, **{name: _map_arrays(function, getattr(batch, name)) for name in fields}
        )
    if not isinstance(batch, (list, tuple)):
        return batch
    if batch and all(isinstance(each, (str, bytes, int, float)) for each in batch):
        return function(batch)
    values = [_map_arrays(function, each) for each in batch]
    return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)


def shapes_in(batch: Any) -> list[tuple[int, ...]]:
    shapes = []

    def note(array: Any) -> Any:
        shapes.append(tuple(array.shape) if hasattr(array, "shape") else (len(array),))
        return array

    _map_arrays(note, batch)
    return shapes


def possible_splits(batch: Any, samples: int, dims: int) -> Iterator[Split]:
    """Along one of the first `dims` dimensions of each array. The likelier ones come first."""
    choices = [
        [*(dim for dim, size in enumerate(shape[:dims]) if size == samples), None]
        for shape in shapes_in(batch)
    ]
    first = tuple(own[0] for own in choices)
    second = tuple(1 if 1 in own else own[0] for own in choices)
    one_differs = (
        (*base[:index], other, *base[index + 1 :])
        for base in (first, second)
        for index, own in enumerate(choices)
        for other in own
    )
    distinct = dict.fromkeys([first, second, *one_differs])
    return itertools.islice((each for each in distinct if set(each) - {None}), MAX_SPLITS)


def take_sample(batch: Any, split: Split, index: int) -> Any:
    """A batch of this sample alone."""
    dims = iter(split)

    def take(array: Any) -> Any:
        if (dim := next(dims)) is None:
            return array
        own = array[:, index : index + 1] if dim else array[index : index + 1]
        return own.contiguous() if isinstance(own, Tensor) else own

    return _map_arrays(take, batch)
