"""Digests of samples. Stores hold them, so what they are must never change."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Set
from typing import Any

import numpy
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._store.checksums import checksum

PARTS = 4
MAX_FIELDS = 16  # a longer list or tuple counts as one field
DIGEST_ERRORS = TypeError, ValueError, RuntimeError


def digest_of(sample: Any) -> tuple[list[int], str]:
    """The parts of its digest, and the reason if it leaves something out.

    Fields go to different parts, so that a changed label shows beside an image that is random.
    """
    if type(sample) not in (Tensor, tuple) and dataclasses.is_dataclass(sample):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, (tuple, list)):
        fields = sample if len(sample) <= MAX_FIELDS else [sample]
    elif isinstance(sample, Mapping):
        fields = sorted_items(sample)
    else:
        fields = [sample]
    parts = [0] * PARTS
    problem = ""
    for number, field in enumerate(fields):
        part = number % PARTS
        try:
            parts[part] = crc32(text_of(field).encode(), parts[part])
        except DIGEST_ERRORS as error:
            problem = f"{type(error).__name__}: {error}"
    return parts, problem


def sorted_items(mapping: Mapping[Any, Any]) -> list[Any]:
    return sorted(mapping.items(), key=lambda item: str(item[0]))


def text_of(value: Any) -> str:
    return stand_in(value) if type(value) is Tensor else _ENCODER.encode(value)


def stand_in(value: Any) -> Any:
    """For a value that JSON cannot encode."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy(force=True)
        except (TypeError, RuntimeError):  # such as bfloat16 and sparse tensors
            return checksum(value)
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        if value.dtype.hasobject:
            return value.tolist()
        if not value.ndim:
            return repr(value.tolist())
        is_plain = type(value) is numpy.ndarray and value.dtype.kind in "biuf"
        data = value if is_plain and value.flags.c_contiguous else value.tobytes()
        return f"{kind_of(value.dtype, value.shape)} {crc32(data)}"
    if isinstance(value, (bytes, bytearray, memoryview)):
        return crc32(bytes(value))
    if isinstance(value, (os.PathLike, torch.dtype, torch.device)):
        return str(value)
    if isinstance(value, Mapping):
        return sorted_items(value)
    if isinstance(value, Set):
        return sorted(map(text_of, value))
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # such as images
        return numpy.asarray(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    # As pickle sees it: its constructor's arguments, its state and its items.
    _, *parts = value.__reduce_ex__(2)
    arguments_and_state = parts[:2]
    items = [list(iterator or ()) for iterator in parts[2:4]]
    return arguments_and_state + items


@functools.lru_cache(maxsize=1024)
def kind_of(dtype: numpy.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype.str} {list(shape)}"


_ENCODER = json.JSONEncoder(sort_keys=True, default=stand_in)
