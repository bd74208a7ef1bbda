"""Digests and outlines of samples that are all alike, taken a field at a time.

The results are those of digests.py and outlines.py, whose calls for each sample would take longer
than a small model takes to sketch it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from zlib_ng.zlib_ng import crc32

from sjlt._backend.extension import native
from sjlt.attribution._job.digests import (
    DIGEST_ERRORS,
    MAX_FIELDS,
    PARTS,
    kind_of,
    text_of,
)
from sjlt.attribution._job.outlines import MAX_STACKED_BYTES, as_floats, outlines_of_columns
from sjlt.attribution._store.shards import OUTLINE, Array
from sjlt.attribution._threads import threads_for_copy

# The usual ones that NumPy has too.
PLAIN_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
PLAIN_DTYPES |= {torch.float16, torch.float32, torch.float64}


class Column(NamedTuple):
    """One field of all the samples."""

    texts: list[str]  # each value's JSON
    floats: Tensor | None = None  # (samples, ...), if the values are floats or arrays of them
    holds_tensors: bool = False

    def texts_without_floats(self) -> list[str]:
        if self.floats is None:
            return self.texts
        return [text_of(list(self.floats.shape[1:]))] * len(self.texts)


class Columns(NamedTuple):
    columns: list[Column]
    keys: list[str] | None = None  # if the samples are dicts
    is_bare: bool = False  # each sample is its only field

    def digests(self) -> Array:
        parts = [[0] * len(self.columns[0].texts)] * PARTS
        for number, column in enumerate(self.columns):
            texts = self._with_key(number, column.texts)
            if column.holds_tensors and self.keys is None:  # `text_of` gives those no quotes
                texts = [text[1:-1] for text in texts]
            part = number % PARTS
            parts[part] = list(map(crc32, map(str.encode, texts), parts[part]))
        return numpy.array(parts, "<u4").T

    def outlines(self) -> Array:
        floats = [column.floats for column in self.columns if column.floats is not None]
        if not floats:
            return numpy.zeros(len(self.columns[0].texts), OUTLINE)
        fields = [
            self._with_key(number, column.texts_without_floats())
            for number, column in enumerate(self.columns)
        ]
        if self.is_bare:
            return outlines_of_columns(floats, fields[0])
        rests = [f"[{text}]" for text in map(", ".join, zip(*fields, strict=True))]
        return outlines_of_columns(floats, rests)

    def _with_key(self, number: int, texts: list[str]) -> list[str]:
        if self.keys is None:
            return texts
        key = text_of(self.keys[number])
        return [f"[{key}, {text}]" for text in texts]


def columns_of(samples: list[Any]) -> Columns | None:
    """None unless each field is a number, a text or a small array, alike in all the samples."""
    try:
        return _columns(samples)
    except DIGEST_ERRORS:  # as for arrays of several shapes, in bfloat16, or sparse
        return None


def gathered(dataset: Any, rows: list[int]) -> tuple[Columns, Tensor | list[Tensor]] | None:
    """The columns and the default batch, if the samples are just the rows of some tensors."""
    is_bare = type(dataset) is not TensorDataset  # a subclass may read them in its own way
    tensors = [dataset] if is_bare else dataset.tensors
    if len(tensors) > MAX_FIELDS or not all(map(_is_plain, tensors)):
        return None
    places = torch.from_numpy(numpy.array(rows))
    with threads_for_copy(sum(tensor.nbytes for tensor in tensors) * len(rows) // len(dataset)):
        fields = [tensor.index_select(0, places.to(tensor.device)) for tensor in tensors]
    columns = Columns(list(map(_column_of_stack, fields)), is_bare=is_bare)
    return columns, fields[0] if is_bare else fields


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    # Stacking the rows of another layout may give other strides.
    return tensor.dtype in PLAIN_DTYPES and tensor.is_contiguous()


def _columns(samples: list[Any]) -> Columns | None:
    kind = _common_type(samples)
    if kind not in (tuple, list, dict):
        column = _column(samples)
        return column and Columns([column], is_bare=True)
    first = samples[0]
    if set(map(len, samples)) != {len(first)} or not 0 < len(first) <= MAX_FIELDS:
        return None
    keys = None
    if kind is dict:
        if _common_type(first) is not str or any(each.keys() != first.keys() for each in samples):
            return None
        keys = sorted(first)
    elif _common_type(first) is float:  # which an outline takes as one array
        return None

    columns = []
    for place in keys or range(len(first)):
        column = _column([sample[place] for sample in samples])
        if column is None:
            return None
        columns.append(column)
    return Columns(columns, keys)


def _column(values: list[Any]) -> Column | None:
    kind = _common_type(values)
    if kind is int:
        return Column(list(map(str, values)))
    if kind in (str, bool, type(None)):
        return Column(list(map(text_of, values)))
    if kind in (float, numpy.float64):
        return Column(list(map(text_of, values)), as_floats(numpy.array(values)))
    if kind in (Tensor, numpy.ndarray) or issubclass(kind, numpy.number):
        return _column_of_arrays(values)
    return None


def _column_of_arrays(values: list[Any]) -> Column | None:
    first = values[0]
    if first.nbytes > MAX_STACKED_BYTES or len({value.dtype for value in values}) > 1:
        return None
    if isinstance(first, Tensor):
        return _column_of_stack(torch.stack(values)) if first.dtype in PLAIN_DTYPES else None
    is_plain = first.dtype.kind in "biuf" and first.itemsize <= 8
    return _column_of_stack(numpy.array(values, first.dtype)) if is_plain else None


def _column_of_stack(stacked: Tensor | Array) -> Column:
    array = stacked.numpy(force=True) if isinstance(stacked, Tensor) else stacked
    if array.ndim == 1:
        texts = [f'"{number!r}"' for number in array.tolist()]
    else:
        kind = kind_of(array.dtype, array.shape[1:])
        with threads_for_copy(array.nbytes):
            checksums = native._checksums_of_parts(array.ravel(), len(array))
        texts = [f'"{kind} {crc}"' for crc in checksums]
    return Column(texts, as_floats(stacked), isinstance(stacked, Tensor))


def _common_type(values: Sequence[Any]) -> type:
    """`object` if they have several."""
    kinds = set(map(type, values))
    return kinds.pop() if len(kinds) == 1 else object
