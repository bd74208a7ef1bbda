"""The manifest: what a store holds, and how it was made."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._store import differences
from sjlt.attribution._store.files import open_regular, write_whole
from sjlt.attribution._store.packed import STEPS, packed_bytes

NAME = "manifest.json"
KIND = "sjlt sketch store"
FORMAT = 3
MAX_BYTES = 2**28  # of a manifest with some ten million shards
MAX_SAMPLES = 10**12 - 1  # a shard's name has twelve digits for a row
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
    format: int = FORMAT
    # Format 1 has none of the rest.
    bits: int | None = None
    directions: int = 0  # in the basis of a store with bits
    basis: int | None = None  # its checksum, once it is fitted
    noise_seed: int = 0  # from which the random numbers for samples and losses come
    device: str = ""  # the kinds on which its rows were made
    # Format 2 has none of the rest.
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)  # of the weights
    rewritten: dict[str, str] = dataclasses.field(default_factory=dict)  # as in `Weights`

    @property
    def model_weights(self) -> differences.Weights:
        return differences.Weights(self.weights, self.dtypes, self.rewritten)

    @property
    def row_shape(self) -> tuple[int, int]:
        """(layers, k). Whole sketches count as one layer."""
        layers = len(self.layers) if self.layers else 1
        return layers, self.settings["proj_dim"]

    @property
    def cell_bytes(self) -> int:
        """Of one layer of one row."""
        _, k = self.row_shape
        if self.bits:
            return packed_bytes(k, self.bits, self.directions)
        return k * DTYPES[self.dtype].itemsize

    def write(self, folder: Path) -> None:
        fields = {"kind": KIND} | {key: getattr(self, key) for key in _VALIDATORS[self.format]}
        lines = [f' "{key}": {json.dumps(value)}' for key, value in fields.items()]
        if self.format > 1:
            lines.append(f' "checksum": {_checksum(fields)}')
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        write_whole(folder / NAME, text.encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / NAME
        with open_regular(path) as (file, size):
            if size > MAX_BYTES:
                raise ValueError(f"{path} must have at most {MAX_BYTES:,} bytes, but has {size:,}")
            try:
                fields = json.loads(os.pread(file, size, 0))
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise ValueError(f"{path} is not the manifest of a sketch store")
        version: Any = fields.get("format")
        if _is_count(version) and version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, but this sjlt reads only formats up to {FORMAT}: "
                "install a newer sjlt"
            )
        validators = _VALIDATORS[version if _is_count(version) else FORMAT]
        for key, is_valid in validators.items():
            if key not in fields or not is_valid(fields[key]):
                raise ValueError(f"{path} is damaged: its {key!r} is missing or not valid")
        if not _are_factors(fields["settings"].get("factors"), len(fields["parameters"])):
            raise ValueError(f"{path} is damaged: its 'factors' are not valid")
        stated = fields.pop("checksum", None)
        has_checksum = version > 1 or stated is not None
        if has_checksum and stated != _checksum(fields):
            raise ValueError(f"{path} is damaged or was edited: it does not match its checksum")
        return Manifest(**{key: fields[key] for key in validators})

    def differences(self, other: "Manifest", has_same_rows: bool = True) -> str:
        """Each as "this, not other"."""
        return differences.summarized(list(self._differences(other, has_same_rows)))

    def _differences(self, other: "Manifest", has_same_rows: bool) -> Iterator[str]:
        yield from differences.of_settings(self.settings, other.settings)
        if has_same_rows and self.samples != other.samples:
            yield f"the data set's length is {self.samples}, not {other.samples}"
        if self.dtype != other.dtype:
            yield f"dtype is {self.dtype!r}, not {other.dtype!r}"
        if self.bits != other.bits:
            yield f"bits is {self.bits}, not {other.bits}"
        if self.optimizer != other.optimizer:
            both = self.optimizer and other.optimizer
            yield "the optimizer's state differs" if both else "only one has an optimizer"
        shared_names = self.weights.keys() & other.weights.keys()
        yield from differences.of_parameters(self.parameters, other.parameters, shared_names)
        if self.layers and other.layers and self.parameters == other.parameters:
            yield from differences.of_lists("layer", self.layers, other.layers)
        names = list(self.weights | other.weights)
        yield from differences.of_weights(self.model_weights, other.model_weights, names)


def _checksum(fields: dict[str, Any]) -> int:
    return crc32(json.dumps(fields, sort_keys=True).encode())


def _is_count(value: Any, low: int = 1) -> bool:
    return type(value) is int and low <= value <= MAX_SAMPLES


def _is_list(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(is_valid, value))


def _is_range(value: Any) -> bool:
    is_pair = _is_list(value, lambda bound: _is_count(bound, 0)) and len(value) == 2
    return is_pair and bool(value[0] < value[1])


def _is_layer_list(value: Any) -> bool:
    are_names = _is_list(value, lambda name: isinstance(name, str))
    return are_names and len(set(value)) == len(value)


def _is_name_and_shape(value: Any) -> bool:
    return isinstance(value, list) and len(value) >= 2 and isinstance(value[0], str)


def _are_factors(value: Any, parameters: int) -> bool:
    def is_factor(factor: Any) -> bool:
        return type(factor) in (int, float) and 0 < factor < math.inf

    return value is None or (_is_list(value, is_factor) and len(value) == parameters)


def _is_dict_of_texts(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


_FORMAT_1_KEYS: dict[str, Callable[[Any], bool]] = {
    "format": _is_count,
    "id": lambda value: isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value)),
    "samples": _is_count,
    "dtype": lambda value: value in list(DTYPES),
    "settings": lambda value: isinstance(value, dict) and _is_count(value.get("proj_dim")),
    "layers": lambda value: value is None or _is_layer_list(value),
    "parameters": lambda value: _is_list(value, _is_name_and_shape),
    "weights": lambda value: isinstance(value, dict),
    "optimizer": lambda value: value is None or isinstance(value, str),
    "shards": lambda value: value is None or _is_list(value, _is_range),
}
_FORMAT_2_KEYS: dict[str, Callable[[Any], bool]] = {
    "bits": lambda value: value is None or (_is_count(value) and value in STEPS),
    "directions": lambda value: _is_count(value, 0),
    "basis": lambda value: value is None or _is_count(value, 0),
    "noise_seed": lambda value: _is_count(value, 0),
    "device": lambda value: isinstance(value, str),
}
_FORMAT_3_KEYS: dict[str, Callable[[Any], bool]] = {
    "dtypes": _is_dict_of_texts,
    "rewritten": _is_dict_of_texts,
}
_VALIDATORS = {  # by format
    1: _FORMAT_1_KEYS,
    2: _FORMAT_1_KEYS | _FORMAT_2_KEYS,
    3: _FORMAT_1_KEYS | _FORMAT_2_KEYS | _FORMAT_3_KEYS,
}
