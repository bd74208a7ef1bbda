"""The manifest: what a store holds, and how it was made."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from sjlt.attribution._store.files import open_plain, write_whole

NAME = "manifest.json"
KIND, FORMAT = "sjlt sketch store", 1
MAX_BYTES = 2**28  # of a manifest with some ten million shards
MAX_SAMPLES = 10**12 - 1  # a shard's name has twelve digits for a row
MAX_NAMED = 5
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclasses.dataclass(frozen=True)
class Manifest:
    id: str
    samples: int
    dtype: str
    settings: dict[str, Any]
    layers: list[str] | None  # if the sketches are per layer
    parameters: list[Any]  # the name and shape of each trainable one
    weights: dict[str, str]  # checksums
    optimizer: str | None  # the checksum of its state
    shards: list[Any] | None = None  # the start and stop of each, once the store is complete

    @property
    def row_shape(self) -> tuple[int, int]:
        return len(self.layers or [""]), self.settings["proj_dim"]

    @property
    def row_bytes(self) -> int:
        return self.row_shape[0] * self.row_shape[1] * DTYPES[self.dtype].itemsize

    def write(self, folder: Path) -> None:
        fields = {"kind": KIND, "format": FORMAT, **vars(self)}
        lines = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in fields.items())
        write_whole(folder / NAME, f"{{\n{lines}\n}}\n".encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / NAME
        with open_plain(path) as (file, size):
            if size > MAX_BYTES:
                raise ValueError(f"{path} must have at most {MAX_BYTES:,} bytes, but has {size:,}")
            try:
                fields = json.loads(os.pread(file, size, 0))
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise ValueError(f"{path} is not the manifest of a sketch store")
        if _is_count(fields.get("format")) and fields["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {fields['format']}, but this sjlt reads only format {FORMAT}: "
                "install a newer sjlt"
            )
        for key, is_valid in _VALID.items():
            if key not in fields or not is_valid(fields[key]):
                raise ValueError(f"{path} is damaged: its {key!r} is missing or not valid")
        return Manifest(**{each.name: fields[each.name] for each in dataclasses.fields(Manifest)})

    def differences(self, other: "Manifest", for_queries: bool = False) -> str:
        """Each as "this, not other". Queries are other samples, and LESS takes their gradients."""
        found = list(self._differences(other, for_queries))
        rest = [f"and {len(found) - MAX_NAMED} more differences"] if found[MAX_NAMED:] else []
        return "; ".join(found[:MAX_NAMED] + rest)

    def _differences(self, other: "Manifest", for_queries: bool) -> Iterator[str]:
        values = [(key, own, other.settings.get(key)) for key, own in self.settings.items()]
        if not for_queries:
            values.append(("the data set's length", self.samples, other.samples))
            values.append(("dtype", self.dtype, other.dtype))
        yield from (f"{key} is {a!r}, not {b!r}" for key, a, b in values if a != b)
        if not for_queries and self.optimizer != other.optimizer:
            both = self.optimizer and other.optimizer
            yield "the optimizer's state differs" if both else "only one has an optimizer"
        lists = [("trainable parameter", self.parameters, other.parameters)]
        if self.layers and other.layers:
            lists.append(("layer", self.layers, other.layers))
        for kind, ours, theirs in lists:
            for number, (a, b) in enumerate(itertools.zip_longest(ours, theirs)):
                if a != b:
                    yield f"{kind} {number} is {a or 'absent'}, not {b or 'absent'}"
                    return  # all that follows may differ because of it
        for name in self.weights | other.weights:
            if self.weights.get(name) != other.weights.get(name):
                yield f"the weights differ in {name}"


def _is_count(value: Any, low: int = 1) -> bool:
    return type(value) is int and low <= value <= MAX_SAMPLES


def _is_list(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(is_valid, value))


def _is_range(value: Any) -> bool:
    is_pair = _is_list(value, lambda each: _is_count(each, 0)) and len(value) == 2
    return is_pair and bool(value[0] < value[1])


_VALID: dict[str, Callable[[Any], bool]] = {
    "format": _is_count,
    "id": lambda value: isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value)),
    "samples": _is_count,
    "dtype": lambda value: value in list(DTYPES),
    "settings": lambda value: isinstance(value, dict) and _is_count(value.get("proj_dim")),
    "layers": lambda value: (
        value is None
        or (_is_list(value, lambda each: isinstance(each, str)) and len(set(value)) == len(value))
    ),
    "parameters": lambda value: _is_list(value, lambda each: isinstance(each, list)),
    "weights": lambda value: isinstance(value, dict),
    "optimizer": lambda value: value is None or isinstance(value, str),
    "shards": lambda value: value is None or _is_list(value, _is_range),
}
