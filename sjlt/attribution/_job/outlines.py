"""Outlines of samples, which rounding leaves nearly as they are. Stores hold them.

A digest changes with the last bit of a float, and so with the number of threads that add up
`x.mean()`. An outline has a short projection of the sample's floats, and a checksum of all else.
"""

import collections
import os
import platform
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt._core.matrix import Matrix
from sjlt.attribution._batch import is_flat
from sjlt.attribution._job.digests import DIGEST_ERRORS, sorted_items, stand_in, text_of
from sjlt.attribution._store.shards import OUTLINE, Array
from sjlt.attribution._threads import threads_for_copy

MATRIX = Matrix(OUTLINE["floats"].shape[0] - 1, 1)  # the last number is for the length
TOLERANCE = 1e-4  # of a change, relative to the norm of its array
MAX_STACKED_BYTES = 2**14  # copying an array of this size takes about as long as a call


def outlines_of(samples: list[Any]) -> Array:
    """That of a sample without floats is all zeros."""
    outlines = numpy.zeros(len(samples), OUTLINE)
    arrays: list[Tensor] = []
    places: list[tuple[int, int]] = []  # each array's sample, and its number there
    rests: list[int] = []  # for each array, that of its sample
    for row, sample in enumerate(samples):
        found: list[Tensor] = []
        try:
            rest = _without_floats(sample, found)
            if found:
                rests += [crc32(text_of(rest).encode())] * len(found)
        except DIGEST_ERRORS:
            continue
        arrays += found
        places += [(row, number) for number in range(len(found))]
    if arrays:
        rows, numbers = numpy.array(places).T
        numpy.add.at(outlines["floats"], rows, _weights(numbers)[:, None] * _summaries(arrays))
        outlines["rest"][rows] = rests
        outlines["reader"][rows] = _reader()
    return outlines


def outlines_of_columns(columns: list[Tensor], rests: list[str]) -> Array:
    """The same, given each sample's text without its floats, and those as (samples, ...) arrays."""
    outlines = numpy.zeros(len(rests), OUTLINE)
    for weight, column in zip(_weights(numpy.arange(len(columns))), columns, strict=True):
        outlines["floats"] += weight * _summarised(_projections(column))
    outlines["rest"] = [crc32(rest.encode()) for rest in rests]
    outlines["reader"] = _reader()
    return outlines


def differ_by_rounding(ours: Array, theirs: Array) -> Array:
    """Whether each pair of samples is as close as two ways of computing one sample would be."""
    have_floats = (ours["reader"] != 0) & (theirs["reader"] != 0)
    may_round_otherwise = have_floats & (ours["reader"] != theirs["reader"])
    are_close = numpy.isclose(ours["floats"], theirs["floats"], rtol=1e-6, atol=TOLERANCE).all(1)
    result: Array = may_round_otherwise & are_close & (ours["rest"] == theirs["rest"])
    return result


def _reader() -> int:
    """Stands for what decides how this process rounds. It is never 0."""
    threads = torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")
    conditions = platform.node(), threads, torch.__version__, numpy.__version__
    return crc32(repr(conditions).encode()) | 1


def _weights(numbers: Array) -> Array:
    """Of a sample's arrays. All differ, so that a swap of two arrays shows."""
    weights: Array = 1 + numbers * 0.618034 % 1
    return weights


def _without_floats(value: Any, found: list[Tensor]) -> Any:
    """Adds each array of floats to `found`, and leaves its shape in its place."""
    floats = as_floats(value)
    if floats is not None:
        found.append(floats)
        return list(floats.shape)
    if value is None or isinstance(value, (Tensor, numpy.ndarray, str, int)) or is_flat(value):
        return value
    if isinstance(value, (list, tuple)):
        return [_without_floats(item, found) for item in value]
    parts = sorted_items(value) if isinstance(value, Mapping) else stand_in(value)
    return _without_floats(parts, found)


def as_floats(value: Any) -> Tensor | None:
    """On the CPU, if the value is one float or an array of them."""
    if isinstance(value, Tensor):
        if value.is_complex():
            value = torch.view_as_real(value.resolve_conj())
        is_dense = value.layout == torch.strided and not value.is_nested
        is_usable = is_dense and value.is_floating_point() and value.itemsize > 1
        if not is_usable:
            return None
        if type(value) is not Tensor:  # a subclass may not let itself be projected
            return torch.from_numpy(value.double().numpy(force=True))
        return value.detach().cpu() if value.requires_grad or not value.is_cpu else value
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        if value.dtype.kind == "c":
            return as_floats(torch.from_numpy(numpy.array(value, complex)))
        holds_floats = value.dtype.kind == "f"
    elif isinstance(value, (list, tuple)):
        holds_floats = len(value) > 0 and all(type(item) is float for item in value)
    else:
        holds_floats = isinstance(value, float)
    return torch.from_numpy(numpy.array(value, float)) if holds_floats else None


def _summaries(arrays: list[Tensor]) -> Array:
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        is_small = array.nbytes <= MAX_STACKED_BYTES
        alike[(array.shape, array.dtype) if is_small else index].append(index)
    projections = numpy.empty((len(arrays), MATRIX.k))
    for indices in alike.values():
        group = [arrays[index] for index in indices]
        projections[indices] = _projections(
            torch.stack(group) if len(group) > 1 else group[0][None]
        )
    return _summarised(projections)


def _summarised(projections: Array) -> Array:
    """For each, its direction and the logarithm of its length."""
    lengths = numpy.hypot.reduce(projections, axis=1, keepdims=True)
    lengths[lengths == 0] = 1
    return numpy.hstack([projections / lengths, numpy.log(lengths)])


def _projections(stacked: Tensor) -> Array:
    """Of each array in a stack, in float64."""
    if not stacked.numel():
        return numpy.zeros((len(stacked), MATRIX.k))
    rows = stacked.reshape(len(stacked), -1)
    with threads_for_copy(rows.nbytes):  # which takes about as long
        projections: Array = MATRIX.project(rows, 1, True).numpy().astype(float)
    faulty = numpy.flatnonzero(~numpy.isfinite(projections).all(1))
    if len(faulty):
        finite = rows[torch.from_numpy(faulty)].double().nan_to_num(0, 0, 0)
        projections[faulty] = MATRIX.project(finite, 1, True)
    return projections
