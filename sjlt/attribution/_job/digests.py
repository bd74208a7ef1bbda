"""Digests of samples. Stores hold them, so what they are must never change."""

import dataclasses
import json
import os
from collections.abc import Mapping, Set
from typing import Any

import numpy
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._store.checksums import checksum

PARTS, MAX_FIELDS = 4, 16


def digest_of(sample: Any) -> tuple[list[int], str]:
    """The parts of its digest, and the reason if it leaves something out.

    Fields go to different parts, so that a changed label shows beside an image that is random.
    """
    if type(sample) is not tuple and dataclasses.is_dataclass(sample):
        sample = {each.name: getattr(sample, each.name) for each in dataclasses.fields(sample)}
    if isinstance(sample, (tuple, list)):
        fields = sample if len(sample) <= MAX_FIELDS else [sample]
    elif isinstance(sample, Mapping):
        fields = sorted(sample.items(), key=lambda item: str(item[0]))
    else:
        fields = [sample]
    parts, problem = [0] * PARTS, ""
    for number, field in enumerate(fields):
        try:
            parts[number % PARTS] = crc32(_text_of(field).encode(), parts[number % PARTS])
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"{type(error).__name__}: {error}"
    return parts, problem


def _text_of(value: Any) -> str:
    return _describe(value) if type(value) is Tensor else _ENCODER.encode(value)


def _describe(value: Any) -> Any:
    """For what JSON lacks."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy(force=True)
        except (TypeError, RuntimeError):  # such as bfloat16 and sparse tensors
            return checksum(value)
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        if value.dtype.hasobject or not value.ndim:
            return value.tolist() if value.dtype.hasobject else repr(value.tolist())
        return f"{value.dtype.str} {list(value.shape)} {crc32(value.tobytes())}"
    if isinstance(value, (bytes, bytearray, memoryview)):
        return crc32(bytes(value))
    if isinstance(value, (os.PathLike, torch.dtype, torch.device)):
        return str(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, Set):
        return sorted(map(_text_of, value))
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # such as images
        return numpy.asarray(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    # As pickle sees it: its constructor's arguments, its state and its items.
    _, *parts = value.__reduce_ex__(2)
    return [*parts[:2], *(list(each or ()) for each in parts[2:4])]


_ENCODER = json.JSONEncoder(sort_keys=True, default=_describe)
