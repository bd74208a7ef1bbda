"""The file of a `Curvature`, which docs/store-format.md defines."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._scoring.spectrum import Spectra, Spectrum
from sjlt.attribution._store.files import open_regular, safetensors_header, write_whole

KIND = "sjlt curvature"
FORMAT = "1"
START = json.dumps({"__metadata__": {"kind": KIND}}, separators=(",", ":"))[:-2].encode()
TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.int64: "I64"}
DTYPES = {name: dtype for dtype, name in TYPES.items()}
FIELDS = "directions", "overlaps", "values", "tail", "keys"  # of a Spectrum, in its order
LENGTH_BYTES = 8  # of the header's length, with which the file starts
CHECKSUM_BYTES = 4


def write(path: Path, spectra: Spectra, origin: Any) -> None:
    """`origin` is anything that JSON can hold."""
    for name in spectra.layers:
        if not isinstance(name, str):
            raise TypeError(f"to be saved, the layers' names must be strings, but one is {name!r}")
    named = [
        (f"{number}.{field}", getattr(layer, field))
        for number, layer in enumerate(spectra.layers.values())
        for field in FIELDS
    ]
    # With the widest first, each starts at a multiple of its element's size.
    named.sort(key=lambda pair: -pair[1].itemsize)
    described = {name: (TYPES[tensor.dtype], list(tensor.shape)) for name, tensor in named}
    metadata = {
        "kind": KIND,
        "format": FORMAT,
        "rows": str(spectra.samples),
        "layers": json.dumps(list(spectra.layers)),
        "origin": json.dumps(origin),
    }
    described["checksum"] = "U8", [CHECKSUM_BYTES]
    header, _ = safetensors_header(described, __metadata__=metadata)
    parts = [header, *(tensor.cpu().numpy().ravel().view("u1") for _, tensor in named)]
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    write_whole(path, *parts, checksum.to_bytes(CHECKSUM_BYTES, "little"))


def read(path: Path) -> tuple[Spectra, Any]:
    """The spectra, on the CPU, and their origin."""
    data = _verified_bytes(path)
    start = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].numpy().tobytes(), "little")
    header = json.loads(data[LENGTH_BYTES:start].numpy().tobytes())
    metadata = header["__metadata__"]
    if metadata["format"] != FORMAT:
        raise ValueError(
            f"{path} has format {metadata['format']}, but this sjlt reads only format {FORMAT}: "
            "install a newer sjlt"
        )

    def tensor(name: str) -> Tensor:
        first, last = header[name]["data_offsets"]
        flat = data[start + first : start + last].view(DTYPES[header[name]["dtype"]])
        return flat.view(header[name]["shape"])

    layers = {}
    for number, layer in enumerate(json.loads(metadata["layers"])):
        fields = {field: tensor(f"{number}.{field}") for field in FIELDS}
        layers[layer] = Spectrum(**fields, count=int(metadata["rows"]))
    return Spectra(layers), json.loads(metadata["origin"])


def _verified_bytes(path: Path) -> Tensor:
    with open_regular(path) as (file, size), open(file, "rb", closefd=False) as stream:
        if os.pread(file, len(START), LENGTH_BYTES) != START:
            raise ValueError(f"{path} is damaged, or is not a file that Curvature.save wrote")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        contents = data.numpy().data
        is_whole = stream.readinto(contents) == size
    stated = int.from_bytes(contents[-CHECKSUM_BYTES:], "little")
    if not is_whole or crc32(contents[:-CHECKSUM_BYTES]) != stated:
        raise ValueError(
            f"{path} is damaged, as its bytes do not match their checksum: restore it, or fit the "
            "Curvature again"
        )
    return data
