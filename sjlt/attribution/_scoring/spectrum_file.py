"""The file of a `Curvature`, which docs/store-format.md defines."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._scoring.spectrum import Spectra, Spectrum
from sjlt.attribution._store import tensor_file

KIND = "sjlt curvature"
FORMAT = "1"
FIELDS = "directions", "overlaps", "values", "tail", "keys"  # of a Spectrum
NARROW = "narrow_directions"  # the last ones, if 8 bits hold them


def write(path: Path, spectra: Spectra, origin: Any) -> None:
    """`origin` is anything that JSON can hold."""
    for name in spectra.layers:
        if not isinstance(name, str):
            raise TypeError(f"to be saved, the layers' names must be strings, but one is {name!r}")
    tensors: dict[str, Tensor] = {}
    for number, layer in enumerate(spectra.layers.values()):
        fields = {field: getattr(layer, field) for field in FIELDS}
        wide_count = _wide_count(layer.directions)
        if wide_count < len(layer.directions):
            fields["directions"] = layer.directions[:wide_count]
            fields[NARROW] = layer.directions[wide_count:].to(torch.float8_e4m3fn)
        tensors |= {f"{number}.{field}": tensor for field, tensor in fields.items()}
    metadata = {
        "format": FORMAT,
        "rows": str(spectra.samples),
        "sources": str(spectra.sources),
        "layers": json.dumps(list(spectra.layers)),
        "origin": json.dumps(origin),
    }
    tensor_file.write(path, KIND, metadata, tensors)


def read(path: Path) -> tuple[Spectra, Any]:
    """The spectra, on the CPU, and their origin."""
    metadata, tensors = verify(path)
    count = int(metadata["rows"])
    sources = int(metadata.get("sources", count))
    layers = {}
    for number, layer in enumerate(json.loads(metadata["layers"])):
        fields = {field: tensors[f"{number}.{field}"] for field in FIELDS}
        narrow = tensors.get(f"{number}.{NARROW}")
        if narrow is not None:
            fields = {field: tensor.clone() for field, tensor in fields.items()}  # to free the file
            fields["directions"] = _joined(fields["directions"], narrow)
        layers[layer] = Spectrum(**fields, count=count, sources=sources)
    return Spectra(layers), json.loads(metadata["origin"])


def verify(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The file's metadata and tensors, as they are stored."""
    try:
        metadata, tensors = tensor_file.read(path, KIND)
    except tensor_file.DamagedFileError as error:
        raise ValueError(
            f"{path} is damaged, or is not a file that Curvature.save wrote, as {error}: restore "
            "it, or fit H again"
        ) from None
    if metadata["format"] != FORMAT:
        raise ValueError(
            f"{path} has format {metadata['format']}, but this sjlt reads only format {FORMAT}: "
            "install a newer sjlt"
        )
    return metadata, tensors


def _wide_count(directions: Tensor) -> int:
    """How many directions come before those that lose nothing in 8 bits."""
    count = len(directions)
    while count and directions.dtype == torch.float16:
        last = directions[count - 1]
        if not torch.equal(last.to(torch.float8_e4m3fn).half(), last):
            break
        count -= 1
    return count


def _joined(wide: Tensor, narrow: Tensor) -> Tensor:
    directions = wide.new_empty(len(wide) + len(narrow), wide.shape[1])
    directions[: len(wide)] = wide
    directions[len(wide) :] = narrow
    return directions
